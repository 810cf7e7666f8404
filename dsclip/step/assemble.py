"""Puts a step together from a model and the flags. Training and `dsclip verify` share it."""

from collections import defaultdict
from dataclasses import dataclass, field

import torch
from torch import nn

from dsclip.config import TrainConfig
from dsclip.dist.comm import Comm
from dsclip.engine.json.settings import Settings
from dsclip.engine.optim.muon import Muon
from dsclip.engine.optim.optimizers import UpdateRule
from dsclip.engine.zero.runtime import Engine, Group
from dsclip.errors import require
from dsclip.models.loading.starting_model import starting_temperature
from dsclip.models.model import Model
from dsclip.models.towers.pair import SIDES, Towers
from dsclip.objective.queue import Queue
from dsclip.objective.temperature import Temperature
from dsclip.step.cutting import Cutter
from dsclip.step.ops import Ops
from dsclip.step.passes.chunks import Chunking
from dsclip.step.phases import Phases
from dsclip.step.snapshot import Snapshot
from dsclip.step.step import Step
from dsclip.step.terms.ema import EmaEncoders
from dsclip.step.terms.in_batch import SigmoidTerm, SoftmaxTerm
from dsclip.step.terms.own_loss import OwnLossTerm
from dsclip.step.terms.queue import QueueTerm
from dsclip.step.terms.term import Term
from dsclip.step.workload import Workload
from dsclip.storage.embedding_store import EmbeddingStore
from dsclip.utils.console import notice
from dsclip.utils.precision import allow_tf32

PRETRAINED_TOWER_LR_FACTOR = 0.1
"""A pretrained tower's learning rate, as a fraction of that of the new projections."""


@dataclass(frozen=True)
class Precomputed:
    """What a run has computed once, before its first step."""

    stores: dict[str, EmbeddingStore] = field(default_factory=dict)
    """Every store that the step reads. Those of the workload's stored sides go by their side."""
    terms: list[Term] = field(default_factory=list)
    """Further terms of the loss."""
    judge: EmbeddingStore | None = None
    """Embeddings for the relevance filter to go by."""
    summary: dict[str, str] = field(default_factory=dict)
    for_scores: tuple[dict[str, EmbeddingStore], dict[str, EmbeddingStore]] = ({}, {})
    """By side, the features for a head: of the validation data, and of the data to classify."""


def _lr_factor(config: TrainConfig, side: str, rule: UpdateRule) -> float:
    """A tower's learning rate, as a fraction of the run's."""
    own_lr = getattr(config.optim, f"{side}_lr")
    is_pretrained = getattr(config.model, f"{side}_tower")
    return rule.lr_factor(own_lr, PRETRAINED_TOWER_LR_FACTOR if is_pretrained else 1.0)


def _layers_below_top(model: Model) -> dict[str, int]:
    """For each parameter, how many layers of its tower lie above it. The projection has none."""
    towers = (reversed(model.layers(side).values()) for side in SIDES)
    return {name: above for layers in towers for above, names in enumerate(layers) for name in names}


def parameter_groups(config: TrainConfig, model: Model, towers: Towers, rule: UpdateRule) -> list[Group]:
    """The trained parameters, grouped by tower, learning rate, weight decay and the rule that updates them."""
    in_towers, without_decay = set(towers.parameters()), model.without_weight_decay()
    below_top = _layers_below_top(model) if config.optim.layer_decay < 1 else {}
    matrices = model.matrices() if rule.kind is Muon else {}
    groups: defaultdict[tuple[str, float, bool, bool], dict[str, nn.Parameter]] = defaultdict(dict)
    for name, parameter in model.trained_parameters().items():
        if parameter in in_towers:
            side = str(model.side_of(name))
            factor = rule.lr_factor(None) if model.is_new(name) else _lr_factor(config, side, rule)
            factor *= config.optim.layer_decay ** below_top.get(name, 0)
            groups[side, factor, name not in without_decay, name in matrices][name] = parameter
    return [
        Group(parameters, factor, decays, {name: matrices[name] for name in parameters if name in matrices})
        for (_, factor, decays, _), parameters in groups.items()
    ]


def _terms(
    config: TrainConfig,
    model: Model,
    workload: Workload,
    towers: Towers,
    engine: Engine,
    temperature: Temperature,
    comm: Comm,
) -> list[Term]:
    """The contrastive terms of the loss. The in-batch term and the queue's are averaged."""
    terms: list[Term] = []
    weight = 0.5 if workload.mode.has_in_batch_term and workload.queued_sides else 1.0
    if workload.own_loss:
        terms.append(OwnLossTerm(workload.own_loss, temperature, weight, config.seed, comm))
    elif workload.mode.has_in_batch_term:
        in_batch = SigmoidTerm if workload.loss == "sigmoid" else SoftmaxTerm
        terms.append(in_batch(temperature, weight, comm))
    if workload.queued_sides:
        queue = Queue(config.queue.size, model.embed_dim, workload.queued_sides, comm)
        averaged = {name for side in workload.averaged_sides for name in model.parameters(side)} & set(
            engine.masters.shapes
        )
        ema = EmaEncoders(engine.masters, averaged, config.queue) if averaged else None
        keyed = workload.keyed_sides
        terms.append(QueueTerm(config.queue, queue, ema, towers, temperature, weight, config.seed, comm, keyed))
    return terms


def _towers(config: TrainConfig, model: Model, workload: Workload, settings: Settings, chunking: Chunking) -> Towers:
    towers = model.towers()
    if towers.statistics():
        notice(
            f"The model has BatchNorm, which sees one chunk of {chunking.image_chunk} images at a time. "
            "Its statistics move once per chunk, and another micro batch gives another result."
        )
    if len(workload.images) > 1:
        towers.image.allow_other_sizes()
    towers.checkpoint(chunking.image_checkpointing, chunking.text_checkpointing)
    if config.step.compile:
        require(settings.stage < 3, "--step.compile cannot follow ZeRO 3's hooks. Use stage 2 or lower.")
        towers.compile_blocks()
    return towers


def choose_tf32(config: TrainConfig, settings: Settings) -> None:
    """Allow or forbid TF32 in the towers."""
    allow_tf32(config.step.tf32 or settings.precision != "fp32")


def arithmetic(config: TrainConfig, settings: Settings, device: torch.device) -> str:
    """What the towers' products round to: fp32, tf32, fp16 or bf16."""
    uses_tf32 = config.step.tf32 and settings.precision == "fp32" and device.type == "cuda"
    return "tf32" if uses_tf32 else settings.precision


def assemble(
    config: TrainConfig,
    model: Model,
    workload: Workload,
    settings: Settings,
    chunking: Chunking,
    rule: UpdateRule,
    comm: Comm,
    precomputed: Precomputed | None = None,
) -> tuple[Step, Snapshot]:
    """Move the model to the device under DeepSpeed, and return its step and what saves the step's state."""
    precomputed = precomputed or Precomputed()
    merges = config.step.shortcuts and not model.towers().has_dropout("text", model.tokenizer(["a"]))
    towers = _towers(config, model, workload, settings, chunking)
    packs = config.step.shortcuts and towers.text.takes_ragged
    if config.queue.size and not config.queue.momentum:
        notice(
            "With --queue.momentum 0 the queue holds the towers' own stale embeddings, which is known to "
            "ruin a transformer trained from scratch. Use the default, 0.99."
        )
    choose_tf32(config, settings)

    groups = parameter_groups(config, model, towers, rule)
    trained = {name for group in groups for name in group.parameters}
    # Taken before the engine rounds them, so that what does not train leaves the run as it came.
    untrained = {name: tensor for name, tensor in model.state_dict().items() if name not in trained}
    phases = Phases(comm.device, exact=config.profile)
    with phases("start-up"):
        temperature = starting_temperature(config.temperature.mode, model, comm.device)
        scalars = list(temperature.parameters().values())
        engine = Engine(towers, groups, scalars, settings, settings.micro or chunking.image_chunk, rule, comm)
        if settings.weights_dtype != torch.float32:
            towers.lend_norms_fp32_weights()
        terms = _terms(config, model, workload, towers, engine, temperature, comm) + precomputed.terms
        cutter = Cutter(workload, engine, towers, comm, config.seed, precomputed.stores, merges, packs)
        ops = Ops(terms, comm, phases, engine, towers, config.filter, precomputed.judge)
        step = Step(workload, cutter, ops, chunking, towers, engine, temperature)
    phases.seconds.clear()
    return step, Snapshot(step, model, untrained)
