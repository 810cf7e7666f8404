"""Seeds. Each derives from the run's seed and from where it is used, so no random state needs saving."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def digest(data: bytes) -> int:
    """Returns a 64-bit hash of `data`, signed so that an int64 tensor can hold it."""
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest(), signed=True)


def derive_seed(*context: object) -> int:
    """Returns a non-negative 63-bit seed from the `repr` of the arguments, such as the run's seed, step and rank."""
    unsigned = digest(repr(context).encode()) % 2**64
    return unsigned >> 1


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seeds torch's generators on the host and on `device` for the block, and restores their states after it."""
    generators = [torch.default_generator]
    if device.type == "cuda":
        generators.append(torch.cuda.default_generators[device.index])
    states = [generator.get_state() for generator in generators]
    for generator in generators:
        generator.manual_seed(seed)
    try:
        yield
    finally:
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)


@contextmanager
def seeded_host_generators(seed: int) -> Iterator[None]:
    """Seeds Python's, numpy's and torch's host generators for the block, since a user's code may draw from any."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    random.seed(seed)
    np.random.seed(seed % 2**32)  # numpy takes only 32 bits
    try:
        with seeded(seed, torch.device("cpu")):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
