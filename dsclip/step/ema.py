"""The EMA encoders: an fp32 moving average of the trained weights.

It is cut up as the optimizer's state is, and lies where that lies. There is no second model: the
towers compute with the average while they make keys. What is locked has no average.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from dsclip.config import QueueConfig
from dsclip.engine.masters import MasterWeights

# Elements that cross to the host at a time, which bounds the temporary copy.
_PIECE = 2**24


class EmaEncoders:
    def __init__(self, masters: MasterWeights, config: QueueConfig) -> None:
        self._masters, self._momentum = masters, config.momentum
        place = "cpu" if config.momentum_on_host else None
        self.weights = [weights.to(place or weights.device, copy=True) for weights in masters.weights]

    @contextmanager
    def in_towers(self) -> Iterator[None]:
        self._masters.compute_with(self.weights)
        yield
        self._masters.compute_with(self._masters.weights)

    @torch.no_grad()
    def follow(self, updates: int) -> None:
        # A running mean at first, so that the untrained weights fade quickly.
        pull = max(1 - self._momentum, 1 / (updates + 1))
        for average, weights in zip(self.weights, self._masters.weights, strict=True):
            for old, new in zip(average.view(-1).split(_PIECE), weights.view(-1).split(_PIECE), strict=True):
                old.lerp_(new.to(old.device), pull)
