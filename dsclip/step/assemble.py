"""Builds the training step from a model and the flags. Training and `dsclip verify` share it.

A side is "image" or "text". A `Workload` says what the step computes: which towers train, and with which loss. Its mode
is the way in which the gradient is computed, such as the gradient cache. A term is one summand of the loss.
"""

from collections import defaultdict
from dataclasses import dataclass, field

import torch
from torch import nn

from dsclip.config import TrainConfig
from dsclip.dist.comm import Comm
from dsclip.engine.json.settings import Settings
from dsclip.engine.optim.muon import Muon
from dsclip.engine.optim.optimizers import UpdateRule
from dsclip.engine.zero.runtime import Engine, ParameterGroup
from dsclip.errors import require
from dsclip.models import language
from dsclip.models.loading.starting_model import starting_temperature
from dsclip.models.model import Model
from dsclip.models.towers.pair import SIDES, Towers
from dsclip.objective.queue import Queue
from dsclip.objective.temperature import Temperature
from dsclip.step.context import StepContext
from dsclip.step.cutting import Cutter
from dsclip.step.passes.chunks import Chunking
from dsclip.step.phases import Phases
from dsclip.step.snapshot import Snapshot
from dsclip.step.step import Step
from dsclip.step.terms.custom_loss import CustomLossTerm
from dsclip.step.terms.ema import EmaEncoders
from dsclip.step.terms.in_batch import SigmoidTerm, SoftmaxTerm
from dsclip.step.terms.queue import QueueTerm
from dsclip.step.terms.regression import RegressionTerm
from dsclip.step.terms.term import Term
from dsclip.step.workload import Workload
from dsclip.storage.embedding_store import EmbeddingStore, SentenceTargets, StoredRows
from dsclip.utils.console import notice
from dsclip.utils.precision import allow_tf32

PRETRAINED_TOWER_LR_FACTOR = 0.1
"""A pretrained tower's learning rate, as a fraction of that of the new projections."""
SMALL_SENTENCE_ENCODER_LR_FACTOR = 0.4
"""That fraction for a small encoder that learns from sentences. It was tuned on MiniLM alone."""
CLIP_IMAGE_TOWER_LR_FACTOR = 0.01
"""That fraction for a CLIP's own image tower beside a new text tower. By default it gives a fine-tuning rate."""


@dataclass(frozen=True)
class Precomputed:
    """The embeddings that a run has computed once before its first step, and what depends on them."""

    stores: dict[str, EmbeddingStore] = field(default_factory=dict)
    """Every store that the step reads: a locked tower's under "image" or "text", and a teacher's under "teacher"."""
    terms: list[Term] = field(default_factory=list)
    """Further terms of the loss, such as distillation."""
    filter_store: EmbeddingStore | None = None
    """The teacher's embeddings, if the relevance filter judges pairs by them."""
    summary: dict[str, str] = field(default_factory=dict)
    """Lines for the run's summary, by their labels."""
    evaluation_stores: tuple[dict[str, EmbeddingStore], dict[str, EmbeddingStore]] = ({}, {})
    """The locked towers' stored outputs, by side: first for the validation data, then for the zero-shot data."""
    sentence_targets: SentenceTargets | None = None
    """In a run on sentences, the original text tower's embedding of each training sample's source sentence."""
    held_out_targets: SentenceTargets | None = None
    """The same for the held-out sentences."""
    original_scores: dict[str, float] = field(default_factory=dict)
    """In a run on sentences, the scores of the CLIP with its original text tower."""

    def step_inputs(self) -> dict[str, StoredRows]:
        """Returns what the step reads in place of running a tower. The targets of sentences stand for images."""
        return {"image": self.sentence_targets} if self.sentence_targets else dict(self.stores)


def _tower_lr_factor(config: TrainConfig, model: Model, side: str, rule: UpdateRule) -> float:
    """Returns a tower's learning rate, as a fraction of the run's."""
    tower_lr = getattr(config.optim, f"{side}_lr")
    if side == "image" and model.keeps_clip_image_tower:
        return rule.lr_factor(tower_lr, CLIP_IMAGE_TOWER_LR_FACTOR)
    if model.learns_from_sentences and language.has_small_encoder(model):
        return rule.lr_factor(tower_lr, SMALL_SENTENCE_ENCODER_LR_FACTOR)
    is_pretrained = bool(getattr(config.model, f"{side}_tower"))  # The flag names the pretrained tower to load.
    return rule.lr_factor(tower_lr, PRETRAINED_TOWER_LR_FACTOR if is_pretrained else 1.0)


def _depth_from_top(model: Model) -> dict[str, int]:
    """Returns, for each parameter, how many layers of its tower lie above it. That is 0 for the projection."""
    depths: dict[str, int] = {}
    for side in SIDES:
        for depth, names in enumerate(reversed(model.names_by_layer(side).values())):
            depths |= dict.fromkeys(names, depth)
    return depths


def parameter_groups(config: TrainConfig, model: Model, towers: Towers, rule: UpdateRule) -> list[ParameterGroup]:
    """Returns the trained parameters, grouped by tower, learning rate, weight decay and whether Muon updates them."""
    tower_parameters, no_decay_names = set(towers.parameters()), model.no_weight_decay_names()
    depths = _depth_from_top(model) if config.optim.layer_decay < 1 else {}
    muon_matrices = model.matrix_shapes() if rule.optimizer_class is Muon else {}
    parameters_by_key: defaultdict[tuple[str, float, bool, bool], dict[str, nn.Parameter]] = defaultdict(dict)
    for name, parameter in model.trained_parameters().items():
        if parameter in tower_parameters:
            side = str(model.side_of(name))
            if model.is_new_projection(name):
                lr_factor = rule.lr_factor(tower_lr=None)
            else:
                lr_factor = _tower_lr_factor(config, model, side, rule)
            lr_factor *= config.optim.layer_decay ** depths.get(name, 0)
            decays, uses_muon = name not in no_decay_names, name in muon_matrices
            group_key = (side, lr_factor, decays, uses_muon)
            parameters_by_key[group_key][name] = parameter
    groups = []
    for (_, lr_factor, decays, _), parameters in parameters_by_key.items():
        group_matrices = {name: muon_matrices[name] for name in parameters if name in muon_matrices}
        groups.append(ParameterGroup(parameters, lr_factor, decays, group_matrices))
    return groups


def _loss_terms(
    config: TrainConfig,
    model: Model,
    workload: Workload,
    towers: Towers,
    engine: Engine,
    temperature: Temperature,
    comm: Comm,
) -> list[Term]:
    """Returns the terms that make up `loss`. If there are both an in-batch and a queue term, they are averaged."""
    if workload.original_clip:  # The run trains on sentences and their translations.
        return [RegressionTerm()]
    terms: list[Term] = []
    weight = 0.5 if workload.mode.has_in_batch_term and workload.queued_sides else 1.0
    if workload.custom_loss:
        terms.append(CustomLossTerm(workload.custom_loss, temperature, weight, config.seed, comm))
    elif workload.mode.has_in_batch_term:
        term_class = SigmoidTerm if workload.loss == "sigmoid" else SoftmaxTerm
        terms.append(term_class(temperature, weight, comm))
    if workload.queued_sides:
        queue = Queue(config.queue.size, model.embed_dim, workload.queued_sides, comm)
        ema_names = {name for side in workload.ema_sides for name in model.parameters(side)}
        ema_names &= set(engine.masters.shapes)  # Only the trained parameters have master weights.
        ema = EmaEncoders(engine.masters, ema_names, config.queue) if ema_names else None
        queue_term = QueueTerm(
            config=config.queue,
            queue=queue,
            ema=ema,
            towers=towers,
            temperature=temperature,
            weight=weight,
            seed=config.seed,
            comm=comm,
            key_encoder_sides=workload.key_encoder_sides,
        )
        if config.queue.balance and "image" not in workload.queued_sides and isinstance(terms[0], SoftmaxTerm):
            terms[0].queue_candidates = queue_term.candidates
        terms.append(queue_term)
    return terms


def _prepared_towers(
    config: TrainConfig, model: Model, workload: Workload, settings: Settings, chunking: Chunking
) -> Towers:
    """Returns the model's towers, set up for the run's image sizes, activation checkpointing and compilation."""
    towers = model.towers()
    if towers.batch_norm_buffers():
        notice(
            f"The model has BatchNorm, which sees one chunk of {chunking.image_chunk} images at a time. "
            "Its statistics move once per chunk, and another micro batch gives another result."
        )
    if len(workload.image_sizes) > 1:
        towers.image.allow_other_sizes()
    towers.set_checkpointing(chunking.image_checkpointing, chunking.text_checkpointing)
    if config.step.compile:
        require(settings.stage < 3, "--step.compile cannot follow ZeRO 3's hooks. Use stage 2 or lower.")
        towers.compile_blocks()
    return towers


def choose_tf32(config: TrainConfig, settings: Settings) -> None:
    """Allows TF32 in the towers, unless the run asks for plain fp32."""
    allow_tf32(config.step.tf32 or settings.precision != "fp32")


def matmul_precision(config: TrainConfig, settings: Settings, device: torch.device) -> str:
    """Returns the precision of the towers' matrix products: "fp32", "tf32", "fp16" or "bf16"."""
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
    """Moves the model to the device under DeepSpeed. Returns its step, and the object that saves the step's state."""
    precomputed = precomputed or Precomputed()
    # With dropout, equal captions get different embeddings, so they cannot be encoded just once.
    merges_captions = config.step.shortcuts and not model.towers().has_dropout("text", model.tokenizer(["a"]))
    towers = _prepared_towers(config, model, workload, settings, chunking)
    packs_captions = config.step.shortcuts and towers.text.can_pack
    if config.queue.size and not config.queue.momentum:
        notice(
            "With --queue.momentum 0 the queue holds the towers' own stale embeddings, which is known to "
            "ruin a transformer trained from scratch. Use the default, 0.99."
        )
    choose_tf32(config, settings)

    groups = parameter_groups(config, model, towers, rule)
    trained_names = {name for group in groups for name in group.parameters}
    # These are taken before the engine rounds them, so that untrained weights are saved exactly as they were loaded.
    untrained_tensors = {name: tensor for name, tensor in model.state_dict().items() if name not in trained_names}
    phases = Phases(comm.device, synchronize=config.profile)
    with phases("start-up"):
        temperature = starting_temperature(config.temperature.mode, model, comm.device)
        loss_scalars = list(temperature.parameters().values())
        micro_batch = settings.micro_batch or chunking.image_chunk
        engine = Engine(towers, groups, loss_scalars, settings, micro_batch, rule, comm)
        if settings.weights_dtype != torch.float32:
            towers.run_batch_norms_in_fp32()
        terms = _loss_terms(config, model, workload, towers, engine, temperature, comm) + precomputed.terms
        cutter = Cutter(
            workload=workload,
            engine=engine,
            towers=towers,
            comm=comm,
            seed=config.seed,
            stores=precomputed.step_inputs(),
            merges_captions=merges_captions,
            packs_captions=packs_captions,
        )
        context = StepContext(
            terms=terms,
            comm=comm,
            phase=phases,
            engine=engine,
            towers=towers,
            filter_config=config.filter,
            filter_store=precomputed.filter_store,
        )
        step = Step(workload, cutter, context, chunking, towers, engine, temperature)
    phases.seconds.clear()
    return step, Snapshot(step, model, untrained_tensors)
