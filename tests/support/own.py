"""Towers and a loss as a user writes them, and the plain PyTorch that a run with them must equal."""

import math
import zlib

import numpy as np
import open_clip
import torch
import torch.nn.functional as F
from torch import nn

from dsclip import DualEncoder, UserError, clip_loss, fit
from dsclip.cli.parsing import parse
from dsclip.data.order import Order
from dsclip.utils.seeds import derive_seed, seeded, seeded_host_generators
from support import reference
from support.harness import allow_fp16, words

WIDTH, LENGTH, SIZE, CPU = 16, 12, 16, torch.device("cpu")


def tokenize(captions):
    ids = [[1 + zlib.crc32(word.encode()) % 99 for word in caption.split()][:LENGTH] for caption in captions]
    return torch.tensor([row + [0] * (LENGTH - len(row)) for row in ids])


class ImageTower(nn.Module):
    def __init__(self, head):
        super().__init__()
        self.patches, self.mix, self.head = nn.Conv2d(3, 4, 4, 4), nn.Linear(64, WIDTH), head

    def features(self, pixels):
        return self.mix(self.patches(pixels).view(len(pixels), -1).tanh())

    def forward(self, pixels):
        return self.head(F.dropout(self.features(pixels), 0.2, self.training))


class TextTower(nn.Module):
    def __init__(self, head):
        super().__init__()
        self.words, self.head = nn.Embedding(100, WIDTH), head
        self.block = nn.TransformerEncoderLayer(WIDTH, 2, 32, dropout=0.1, batch_first=True)

    def forward(self, tokens):
        mask = (tokens != 0).float()[..., None]  # in fp32, whatever the weights are in
        return self.head((self.block(self.words(tokens)) * mask).sum(1) / mask.sum(1).clamp(min=1))


def towers(image=ImageTower, text=TextTower, **changes):
    """Both have dropout, and they share their last layer."""
    head = nn.Linear(WIDTH, WIDTH)
    return DualEncoder(image(head), text(head), **{"tokenizer": tokenize, "image_size": SIZE} | changes)


def dense_clip_loss(images, texts, scale):
    logits, targets = scale * images @ texts.T, torch.arange(len(images), device=images.device)
    return (F.cross_entropy(logits, targets) + F.cross_entropy(logits.T, targets)) / 2


def matryoshka(images, texts, scale, loss=clip_loss):
    return sum(loss(F.normalize(images[:, :width]), F.normalize(texts[:, :width]), scale) for width in (WIDTH, 4))


def fit_each(runs):
    """Each run is its flags and its parts. Returns each one's refusal, or None."""
    allow_fp16()
    outcomes = []
    for flags, parts in runs:
        try:
            outcomes.append(fit(parse("train", words(flags))[0], **parts) and None)
        except UserError as error:
            outcomes.append(str(error))
    return outcomes


class _Plain(nn.Module):
    """The user's modules under the names that they are saved by."""

    def __init__(self, described):
        super().__init__()
        self.visual, self.text = described.image, described.text
        self.logit_scale = nn.Parameter(torch.tensor(math.log(1 / 0.07)))
        self.encode_image, self.encode_text = self.visual.forward, self.text.forward


def plain_twin(job, parts, ranks_by_step, batch, micro, lr):
    """The first weights, those after SGD steps on the whole batch, and each step's loss.

    All of a step is one graph. It is built chunk by chunk only so that dropout draws what it does in the run.
    """
    if "towers" in parts:
        with seeded_host_generators(0):
            model, tokenizer = _Plain(parts["towers"]()), tokenize
        transform = open_clip.image_transform(SIZE, is_train=False, mean=[0.5] * 3, std=[0.5] * 3)
    else:
        model, transform, tokenizer = reference.load(job.model)
    first = {name: tensor.detach().clone() for name, tensor in model.named_parameters()}
    order, losses = Order(np.array([0, len(job.pairs)]), 1, 0), []
    for step, ranks in enumerate(ranks_by_step):
        chosen = [job.pairs[next(order.candidates(step * batch + row))] for row in range(batch)]
        pixels = torch.stack([transform(reference.opened(png)) for png, _ in chosen])
        tokens = tokenizer([caption for _, caption in chosen])
        embeddings = {"image": [], "text": []}
        for side, encode, inputs in (("image", model.encode_image, pixels), ("text", model.encode_text, tokens)):
            for rank, local_batch in enumerate(inputs.chunk(ranks)):
                for index, chunk in enumerate(local_batch.split(micro)):
                    with seeded(derive_seed(derive_seed(0, "dropout", step + 1, rank, side), index), CPU):
                        embeddings[side].append(F.normalize(encode(chunk)))
        arguments = torch.cat(embeddings["image"]), torch.cat(embeddings["text"]), model.logit_scale.exp()
        loss = matryoshka(*arguments, loss=dense_clip_loss) if "loss" in parts else dense_clip_loss(*arguments)
        loss.backward()
        losses.append(loss.item())
        torch.optim.SGD(model.parameters(), lr * (1 + math.cos(math.pi * step / len(ranks_by_step))) / 2).step()
        model.zero_grad()
    return first, {name: tensor.detach() for name, tensor in model.named_parameters()}, losses
