"""Counts a run's floating-point operations by tracing. They compare recipes, and do not depend on the machine.

A *side* is one tower, "image" or "text". A *locked* tower does not train, so its embeddings can be precomputed.
"""

from dataclasses import dataclass

import torch

from dsclip.config import ModelConfig, QueueConfig, TrainConfig
from dsclip.config.model import DEFAULT_MODEL
from dsclip.engine.json.file import read_ds_config
from dsclip.engine.json.settings import Settings, resolve_settings
from dsclip.engine.optim import muon
from dsclip.memory.estimate import Estimator
from dsclip.memory.search import default_chunking
from dsclip.memory.speed_model import TYPICAL_CAPTION_TOKENS
from dsclip.models.towers.pair import SIDES
from dsclip.step.modes import BACKWARD_COST
from dsclip.step.passes.chunks import Chunking
from dsclip.step.workload import Workload
from dsclip.utils.console import say
from dsclip.utils.units import format_epochs

MAIN_RECIPE = TrainConfig(
    "24gb-bf16", epochs=32, model=ModelConfig(DEFAULT_MODEL), queue=QueueConfig(65536, sides="text")
)
"""The config of recipes/main.yaml, with which cheaper recipes are compared."""


@dataclass(frozen=True)
class Cost:
    """A run's compute, in floating-point operations."""

    flops_per_pair: float
    """Training on one pair once, averaged over the run's image sizes."""
    teacher_flops_per_sample: float
    """The teacher's single pass over one image and one caption."""
    precompute_flops_per_sample: float
    """The single pass of the locked towers whose embeddings are precomputed, over one image and one caption."""

    @property
    def start_up_flops_per_sample(self) -> float:
        """The operations for one sample in the passes before the first step."""
        return self.teacher_flops_per_sample + self.precompute_flops_per_sample

    def total_flops_per_sample(self, epochs: float) -> float:
        """Returns the whole run's operations, divided by the samples in its data."""
        return epochs * self.flops_per_pair + self.start_up_flops_per_sample

    def describe(self, epochs: float | None) -> str:
        """Returns the cost in one line."""
        text = f"{self.flops_per_pair / 1e9:,.3g} GFLOP a pair"
        if epochs:
            text += f" for {format_epochs(epochs)}"
        if self.teacher_flops_per_sample:
            text += f", and {self.teacher_flops_per_sample / 1e9:,.3g} for the teacher's one pass"
        if self.precompute_flops_per_sample:
            text += f", and {self.precompute_flops_per_sample / 1e9:,.3g} for the locked towers' one pass"
        if epochs:
            text += f": {self.total_flops_per_sample(epochs) / 1e12:,.3g} TFLOP for each sample of the data"
        return text


def _forward_flops(estimator: Estimator, side: str, settings: Settings) -> float:
    """Returns the FLOPs of one forward pass: of an image, averaged over the run, or of a typical caption."""
    if side == "text":
        model = estimator.model
        typical_caption = model.tokenizer(["a " * (TYPICAL_CAPTION_TOKENS - 2)])  # with its start and end tokens
        length_fraction = int(estimator.towers.text.lengths(typical_caption)) / model.context_length
        return length_fraction * estimator.footprint(side, settings).flops_per_row
    return sum(
        image_size.fraction * estimator.footprint(side, settings, size=image_size.size).flops_per_row
        for image_size in estimator.workload.image_sizes
    )


def _forward_pass_equivalents(estimator: Estimator, side: str, settings: Settings, chunking: Chunking) -> float:
    """Returns this tower's work for one pair in one step, in units of a forward pass."""
    workload = estimator.workload
    hard_negatives = workload.hard_negatives_per_pair if side == "text" else 0
    if side in workload.precomputed_sides or side not in workload.trained_sides:
        return workload.forward_passes(side) + hard_negatives
    recomputed_fraction = estimator.checkpointed_fraction(side, chunking.checkpointing(side))
    training_pass = 1 + BACKWARD_COST + recomputed_fraction
    if estimator.model.trains_only_its_head(side):
        training_pass = 1  # the backward pass ends at the head
    kept_fraction = min(1, chunking.kept_chunks(side) * chunking.image_chunk / settings.local_batch)
    # The gradient cache runs a chunk once more without a graph, unless it keeps that chunk's graph.
    first_pass = 1 - kept_fraction if side in workload.mode.replayed_sides else 0
    queue_key_pass = 1 if side in workload.key_encoder_sides else 0
    hard_negative_passes = hard_negatives * (1 + training_pass)  # each is embedded, and then replayed
    return first_pass + training_pass + queue_key_pass + hard_negative_passes


def _head_flops(workload: Workload) -> float:
    """Returns a pair's FLOPs in the heads on stored features: two forward passes, and a backward pass."""
    weight_count = sum(workload.parameters.trained_by_side[side] for side in workload.precomputed_sides)
    forward_flops = 2 * weight_count  # a multiplication and an addition for each weight
    return forward_flops * (2 + BACKWARD_COST)


def _loss_flops(workload: Workload, settings: Settings, chunking: Chunking) -> float:
    """Returns the FLOPs of a pair's dot products with all its candidates, for the logits and their gradients."""
    mode, queue = workload.mode, workload.queue
    batch_candidates = mode.candidates(settings.batch, chunking) * (1 + workload.hard_negatives_per_pair)
    # One product gives the logit, and two its gradients. A softmax needs the logit once more, for its normaliser.
    products_per_logit = 3 if workload.loss == "sigmoid" else 4
    batch_products = products_per_logit * batch_candidates if mode.has_in_batch_term else 0
    queue_candidates = settings.batch + (queue.sample or queue.size)
    queue_products = 2 * len(workload.queued_sides) * queue_candidates  # the logit and the query's gradient
    flops_per_product = 2 * workload.embed_dim  # a multiplication and an addition for each dimension
    return flops_per_product * (batch_products + queue_products)


def precomputed_tower_flops(estimator: Estimator, settings: Settings) -> float:
    """Returns the FLOPs of one sample in the towers whose embeddings are precomputed."""
    return sum(_forward_flops(estimator, side, settings) for side in estimator.workload.precomputed_sides)


def precompute_flops(estimator: Estimator, settings: Settings) -> float:
    """Returns the FLOPs of precomputing one sample in the locked towers.

    A run that learns a language from sentences precomputes with the original CLIP's text tower instead.
    """
    if original_clip := estimator.workload.original_clip:
        original_estimator = Estimator.of(TrainConfig(model=original_clip), estimator.device)
        return _forward_flops(original_estimator, "text", settings)
    return precomputed_tower_flops(estimator, settings)


def run_cost(estimator: Estimator, settings: Settings, chunking: Chunking) -> Cost:
    """Returns the cost of the estimator's run with these settings and this chunking."""
    workload = estimator.workload
    passes = {side: _forward_pass_equivalents(estimator, side, settings, chunking) for side in SIDES}
    tower_flops = sum(passes[side] * _forward_flops(estimator, side, settings) for side in SIDES)
    teacher_flops = 0.0
    if workload.teacher:
        teacher_estimator = Estimator.of(TrainConfig(model=workload.teacher), estimator.device)
        teacher_flops = sum(_forward_flops(teacher_estimator, side, settings) for side in SIDES)
    muon_flops = sum(map(muon.orthogonalisation_flops, workload.parameters.matrices)) / settings.batch
    flops_per_pair = tower_flops + _head_flops(workload) + _loss_flops(workload, settings, chunking) + muon_flops
    return Cost(
        flops_per_pair=flops_per_pair,
        teacher_flops_per_sample=teacher_flops,
        precompute_flops_per_sample=precompute_flops(estimator, settings),
    )


def show_costs(estimator: Estimator, cost: Cost, epochs: float | None) -> dict[str, float]:
    """Prints the run's operations, and returns them for --json.

    A run that is meant to be cheaper, with a teacher or small images, is also compared with the main recipe.
    """
    say(f"Cost: {cost.describe(epochs)} (traced)")
    figures = {"flops_per_pair": cost.flops_per_pair, "teacher_flops_per_sample": cost.teacher_flops_per_sample}
    figures["stored_flops_per_sample"] = cost.precompute_flops_per_sample
    has_small_images = len(estimator.workload.image_sizes) > 1
    if cost.teacher_flops_per_sample or has_small_images:
        main_estimator = Estimator.of(MAIN_RECIPE, torch.device("cuda"))
        settings = resolve_settings(read_ds_config(MAIN_RECIPE.ds_config), world=1, device=main_estimator.device)
        assert settings.micro_batch and MAIN_RECIPE.epochs
        main_chunking = default_chunking(settings, settings.micro_batch, main_estimator.workload)
        main_cost = run_cost(main_estimator, settings, main_chunking)
        say(f"  recipes/main.yaml takes {main_cost.describe(MAIN_RECIPE.epochs)}")
        if epochs:
            main_flops = main_cost.total_flops_per_sample(MAIN_RECIPE.epochs)
            figures["cost_beside_main_recipe"] = cost.total_flops_per_sample(epochs) / main_flops
            say(f"  so this run takes {figures['cost_beside_main_recipe']:.0%} of that")
    return figures
