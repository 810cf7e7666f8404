"""A step of stock open_clip in a plain loop, as the baseline for memory. It is traced, or runs on CUDA."""

import functools
from dataclasses import dataclass
from typing import Any

import torch
from open_clip.loss import ClipLoss

from dsclip import clip_loss
from dsclip.config import ModelConfig
from dsclip.memory.trace import autocast_as_on_cuda, fake_tensors, trace_peak
from dsclip.models.loading.load import load_model
from dsclip.models.model import Model
from dsclip.objective.tiles import spans

CHUNK = 256


@dataclass(frozen=True, kw_only=True)
class Techniques:
    """The ways of saving memory that a step uses."""

    mixed_precision: bool = False
    checkpointing: bool = False
    gradient_cache: bool = False
    tiled_loss: bool = False
    chunk: int = CHUNK


@functools.cache
def _model(name: str, weights: bool) -> Model:
    return load_model(ModelConfig(name=name), with_weights=weights)


def _gradient(model: Model, techniques: Techniques, batch: int, device: str, max_chunks: int | None = None) -> None:
    """Computes the gradient of a batch of blank pairs. With `max_chunks`, a gradient cache skips the later chunks."""
    clip = model.clip
    clip.set_grad_checkpointing(techniques.checkpointing)
    pixels = torch.zeros(batch, 3, *model.image_size, device=device)
    tokens = torch.ones(batch, model.context_length, dtype=torch.long, device=device)
    autocast = functools.partial(torch.autocast, device, torch.bfloat16, enabled=techniques.mixed_precision)

    def embed(rows: slice) -> list[torch.Tensor]:
        with autocast():
            return [clip.encode_image(pixels[rows], True).float(), clip.encode_text(tokens[rows], True).float()]

    def backward_from_loss(embeddings: Any) -> None:
        with autocast():
            loss = (clip_loss if techniques.tiled_loss else ClipLoss())(*embeddings, clip.logit_scale.exp())
        loss.backward()

    if not techniques.gradient_cache:
        return backward_from_loss(embed(slice(None)))
    chunks = spans(batch, techniques.chunk)[:max_chunks]
    cached = torch.zeros(2, batch, model.embed_dim, device=device)
    with torch.no_grad():
        for rows in chunks:
            cached[:, rows] = torch.stack(embed(rows))
    backward_from_loss(cached.requires_grad_())
    for rows in chunks:
        torch.autograd.backward(embed(rows), list(cached.grad[:, rows]))


@functools.cache
def traced_peak(name: str, techniques: Techniques, batch: int) -> int:
    """Returns the traced peak of a step's tensors in bytes. Chunks are alike, so only two are traced."""
    model = _model(name, weights=False)
    weight_bytes = 4 * sum(parameter.numel() for parameter in model.clip.parameters())
    with fake_tensors(model.clip), autocast_as_on_cuda():
        # The trace sees neither the weights nor AdamW's two moments.
        return 3 * weight_bytes + trace_peak(lambda: _gradient(model, techniques, batch, "cpu", max_chunks=2))


def run_on_cuda(name: str, techniques: Techniques, batch: int) -> None:
    """Takes one AdamW step at this batch, after a tiny one that creates the optimizer's state."""
    model = _model(name, weights=True)
    optimizer = torch.optim.AdamW(model.clip.cuda().parameters(), lr=0, fused=True)
    try:
        _gradient(model, techniques, 2, "cuda")
        optimizer.step()
        optimizer.zero_grad()
        _gradient(model, techniques, batch, "cuda")
        optimizer.step()
    finally:
        optimizer.zero_grad()
