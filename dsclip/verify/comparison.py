"""`dsclip verify`: compares two small steps, with a save between them, with the same steps in plain fp32 PyTorch."""

import dataclasses
import gc
import math
import tempfile
from collections.abc import Callable, Iterable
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
from dsclip.config.values import with_flags
from dsclip.data.find.train_eval import open_for_training
from dsclip.data.load.batch import Batch
from dsclip.data.load.loader import Loader
from dsclip.data.load.readers import TrainingReader
from dsclip.data.truncation import Truncation
from dsclip.dist.comm import Comm
from dsclip.engine.json.file import read_ds_config
from dsclip.engine.json.settings import Settings, resolve_settings
from dsclip.engine.optim import muon
from dsclip.engine.optim.optimizers import UpdateRule
from dsclip.engine.optim.schedule import Schedule
from dsclip.errors import UserError, first_line
from dsclip.models.loading.context_length import resolve_context_length
from dsclip.models.loading.load import describe_model
from dsclip.models.loading.starting_model import starting_model
from dsclip.models.model import Model, Weights
from dsclip.step.assemble import assemble, matmul_precision
from dsclip.step.passes.chunks import Chunking
from dsclip.step.snapshot import Snapshot
from dsclip.step.step import Step
from dsclip.step.workload import Workload
from dsclip.storage.checkpoint import Checkpoint, write_manifest, write_pieces
from dsclip.utils.console import notice, say
from dsclip.verify.plain_twin import Gradient, PlainTwin, first_ema_rate, orthogonalised_by_svd
from dsclip.verify.self_check import SelfCheck

ERROR_BOUNDS = {"fp32": 1e-4, "tf32": 2e-2, "fp16": 2e-2, "bf16": 1e-1}
"""The largest relative error that passes, by the arithmetic that the towers use."""
CHUNKS_PER_RANK = 4
MAX_OVERFLOWS = 32
"""How often a step is tried while fp16's loss scale comes down."""
_TINY = 1e-30
"""Keeps a divisor above zero."""
MUON_LEARNING_RATE = 0.01
LOSS_DROP = 0.05
"""The fraction by which the first update should lower the loss: enough to show in step 2, but not to diverge."""
# Starting from zero, SGD's momentum buffer after one step is the gradient that the optimizer was given.
_GRADIENT_REVEALING_SGD = {"type": "SGD", "params": {"lr": "auto", "momentum": 0.5}}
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


def _total_norm(tensors: Iterable[Tensor]) -> float:
    return math.hypot(*(float(tensor.norm()) for tensor in tensors))


def _plain_steps(twin: PlainTwin, load_batch: Callable[[int], Batch]) -> tuple[list[Gradient], float]:
    """Returns the twin's gradients of steps 1 and 2, and the learning rate of the update between them."""
    first = twin.gradient(load_batch(1))
    # To first order, an SGD step lowers the loss by the learning rate times the squared norm of the gradient.
    squared_norm = _total_norm(first.values.values()) ** 2
    learning_rate = min(1.0, LOSS_DROP * first.loss / max(squared_norm, _TINY))
    twin.apply_first_update(learning_rate)
    return [first, twin.gradient(load_batch(2))], learning_rate


def _step_until_applied(step: Step, batch: Batch, number: int) -> dict[str, float]:
    """Repeats a step until it does not overflow, and returns its metrics. Raises `Overflow` if it always does."""
    for _ in range(MAX_OVERFLOWS):
        metrics = step.update(step.gradient(batch, number))
        if not metrics["skipped"]:
            return metrics
    raise Overflow


def _take_step(step: Step, batch: Batch, number: int) -> Gradient:
    """Takes one step, and returns the gradient that reached the optimizer. Only rank 0 gets the towers' part."""
    masters, scalar_optimizer = step.engine.masters, step.engine.scalar_optimizer
    for state in (*masters.optimizer.state.values(), *scalar_optimizer.state.values()):
        if state.get("momentum_buffer") is not None:
            state["momentum_buffer"].zero_()
    metrics = _step_until_applied(step, batch, number)
    values = masters.gather(masters.optimizer_state()["momentum_buffer"])
    values["logit_scale"] = scalar_optimizer.state[step.temperature.log_scale]["momentum_buffer"].to("cpu", copy=True)
    return Gradient(metrics["loss"], values)


def _gradient_errors(model: Model, actual: Weights, expected: Weights, prefix: str = "") -> dict[str, float]:
    """Returns the relative error of each tower's gradient and of the temperature's, under keys with this prefix."""

    def error(names: list[str], floor: float = _TINY) -> float:
        difference = _total_norm(actual[name] - expected[name].view_as(actual[name]) for name in names)
        return difference / max(floor, _total_norm(expected[name] for name in names))

    errors = {}
    for side in ("image", "text"):
        if names := [name for name in actual if name in expected and model.side_of(name) == side]:
            errors[f"{prefix}{side}_tower"] = error(names)
    # One number can lie near zero by chance, where a relative error means nothing.
    errors[f"{prefix}temperature"] = error(["logit_scale"], floor=0.1)
    return errors


def _update_error(initial: Weights, actual: Weights, gradient: Weights, learning_rate: float) -> float:
    """Returns how far the `actual` weights lie from one SGD step after `initial`, as a fraction of that step.

    Differences within fp32's rounding of the weights do not count.
    """

    def excess_error(name: str) -> Tensor:
        expected = initial[name] - learning_rate * gradient[name]
        fp32_rounding = 2 * torch.finfo(torch.float32).eps * expected.abs()
        return ((actual[name] - expected).abs() - fp32_rounding).clamp(min=0)

    step_size = learning_rate * _total_norm(gradient[name] for name in actual)
    return _total_norm(map(excess_error, actual)) / max(_TINY, step_size)


def _save_error(snapshot: Snapshot, comm: Comm) -> float:
    """Writes a temporary checkpoint and reads it back. Returns the fraction of changed pieces, on the worst rank."""
    with tempfile.TemporaryDirectory() as scratch, snapshot.copying():
        folder, saved = Path(scratch), snapshot.state_dict()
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


def _shrink_run(config: TrainConfig, pairs: int, comm: Comm) -> tuple[TrainConfig, Settings]:
    """Returns the run's config and settings with `pairs` on each rank.

    Whatever is random, or hides the size of a gradient as Adam and clipping do, is switched off.
    """
    settings = resolve_settings(read_ds_config(config.ds_config), comm.world, comm.device, config.step.batch)
    settings = dataclasses.replace(
        settings,
        user_json=settings.user_json | {"optimizer": _GRADIENT_REVEALING_SGD, "scheduler": None},
        batch=pairs * comm.world,
        micro_batch=pairs // CHUNKS_PER_RANK,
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
    """Takes both steps. On rank 0, returns the relative errors by name, and each step's (loss, plain loss)."""
    micro_batch, is_first_rank = settings.local_batch // CHUNKS_PER_RANK, comm.rank == 0

    def load(number: int, offset: int = 0, size: int = settings.batch) -> Batch:
        start = (number - 1) * settings.batch + offset
        return next(loader.batches([range(start, start + size)]))

    plain_gradients: list[Gradient] = []
    learning_rate = 0.0
    if is_first_rank:
        plain_gradients, learning_rate = _plain_steps(PlainTwin(config, model, micro_batch, comm.device), load)
    learning_rate = comm.exchange("learning rate", learning_rate)[0]
    initial_weights = {name: p.detach().clone() for name, p in model.trained_parameters().items() if is_first_rank}

    optim = OptimConfig(image_lr=learning_rate, text_lr=learning_rate, warmup=0)
    rule = UpdateRule.read(settings, Schedule(learning_rate, warmup=0, steps=2, weight_decay=0.0), optim)
    checkpointed_fraction = float(settings.checkpointing)
    chunking = Chunking(
        image_chunk=micro_batch,
        text_tokens=micro_batch * model.context_length // 4,
        kept_image_chunks=1,
        kept_text_chunks=0,
        image_checkpointing=checkpointed_fraction,
        text_checkpointing=checkpointed_fraction,
    )
    workload = Workload.of(config, model)
    step, snapshot = assemble(dataclasses.replace(config, optim=optim), model, workload, settings, chunking, rule, comm)
    # Dropout's masks and BatchNorm's statistics follow the chunks, so neither dsclip nor the twin uses them.
    step.towers.stay_in_eval_mode()
    self_check, masters = SelfCheck(step), step.engine.masters
    self_check.at_start()

    errors: dict[str, float] = {}
    losses = []
    for number, prefix in ((1, ""), (2, "second_")):
        local_batch = load(number, offset=comm.rank * settings.local_batch, size=settings.local_batch)
        cut_count, caption_count = comm.sum_counts([local_batch.truncated, local_batch.caption_count])
        Truncation(cut_count, caption_count, f"captions of step {number}", model.context_length).notify()
        actual_gradient = _take_step(step, local_batch, number)
        self_check.after_step(writes_weights=True)
        if is_first_rank:
            expected = plain_gradients.pop(0)
            errors |= _gradient_errors(model, actual_gradient.values, expected.values, prefix)
            losses.append((actual_gradient.loss, expected.loss))
        if number == 1:
            weights = masters.gather(masters.weights)
            errors["update"] = _update_error(initial_weights, weights, actual_gradient.values, learning_rate)
            del weights  # a whole model on the host
            for ema in self_check.emas:
                ema_rate = learning_rate * first_ema_rate(config.queue.momentum)
                ema_weights = {name: value for name, value in masters.gather(ema.weights).items() if name in ema.names}
                errors["ema"] = _update_error(initial_weights, ema_weights, actual_gradient.values, ema_rate)
            errors["save"] = _save_error(snapshot, comm)
    return errors, losses


def _muon_errors(config: TrainConfig, settings: Settings, loader: Loader, comm: Comm) -> dict[str, float]:
    """Takes one step with Muon. On rank 0, returns the relative errors of its momentum and of its update."""
    model, micro_batch = starting_model(config), settings.local_batch // CHUNKS_PER_RANK
    shapes = model.matrix_shapes()
    initial_weights = {name: p.detach().clone() for name, p in model.trained_parameters().items() if comm.rank == 0}
    if comm.rank == 0:
        twin = PlainTwin(config, model, micro_batch, comm.device)
        plain_gradient = twin.gradient(next(loader.batches([range(settings.batch)])))
        del twin  # frees its copy of the model before the engine is built
    comm.exchange("plain")  # the other ranks wait here for rank 0
    optim = OptimConfig(image_lr=MUON_LEARNING_RATE, text_lr=MUON_LEARNING_RATE, warmup=0, kind="muon")
    config = dataclasses.replace(config, optim=optim)
    settings = dataclasses.replace(settings, user_json=settings.user_json | {"optimizer": None})
    rule = UpdateRule.read(settings, Schedule(MUON_LEARNING_RATE, warmup=0, steps=2, weight_decay=0.0), optim)
    chunking = Chunking(micro_batch, micro_batch * model.context_length)
    step, _ = assemble(config, model, Workload.of(config, model), settings, chunking, rule, comm)
    step.towers.stay_in_eval_mode()
    first_sample = comm.rank * settings.local_batch
    _step_until_applied(step, next(loader.batches([range(first_sample, first_sample + settings.local_batch)])), 1)
    masters = step.engine.masters
    momentum, weights = masters.gather(masters.optimizer_state()[muon.MOMENTUM_KEY]), masters.gather(masters.weights)
    if comm.rank:
        return {}
    # The expected update starts from dsclip's own momentum, since orthogonalising magnifies rounding errors.
    updates = {
        name: orthogonalised_by_svd(momentum[name].view(shape)).view_as(initial_weights[name])
        for name, shape in shapes.items()
    }
    momentum_error = _total_norm(momentum[name] - plain_gradient.values[name] for name in shapes)
    matrix_weights = {name: weights[name] for name in shapes}
    return {
        "muon_momentum": momentum_error / _total_norm(plain_gradient.values[name] for name in shapes),
        "muon_update": _update_error(initial_weights, matrix_weights, updates, MUON_LEARNING_RATE),
    }


def compare_with_plain_pytorch(config: TrainConfig, pairs: int, comm: Comm) -> dict[str, Any]:
    """Runs the comparison with `pairs` on each rank. Rank 0 prints the errors, and returns them for --json."""
    config, settings = _shrink_run(config.with_default_model(), pairs, comm)
    blueprint = describe_model(config.model)
    training_data = dataclasses.replace(config.data, val=None)
    dataset = open_for_training(training_data, EvalConfig(), comm, blueprint.pixel_range).training
    assert dataset
    config = with_flags(config, {"model.context_length": resolve_context_length(config.model, dataset, blueprint)})
    model = starting_model(config, blueprint=blueprint)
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

    bound = ERROR_BOUNDS[matmul_precision(config, settings, comm.device)]
    passed = all(error <= bound for error in errors.values())
    sizes = f"{settings.batch} pairs in chunks of {settings.micro_batch}"
    say(f"{model.name} on {comm.device.type}, {settings.describe()}, {sizes}")
    for number, (loss, plain_loss) in enumerate(losses, 1):
        say(f"step {number}: loss {loss:.6f}, plain PyTorch {plain_loss:.6f}")
    for name, error in errors.items():
        say(f"{_LABELS[name]:32} error {error:.1e}  (bound {bound:.0e})")
    if passed:
        say("The gradient is right, and so are the update and the save.")
    else:
        say("The step is WRONG. Do not train with these settings.")
    first_loss, first_plain_loss = losses[0]
    return {"passed": passed, "bound": bound, "errors": errors, "loss": first_loss, "plain_loss": first_plain_loss}
