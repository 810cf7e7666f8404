"""Names the phase that a step is in: for its timing, its trace, and advice when memory runs out."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from dsclip.errors import UserError

_SMALLER_CHUNKS = (
    'Lower "train_micro_batch_size_per_gpu" in the DeepSpeed JSON or set it to "auto", lower --memory, '
    'or add an "activation_checkpointing" block. With the gradient cache, the batch stays the same.'
)
_LESS_STATE = (
    'Add "offload_optimizer" to "zero_optimization" in the DeepSpeed JSON, as 24gb-large does, or raise its "stage".'
)
_ADVICE = {
    "start-up": _LESS_STATE,
    "update": _LESS_STATE,
    "scoring": "Lower --chunk.",
    "contrast": f"Lower --queue.size, or leave the loss more room. {_SMALLER_CHUNKS}",
}


class Phases:
    def __init__(self, device: torch.device, exact: bool = False) -> None:
        """With `exact`, each phase waits for the device, so that it is charged for its own kernels."""
        self._waits = exact and device.type == "cuda"
        self.seconds: defaultdict[str, float] = defaultdict(float)

    @contextmanager
    def __call__(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        try:
            with torch.profiler.record_function(name):
                yield
        except RuntimeError as error:
            if not isinstance(error, torch.OutOfMemoryError) and "can't allocate memory" not in str(error):
                raise
            raise UserError(
                f"The device ran out of memory in the {name} phase.\n{_ADVICE.get(name, _SMALLER_CHUNKS)}\n"
                "`dsclip plan` finds settings that fit."
            ) from None
        if self._waits:
            torch.cuda.synchronize()
        self.seconds[name] += time.perf_counter() - start
