"""A FIFO of past keys, dealt out over the ranks like cards."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from dsclip.utils.comm import Comm


@dataclass(frozen=True)
class Keys:
    """Some pairs as keys, with what tells a false negative: the sample and the caption they came from."""

    image: Tensor
    text: Tensor
    sample: Tensor
    caption: Tensor

    def __len__(self) -> int:
        return len(self.sample)

    def __getitem__(self, rows: Tensor | slice) -> "Keys":
        return Keys(**{name: values[rows] for name, values in vars(self).items()})


class Queue:
    """A ring of `size` slots. Entry n lies in slot n % size, and slot s on rank s % world."""

    def __init__(self, size: int, width: int, comm: Comm) -> None:
        self.size, self._comm = size, comm
        self.pushed = 0
        slots, device = len(range(comm.rank, size, comm.world)), comm.device
        self.columns = {name: torch.zeros(slots, width, device=device) for name in ("image", "text")}
        for name in ("sample", "caption", "step"):
            self.columns[name] = torch.zeros(slots, dtype=torch.long, device=device)

    @property
    def filled(self) -> int:
        return min(self.pushed, self.size)

    def _filled_here(self) -> int:
        return len(range(self._comm.rank, self.filled, self._comm.world))

    def _own(self, slots: Tensor) -> tuple[Tensor, Tensor]:
        """Which of `slots` this rank holds, and where."""
        own = slots % self._comm.world == self._comm.rank
        return own, slots[own] // self._comm.world

    def push(self, keys: Keys, relevant: Tensor | None, step: int) -> None:
        """Add all ranks' keys in the batch's order, without those that `relevant` marks false."""
        batch = len(keys) * self._comm.world
        rows = torch.arange(batch, device=self._comm.device)
        rows = rows if relevant is None else rows[self._comm.gather(relevant)]
        self.pushed += len(rows)
        rows = rows[-self.size :]
        own, places = self._own(torch.arange(self.pushed - len(rows), self.pushed, device=rows.device) % self.size)
        for name, values in vars(keys).items():
            self.columns[name][places] = self._comm.gather(values)[rows[own]]
        self.columns["step"][places] = step

    def negatives(self, draw: int | None = None, seed: int = 0) -> Keys:
        """This rank's filled slots, or its part of `draw` slots chosen from the whole queue."""
        held = Keys(*(self.columns[name] for name in ("image", "text", "sample", "caption")))
        if draw is None or draw >= self.filled:
            return held[: self._filled_here()]
        slots = torch.randperm(self.filled, generator=torch.Generator().manual_seed(seed))[:draw]
        return held[self._own(slots)[1].to(self._comm.device)]

    def mean_age(self, step: int) -> float:
        """In steps. Every rank must call it."""
        ages = (step - self.columns["step"][: self._filled_here()]).sum()
        return int(self._comm.sum_(ages)) / max(1, self.filled)

    def drift(self, keys: Keys) -> float:
        """How much more an image resembles this batch's captions than the queue's. Every rank must call it.

        Both are random captions, so it is near 0 unless the keys show their age.
        """
        sums = [keys.image.sum(0), keys.text.sum(0), self.negatives().text.sum(0)]
        images, texts, queued = self._comm.sum_(torch.stack(sums))
        pairs = len(keys) * self._comm.world
        others = (images @ texts - self._comm.sum_((keys.image * keys.text).sum())) / max(1, pairs - 1)
        return float(others - images @ queued / self.filled) / pairs if self.filled else 0.0

    def load(self, pushed: int, world: int, slices: Iterable[dict[str, Tensor]]) -> None:
        """Take this rank's slots from the `columns` of a queue that lay on `world` ranks."""
        self.pushed = pushed
        for rank, columns in enumerate(slices):
            own, places = self._own(rank + world * torch.arange(len(columns["step"])))
            for name, values in columns.items():
                self.columns[name][places] = values[own].to(self._comm.device)
