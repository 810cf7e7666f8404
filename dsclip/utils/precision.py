"""How torch rounds products of fp32 tensors. It has an older and a newer set of switches, and a user may set either."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch

_backends: Any = torch.backends
_OPERATIONS = (
    _backends.cuda.matmul,
    _backends.cudnn.conv,
    _backends.cudnn.rnn,
    _backends.mkldnn.matmul,
    _backends.mkldnn.conv,
)


def allow_tf32(is_allowed: bool) -> None:
    """Allow or forbid TF32 on CUDA, and forbid any rounding on a CPU. Both sets of switches then agree."""
    torch.set_float32_matmul_precision("highest")
    _backends.cuda.matmul.allow_tf32 = _backends.cudnn.allow_tf32 = is_allowed
    # Left as they are, these would follow the one switch for all backends.
    _backends.cudnn.conv.fp32_precision = _backends.cudnn.rnn.fp32_precision = "tf32" if is_allowed else "ieee"
    _backends.mkldnn.conv.fp32_precision = "ieee"


@contextmanager
def precision_restored() -> Iterator[None]:
    """After the block, every switch is as it was before it."""
    for_all = _backends.fp32_precision
    _backends.fp32_precision = "none"  # so that each operation shows its own value, and not one that it inherits
    newer = [operation.fp32_precision for operation in _OPERATIONS]
    # torch refuses to read an older switch that a newer one contradicts. Then it is taken to be at its default.
    matmul, cudnn = "highest", True
    with suppress(RuntimeError):
        matmul = torch.get_float32_matmul_precision()
    with suppress(RuntimeError):
        cudnn = _backends.cudnn.allow_tf32
    _backends.fp32_precision = for_all
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(matmul)
        _backends.cudnn.allow_tf32 = cudnn
        for operation, value in zip(_OPERATIONS, newer, strict=True):
            operation.fp32_precision = value
