"""Controls whether torch rounds fp32 matrix products and convolutions, as TF32 does.

torch has an older set of switches (`allow_tf32`, `set_float32_matmul_precision`) and a newer one
(`fp32_precision`), and a user may have set either.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch

_backends: Any = torch.backends
_OPERATION_SWITCHES = (
    _backends.cuda.matmul,
    _backends.cudnn.conv,
    _backends.cudnn.rnn,
    _backends.mkldnn.matmul,
    _backends.mkldnn.conv,
)


def allow_tf32(is_allowed: bool) -> None:
    """Allows or forbids TF32 on CUDA, and forbids any rounding on a CPU. It sets both sets of switches alike."""
    torch.set_float32_matmul_precision("highest")
    _backends.cuda.matmul.allow_tf32 = _backends.cudnn.allow_tf32 = is_allowed
    # Unless they are set, these inherit `torch.backends.fp32_precision`.
    _backends.cudnn.conv.fp32_precision = _backends.cudnn.rnn.fp32_precision = "tf32" if is_allowed else "ieee"
    _backends.mkldnn.conv.fp32_precision = "ieee"


@contextmanager
def precision_restored() -> Iterator[None]:
    """Restores all of these switches after the block."""
    global_precision = _backends.fp32_precision
    _backends.fp32_precision = "none"  # so that each operation shows its own value, and not one that it inherits
    operation_precisions = [switch.fp32_precision for switch in _OPERATION_SWITCHES]
    # torch refuses to read an older switch that a newer one contradicts. Then it is taken to be at its default.
    matmul_precision, cudnn_allows_tf32 = "highest", True
    with suppress(RuntimeError):
        matmul_precision = torch.get_float32_matmul_precision()
    with suppress(RuntimeError):
        cudnn_allows_tf32 = _backends.cudnn.allow_tf32
    _backends.fp32_precision = global_precision
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(matmul_precision)
        _backends.cudnn.allow_tf32 = cudnn_allows_tf32
        for switch, value in zip(_OPERATION_SWITCHES, operation_precisions, strict=True):
            switch.fp32_precision = value
