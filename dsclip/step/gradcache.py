"""The gradient cache for one tower: embed without a graph, then replay each chunk with one."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from torch import Tensor

from dsclip.step.chunks import Chunks
from dsclip.utils.seeds import derive_seed, seeded


@contextmanager
def unchanged(buffers: Sequence[Tensor]) -> Iterator[None]:
    """Undo what a block does to BatchNorm's statistics."""
    before = [buffer.clone() for buffer in buffers]
    yield
    for buffer, values in zip(buffers, before, strict=True):
        buffer.data.copy_(values)


@dataclass
class TowerPass:
    """One tower's work on one batch. A chunk's random state follows from `seed` and its index."""

    encode: Callable[[Tensor], Tensor]
    chunks: Chunks
    seed: int = 0
    on_chunk: Callable[[int], None] = lambda rows: None
    """Told how many rows have just been through the tower."""
    _graphs: dict[int, Tensor] = field(default_factory=dict)

    def run(self, indices: Sequence[int] | None = None) -> Iterator[tuple[int, Tensor]]:
        """The embeddings of these chunks, by default all, each with its index."""
        indices = range(len(self.chunks.rows)) if indices is None else indices
        for index, inputs in zip(indices, self.chunks.inputs(indices), strict=True):
            with seeded(derive_seed(self.seed, index), inputs.device):
                embeddings = self.encode(inputs)
            self.on_chunk(len(embeddings))
            yield index, embeddings

    def embed(self, keep: int = 0) -> Tensor:
        """All embeddings, detached, in the batch's order. The last `keep` chunks keep their graph."""
        count = len(self.chunks.rows)
        first_kept = max(0, count - keep)
        with torch.no_grad():
            parts = [embeddings for _, embeddings in self.run(range(first_kept))]
        self._graphs = dict(self.run(range(first_kept, count)))
        parts += [embeddings.detach() for embeddings in self._graphs.values()]
        whole = parts[0].new_empty(sum(map(len, parts)), parts[0].shape[1])
        for rows, part in zip(self.chunks.rows, parts, strict=True):
            whole[rows] = part
        return whole

    def kept(self) -> Iterator[tuple[int, Tensor]]:
        """Hand over the kept graphs, one at a time so that each is freed when its backward ends."""
        return ((index, self._graphs.pop(index)) for index in sorted(self._graphs, reverse=True))

    def not_kept(self) -> list[int]:
        return [index for index in range(len(self.chunks.rows)) if index not in self._graphs]


Backward = Callable[[Iterable[tuple[Tensor, Tensor]]], None]


def replay(passes: Sequence[tuple[TowerPass, Tensor]], backward: Backward) -> None:
    """Take each tower's cached gradient backward. Kept graphs go first, which makes room for replays."""
    kept = [(tower, gradient, tower.kept()) for tower, gradient in passes]
    again = [(tower, gradient, tower.run(tower.not_kept())) for tower, gradient in passes]
    for tower, gradient, chunks in kept + again:
        for index, embeddings in chunks:
            backward([(embeddings, gradient[tower.chunks.rows[index]])])
