"""Checksums of weights that are the same on every machine."""

import zlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

DerivedChecksums = dict[str, tuple[int, Any]]
"""For each tensor that loading resized or merged, by name: (its checksum, what identifies its source).

The source is identified by its checksums or, failing that, by its shape. Resizing and merging may round differently on
another machine, whereas the files that were read are the same everywhere.
"""


def checksum(tensor: Tensor) -> int:
    """Returns the CRC-32 of a tensor's bytes. A contiguous tensor on the host is not copied."""
    flat = tensor.detach().cpu().contiguous().view(-1)
    return zlib.crc32(flat.view(torch.uint8).numpy().data)


def resized_tensors(before: Mapping[str, Tensor], after: Mapping[str, Tensor]) -> DerivedChecksums:
    """Returns an entry for each tensor whose shape differs between two state dicts, before and after resizing."""
    resized_names = [name for name in after if name in before and after[name].shape != before[name].shape]
    return {name: (checksum(after[name]), checksum(before[name])) for name in resized_names}


def checksums_as_read(weights: Mapping[str, Tensor], derived_checksums: DerivedChecksums) -> dict[str, Any]:
    """Returns each tensor's checksum as it was read, before loading resized or merged it.

    A derived tensor that has changed since loading, as in training, keeps its present checksum.
    """
    checksums: dict[str, Any] = {name: checksum(tensor) for name, tensor in weights.items()}
    for name, (checksum_when_derived, source) in derived_checksums.items():
        if checksums.get(name) == checksum_when_derived:
            checksums[name] = source
    return checksums
