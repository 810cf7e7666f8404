"""The EMA (momentum) encoders: an exponential moving average of the trained weights, in fp32.

The average is partitioned like the optimizer's state, and is kept on the same device. There is no second model: the
average is swapped into the towers while they make keys. A key is an embedding for the queue of negatives, so only a
trained tower whose embeddings are queued has an average.
"""

from collections.abc import Collection
from contextlib import AbstractContextManager

import torch

from dsclip.config import QueueConfig
from dsclip.engine.zero.masters import MasterWeights
from dsclip.utils.state import StateDict, StoredCheckpoint

# This many elements go to the host at a time, which bounds the size of the temporary copy.
_ELEMENTS_PER_COPY = 2**24


class EmaEncoders:
    """Keeps the moving average of some of the engine's flat fp32 weight buffers."""

    def __init__(self, masters: MasterWeights, names: Collection[str], config: QueueConfig) -> None:
        """`names` are the parameters to average. They must share no optimizer group with the others."""
        self._masters, self._momentum, self.names = masters, config.momentum, names
        device = "cpu" if config.momentum_on_host else None
        averaged_buffer_indices = {fragment.vector_index for fragment in masters.fragments if fragment.name in names}
        self._averages = [
            weights.to(device or weights.device, copy=True) if index in averaged_buffer_indices else None
            for index, weights in enumerate(masters.weights)
        ]
        """For each of the engine's flat buffers, its average, or None if it is not averaged."""
        self.weights = [
            weights if average is None else average
            for weights, average in zip(masters.weights, self._averages, strict=True)
        ]
        """The flat buffers of a whole model: the average where there is one, and elsewhere the trained weights."""

    def swapped_into_towers(self) -> AbstractContextManager[None]:
        """Returns a context in which the towers compute with the average. Every rank must enter it."""
        return self._masters.swapped_into_towers(self.weights)

    @torch.no_grad()
    def update(self, update_count: int) -> None:
        """Moves the average towards the trained weights. `update_count` is the number of optimizer updates so far."""
        # It is a plain running mean at first, so that the untrained weights fade quickly.
        update_weight = max(1 - self._momentum, 1 / (update_count + 1))
        for average, weights in zip(self._averages, self._masters.weights, strict=True):
            if average is not None:
                average_pieces = average.view(-1).split(_ELEMENTS_PER_COPY)
                weights_pieces = weights.view(-1).split(_ELEMENTS_PER_COPY)
                for average_piece, weights_piece in zip(average_pieces, weights_pieces, strict=True):
                    average_piece.lerp_(weights_piece.to(average_piece.device), update_weight)

    def state_dict(self) -> StateDict:
        """Returns this rank's part of the average."""
        return StateDict({"momentum": self._masters.pieces(self._averages)})

    def load_state_dict(self, stored: StoredCheckpoint) -> None:
        """Loads the average. If the saved run had a momentum of 0, the average starts at the trained weights."""
        kind = "momentum" if stored.has("momentum") else "weights"
        self._masters.fill(self._averages, stored.reader(kind))
