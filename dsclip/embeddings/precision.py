"""The precision in which a trained model embeds."""

import typing

import torch

from dsclip.config.values import Precision
from dsclip.errors import require

_AUTOCAST_DTYPES = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}


def autocast_dtype(precision: Precision, device: torch.device) -> torch.dtype | None:
    """Returns the dtype to run the towers in under autocast, or None for fp32.

    On a GPU, "auto" takes fp16, which is as fast as bf16, rounds 8 times less, and runs on older GPUs too.
    """
    choices = typing.get_args(Precision)
    require(precision in choices, f"precision must be one of {', '.join(choices)}, not {precision!r}.")
    if precision == "auto":
        return torch.float16 if device.type == "cuda" else None
    return _AUTOCAST_DTYPES[precision]
