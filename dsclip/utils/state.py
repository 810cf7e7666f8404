"""The types through which each part of a run saves its state in a checkpoint, and loads it again."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

from torch import Tensor

Pieces = dict[tuple[str, int], Tensor]
"""Slices of flattened tensors, keyed by the tensor's name and the index of the slice's first element."""
SliceReader = Callable[[str, int, int], Tensor]
"""read(name, start, size) returns `size` elements of the flattened tensor `name`, from index `start` on."""


@dataclass
class StateDict:
    """What one part of a run saves on this rank."""

    tensors: dict[str, Pieces] = field(default_factory=dict)
    """By kind, such as "weights" or "momentum". Each kind goes into files of its own."""
    values: dict[str, Any] = field(default_factory=dict)
    """JSON values, which go into the checkpoint's manifest."""

    def __or__(self, other: "StateDict") -> "StateDict":
        return StateDict(self.tensors | other.tensors, self.values | other.values)


class StoredCheckpoint(Protocol):
    """The interface through which a part of a run reads a checkpoint."""

    manifest: dict[str, Any]

    def has(self, kind: str) -> bool:
        """Returns whether the checkpoint holds tensors of this kind."""

    def reader(self, kind: str) -> SliceReader:
        """Returns a function that reads slices of the tensors of this kind."""

    def queue_slice(self, rank: int) -> dict[str, Tensor]:
        """Returns the part of the queue that this rank saved, by column."""
