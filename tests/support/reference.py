"""The plain twin of a run: one process, stock open_clip in fp32, dense losses, and a list for a queue."""

import copy
import io
import itertools
import math

import numpy as np
import open_clip
import torch
import torch.nn.functional as F
from open_clip.loss import ClipLoss, SigLipLoss
from PIL import Image

from dsclip.data.order import Order
from dsclip.utils.seeds import derive_seed
from support.samples import weights

TEXT = ("transformer.", "token_embedding.", "positional_embedding", "ln_final.", "text_projection")
CONSTANT = {"type": "ConstantLR", "params": {"factor": 1.0}}
"""A scheduler under which a run can be made longer without changing its earlier steps."""


def load(folder):
    clip, _, transform = open_clip.create_model_and_transforms(f"local-dir:{folder}")
    return clip, transform, open_clip.get_tokenizer(f"local-dir:{folder}")


def opened(data):
    return Image.open(io.BytesIO(data))


def embed(clip, pixels, tokens):
    return clip.encode_image(pixels, normalize=True), clip.encode_text(tokens, normalize=True)


def keyed_loss(images, texts, scale, keys, past, sides="both", micro_batches=None):
    """`keys` and `past` are lists of (image key, text key, image, caption). Also counts the masked entries.

    With the sizes of `micro_batches`, it is the mean of their means.
    """
    everything = keys + past
    false = torch.tensor([[o is not k and (o[2] == k[2] or o[3] == k[3]) for o in everything] for k in keys])
    losses = []
    for queries, side in [(images, 1), (texts, 0)] if sides == "both" else [(images, 1)]:
        logits = scale * queries @ torch.stack([entry[side] for entry in everything]).T
        each = F.cross_entropy(logits.masked_fill(false, -math.inf), torch.arange(len(keys)), reduction="none")
        losses.append(torch.stack([part.mean() for part in each.split(micro_batches or len(keys))]).mean())
    return sum(losses) / len(losses), int(false.sum())


def linked(*keys):
    """A group for each pair, from 1 on. Pairs that share any key are in one, and so are those that a third links."""
    groups = list(range(1, len(keys[0]) + 1))
    for first, second in itertools.combinations(range(len(groups)), 2):
        if any(key[first] == key[second] for key in keys):
            groups = [groups[first] if group == groups[second] else group for group in groups]
    return torch.tensor(groups)


def grouped_loss(logits, groups, bias=None, negative_weight=1):
    """The softmax loss, or with a bias the sigmoid loss, where pairs in one group other than 0 are all positives."""
    is_positive = ((groups[:, None] == groups) & (groups != 0)).fill_diagonal_(True).float()
    if bias is not None:
        return F.binary_cross_entropy_with_logits(logits + bias, is_positive, reduction="sum") / len(logits)
    targets, logits = F.normalize(is_positive, p=1), logits + (1 - is_positive) * math.log(negative_weight)
    return (F.cross_entropy(logits, targets) + F.cross_entropy(logits.T, targets)) / 2


def loss_with_negatives(images, texts, negatives, scale, bias=None, groups=None):
    """Either loss, with more captions for each image to meet."""
    logits, is_positive = scale * images @ torch.cat([texts, negatives]).T, torch.eye(len(images))
    if groups is not None:
        is_positive = ((groups[:, None] == groups) & (groups != 0)).fill_diagonal_(True).float()
    wide = F.pad(is_positive, (0, len(negatives)))
    if bias is not None:
        return F.binary_cross_entropy_with_logits(logits + bias, wide, reduction="sum") / len(images)
    text_to_image = F.cross_entropy(logits[:, : len(texts)].T, F.normalize(is_positive, p=1))
    return (F.cross_entropy(logits, F.normalize(wide, p=1)) + text_to_image) / 2


def embed_small_images(clip, pixels):
    """open_clip's or timm's own forward pass, with the positions interpolated to these images' grid."""
    is_timm = hasattr(clip.visual, "trunk")
    name = "trunk.pos_embed" if is_timm else "positional_embedding"
    full = clip.visual.get_parameter(name)
    patches = clip.visual.trunk.patch_embed if is_timm else clip.visual
    patches.strict_img_size = False
    grid, others = patches.grid_size[0], full.shape[-2] - patches.grid_size[0] ** 2
    planes = full[..., others:, :].reshape(1, grid, grid, -1).permute(0, 3, 1, 2)
    planes = F.interpolate(planes, pixels.shape[-1] // patches.patch_size[0], mode="bicubic", antialias=True)
    small = torch.cat([full[..., :others, :], planes.flatten(2).mT.reshape(*full.shape[:-2], -1, full.shape[-1])], -2)
    return F.normalize(torch.func.functional_call(clip.visual, {name: small}, pixels), dim=-1)


def sampled(past, pushed, size, count, step):
    """The entries of the queue that a step draws. The n-th entry ever pushed lies in slot n % size."""
    if count is None or count >= len(past):
        return past
    by_slot = {number % size: entry for number, entry in enumerate(past, pushed - len(past))}
    generator = torch.Generator().manual_seed(derive_seed(0, "queue", step))
    return [by_slot[slot] for slot in torch.randperm(len(past), generator=generator)[:count].tolist()]


def train(job, batch=32, steps=1, lr=0.5, micro=None, queue=0, momentum=0.99, cache=True, drop=0.0, **options):
    """The weights after some SGD steps with cosine decay, and each step's loss."""
    clip, transform, tokenizer = load(job.model)
    for name, parameter in clip.named_parameters():
        parameter.requires_grad = not name.startswith(options.get("locked", "nothing"))
    for module in clip.modules():
        if isinstance(module, torch.nn.BatchNorm2d) and not options.get("update_batch_norm"):
            module.eval()
    slow, past, losses = copy.deepcopy(clip).eval(), [], []
    sides, pushed = options.get("sides", "both"), 0
    in_micro_batches = not cache and (not queue or sides == "text")
    is_balanced = queue and sides == "text" and options.get("balance", True)
    order = Order(np.array([0, len(job.pairs)]), 1, 0)
    for step in range(steps):
        numbers = [next(order.candidates(step * batch + row)) for row in range(batch)]
        if "batches" in options:  # as uint8, from a loader that holds them whole
            pixels, tokens, numbers = options["batches"][step]
            pixels = transform.transforms[-1](pixels.permute(0, 3, 1, 2) / 255)
        else:
            pixels = torch.stack([transform(Image.open(io.BytesIO(job.pairs[n][0]))) for n in numbers])
            tokens = tokenizer([job.pairs[n][1] for n in numbers])
        images, texts = embed(clip, pixels, tokens)
        if step < options.get("small_steps", 0):
            shrink = open_clip.image_transform(options["small_size"], is_train=False)
            small = torch.stack([shrink(Image.open(io.BytesIO(job.pairs[n][0]))) for n in numbers])
            images = embed_small_images(clip, small)
        distilled = 0
        if "teacher" in options:
            weight, targets, distances = options["teacher"]
            trained = [(own, wanted) for own, wanted in zip((images, texts), targets, strict=True) if own.requires_grad]
            distilled = weight * sum((own - wanted[numbers]).square().sum(1).mean() for own, wanted in trained)
            distances.append(distilled.item())
        with torch.no_grad():
            keyed = embed(slow if momentum else clip, pixels, tokens)
            judged = (images * texts if cache or in_micro_batches else keyed[0] * keyed[1]).sum(1)
        judged = options["scores"][numbers] if "scores" in options else judged
        judged = judged.view(-1, micro if in_micro_batches else batch)
        ranks = judged.argsort().argsort().flatten()
        share = drop if step >= options.get("filter_after", 0) else 0
        # The micro batches of each rank drop its share between them.
        starts = [first % (batch // options.get("ranks", 1)) for first in range(0, batch, judged.shape[1])]
        counts = torch.tensor([int(share * (first + judged.shape[1])) - int(share * first) for first in starts])
        (kept,) = (ranks >= counts.repeat_interleave(judged.shape[1])).nonzero(as_tuple=True)
        size = (
            (judged.shape[1] - counts).tolist()
            if in_micro_batches
            else (micro or batch) - int(share * (micro or batch))
        )
        deviation = negative_deviation(images.detach(), texts.detach())
        images, texts, scale, terms = images[kept], texts[kept], clip.logit_scale.exp(), []
        scale = scale.detach() if options.get("adaptive") else scale
        drawn = sampled(past, pushed, queue, options.get("sample"), step + 1)
        if cache or in_micro_batches:
            chunks = list(zip(images.split(size), texts.split(size), strict=True))
            bias = clip.logit_bias if options.get("sigmoid") else None
            captions = tokens.tolist() if options.get("equal_captions", True) else range(batch)
            groups = linked([job.pairs[n][0] for n in numbers], list(captions))[kept]
            if options.get("negatives"):
                wrong = tokenizer([text for row in kept for text in job.wrong[numbers[row]]])
                wrong = clip.encode_text(wrong[~(wrong[:, None] == tokens).all(2).any(1)], normalize=True)
                terms.append(loss_with_negatives(images, texts, wrong, scale, bias, groups))
            elif len(groups.unique()) < len(groups) or is_balanced:
                weight = math.sqrt((batch + len(drawn)) / judged.shape[1]) if is_balanced else 1
                each = zip(chunks, groups.split(size), strict=True)
                terms.append(
                    sum(grouped_loss(scale * a @ b.T, ids, bias, weight) for (a, b), ids in each) / len(chunks)
                )
            elif options.get("sigmoid"):
                terms.append(sum(SigLipLoss()(*chunk, scale, clip.logit_bias) for chunk in chunks) / len(chunks))
            else:
                terms.append(sum(ClipLoss()(*chunk, scale) for chunk in chunks) / len(chunks))
        if queue:
            keys = [(keyed[0][row], keyed[1][row], job.pairs[numbers[row]][0], tokens[row].tolist()) for row in kept]
            # A micro batch is judged only in its turn, so a dropped pair's key is a negative for this one step.
            dropped = [row for row in range(batch) if in_micro_batches and row not in kept]
            others = [
                (keyed[0][row], keyed[1][row], job.pairs[numbers[row]][0], tokens[row].tolist()) for row in dropped
            ]
            micro_batches = size if in_micro_batches else None
            terms.append(keyed_loss(images, texts, scale, keys, others + drawn, sides, micro_batches)[0])
            pushed += len(keys)
            past = (past + keys)[-queue:]
        loss = sum(terms) / len(terms)
        (loss + distilled).backward()
        losses.append(loss.item())
        if options.get("clipping"):
            torch.nn.utils.clip_grad_norm_(clip.parameters(), options["clipping"])
        decay = (1 + math.cos(math.pi * step / steps)) / 2 if options.get("decay", True) else 1
        with torch.no_grad():
            for parameter, average in zip(clip.parameters(), slow.parameters(), strict=True):
                if parameter.grad is not None:
                    parameter -= lr * decay * parameter.grad
                average.lerp_(parameter, max(1 - momentum, 1 / (step + 2)))
            if options.get("adaptive"):
                candidates = (micro if in_micro_batches else batch) + len(drawn)
                target = math.sqrt(2 * math.log(candidates)) / deviation
                clip.logit_scale.lerp_(target.clamp(max=100).log(), 0.01)
            clip.logit_scale.clamp_(0, math.log(100))
        clip.zero_grad()
    options.get("averages", {}).update(slow.state_dict())
    return clip.state_dict(), losses


def negative_deviation(images, texts):
    images, texts = (side - side.mean(0) for side in (images, texts))
    images, texts = (side / side.square().sum(1).mean().sqrt() for side in (images, texts))
    return (images @ texts.T)[~torch.eye(len(images), dtype=torch.bool)].square().mean().sqrt()


def update_errors(start, found, expected):
    """How far each tower's and the temperature's update is from the expected one, as a share of it."""
    parts = {"image": [], "text": [], "temperature": []}
    for name in start:
        parts["image" if name.startswith("visual.") else "temperature" if "logit_" in name else "text"].append(name)

    def distance(names, one, other):
        return math.hypot(*(float((one[name].double() - other[name]).norm()) for name in names))

    return {
        part: distance(names, found, expected) / max(distance(names, expected, start), 1e-12)
        for part, names in parts.items()
    }


def assert_same_update(job, out, expected, bound=1e-4):
    errors = update_errors(weights(job.model), weights(out / "model"), expected)
    assert all(error <= bound for error in errors.values()), (out.name, errors)
    return errors
