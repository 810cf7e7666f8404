"""What `dsclip verify` compares with: the same steps in plain PyTorch, in fp32, with dense losses and plain SGD.

The *queue* holds *keys*, embeddings of earlier batches, as further negatives. A *side* is "image" or "text".
"""

import copy
import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from dsclip.config import TrainConfig
from dsclip.data.load.batch import Batch
from dsclip.engine.optim import muon
from dsclip.models import lora
from dsclip.models.model import Model
from dsclip.step.workload import Workload
from dsclip.utils.precision import allow_tf32

BYTES_PER_PARAMETER = 20
"""Weights, their gradient and their EMA in fp32, and room for activations."""


@dataclass
class Gradient:
    """One step's loss, and its gradient by parameter, on the host."""

    loss: float
    values: dict[str, Tensor]


def first_ema_rate(momentum: float) -> float:
    """Returns how far the EMA moves towards the weights in the first update, when it is still a running mean."""
    return max(1 - momentum, 0.5)  # the mean of the starting and the updated weights


def orthogonalised_by_svd(matrices: Tensor) -> Tensor:
    """Returns Muon's update, computed by applying the Newton-Schulz polynomial to the singular values."""
    left, singular_values, right = torch.linalg.svd(matrices.double(), full_matrices=False)
    singular_values = F.normalize(singular_values, dim=-1)
    linear, cubic, quintic = muon.NEWTON_SCHULZ_COEFFICIENTS
    for _ in range(muon.NEWTON_SCHULZ_STEPS):
        singular_values = linear * singular_values + cubic * singular_values**3 + quintic * singular_values**5
    scale = muon.ADAMW_RMS * max(matrices.shape[1:]) ** 0.5
    return (scale * (left * singular_values[:, None]) @ right).float()


class StockCopy:
    """A copy of the model that runs open_clip's own code, in fp32 and in evaluation mode.

    Its parameters have the same names as the model's.
    """

    def __init__(self, model: Model, device: torch.device) -> None:
        self._clip = copy.deepcopy(model.clip).to(device).eval()
        self._device = device
        self._mean, self._std = (torch.tensor(model.preprocess[key], device=device) for key in ("mean", "std"))
        self.parameters: dict[str, torch.nn.Parameter] = dict(self._clip.named_parameters())
        lora.merge_at_each_use(self._clip)

    def embed(self, pixels: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the unit-length embeddings of uint8 images (height x width x RGB), and those of the captions."""
        normalized = (pixels.to(self._device) / 255 - self._mean) / self._std
        images = normalized.permute(0, 3, 1, 2).contiguous()  # channels first
        return self._clip.encode_image(images, normalize=True), self.embed_texts(tokens)

    def embed_texts(self, tokens: Tensor) -> Tensor:
        """Returns the unit-length embeddings of tokenized captions."""
        return self._clip.encode_text(tokens.to(self._device), normalize=True)


class PlainTwin:
    """The reference trainer. It takes whole global batches in one process, and shares no code with dsclip's step."""

    def __init__(self, config: TrainConfig, model: Model, micro_batch: int, device: torch.device) -> None:
        allow_tf32(False)
        needed_bytes = BYTES_PER_PARAMETER * sum(parameter.numel() for parameter in model.parameters().values())
        if device.type == "cuda":
            free_bytes, _ = torch.cuda.mem_get_info(device)
            if needed_bytes > free_bytes:
                device = torch.device("cpu")  # the model would crowd the GPU
        self._config, self._micro_batch, self._device = config, micro_batch, device
        self._model = StockCopy(model, device)
        self._ema = StockCopy(model, device) if config.queue.size and config.queue.momentum else None
        self._workload = Workload.of(config, model)
        self._queued_sides = self._workload.queued_sides
        self._is_sigmoid = model.loss == "sigmoid"
        self._log_scale = self._model.parameters["logit_scale"]
        self._max_log_scale = model.max_log_scale
        self._queue: dict[str, Tensor] = {}
        """The queue's columns: each side's keys, and the ids of their "sample" and "caption"."""
        self._batch_keys: dict[str, Tensor] = {}
        """The same columns for the latest batch, which joins the queue in the update."""

    def gradient(self, batch: Batch) -> Gradient:
        """Returns the loss of a batch at the present weights, and its gradient."""
        images, texts = self._model.embed(batch.pixels.whole(), batch.tokens)
        loss_terms = []
        has_in_batch_term = self._config.step.cache or "image" not in self._queued_sides
        if has_in_batch_term:
            loss_terms.append(self._in_batch_loss(images, texts, batch))
        if self._config.queue.size:
            loss_terms.append(self._queue_loss(images, texts, batch))
        loss = torch.stack(loss_terms).mean()
        loss.backward()
        gradients = {name: p.grad for name, p in self._model.parameters.items() if p.grad is not None}
        return Gradient(loss.item(), {name: gradient.cpu() for name, gradient in gradients.items()})

    def _positive_groups(self, batch: Batch) -> Tensor:
        """Returns, for each pair, the index of the first pair linked to it by equal images, classes or captions."""
        text_ids = batch.class_or_caption_ids if self._workload.equal_captions else batch.label_ids
        same_image = batch.image_ids[:, None] == batch.image_ids
        same_text = (text_ids[:, None] == text_ids) & (text_ids != 0)  # 0 means that the pair has no such id
        linked = same_image | same_text
        for _ in range(len(linked).bit_length()):  # the transitive closure, by repeated squaring
            linked = linked.float() @ linked.float() > 0
        return linked.int().argmax(1)  # the first True of each row

    def _in_batch_loss(self, images: Tensor, texts: Tensor, batch: Batch) -> Tensor:
        """Returns the contrastive loss within the batch, or within each micro batch if the gradient cache is off."""
        contrast_size = len(images) if self._config.step.cache else self._micro_batch
        group_ids = self._positive_groups(batch).to(self._device)
        negatives = texts[:0]  # empty, with the embeddings' width
        if batch.negatives:
            is_not_in_batch = ~torch.isin(batch.negatives.caption_ids, batch.caption_ids)
            if is_not_in_batch.any():
                negatives = self._model.embed_texts(batch.negatives.tokens[is_not_in_batch])
        negative_weight = 1.0
        if self._config.queue.balance and self._queued_sides == ("text",):
            queue_candidates = len(images) + len(self._queue.get("text", ()))
            negative_weight = math.sqrt(queue_candidates / contrast_size)
        losses = []
        blocks = (tensor.split(contrast_size) for tensor in (images, texts, group_ids))
        for block_images, block_texts, block_group_ids in zip(*blocks, strict=True):
            is_positive = (block_group_ids[:, None] == block_group_ids).float()
            logits = self._log_scale.exp() * block_images @ block_texts.T - is_positive * math.log(negative_weight)
            hard_negative_logits = self._log_scale.exp() * block_images @ negatives.T
            all_logits = torch.cat([logits, hard_negative_logits], dim=1)
            negative_columns = (0, len(negatives))  # as padding, adds a column of zeros for each hard negative
            if self._is_sigmoid:
                signs = 2 * F.pad(is_positive, negative_columns) - 1  # 1 for a positive, and -1 otherwise
                biased_logits = all_logits + self._model.parameters["logit_bias"]
                losses.append(-F.logsigmoid(signs * biased_logits).sum() / contrast_size)
            else:
                targets = is_positive / is_positive.sum(1, keepdim=True)
                image_to_text = F.cross_entropy(all_logits, F.pad(targets, negative_columns))
                text_to_image = F.cross_entropy(logits.T, targets)
                losses.append((image_to_text + text_to_image) / 2)
        return torch.stack(losses).mean()

    def _queue_loss(self, images: Tensor, texts: Tensor, batch: Batch) -> Tensor:
        """Returns the loss of each pair against the batch's keys and the queue, without false negatives."""
        image_keys, text_keys = images, texts
        if self._ema:
            with torch.no_grad():
                image_keys, text_keys = self._ema.embed(batch.pixels.whole(), batch.tokens)
        keys = {"image": image_keys.detach(), "text": text_keys.detach()}
        keys |= {"sample": batch.image_ids.to(self._device), "caption": batch.class_or_caption_ids.to(self._device)}
        self._batch_keys = keys
        candidates = keys
        if self._queue:
            candidates = {name: torch.cat([column, self._queue[name]]) for name, column in keys.items()}

        same_sample = keys["sample"][:, None] == candidates["sample"]
        same_caption = keys["caption"][:, None] == candidates["caption"]
        false_negatives = (same_sample | same_caption).fill_diagonal_(False)  # a pair's own key is its target
        targets = torch.arange(len(images), device=self._device)
        losses = []
        for side in self._queued_sides:
            queries = images if side == "text" else texts
            logits = self._log_scale.exp() * queries @ candidates[side].T
            losses.append(F.cross_entropy(logits.masked_fill(false_negatives, -torch.inf), targets))
        return torch.stack(losses).mean()

    @torch.no_grad()
    def apply_first_update(self, learning_rate: float) -> None:
        """Applies the gradient of the first batch, moves the EMA, and puts that batch's keys in the queue."""
        for name, parameter in self._model.parameters.items():
            if parameter.grad is not None:
                parameter.sub_(learning_rate * parameter.grad)
                parameter.grad = None
                if self._ema:
                    self._ema.parameters[name].lerp_(parameter, first_ema_rate(self._config.queue.momentum))
        self._log_scale.clamp_(0, self._max_log_scale)
        self._queue = {name: keys[-self._config.queue.size :] for name, keys in self._batch_keys.items()}
