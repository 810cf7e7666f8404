"""Brings chunks of pixels to a GPU while it computes. A thread gathers them, and a stream copies them."""

import functools
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

SLOT_COUNT = 2
"""The buffers on the GPU: one is computed on while the other is being filled."""
COPIES_IN_FLIGHT = 2
STAGED_CHUNKS = COPIES_IN_FLIGHT + 2
"""The most chunks in pinned memory: those being copied, the next one, and the one being gathered."""

_gathering_threads: dict[torch.device, ThreadPoolExecutor] = {}


def _gathering_thread(device: torch.device) -> ThreadPoolExecutor:
    """Returns the thread that gathers pixels into pinned memory for this GPU."""
    if device not in _gathering_threads:
        # A thread starts on GPU 0, and pinning would open a context there.
        _gathering_threads[device] = ThreadPoolExecutor(
            max_workers=1, thread_name_prefix="dsclip-staging", initializer=torch.cuda.set_device, initargs=(device,)
        )
    return _gathering_threads[device]


def finish_gathering() -> None:
    """Waits for any chunk that is still being gathered after a pass broke off, so that the loader is free again."""
    while _gathering_threads:
        _, executor = _gathering_threads.popitem()
        executor.shutdown()


@functools.cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def prefetch_to_gpu(chunks: Iterator[Tensor], device: torch.device) -> Iterator[Tensor]:
    """Yields these chunks on the GPU, copying each while the one before it is in use.

    The first must be the largest, and each is valid until the next is asked for.
    """
    return _copied_ahead(_gathered_ahead(chunks, device), device)


def _gathered_ahead(chunks: Iterator[Tensor], device: torch.device) -> Iterator[Tensor]:
    """Gathers each chunk in a thread while the previous one is used, so that the main thread only launches kernels."""
    take_next = functools.partial(next, chunks, None)
    next_chunk_future = _gathering_thread(device).submit(take_next)
    while (chunk := next_chunk_future.result()) is not None:
        next_chunk_future = _gathering_thread(device).submit(take_next)
        yield chunk


def _copied_ahead(chunks: Iterator[Tensor], device: torch.device) -> Iterator[Tensor]:
    """Copies each chunk on a separate stream while the previous one is used. Two slots on the GPU take turns."""
    compute_stream, copy_stream = torch.cuda.current_stream(device), _copy_stream(device)
    slots: list[Tensor] = []
    copy_events: deque[torch.cuda.Event] = deque(maxlen=COPIES_IN_FLIGHT)
    ready_chunk: Tensor | None = None
    try:
        for index, chunk in enumerate(chunks):
            if index < SLOT_COUNT:
                slots.append(torch.empty(chunk.shape, dtype=chunk.dtype, device=device))
            # The host waits only when it is so far ahead that the GPU has work. That bounds the pinned memory.
            if len(copy_events) == copy_events.maxlen and not copy_events[0].query():
                copy_events[0].synchronize()
            slot = slots[index % SLOT_COUNT][: len(chunk)]
            copy_stream.wait_stream(compute_stream)  # until the slot's last reader is done
            with torch.cuda.stream(copy_stream):
                slot.copy_(chunk, non_blocking=True)
            copy_events.append(copy_stream.record_event())
            if ready_chunk is not None:
                yield ready_chunk
            compute_stream.wait_event(copy_events[-1])
            ready_chunk = slot
        if ready_chunk is not None:
            yield ready_chunk
    finally:
        # If a step breaks off, a copy may still be writing to a slot that the allocator is about to hand out.
        compute_stream.wait_stream(copy_stream)
