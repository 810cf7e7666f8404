"""What the losses share. They compute their logits in tiles: square blocks of the batch x batch matrix."""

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

TensorsBySide = dict[str, Tensor]
"""A tensor for each of some sides: "image", "text", or "negatives" for the hard negatives."""

# The value of a masked logit. Unlike -inf, it gives no NaN when a whole row is masked.
MASKED_LOGIT = -1e30


def tile_side(device: torch.device) -> int:
    """Returns the side length of a tile on this device.

    A CPU is fastest while a tile stays in its cache, and a GPU when there are few kernel launches. Fake tensors, with
    which a step's memory is estimated, count as being on a GPU.
    """
    return 4096 if device.type == "cuda" or active_fake_mode() else 1024


def spans(count: int, size: int) -> list[slice]:
    """Returns consecutive slices of at most `size` rows that cover `count` rows."""
    return [slice(start, min(start + size, count)) for start in range(0, count, size)]


def positive_diagonal(tile: Tensor, rows: slice, columns: slice, offset: int = 0) -> Tensor:
    """Returns a view of the tile's positive entries: those whose global row is their column plus `offset`."""
    return tile.diagonal(rows.start - columns.start - offset)


def all_groups(groups: Tensor, relevant: Tensor | None, comm: Comm) -> Tensor:
    """Returns the group number of each pair of all ranks. The pairs of one group are positives for each other.

    In `groups`, 0 marks a pair that is alone. Such a pair, or one that is filtered out, gets its row as its number.
    """
    global_groups = comm.gather(groups if relevant is None else groups * relevant)
    return global_groups.where(global_groups != 0, torch.arange(len(global_groups), device=global_groups.device))


@dataclass(frozen=True)
class HardNegatives:
    """The embeddings of wrong captions, which every image is contrasted with. Each rank has equally many."""

    embeddings: Tensor
    is_counted: Tensor
    """A mask that is false for the negatives that the loss must ignore."""


@contextmanager
def strict_fp32(device: torch.device) -> Iterator[None]:
    """Turns off autograd, autocast and TF32, because the logit scale multiplies rounding errors by up to 100."""
    with precision_restored(), torch.no_grad(), torch.autocast(device.type, enabled=False):
        allow_tf32(False)
        yield


@dataclass
class LossAndGradients:
    """A loss over the whole batch, and its gradient for this rank's embeddings and for the scalars."""

    loss: Tensor
    gradients: TensorsBySide
    log_scale_gradient: Tensor
    bias_gradient: Tensor | float = 0.0
    masked_count: Tensor | float = 0.0
    """How many logits the queue's loss has masked as false negatives."""

    def __add__(self, other: "LossAndGradients") -> "LossAndGradients":
        gradients = self.gradients | other.gradients
        for side in self.gradients.keys() & other.gradients.keys():
            gradients[side] = self.gradients[side] + other.gradients[side]
        return LossAndGradients(
            self.loss + other.loss,
            gradients,
            self.log_scale_gradient + other.log_scale_gradient,
            self.bias_gradient + other.bias_gradient,
            self.masked_count + other.masked_count,
        )

    def summed_over(self, comm: Comm) -> "LossAndGradients":
        """Returns a copy with the scalars summed over the ranks, each of which has computed a part of them."""
        if comm.world == 1:
            return self
        scalars = {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}
        sums = comm.sum_(torch.stack(list(scalars.values())))
        return replace(self, **dict(zip(scalars, sums, strict=True)))


def sum_losses(parts: Iterable[LossAndGradients]) -> LossAndGradients:
    """Returns the sum of one or more parts of a loss."""
    return reduce(add, parts)
