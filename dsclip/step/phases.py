"""Tracks which phase a step is in: for its timing, its trace, and the advice when memory runs out."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from dsclip.errors import first_line
from dsclip.step.out_of_memory import OutOfMemory, SomeRankRanOut, is_out_of_memory


class Phases:
    """Adds up the seconds that are spent in each phase. Use it as `with phases("embed"): ...`."""

    def __init__(self, device: torch.device, synchronize: bool = False) -> None:
        """With `synchronize`, each phase waits for the GPU, so that its time includes its own kernels."""
        self._synchronizes = synchronize and device.type == "cuda"
        self.seconds: defaultdict[str, float] = defaultdict(float)

    @contextmanager
    def __call__(self, name: str) -> Iterator[None]:
        """Times a block under this name. Raises `OutOfMemory` if memory runs out in it."""
        start_time = time.perf_counter()
        try:
            with torch.profiler.record_function(name):
                yield
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            library_message = "" if isinstance(error, torch.OutOfMemoryError) else first_line(error)
            on_all_ranks = isinstance(error, SomeRankRanOut)
            raise OutOfMemory(name, on_all_ranks, library_message) from None
        if self._synchronizes:
            torch.cuda.synchronize()
        self.seconds[name] += time.perf_counter() - start_time
