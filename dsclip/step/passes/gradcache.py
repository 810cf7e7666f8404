"""The gradient cache for one tower: embed without a graph, then replay each chunk with one.

To replay a chunk is to encode it again, with the same random state, and take its embeddings' gradient backward.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from dsclip.step.passes.chunks import Chunks
from dsclip.utils.seeds import derive_seed, seeded


@contextmanager
def restoring_buffers(buffers: Sequence[Tensor]) -> Iterator[None]:
    """Restores these buffers, such as BatchNorm's statistics, when the block ends, even if it fails."""
    saved_values = [buffer.clone() for buffer in buffers]
    try:
        yield
    finally:
        for buffer, values in zip(buffers, saved_values, strict=True):
            buffer.data.copy_(values)


def _row_count(rows: Tensor | slice) -> int:
    return rows.stop - rows.start if isinstance(rows, slice) else len(rows)


@dataclass
class TowerPass:
    """One tower's work on one local batch. A chunk's random state follows from `seed` and the chunk's index."""

    encode: Callable[[Any], Tensor]
    chunks: Chunks
    seed: int = 0
    on_chunk: Callable[[int], None] = lambda rows: None
    """Is called with the number of pairs that have just gone through the tower."""
    make_embed_context: Callable[[], AbstractContextManager[None]] = nullcontext
    """Makes the context in which `embed` runs."""
    max_chunks: int | None = None
    """If set, only this many chunks run, as in a dry run. The other rows' embeddings are zeros."""
    trains: bool = True
    """Whether the tower takes a gradient. If not, there is no replay, and `embed` can release the inputs."""
    graphs_to_keep: int = 0
    """How many chunks' graphs the step's memory allows the first pass to keep."""
    input_of_pair: Tensor | None = None
    """If equal inputs are encoded only once: for each pair of the batch, its row among the chunks' inputs."""
    _kept_graphs: dict[int, Tensor] = field(default_factory=dict)
    """The embeddings whose graphs `embed` has kept, by their chunk's index."""

    @property
    def _chunk_indices(self) -> range:
        return range(len(self.chunks.rows_by_chunk))[: self.max_chunks]

    @property
    def _input_count(self) -> int:
        return sum(map(_row_count, self.chunks.rows_by_chunk))

    def run(self, indices: Sequence[int] | None = None, is_last_use: bool = True) -> Iterator[tuple[int, Tensor]]:
        """Encodes these chunks, by default all of them, and yields each one's index and embeddings.

        `is_last_use` says that the inputs will not be needed again, so that their memory can be reused.
        """
        indices = self._chunk_indices if indices is None else indices
        pairs_per_input = 1.0 if self.input_of_pair is None else len(self.input_of_pair) / self._input_count
        for index, inputs in zip(indices, self.chunks.inputs(indices, is_last_use), strict=True):
            with seeded(derive_seed(self.seed, index), inputs.device):
                embeddings = self.encode(inputs)
            self.on_chunk(round(len(embeddings) * pairs_per_input))
            yield index, embeddings

    def embed(self, kept_graph_count: int = 0) -> Tensor:
        """Returns all embeddings, detached and in the batch's order.

        The last `kept_graph_count` chunks keep their graph.
        """
        first_with_graph = max(0, len(self._chunk_indices) - kept_graph_count)
        with self.make_embed_context():
            with torch.no_grad():
                chunk_embeddings = dict(self.run(self._chunk_indices[:first_with_graph], is_last_use=not self.trains))
            self._kept_graphs = dict(self.run(self._chunk_indices[first_with_graph:], is_last_use=False))
            chunk_embeddings |= self._kept_graphs
            first_chunk = chunk_embeddings[0]
            all_embeddings = first_chunk.new_zeros(self._input_count, first_chunk.shape[1])
            for index, embeddings in chunk_embeddings.items():
                all_embeddings[self.chunks.rows_by_chunk[index]] = embeddings.detach()
            return all_embeddings if self.input_of_pair is None else all_embeddings[self.input_of_pair]

    def sum_duplicate_gradients(self, gradient: Tensor) -> Tensor:
        """Turns a gradient with a row for each pair into one with a row for each encoded input."""
        if self.input_of_pair is None:
            return gradient
        # This adds up the copies' rows in a fixed order, which index_add does not on a GPU.
        # The last two arguments say that no row is padding, and that the sums are not scaled by frequency.
        return torch.ops.aten.embedding_dense_backward(gradient, self.input_of_pair, self._input_count, -1, False)

    def take_kept_graphs(self) -> Iterator[tuple[int, Tensor]]:
        """Yields the index and the embeddings of each chunk whose graph `embed` kept.

        The pass lets go of each graph as it yields it, so that the graph is freed when its backward pass ends.
        """
        return ((index, self._kept_graphs.pop(index)) for index in sorted(self._kept_graphs, reverse=True))

    def chunks_to_replay(self) -> list[int]:
        """Returns the indices of the chunks that have no kept graph."""
        return [index for index in self._chunk_indices if index not in self._kept_graphs]


Backward = Callable[[Iterable[tuple[Tensor, Tensor]]], None]
"""Takes (embeddings, gradient) pairs backward."""


def replay(passes: Sequence[tuple[TowerPass, Tensor]], backward: Backward) -> None:
    """Takes each tower's cached gradient backward. The kept graphs go first, which frees memory for the replays."""
    passes = [(tower_pass, tower_pass.sum_duplicate_gradients(gradient)) for tower_pass, gradient in passes]
    kept_graphs = [(tower_pass, gradient, tower_pass.take_kept_graphs()) for tower_pass, gradient in passes]
    replays = [(tower_pass, gradient, tower_pass.run(tower_pass.chunks_to_replay())) for tower_pass, gradient in passes]
    for tower_pass, gradient, chunks in kept_graphs + replays:
        for index, embeddings in chunks:
            rows = tower_pass.chunks.rows_by_chunk[index]
            backward([(embeddings, gradient[rows])])
