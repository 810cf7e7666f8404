"""Recognises that the GPU has run out of memory, and lets all ranks learn of it together."""

import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch

from dsclip.dist.comm import Comm
from dsclip.engine.zero.runtime import Engine
from dsclip.errors import UserError

# Only torch's own allocator raises OutOfMemoryError. Other libraries' failures are known by their messages.
_MESSAGE_PATTERN = re.compile(
    r"out of memory"  # the CUDA runtime, the driver, Triton and NCCL
    r"|ALLOC_FAILED|DEVICE_ALLOCATION_FAILED"  # cuBLAS and cuDNN
    r"|unable to find (an engine|a valid cuDNN algorithm)"  # no convolution has room for its workspace
    r"|failed to CUDA [cm]alloc"  # NCCL
    r"|can't allocate memory",  # the CPU's allocator
    re.IGNORECASE,
)
_SMALLER_CHUNKS_ADVICE = (
    'Lower "train_micro_batch_size_per_gpu" in the DeepSpeed JSON or set it to "auto", lower --memory, '
    'or add an "activation_checkpointing" block. With the gradient cache, the batch stays the same.'
)
SMALLER_STATE_ADVICE = (
    'Stop other programs on the GPU, add "offload_optimizer" to "zero_optimization" in the DeepSpeed JSON '
    'as 24gb-large does, or raise its "stage".'
)
_ADVICE_BY_PHASE = {
    "start-up": SMALLER_STATE_ADVICE,
    "update": SMALLER_STATE_ADVICE,
    "saving": SMALLER_STATE_ADVICE,
    "scoring": "Lower --chunk.",
    "embedding": "One image at a time does not fit either. Stop other programs on the GPU.",
    "contrast": f"Lower --queue.size, or leave the loss more room. {_SMALLER_CHUNKS_ADVICE}",
}


def is_out_of_memory(error: BaseException) -> bool:
    """Returns whether this error means that an allocation failed."""
    return isinstance(error, torch.OutOfMemoryError) or bool(_MESSAGE_PATTERN.search(str(error)))


class OutOfMemory(UserError):
    """Memory ran out in the named phase of a step. The message has advice for that phase."""

    def __init__(self, phase: str, on_all_ranks: bool = False, library_message: str = "") -> None:
        """`library_message` is the original error's text, for errors that may also have another cause."""
        self.phase = phase
        self.on_all_ranks = on_all_ranks
        """Whether every rank raises this error at the same point, so that they can retry together."""
        self.changed_nothing = phase != "saving"
        """Whether the state is still that of the last whole step."""
        detail = f" ({library_message})" if library_message else ""
        self.headline = f"The GPU ran out of memory in the {phase} phase{detail}."
        advice = _ADVICE_BY_PHASE.get(phase, _SMALLER_CHUNKS_ADVICE)
        super().__init__(f"{self.headline}\n{advice}\n`dsclip plan` finds settings that fit.")


class SomeRankRanOut(torch.OutOfMemoryError):
    """Raised on every rank when memory ran out on any of them."""


@contextmanager
def sync_out_of_memory(comm: Comm) -> Iterator[None]:
    """Raises `SomeRankRanOut` on every rank if memory runs out on any rank within the block.

    The block must contain no collective, in which the other ranks would wait for the one that failed.
    """
    if comm.world == 1:
        yield
        return
    has_failed = False
    try:
        yield
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        has_failed = True
    (failed_rank_count,) = comm.sum_counts([has_failed])
    if failed_rank_count:
        raise SomeRankRanOut


def sync_after_forward(engine: Engine, comm: Comm) -> AbstractContextManager[None]:
    """Returns a context for forward passes, in which all ranks run out of memory if one does.

    Under ZeRO 3 that is impossible, since a forward pass contains collectives, and the context does nothing.
    """
    return sync_out_of_memory(comm) if engine.settings.stage < 3 else nullcontext()
