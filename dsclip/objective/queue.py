"""A FIFO queue of past keys, spread round-robin over the ranks. A key is an embedding that takes no gradient."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from dsclip.dist.comm import Comm


@dataclass(frozen=True)
class Keys:
    """The keys of some pairs, with the ids of their images and captions, by which false negatives are recognised."""

    embeddings: dict[str, Tensor]
    """The embeddings of each side that is queued."""
    image_ids: Tensor
    caption_ids: Tensor

    def __len__(self) -> int:
        return len(self.image_ids)

    def __getitem__(self, rows: Tensor | slice) -> "Keys":
        embeddings = {side: values[rows] for side, values in self.embeddings.items()}
        return Keys(embeddings, self.image_ids[rows], self.caption_ids[rows])


class Queue:
    """A ring buffer of `size` slots. Entry n lies in slot n % size, and slot s on rank s % world."""

    def __init__(self, size: int, width: int, sides: Sequence[str], comm: Comm) -> None:
        self.size, self.sides, self._comm = size, sides, comm
        self.pushed = 0
        """How many entries have ever been added."""
        slots, device = len(range(comm.rank, size, comm.world)), comm.device
        self.columns = {side: torch.zeros(slots, width, device=device) for side in sides}
        # Checkpoints store these names: an entry's image id, its caption id, and the step that added it.
        for name in ("sample", "caption", "step"):
            self.columns[name] = torch.zeros(slots, dtype=torch.long, device=device)

    @property
    def filled(self) -> int:
        """How many slots hold an entry, over all ranks."""
        return min(self.pushed, self.size)

    def _filled_locally(self) -> int:
        return len(range(self._comm.rank, self.filled, self._comm.world))

    def _local_slots(self, slots: Tensor) -> tuple[Tensor, Tensor]:
        """Returns a mask of the `slots` that this rank holds, and their indices in this rank's columns."""
        is_local = slots % self._comm.world == self._comm.rank
        return is_local, slots[is_local] // self._comm.world

    def push(self, keys: Keys, relevant: Tensor | None, step: int) -> None:
        """Adds all ranks' keys in the batch's order, without those that `relevant` marks false."""
        batch = len(keys) * self._comm.world
        rows = torch.arange(batch, device=self._comm.device)
        rows = rows if relevant is None else rows[self._comm.gather(relevant)]
        self.pushed += len(rows)
        rows = rows[-self.size :]
        slots = torch.arange(self.pushed - len(rows), self.pushed, device=rows.device) % self.size
        is_local, local_indices = self._local_slots(slots)
        for name, values in (keys.embeddings | {"sample": keys.image_ids, "caption": keys.caption_ids}).items():
            self.columns[name][local_indices] = self._comm.gather(values)[rows[is_local]]
        self.columns["step"][local_indices] = step

    def negatives(self, sample_size: int | None = None, seed: int = 0) -> Keys:
        """Returns the keys that this rank holds, or its part of a random sample of the whole queue."""
        local_keys = Keys(
            {side: self.columns[side] for side in self.sides}, self.columns["sample"], self.columns["caption"]
        )
        if sample_size is None or sample_size >= self.filled:
            return local_keys[: self._filled_locally()]
        slots = torch.randperm(self.filled, generator=torch.Generator().manual_seed(seed))[:sample_size]
        _, local_indices = self._local_slots(slots)
        return local_keys[local_indices.to(self._comm.device)]

    def mean_age(self, step: int) -> float:
        """Returns the mean age of the entries, in steps. Every rank must call it."""
        ages = (step - self.columns["step"][: self._filled_locally()]).sum()
        return int(self._comm.sum_(ages)) / max(1, self.filled)

    def drift(self, images: Tensor, texts: Tensor) -> float:
        """Returns how much more similar these images are to their batch's other captions than to the queued ones.

        Both are random captions, so the result is near 0 unless the keys reveal their age. Every rank must call it.
        """
        sums = [images.sum(0), texts.sum(0), self.negatives().embeddings["text"].sum(0)]
        image_sum, text_sum, queue_sum = self._comm.sum_(torch.stack(sums))
        pair_count = len(images) * self._comm.world
        positives_sum = self._comm.sum_((images * texts).sum())
        batch_similarity = (image_sum @ text_sum - positives_sum) / max(1, pair_count - 1)
        return float(batch_similarity - image_sum @ queue_sum / self.filled) / pair_count if self.filled else 0.0

    def load(self, pushed: int, world: int, slices: Iterable[dict[str, Tensor]]) -> None:
        """Restores this rank's slots from a queue that was saved by `world` ranks.

        `slices` has each rank's `columns`.
        """
        self.pushed = pushed
        for rank, columns in enumerate(slices):
            is_local, local_indices = self._local_slots(rank + world * torch.arange(len(columns["step"])))
            for name, values in columns.items():
                self.columns[name][local_indices] = values[is_local].to(self._comm.device)
