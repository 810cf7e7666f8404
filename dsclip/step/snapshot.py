"""Collects what a checkpoint holds: the state dicts of the model, the optimizer and the terms of the loss.

The masters are the engine's fp32 copy of the trained weights, of which each rank may hold only some slices. So tensors
are saved in flat pieces, each under the tensor's name and the offset at which the piece starts.
"""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from dsclip.engine.zero.optimizer_state import OptimizerState
from dsclip.models.model import Model
from dsclip.step.step import Step
from dsclip.step.terms.term import Term
from dsclip.utils.state import StateDict, StoredCheckpoint


class Snapshot:
    """Reads and restores the state of a step, for checkpoints and for saved models."""

    def __init__(self, step: Step, model: Model, untrained_tensors: dict[str, Tensor]) -> None:
        """`untrained_tensors` is the part of the model's state dict that the engine does not train, in fp32."""
        self.masters, self._comm, self._untrained_tensors = step.engine.masters, step.comm, untrained_tensors
        # The allocator keeps a pool of memory for each stream, so all saves share one.
        self._stream = torch.cuda.Stream(step.comm.device) if step.comm.device.type == "cuda" else None
        self._components: list[OptimizerState | Term] = [
            OptimizerState(step.engine, step.temperature.parameters()),
            *step.terms,
        ]
        buffer_names = {id(buffer): name for name, buffer in model.buffers().items()}
        statistics = zip(step.statistics.buffers, step.statistics.committed_values, strict=True)
        # BatchNorm's statistics and the temperature change during training, although the engine does not train them.
        self._changing_tensors = {buffer_names[id(buffer)]: committed_values for buffer, committed_values in statistics}
        self._changing_tensors |= step.temperature.parameters()
        constant_names = [name for name in untrained_tensors if name not in self._changing_tensors]
        self._frozen_names = constant_names if model.is_mostly_frozen else []
        """The tensors that checkpoints leave out, because checkpoints/start/ has them."""

    def _tensors_outside_engine(self) -> dict[str, Tensor]:
        """Returns the current value of each tensor of the model that the engine does not train."""
        return {
            name: self._changing_tensors.get(name, initial_value).detach().view(initial_value.shape)
            for name, initial_value in self._untrained_tensors.items()
        }

    def model_weights(self) -> dict[str, Tensor]:
        """Returns the model's whole state dict in fp32, on the first rank. Every rank must call it."""
        trained_weights = self.masters.gather(self.masters.weights)
        return trained_weights | {name: tensor.cpu() for name, tensor in self._tensors_outside_engine().items()}

    def copying(self) -> AbstractContextManager[Any]:
        """Returns a context in which copies to the host use their own CUDA stream.

        On the default stream they could be queued behind a collective of the next step.
        """
        if self._stream is None:
            return nullcontext()
        torch.cuda.set_device(self._comm.device)  # a thread starts on GPU 0, and would open a context there
        return torch.cuda.stream(self._stream)

    def state_dict(self) -> StateDict:
        """Returns this rank's part of the run's state."""
        weights = self.masters.pieces(self.masters.weights)
        if self._comm.rank == 0:
            for name, tensor in self._tensors_outside_engine().items():
                if name not in self._frozen_names:
                    weights[name, 0] = tensor.flatten()  # The whole tensor is one piece, at offset 0.
        untrained_shapes = {name: tuple(tensor.shape) for name, tensor in self._untrained_tensors.items()}
        shapes = self.masters.shapes | untrained_shapes
        state = StateDict(tensors={"weights": weights}, values={"shapes": shapes, "trained": list(self.masters.shapes)})
        if self._frozen_names:
            state.values["frozen"] = self._frozen_names
        for component in self._components:
            state |= component.state_dict()
        return state

    def load_state_dict(self, stored: StoredCheckpoint) -> None:
        """Loads everything but the weights, which go into the model before the engine is built."""
        for component in self._components:
            component.load_state_dict(stored)
