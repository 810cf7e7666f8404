"""A step of stock open_clip, with the memory table's first means. It runs on CUDA, or on fake tensors."""

import functools
from dataclasses import dataclass
from typing import Any

import torch
from open_clip.loss import ClipLoss

from dsclip import clip_loss
from dsclip.config import ModelConfig
from dsclip.memory.trace import autocast_as_on_cuda, faked, trace_peak
from dsclip.models.loading.load import load_model
from dsclip.models.model import Model
from dsclip.objective.tiles import spans

CHUNK = 256


@dataclass(frozen=True)
class Means:
    mixed: bool = False
    checkpointing: bool = False
    cache: bool = False
    tiles: bool = False
    chunk: int = CHUNK


@functools.cache
def _model(name: str, weights: bool) -> Model:
    return load_model(ModelConfig(name=name), weights=weights)


def _gradient(model: Model, means: Means, batch: int, device: str, most_chunks: int | None = None) -> None:
    clip = model.clip
    clip.set_grad_checkpointing(means.checkpointing)
    pixels = torch.zeros(batch, 3, *model.image_size, device=device)
    tokens = torch.ones(batch, model.context_length, dtype=torch.long, device=device)
    autocast = functools.partial(torch.autocast, device, torch.bfloat16, enabled=means.mixed)

    def embed(rows: slice) -> list[torch.Tensor]:
        with autocast():
            return [clip.encode_image(pixels[rows], True).float(), clip.encode_text(tokens[rows], True).float()]

    def backward_from_loss(embeddings: Any) -> None:
        with autocast():
            loss = (clip_loss if means.tiles else ClipLoss())(*embeddings, clip.logit_scale.exp())
        loss.backward()

    if not means.cache:
        return backward_from_loss(embed(slice(None)))
    chunks, cached = spans(batch, means.chunk)[:most_chunks], torch.zeros(2, batch, model.embed_dim, device=device)
    with torch.no_grad():
        for rows in chunks:
            cached[:, rows] = torch.stack(embed(rows))
    backward_from_loss(cached.requires_grad_())
    for rows in chunks:
        torch.autograd.backward(embed(rows), list(cached.grad[:, rows]))


@functools.cache
def traced(name: str, means: Means, batch: int) -> int:
    """Bytes of tensors at the peak. Chunks are alike, so two stand for all."""
    model = _model(name, weights=False)
    weights = 4 * sum(parameter.numel() for parameter in model.clip.parameters())
    with faked(model.clip), autocast_as_on_cuda():
        return 3 * weights + trace_peak(lambda: _gradient(model, means, batch, "cpu", most_chunks=2))


def run_on_cuda(name: str, means: Means, batch: int) -> None:
    """One step of AdamW, whose state exists beforehand as it does from the second step on."""
    model = _model(name, weights=True)
    optimizer = torch.optim.AdamW(model.clip.cuda().parameters(), lr=0, fused=True)
    try:
        _gradient(model, means, 2, "cuda")
        optimizer.step()
        optimizer.zero_grad()
        _gradient(model, means, batch, "cuda")
        optimizer.step()
    finally:
        optimizer.zero_grad()
