"""The EMA (momentum) encoders: an exponential moving average of the trained weights, in fp32.

It is partitioned as the optimizer's state is, and lies where that lies. There is no second model: the
towers compute with the average while they make keys. What is locked has no average.
"""

from contextlib import AbstractContextManager

import torch

from dsclip.config import QueueConfig
from dsclip.engine.masters import MasterWeights
from dsclip.utils.state import StateDict, Stored

# Elements that cross to the host at a time, which bounds the temporary copy.
_PIECE = 2**24


class EmaEncoders:
    def __init__(self, masters: MasterWeights, config: QueueConfig) -> None:
        self._masters, self._momentum = masters, config.momentum
        place = "cpu" if config.momentum_on_host else None
        self.weights = [weights.to(place or weights.device, copy=True) for weights in masters.weights]

    def in_towers(self) -> AbstractContextManager[None]:
        """Within the block, the towers compute with the average. Every rank must enter it."""
        return self._masters.computing_with(self.weights)

    @torch.no_grad()
    def follow(self, updates: int) -> None:
        """Move the average towards the trained weights, after so many updates."""
        # A running mean at first, so that the untrained weights fade quickly.
        pull = max(1 - self._momentum, 1 / (updates + 1))
        for average, weights in zip(self.weights, self._masters.weights, strict=True):
            for old, new in zip(average.view(-1).split(_PIECE), weights.view(-1).split(_PIECE), strict=True):
                old.lerp_(new.to(old.device), pull)

    def state_dict(self) -> StateDict:
        """This rank's part of the average."""
        return StateDict({"momentum": self._masters.pieces(self.weights)})

    def load_state_dict(self, stored: Stored) -> None:
        """Load the average. After a run with a momentum of 0, it starts at the trained weights."""
        kind = "momentum" if stored.has("momentum") else "weights"
        self._masters.fill(self.weights, stored.reader(kind))
