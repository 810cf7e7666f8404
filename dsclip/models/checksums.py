"""Checksums of weights that are the same on every machine."""

import zlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

Computed = dict[str, tuple[int, Any]]
"""By name, each tensor that loading computed: its checksum, and what stands for the tensors that it was made from.

Resizing and merging may round otherwise on another machine, and the files that were read do not.
"""


def checksum(tensor: Tensor) -> int:
    """The CRC-32 of a tensor's bytes. A contiguous tensor on the host is not copied."""
    return zlib.crc32(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)


def resized(before: Mapping[str, Tensor], after: Mapping[str, Tensor]) -> Computed:
    """The entries for the tensors whose shapes have changed."""
    changed = [name for name in after if name in before and after[name].shape != before[name].shape]
    return {name: (checksum(after[name]), checksum(before[name])) for name in changed}


def as_read(weights: Mapping[str, Tensor], computed: Computed) -> dict[str, Any]:
    """Each tensor's checksum. One that is still as loading computed it gets that of what it was made from."""
    checksums: dict[str, Any] = {name: checksum(tensor) for name, tensor in weights.items()}
    for name, (result, source) in computed.items():
        if checksums.get(name) == result:
            checksums[name] = source
    return checksums
