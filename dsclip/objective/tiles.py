"""What the tiled losses share."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import reduce
from operator import add

import torch
from torch import Tensor
from torch._guards import active_fake_mode

from dsclip.dist.comm import Comm
from dsclip.utils.precision import allow_tf32, precision_restored

# Stands for a logit that is left out. Unlike -inf, it gives no NaN when a whole row is left out.
LEFT_OUT = -1e30


def tile_side(device: torch.device) -> int:
    """A CPU is fastest while a tile stays in its cache, a GPU when there are few kernel launches.

    The planner's fake tensors stand for a GPU's.
    """
    return 4096 if device.type == "cuda" or active_fake_mode() else 1024


def spans(count: int, size: int) -> list[slice]:
    """Consecutive slices of at most `size` that cover `count` rows."""
    return [slice(start, min(start + size, count)) for start in range(0, count, size)]


def positives(tile: Tensor, rows: slice, columns: slice, offset: int = 0) -> Tensor:
    """A view of the entries of `tile` whose row is their column plus `offset`."""
    return tile.diagonal(rows.start - columns.start - offset)


def all_groups(groups: Tensor, relevant: Tensor | None, comm: Comm) -> Tensor:
    """All ranks' groups of mutual positives. A pair in group 0, or one that is dropped, gets a group of its own."""
    gathered = comm.gather(groups if relevant is None else groups * relevant)
    return gathered.where(gathered != 0, torch.arange(len(gathered), device=gathered.device))


@dataclass(frozen=True)
class HardNegatives:
    """Embeddings of wrong captions, which every image meets. Each rank has equally many."""

    embeddings: Tensor
    counted: Tensor
    """False for those that take no part."""


@contextmanager
def strict_fp32(device: torch.device) -> Iterator[None]:
    """No graph, no autocast and no TF32: the scale multiplies a product's rounding by up to 100."""
    with precision_restored(), torch.no_grad(), torch.autocast(device.type, enabled=False):
        allow_tf32(False)
        yield


@dataclass
class Contrast:
    """A loss over the whole batch, and its gradient for this rank's embeddings and for the scalars."""

    loss: Tensor
    gradients: dict[str, Tensor]
    log_scale_gradient: Tensor
    bias_gradient: Tensor | float = 0.0
    masked: Tensor | float = 0.0

    def __add__(self, other: "Contrast") -> "Contrast":
        gradients = self.gradients | other.gradients
        for side in self.gradients.keys() & other.gradients.keys():
            gradients[side] = self.gradients[side] + other.gradients[side]
        return Contrast(
            self.loss + other.loss,
            gradients,
            self.log_scale_gradient + other.log_scale_gradient,
            self.bias_gradient + other.bias_gradient,
            self.masked + other.masked,
        )

    def summed_over(self, comm: Comm) -> "Contrast":
        """For ranks that each computed a part of the scalars."""
        if comm.world == 1:
            return self
        scalars = {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}
        sums = comm.sum_(torch.stack(list(scalars.values())))
        return replace(self, **dict(zip(scalars, sums, strict=True)))


def total(parts: Iterable[Contrast]) -> Contrast:
    """The sum of one or more parts of a loss."""
    return reduce(add, parts)
