"""Puts a step together from a model and the flags. Training and `dsclip verify` share it."""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from dsclip.config import SMALL_MODEL, TrainConfig
from dsclip.data.dataset import Dataset
from dsclip.data.sources.discovery import open_dataset
from dsclip.data.sources.synthetic import Synthetic
from dsclip.engine.optimizers import UpdateRule
from dsclip.engine.runtime import Engine, Group
from dsclip.engine.settings import Settings
from dsclip.errors import require
from dsclip.models.load import load_model
from dsclip.models.model import Model
from dsclip.models.towers.pair import Towers
from dsclip.objective import sigmoid
from dsclip.objective.queue import Queue
from dsclip.objective.temperature import Temperature
from dsclip.step.chunks import Chunking
from dsclip.step.ema import EmaEncoders
from dsclip.step.phases import Phases
from dsclip.step.step import Step
from dsclip.storage.checkpoint import Checkpoint
from dsclip.training.state import RunState
from dsclip.utils.comm import Comm
from dsclip.utils.console import notice

PRETRAINED_TOWER_RATE = 0.1
"""Of the rate of the new projections."""


def training_data(config: TrainConfig, comm: Comm, scope: str | None = None) -> tuple[TrainConfig, Dataset]:
    """Without data, the drawn images, and a config whose default model is the small one."""
    if config.data.train:
        return config, open_dataset(config.data.train, config.data, comm, scope=scope)
    notice("No --data.train was given, so this run uses built-in drawn images.")
    model = config.model
    if not (model.name or model.pretrained or model.image_tower or model.text_tower):
        model = dataclasses.replace(model, name=SMALL_MODEL)
    return dataclasses.replace(config, model=model), Dataset([Synthetic()])


def starting_model(config: TrainConfig) -> Model:
    uses_bias = config.loss.kind == "sigmoid"
    model = load_model(config.model, config.seed, logit_bias=sigmoid.START_BIAS if uses_bias else None)
    if config.temperature.start:
        model.clip.logit_scale.data.fill_(-math.log(config.temperature.start))
    elif uses_bias and model.origin != "pretrained":
        model.clip.logit_scale.data.fill_(math.log(sigmoid.START_SCALE))
    return model


def _groups(config: TrainConfig, model: Model, towers: Towers, peak: float) -> Iterator[Group]:
    in_towers, undecayed = set(towers.parameters()), model.clip.no_weight_decay()
    groups: defaultdict[tuple[str, float, bool], dict[str, nn.Parameter]] = defaultdict(dict)
    for name, parameter in model.clip.named_parameters():
        if parameter.requires_grad and parameter in in_towers:
            side = "image" if name.startswith("visual.") else "text"
            rate = getattr(config.optim, f"{side}_lr")
            factor = PRETRAINED_TOWER_RATE if getattr(config.model, f"{side}_tower") else 1.0
            factor = factor if rate is None or not peak else rate / peak
            decays = parameter.ndim > 1 and name not in undecayed
            groups[side, 1.0 if name.startswith(model.new_layers) else factor, decays][name] = parameter
    return (Group(parameters, factor, decays) for (_, factor, decays), parameters in groups.items())


def _warn(config: TrainConfig, towers: Towers, chunking: Chunking) -> None:
    if towers.statistics():
        notice(
            f"The model has BatchNorm, which sees one chunk of {chunking.image_chunk} images at a time. "
            "Its statistics move once per chunk, and another micro batch gives another result."
        )
    if config.queue.size and not config.queue.momentum:
        notice(
            "With --queue.momentum 0 the queue holds the towers' own stale embeddings, which is known to "
            "ruin a transformer trained from scratch. Use the default, 0.99."
        )


def assemble(
    config: TrainConfig,
    model: Model,
    settings: Settings,
    chunking: Chunking,
    rule: UpdateRule,
    comm: Comm,
    checkpoint: Checkpoint | None = None,
) -> tuple[Step, RunState]:
    clip = model.clip
    if checkpoint:
        clip.load_state_dict(checkpoint.tensors("weights"))
    towers = Towers(clip, model.preprocess)
    require(towers.trained_sides, "Both towers are locked, so nothing would train. Unlock one, or some layers.")
    _warn(config, towers, chunking)
    towers.checkpoint(chunking.image_checkpointing, chunking.text_checkpointing)
    if config.step.compile:
        require(settings.stage < 3, "--step.compile cannot follow ZeRO 3's hooks. Use stage 2 or lower.")
        towers.compile_blocks()
    tf32 = config.step.tf32 or settings.precision != "fp32"
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = tf32

    groups = list(_groups(config, model, towers, rule.schedule.peak))
    trained = {name for group in groups for name in group.parameters}
    # Taken before the engine rounds them, so that what is locked leaves the run as it came.
    fixed: dict[str, Tensor] = {name: t for name, t in clip.state_dict().items() if name not in trained}
    bias = clip.logit_bias.item() if config.loss.kind == "sigmoid" else None
    temperature = Temperature(config.temperature.mode, clip.logit_scale.item(), bias, comm.device)
    phases = Phases(comm.device, exact=config.profile)
    with phases("start-up"):
        scalars = list(temperature.parameters().values())
        micro = settings.micro or chunking.image_chunk
        engine = Engine(towers, groups, scalars, settings, micro, rule, comm)
        if settings.weights_dtype != torch.float32:
            towers.lend_norms_fp32_weights()
        queue = Queue(config.queue.size, model.embed_dim, comm) if config.queue.size else None
        momentum = EmaEncoders(engine.masters, config.queue) if queue and config.queue.momentum else None
        step = Step(config, chunking, towers, engine, temperature, queue, momentum, comm, phases)
        state = RunState(step, clip, fixed)
        if checkpoint:
            state.restore(checkpoint)
    phases.seconds.clear()
    return step, state
