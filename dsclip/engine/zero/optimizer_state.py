"""What the engine saves: the optimizers' state, the count of updates and the loss scale."""

import torch
from torch import nn

from dsclip.engine.zero.runtime import Engine
from dsclip.utils.state import StateDict, StoredCheckpoint


class OptimizerState:
    """The engine's part of a checkpoint. `scalars`, such as the temperature, train outside DeepSpeed."""

    def __init__(self, engine: Engine, scalars: dict[str, nn.Parameter]) -> None:
        self._engine, self._scalars = engine, scalars

    def state_dict(self) -> StateDict:
        """Returns this rank's slices of the optimizer's state, and the values that all ranks share."""
        engine = self._engine
        state, update_count = engine.masters.optimizer_state(), engine.masters.update_count()
        tensors = {f"optimizer-{kind}": engine.masters.pieces(vectors) for kind, vectors in state.items()}
        values = {
            "updates": engine.updates,
            "optimizer": {"kinds": list(state), "count": update_count},
            "scalar_optimizer": {name: self._scalar_state(scalar) for name, scalar in self._scalars.items()},
            "loss_scaler": engine.scaler_state(),
        }
        return StateDict(tensors, values)

    def _scalar_state(self, scalar: nn.Parameter) -> dict[str, float]:
        """Returns the optimizer's state for one scalar, as JSON numbers."""
        state = self._engine.scalar_optimizer.state.get(scalar, {})
        return {key: float(value) for key, value in state.items() if value is not None}

    def load_state_dict(self, checkpoint: StoredCheckpoint) -> None:
        """Loads this rank's part from a checkpoint of any ZeRO stage and number of ranks."""
        engine, manifest = self._engine, checkpoint.manifest
        readers = {kind: checkpoint.reader(f"optimizer-{kind}") for kind in manifest["optimizer"]["kinds"]}
        engine.masters.load_optimizer_state(readers, manifest["optimizer"]["count"])
        engine.advance_schedule(manifest["updates"])
        engine.load_scaler_state(manifest["loss_scaler"])
        for name, scalar in self._scalars.items():
            values = manifest["scalar_optimizer"][name]
            state = {key: torch.tensor(value, device=scalar.device) for key, value in values.items()}
            engine.scalar_optimizer.state[scalar] = state
