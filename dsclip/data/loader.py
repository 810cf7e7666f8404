"""Batches on the host. Workers fill the next one while this one trains."""

import itertools
import mmap
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from dsclip.data.readers import EvaluationReader, Piece, TrainingReader
from dsclip.data.workers import Workers, default_workers
from dsclip.utils.console import notice

MAX_PIECE = 256


@dataclass
class Batch:
    """One rank's local batch. Its pixels are overwritten after the next batch has been asked for."""

    pixels: Tensor
    """uint8: pairs x height x width x RGB."""
    tokens: Tensor
    sample_ids: Tensor
    caption_ids: Tensor
    captions: list[str]
    bad: list[dict[str, str]]
    truncated: int


class Loader:
    def __init__(self, reader: TrainingReader | EvaluationReader, rows: int, workers: int | None) -> None:
        self._reader = reader
        worker_count = default_workers() if workers is None else workers
        buffers = 2 if worker_count else 1  # without workers, nothing is loaded ahead
        shape = (buffers, rows, reader.transform.height, reader.transform.width, 3)
        # Anonymous shared memory: workers inherit it, nothing is copied, and /dev/shm's size is no limit.
        self._buffers = np.frombuffer(mmap.mmap(-1, int(np.prod(shape))), np.uint8).reshape(shape)
        self._pinned = False
        reader.dataset.close()  # a database handle must not cross a fork
        self._workers = Workers(self._read, workers)
        self.workers = self._workers.count

    def _read(self, positions: range, buffer: int, row: int) -> Piece:
        return self._reader(positions, self._buffers[buffer, row : row + len(positions)])

    def pin(self) -> None:
        """Let CUDA copy straight out of the buffers. Call it after all workers have been forked."""
        runtime = torch.cuda.cudart()
        self._pinned = int(runtime.cudaHostRegister(self._buffers.ctypes.data, self._buffers.nbytes, 0)) == 0
        if not self._pinned:
            with suppress(RuntimeError):
                torch.ones(1, device="cuda")  # the next kernel launch takes the blame for the failure
            notice("The pixels could not be pinned, so their copies will not overlap with compute.")

    def _start(self, positions: range, buffer: int) -> list[Callable[[], Piece]]:
        size = min(MAX_PIECE, -(-len(positions) // max(1, self.workers)))
        rows = range(0, len(positions), size)
        return [self._workers.start(positions[row : row + size], buffer, row) for row in rows]

    def batches(
        self, local_batches: Iterable[range], on_progress: Callable[[int], None] | None = None
    ) -> Iterator[Batch]:
        """A batch for each range of positions. `on_progress` is told how many pairs of a batch have arrived."""
        buffers = itertools.cycle(range(len(self._buffers)))
        started = (
            (self._buffers[buffer, : len(positions)], self._start(positions, buffer))
            for positions, buffer in zip(local_batches, buffers, strict=False)
        )
        upcoming = next(started, None)
        while upcoming:
            pixels, waits = upcoming
            upcoming = next(started, None)
            pieces = []
            for wait in waits:
                pieces.append(wait())
                if on_progress:
                    on_progress(len(pixels) * len(pieces) // len(waits))
            yield Batch(
                torch.from_numpy(pixels),
                torch.from_numpy(np.concatenate([piece.tokens for piece in pieces])),
                torch.tensor([number for piece in pieces for number in piece.sample_ids], dtype=torch.long),
                torch.tensor([number for piece in pieces for number in piece.caption_ids], dtype=torch.long),
                [caption for piece in pieces for caption in piece.captions],
                [fault for piece in pieces for fault in piece.bad],
                sum(piece.truncated for piece in pieces),
            )

    def close(self) -> None:
        """End the workers, and let go of the files and the pinned memory."""
        self._workers.close()
        self._reader.dataset.close()
        if self._pinned:
            torch.cuda.cudart().cudaHostUnregister(self._buffers.ctypes.data)
            self._pinned = False
