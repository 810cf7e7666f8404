"""What a run puts in a checkpoint, and takes back from one."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from dsclip.step.step import Step
from dsclip.storage.checkpoint import Checkpoint, Pieces


class RunState:
    def __init__(self, step: Step, clip: Any, fixed: dict[str, Tensor]) -> None:
        """`fixed` is the part of the model's state dict that the engine does not train, in fp32."""
        self._step, self._fixed = step, fixed
        names = {id(buffer): name for name, buffer in clip.named_buffers()}
        self._statistics = [names[id(buffer)] for buffer in step.towers.statistics()]
        self.shapes = step.engine.masters.shapes | {name: tuple(tensor.shape) for name, tensor in fixed.items()}

    def outside_engine(self) -> dict[str, Tensor]:
        moving = dict(zip(self._statistics, self._step.statistics, strict=True))
        moving |= {name: value.detach() for name, value in self._step.temperature.parameters().items()}
        return {name: moving.get(name, tensor).view(tensor.shape) for name, tensor in self._fixed.items()}

    def model_weights(self) -> dict[str, Tensor]:
        """The whole state dict in fp32, on the first rank. Every rank must call it."""
        masters = self._step.engine.masters
        return masters.gather(masters.weights) | {name: t.cpu() for name, t in self.outside_engine().items()}

    def copying(self) -> Any:
        """A stream of its own for the copies, which must not queue behind a collective of the next step."""
        device = self._step.comm.device
        return torch.cuda.stream(torch.cuda.Stream(device)) if device.type == "cuda" else nullcontext()

    def capture(self) -> tuple[dict[str, Pieces], dict[str, Any]]:
        step, masters = self._step, self._step.engine.masters
        averages, count = masters.state()
        tensors = {"weights": masters.pieces(masters.weights)}
        if step.comm.rank == 0:
            tensors["weights"] |= {(name, 0): tensor.flatten() for name, tensor in self.outside_engine().items()}
        tensors |= {f"optimizer-{kind}": masters.pieces(vectors) for kind, vectors in averages.items()}
        if step.momentum:
            tensors["momentum"] = masters.pieces(step.momentum.weights)
        if step.queue:
            tensors["queue"] = {(name, 0): values for name, values in step.queue.columns.items()}
        scalars = step.engine.scalar_optimizer.state
        return tensors, {
            "shapes": self.shapes,
            "trained": list(masters.shapes),
            "updates": step.engine.updates,
            "optimizer": {"kinds": list(averages), "count": count},
            "scalar_optimizer": {
                name: {key: float(value) for key, value in scalars.get(parameter, {}).items() if value is not None}
                for name, parameter in step.temperature.parameters().items()
            },
            "loss_scaler": step.engine.scaler_state(),
            "queue_pushed": step.queue.pushed if step.queue else 0,
        }

    def restore(self, checkpoint: Checkpoint) -> None:
        """All but the weights, which go into the model before the engine is built."""
        step, engine, manifest = self._step, self._step.engine, checkpoint.manifest
        readers = {kind: checkpoint.reader(f"optimizer-{kind}") for kind in manifest["optimizer"]["kinds"]}
        engine.masters.load_state(readers, manifest["optimizer"]["count"])
        engine.advance_schedule(manifest["updates"])
        engine.load_scaler_state(manifest["loss_scaler"])
        for name, parameter in step.temperature.parameters().items():
            values = manifest["scalar_optimizer"][name].items()
            engine.scalar_optimizer.state[parameter] = {k: torch.tensor(v, device=parameter.device) for k, v in values}
        if step.momentum:
            kind = "momentum" if checkpoint.has("momentum") else "weights"
            engine.masters.fill(step.momentum.weights, checkpoint.reader(kind))
        if step.queue:
            slices = map(checkpoint.queue_slice, range(manifest["world"]))
            step.queue.load(manifest["queue_pushed"], manifest["world"], slices)
