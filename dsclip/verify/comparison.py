"""Two small steps with a save between them, through dsclip and through plain PyTorch in fp32."""

import dataclasses
import gc
import math
import tempfile
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor

from dsclip.config import (
    DistillConfig,
    EvalConfig,
    FilterConfig,
    OptimConfig,
    SmallImagesConfig,
    TemperatureConfig,
    TrainConfig,
)
from dsclip.data.find.sides import open_for_training
from dsclip.data.load.batch import Batch
from dsclip.data.load.loader import Loader
from dsclip.data.load.readers import TrainingReader
from dsclip.dist.comm import Comm
from dsclip.engine.json.file import read_ds_config
from dsclip.engine.json.settings import Settings, resolve
from dsclip.engine.optim import muon
from dsclip.engine.optim.optimizers import UpdateRule
from dsclip.engine.optim.schedule import Schedule
from dsclip.errors import UserError, first_line
from dsclip.models.loading.starting_model import starting_model
from dsclip.models.model import Model, Weights
from dsclip.step.assemble import arithmetic, assemble
from dsclip.step.passes.chunks import Chunking
from dsclip.step.snapshot import Snapshot
from dsclip.step.step import Step
from dsclip.step.workload import Workload
from dsclip.storage.checkpoint import Checkpoint, write_manifest, write_pieces
from dsclip.utils.console import notice, say
from dsclip.verify.plain_twin import Gradient, PlainTwin, ema_pull, orthogonalised_plainly
from dsclip.verify.self_check import SelfCheck

BOUNDS = {"fp32": 1e-4, "tf32": 2e-2, "fp16": 2e-2, "bf16": 1e-1}
CHUNKS = 4
MUON_RATE = 0.01
LOSS_DROP = 0.05
"""The fraction by which the first update should lower the loss: enough to show in the second step, and still tame."""
# Starting from zero, SGD's momentum buffer after one step is the gradient that the optimizer was given.
_PROBE = {"type": "SGD", "params": {"lr": "auto", "momentum": 0.5}}
_LABELS = {
    "image_tower": "step 1, image tower's gradient",
    "text_tower": "step 1, text tower's gradient",
    "temperature": "step 1, temperature's gradient",
    "update": "update of the weights",
    "ema": "update of the EMA",
    "muon_momentum": "Muon's momentum",
    "muon_update": "Muon's update of the matrices",
    "save": "checkpoint, read back",
    "second_image_tower": "step 2, image tower's gradient",
    "second_text_tower": "step 2, text tower's gradient",
    "second_temperature": "step 2, temperature's gradient",
}


class Overflow(Exception):
    """No loss scale gave a finite gradient."""


def _norm(tensors: Any) -> float:
    return math.hypot(*(float(tensor.norm()) for tensor in tensors))


def _plain_steps(twin: PlainTwin, batch_of: Callable[[int], Batch]) -> tuple[list[Gradient], float]:
    """The twin's two gradients, and the learning rate of the update between them."""
    first = twin.gradient(batch_of(1))
    learning_rate = min(1.0, LOSS_DROP * first.loss / max(_norm(first.values.values()) ** 2, 1e-30))
    twin.first_update(learning_rate)
    return [first, twin.gradient(batch_of(2))], learning_rate


def _until_applied(step: Step, batch: Batch, number: int) -> dict[str, float]:
    for _ in range(32):  # until fp16's loss scale has come down
        metrics = step.update(step.gradient(batch, number))
        if not metrics["skipped"]:
            return metrics
    raise Overflow


def _take_step(step: Step, batch: Batch, number: int) -> Gradient:
    """Take one step, and return the gradient that reached the optimizer. Only the first rank gets the towers'."""
    masters, scalars = step.engine.masters, step.engine.scalar_optimizer
    for state in (*masters.optimizer.state.values(), *scalars.state.values()):
        if state.get("momentum_buffer") is not None:
            state["momentum_buffer"].zero_()
    metrics = _until_applied(step, batch, number)
    values = masters.gather(masters.optimizer_state()["momentum_buffer"])
    values["logit_scale"] = scalars.state[step.temperature.log_scale]["momentum_buffer"].to("cpu", copy=True)
    return Gradient(metrics["loss"], values)


def _gradient_errors(model: Model, found: Weights, plain: Weights, prefix: str = "") -> dict[str, float]:
    def error(names: list[str], floor: float = 1e-30) -> float:
        difference = _norm(found[name] - plain[name].view_as(found[name]) for name in names)
        return difference / max(floor, _norm(plain[name] for name in names))

    errors = {}
    for side in ("image", "text"):
        if names := [name for name in found if name in plain and model.side_of(name) == side]:
            errors[f"{prefix}{side}_tower"] = error(names)
    # One number can lie near zero by chance, where a relative error means nothing.
    errors[f"{prefix}temperature"] = error(["logit_scale"], floor=0.1)
    return errors


def _update_error(start: Weights, found: Weights, gradient: Weights, learning_rate: float) -> float:
    """How far `found` is from SGD's step, as a fraction of that step. What fp32 must round away is no error."""

    def miss(name: str) -> Tensor:
        expected = start[name] - learning_rate * gradient[name]
        rounding = 2 * torch.finfo(torch.float32).eps * expected.abs()
        return ((found[name] - expected).abs() - rounding).clamp(min=0)

    return _norm(map(miss, found)) / max(1e-30, learning_rate * _norm(gradient[name] for name in found))


def _save_error(state: Snapshot, comm: Comm) -> float:
    """The largest fraction of a rank's pieces that come back changed from a checkpoint in its temporary folder."""
    with tempfile.TemporaryDirectory() as scratch, state.copying():
        folder, saved = Path(scratch), state.state_dict()
        files: dict[str, int] = {}
        try:
            for kind, pieces in saved.tensors.items():
                files |= write_pieces(folder, kind, comm.rank, pieces)
            write_manifest(folder, saved.values | {"files": files})
        except (OSError, SafetensorError) as error:
            raise UserError(f"A trial checkpoint could not be written: {first_line(error)}\nSet TMPDIR.") from error
        checkpoint = Checkpoint(folder)
        checkpoint.verify()
        changed = []
        for kind, pieces in saved.tensors.items():
            read = checkpoint.reader(kind)
            for (name, start), piece in pieces.items():
                changed.append(len(piece) > 0 and not torch.equal(read(name, start, len(piece)), piece.cpu()))
    return max(comm.exchange("saved", sum(changed) / max(1, len(changed))))


def _small(config: TrainConfig, pairs: int, comm: Comm) -> tuple[TrainConfig, Settings]:
    """The run's flags and JSON, with a small batch and without what is random or hides a gradient's size."""
    settings = resolve(read_ds_config(config.ds_config), comm.world, comm.device, config.step.batch)
    settings = dataclasses.replace(
        settings,
        written=settings.written | {"optimizer": _PROBE, "scheduler": None},
        batch=pairs * comm.world,
        micro=pairs // CHUNKS,
        clipping=0,
    )
    if config.distill.teacher or config.small_images.size:
        notice("`dsclip verify` takes its steps at the model's own image size, and without a teacher.")
    config = dataclasses.replace(
        config,
        distill=DistillConfig(),
        small_images=SmallImagesConfig(),
        filter=FilterConfig(),
        temperature=TemperatureConfig(start=config.temperature.start),
        queue=dataclasses.replace(config.queue, sample=None),
    )
    return config, settings


def _compare(
    config: TrainConfig, model: Model, settings: Settings, loader: Loader, comm: Comm
) -> tuple[dict[str, float], list[tuple[float, float]]]:
    """On the first rank: each relative error, and each step's loss beside plain PyTorch's."""
    micro, is_first = settings.local_batch // CHUNKS, comm.rank == 0

    def load(number: int, first: int = 0, size: int = settings.batch) -> Batch:
        start = (number - 1) * settings.batch + first
        return next(loader.batches([range(start, start + size)]))

    plain: list[Gradient] = []
    learning_rate = 0.0
    if is_first:
        plain, learning_rate = _plain_steps(PlainTwin(config, model, micro, comm.device), load)
    learning_rate = comm.exchange("learning rate", learning_rate)[0]
    start = {name: p.detach().clone() for name, p in model.trained_parameters().items() if is_first}

    optim = OptimConfig(image_lr=learning_rate, text_lr=learning_rate, warmup=0)
    rule = UpdateRule.read(settings, Schedule(learning_rate, warmup=0, steps=2, weight_decay=0.0), optim)
    checkpointed = float(settings.checkpointing)
    chunking = Chunking(micro, micro * model.context_length // 4, 1, 0, checkpointed, checkpointed)
    workload = Workload.of(config, model)
    step, state = assemble(dataclasses.replace(config, optim=optim), model, workload, settings, chunking, rule, comm)
    # Dropout's masks and BatchNorm's statistics follow the chunks, so neither side uses them.
    step.towers.hold_in_evaluation()
    self_check, masters = SelfCheck(step), step.engine.masters
    self_check.at_start()

    errors: dict[str, float] = {}
    losses = []
    for number, prefix in ((1, ""), (2, "second_")):
        own = _take_step(step, load(number, comm.rank * settings.local_batch, settings.local_batch), number)
        self_check.after_step(writes_weights=True)
        if is_first:
            expected = plain.pop(0)
            errors |= _gradient_errors(model, own.values, expected.values, prefix)
            losses.append((own.loss, expected.loss))
        if number == 1:
            errors["update"] = _update_error(start, masters.gather(masters.weights), own.values, learning_rate)
            for ema in self_check.averages:
                ema_rate = learning_rate * ema_pull(config.queue.momentum)
                averages = {name: value for name, value in masters.gather(ema.weights).items() if name in ema.names}
                errors["ema"] = _update_error(start, averages, own.values, ema_rate)
            errors["save"] = _save_error(state, comm)
    return errors, losses


def _muon_errors(config: TrainConfig, settings: Settings, loader: Loader, comm: Comm) -> dict[str, float]:
    """On the first rank: how far one step of Muon lies from the plain gradient, and from its orthogonalisation."""
    model, micro = starting_model(config), settings.local_batch // CHUNKS
    shapes = model.matrices()
    start = {name: p.detach().clone() for name, p in model.trained_parameters().items() if comm.rank == 0}
    if comm.rank == 0:
        plain = PlainTwin(config, model, micro, comm.device).gradient(next(loader.batches([range(settings.batch)])))
    comm.exchange("plain")
    optim = OptimConfig(image_lr=MUON_RATE, text_lr=MUON_RATE, warmup=0, kind="muon")
    config = dataclasses.replace(config, optim=optim)
    settings = dataclasses.replace(settings, written=settings.written | {"optimizer": None})
    rule = UpdateRule.read(settings, Schedule(MUON_RATE, warmup=0, steps=2, weight_decay=0.0), optim)
    chunking = Chunking(micro, micro * model.context_length)
    step, _ = assemble(config, model, Workload.of(config, model), settings, chunking, rule, comm)
    step.towers.hold_in_evaluation()
    first = comm.rank * settings.local_batch
    _until_applied(step, next(loader.batches([range(first, first + settings.local_batch)])), 1)
    masters = step.engine.masters
    momentum, weights = masters.gather(masters.optimizer_state()[muon.MOMENTUM_KEY]), masters.gather(masters.weights)
    if comm.rank:
        return {}
    # From the run's own momentum, since orthogonalising magnifies the gradient's rounding.
    updates = {
        name: orthogonalised_plainly(momentum[name].view(shape)).view_as(start[name]) for name, shape in shapes.items()
    }
    missed = _norm(momentum[name] - plain.values[name] for name in shapes)
    return {
        "muon_momentum": missed / _norm(plain.values[name] for name in shapes),
        "muon_update": _update_error(start, {name: weights[name] for name in shapes}, updates, MUON_RATE),
    }


def verdict(config: TrainConfig, pairs: int, comm: Comm) -> dict[str, Any]:
    """Compare with so many pairs on each rank. The first rank shows the errors and returns them."""
    config, settings = _small(config.with_default_model(), pairs, comm)
    model = starting_model(config)
    dataset = open_for_training(
        dataclasses.replace(config.data, val=None), EvalConfig(), comm, model.pixel_range
    ).training
    assert dataset
    reader = TrainingReader.of(config, dataset, model.preprocess, model.tokenizer)
    with closing(Loader(reader, settings.batch, workers=0)) as loader:
        try:
            errors, losses = _compare(config, model, settings, loader, comm)
            if config.optim.kind == "muon":
                model.clip = None
                gc.collect()  # so that the device holds one engine at a time
                errors |= _muon_errors(config, settings, loader, comm)
        except Overflow:
            notice("Every attempt at the step overflowed. Use bf16.")
            return {"passed": False}
    if comm.rank:
        return {}

    bound = BOUNDS[arithmetic(config, settings, comm.device)]
    passed = all(error <= bound for error in errors.values())
    sizes = f"{settings.batch} pairs in chunks of {settings.micro}"
    say(f"{model.name} on {comm.device.type}, {settings.describe()}, {sizes}")
    for number, (loss, plain_loss) in enumerate(losses, 1):
        say(f"step {number}: loss {loss:.6f}, plain PyTorch {plain_loss:.6f}")
    for name, error in errors.items():
        say(f"{_LABELS[name]:32} error {error:.1e}  (bound {bound:.0e})")
    if passed:
        say("The gradient is right, and so are the update and the save.")
    else:
        say("The step is WRONG. Do not train with these settings.")
    return {"passed": passed, "bound": bound, "errors": errors, "loss": losses[0][0], "plain_loss": losses[0][1]}
