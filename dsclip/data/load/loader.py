"""Loads batches into one shared buffer on the host. As a step frees a batch's blocks, workers refill them.

A piece is a run of a batch's samples that one worker reads, and a block is the buffer's room for one piece's pixels.
A position is a sample's place in the order in which the samples are read.
"""

import math
import mmap
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from dsclip.data.load.batch import Batch, Pixels
from dsclip.data.load.buffer import BufferPlan
from dsclip.data.load.readers import EvaluationReader, FirstRead, Piece, TrainingReader
from dsclip.data.workers import Workers, worker_count

PendingPiece = Callable[[], Piece]
"""A function that waits for a worker to finish reading a piece, and returns the piece."""


class Loader:
    """Runs a reader in worker processes, and puts the pieces that they read together into batches."""

    def __init__(
        self,
        reader: TrainingReader | EvaluationReader,
        rows: int,
        workers: int | None,
        buffer: BufferPlan | None = None,
    ) -> None:
        """`rows` is the size of the local batch. Without a `buffer` plan, the loader holds this batch and the next."""
        self._reader = reader
        self.buffer = buffer or BufferPlan.for_whole_batches(rows, worker_count(workers))
        block_bytes = self.buffer.piece_size * reader.transform.height * reader.transform.width * 3
        # Anonymous shared memory: workers inherit it, nothing is copied, and /dev/shm's size is no limit.
        memory = mmap.mmap(-1, self.buffer.block_count * block_bytes)
        self._blocks = np.frombuffer(memory, np.uint8).reshape(self.buffer.block_count, block_bytes)
        self._last_write_to_block: dict[int, PendingPiece] = {}
        self.seconds_waited = 0.0
        """The time spent waiting for images to be decoded again, since the last batch was asked for."""
        if self.buffer.kept_pieces < self.buffer.piece_count:
            reader.dataset.max_open_windows = 2  # this batch's window is read again while the next batch's is read
        reader.dataset.close()  # a database handle must not cross a fork
        self._workers = Workers(self._read_piece, workers)
        self.workers = self._workers.count

    def block(self, index: int, positions: range) -> np.ndarray:
        """Returns a view of one block as an array of images, of the size that the images at `positions` have."""
        transform = self._reader.transform_at(positions.start)
        shape = (self.buffer.piece_size, transform.height, transform.width, 3)
        return self._blocks[index, : math.prod(shape)].reshape(shape)

    def _read_piece(self, positions: range, block_index: int | None, first_read: FirstRead | None) -> Piece:
        """Runs in a worker, and does the task that `start_reading` describes."""
        pixels = None if block_index is None else self.block(block_index, positions)[: len(positions)]
        if first_read is None:
            return self._reader(positions, pixels)
        assert isinstance(self._reader, TrainingReader) and pixels is not None
        self._reader.decode_again(positions, pixels, first_read)
        return Piece()

    def start_reading(
        self, positions: range, block_index: int | None, first_read: FirstRead | None = None
    ) -> PendingPiece:
        """Has a worker read the samples at these positions, and write their pixels to a block if one is given.

        With `first_read`, the samples have been read before, and only their images are decoded again.
        """
        if block_index in self._last_write_to_block:
            wait_for_earlier_write = self._last_write_to_block[block_index]
            wait_for_earlier_write()  # a pass that broke off may have left a worker writing there
        pending = self._workers.start(positions, block_index, first_read)
        if block_index is not None and self.workers:
            self._last_write_to_block[block_index] = pending
        return pending

    def batches(
        self, local_batches: Iterable[range], on_progress: Callable[[int], None] | None = None
    ) -> Iterator[Batch]:
        """Yields a batch for each range of positions. `on_progress` gets how many of a batch's pairs have arrived."""
        free_blocks = deque(range(self.buffer.streamed_pieces, self.buffer.block_count))
        upcoming = (_BufferedPixels(self, positions, free_blocks) for positions in local_batches)
        current = next(upcoming, None)
        while current is not None:
            self.seconds_waited = 0.0
            current.load_up_to(len(current.piece_positions))
            current.next_batch = next(upcoming, None)
            current.free_up_to(0)  # frees nothing, but starts to preload the next batch
            yield current.wait_for_batch(on_progress)
            current.free_up_to(len(current.piece_positions))
            current = current.next_batch

    def close(self) -> None:
        """Ends the workers, and closes the data set's files."""
        self._workers.close()
        self._reader.dataset.close()


class _BufferedPixels(Pixels):
    """One batch's images in the loader's buffer. A piece that has no block is decoded again when it is asked for."""

    def __init__(self, loader: Loader, positions: range, free_blocks: deque[int]) -> None:
        self._loader, self._buffer = loader, loader.buffer
        self._positions, self._free_blocks = positions, free_blocks
        _, height, width, _ = loader.block(0, positions).shape
        self.image_size = height, width
        piece_size = self._buffer.piece_size
        self.piece_positions = [positions[row : row + piece_size] for row in range(0, len(positions), piece_size)]
        """The positions in each piece."""
        self.next_batch: _BufferedPixels | None = None
        self._block_of_piece: dict[int, int] = {}
        self._pending_pieces: list[PendingPiece] = []
        self._started_count = self._freed_count = 0
        self._first_reads: list[FirstRead] = []

    def __len__(self) -> int:
        return len(self._positions)

    def load_up_to(self, count: int) -> None:
        """Starts to load the first `count` pieces, as far as there are free blocks for them."""
        for index in range(self._started_count, min(count, len(self.piece_positions))):
            if self._buffer.keeps(index):
                if not self._free_blocks:
                    return
                self._block_of_piece[index] = self._free_blocks.popleft()
            block_index = self._block_of_piece.get(index)
            self._pending_pieces.append(self._loader.start_reading(self.piece_positions[index], block_index))
            self._started_count += 1

    def free_up_to(self, count: int) -> None:
        """Frees the blocks of the first `count` pieces, and lets the next batch load as many more pieces."""
        for index in range(self._freed_count, count):
            if index in self._block_of_piece:
                self._free_blocks.append(self._block_of_piece.pop(index))
        self._freed_count = max(self._freed_count, count)
        # Pieces that need no block keep this pace too, or they would queue before those that the step waits for.
        if self.next_batch is not None:
            self.next_batch.load_up_to(self._freed_count + self._buffer.preloaded_pieces)

    def wait_for_batch(self, on_progress: Callable[[int], None] | None) -> Batch:
        """Waits until all the pieces have been read, and returns them as a batch."""
        pending_pieces, self._pending_pieces = self._pending_pieces, []
        pieces = []
        for wait_for_piece in pending_pieces:
            pieces.append(wait_for_piece())
            if on_progress:
                on_progress(len(self) * len(pieces) // len(pending_pieces))
        self._first_reads = [FirstRead(piece.sample_ids, piece.checksums) for piece in pieces]
        return Batch.of(self, pieces)

    def chunks(self, row_slices: Sequence[slice], is_last_use: bool = False, pinned: bool = False) -> Iterator[Tensor]:
        piece_size = self._buffer.piece_size
        pieces_of_slices = [range(rows.start // piece_size, math.ceil(rows.stop / piece_size)) for rows in row_slices]
        all_needed_pieces = sorted(set().union(*pieces_of_slices))
        blocks = self._blocks_in_order(all_needed_pieces)
        piece_index, block = -1, self._loader.block(0, self._positions)  # placeholders, until the first piece arrives
        for rows, needed_pieces in zip(row_slices, pieces_of_slices, strict=True):
            # torch reuses pinned memory only when the GPU has read it, so the block itself is free at once.
            chunk = torch.empty(rows.stop - rows.start, *self.image_size, 3, dtype=torch.uint8, pin_memory=pinned)
            images = chunk.numpy()  # numpy copies on the calling thread, where torch would wake its thread pool
            for needed_piece in needed_pieces:
                if needed_piece != piece_index:  # two slices may share a piece
                    piece_index, block = next(blocks)
                piece_start = piece_index * piece_size
                # The batch's rows that are both in this slice and in this piece.
                start, stop = max(rows.start, piece_start), min(rows.stop, piece_start + piece_size)
                images[start - rows.start : stop - rows.start] = block[start - piece_start : stop - piece_start]
            if is_last_use:
                self.free_up_to(rows.stop // piece_size)
            yield chunk

    def _blocks_in_order(self, indices: list[int]) -> Iterator[tuple[int, np.ndarray]]:
        """Yields the index and the pixels of each of these pieces. The pixels are valid until the next is asked for.

        Pieces that have no block are decoded again ahead of their turn, into the blocks that are set aside for that.
        """
        loader = self._loader
        to_decode = deque(index for index in indices if index not in self._block_of_piece)
        spare_blocks = deque(range(self._buffer.streamed_pieces))
        decoding: deque[tuple[int, PendingPiece]] = deque()
        for index in indices:
            while to_decode and spare_blocks:
                upcoming, block_index = to_decode.popleft(), spare_blocks.popleft()
                pending = loader.start_reading(self.piece_positions[upcoming], block_index, self._first_reads[upcoming])
                decoding.append((block_index, pending))
            if index in self._block_of_piece:
                yield index, loader.block(self._block_of_piece[index], self._positions)
                continue
            block_index, wait_for_piece = decoding.popleft()
            started = time.perf_counter()
            wait_for_piece()
            loader.seconds_waited += time.perf_counter() - started
            yield index, loader.block(block_index, self._positions)
            spare_blocks.append(block_index)
