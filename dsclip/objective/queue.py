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
        self.pushed_count = 0
        """How many entries have ever been added."""
        local_slot_count, device = len(range(comm.rank, size, comm.world)), comm.device
        self.columns = {side: torch.zeros(local_slot_count, width, device=device) for side in sides}
        """This rank's entries as a table: each column is a tensor with one row for each local slot."""
        # Checkpoints store these names: an entry's image id, its caption id, and the step that added it.
        for name in ("sample", "caption", "step"):
            self.columns[name] = torch.zeros(local_slot_count, dtype=torch.long, device=device)

    @property
    def entry_count(self) -> int:
        """How many slots hold an entry, over all ranks."""
        return min(self.pushed_count, self.size)

    def _local_entry_count(self) -> int:
        return len(range(self._comm.rank, self.entry_count, self._comm.world))

    def _local_slots(self, slots: Tensor) -> tuple[Tensor, Tensor]:
        """Returns a mask of the `slots` that this rank holds, and their indices in this rank's columns."""
        is_local = slots % self._comm.world == self._comm.rank
        return is_local, slots[is_local] // self._comm.world

    def push(self, keys: Keys, relevant: Tensor | None, step: int) -> None:
        """Adds all ranks' keys in the batch's order, without those that `relevant` marks false."""
        global_batch = len(keys) * self._comm.world
        rows = torch.arange(global_batch, device=self._comm.device)
        rows = rows if relevant is None else rows[self._comm.gather(relevant)]
        self.pushed_count += len(rows)
        rows = rows[-self.size :]  # Of a batch that is larger than the queue, only the end stays.
        slots = torch.arange(self.pushed_count - len(rows), self.pushed_count, device=rows.device) % self.size
        is_local, local_indices = self._local_slots(slots)
        new_columns = keys.embeddings | {"sample": keys.image_ids, "caption": keys.caption_ids}
        for name, values in new_columns.items():
            self.columns[name][local_indices] = self._comm.gather(values)[rows[is_local]]
        self.columns["step"][local_indices] = step

    def negatives(self, sample_size: int | None = None, seed: int = 0) -> Keys:
        """Returns the keys that this rank holds, or its part of a random sample of the whole queue."""
        embeddings = {side: self.columns[side] for side in self.sides}
        local_keys = Keys(embeddings, image_ids=self.columns["sample"], caption_ids=self.columns["caption"])
        if sample_size is None or sample_size >= self.entry_count:
            return local_keys[: self._local_entry_count()]
        slots = torch.randperm(self.entry_count, generator=torch.Generator().manual_seed(seed))[:sample_size]
        _, local_indices = self._local_slots(slots)
        return local_keys[local_indices.to(self._comm.device)]

    def mean_age(self, step: int) -> float:
        """Returns the mean age of the entries, in steps. Every rank must call it."""
        age_sum = (step - self.columns["step"][: self._local_entry_count()]).sum()
        return int(self._comm.sum_(age_sum)) / max(1, self.entry_count)

    def drift(self, images: Tensor, texts: Tensor) -> float:
        """Returns how much more similar these images are to their batch's other captions than to the queued ones.

        Both are random captions, so the result is near 0 unless the keys reveal their age. Every rank must call it.
        """
        sums = [images.sum(0), texts.sum(0), self.negatives().embeddings["text"].sum(0)]
        image_sum, text_sum, queue_sum = self._comm.sum_(torch.stack(sums))
        pair_count = len(images) * self._comm.world
        positives_sum = self._comm.sum_((images * texts).sum())
        if not self.entry_count:
            return 0.0
        # Each of these two is a sum over the images, of an image's mean cosine with those captions.
        batch_similarity = (image_sum @ text_sum - positives_sum) / max(1, pair_count - 1)
        queue_similarity = image_sum @ queue_sum / self.entry_count
        return float(batch_similarity - queue_similarity) / pair_count

    def load(self, pushed_count: int, world: int, columns_by_rank: Iterable[dict[str, Tensor]]) -> None:
        """Restores this rank's slots from a queue that was saved by `world` ranks."""
        self.pushed_count = pushed_count
        for rank, columns in enumerate(columns_by_rank):
            saved_slots = rank + world * torch.arange(len(columns["step"]))
            is_local, local_indices = self._local_slots(saved_slots)
            for name, values in columns.items():
                self.columns[name][local_indices] = values[is_local].to(self._comm.device)
