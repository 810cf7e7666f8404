"""Counts a run's floating-point operations by tracing. They compare recipes, and do not depend on the machine."""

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

    per_pair: float
    """Training on one pair once, averaged over the run's image sizes."""
    teacher_per_sample: float
    """The teacher's single pass over one image and one caption."""
    stored_per_sample: float
    """The single pass of the locked towers whose embeddings are precomputed, over one image and one caption."""

    @property
    def once_per_sample(self) -> float:
        """The operations for one sample in the passes before the first step."""
        return self.teacher_per_sample + self.stored_per_sample

    def per_sample(self, epochs: float) -> float:
        """Returns the whole run's operations, divided by the samples in its data."""
        return epochs * self.per_pair + self.once_per_sample

    def describe(self, epochs: float | None) -> str:
        """Returns the cost in one line."""
        text = f"{self.per_pair / 1e9:,.3g} GFLOP a pair"
        if epochs:
            text += f" for {format_epochs(epochs)}"
        if self.teacher_per_sample:
            text += f", and {self.teacher_per_sample / 1e9:,.3g} for the teacher's one pass"
        if self.stored_per_sample:
            text += f", and {self.stored_per_sample / 1e9:,.3g} for the locked towers' one pass"
        if epochs:
            text += f": {self.per_sample(epochs) / 1e12:,.3g} TFLOP for each sample of the data"
        return text


def _forward_flops(estimator: Estimator, side: str, settings: Settings) -> float:
    """Returns the FLOPs of one forward pass: of an image, averaged over the run, or of a typical caption."""
    if side == "text":
        model = estimator.model
        typical_caption = model.tokenizer(["a " * (TYPICAL_CAPTION_TOKENS - 2)])  # with its start and end tokens
        fraction = int(estimator.towers.text.lengths(typical_caption)) / model.context_length
        return fraction * estimator.footprint(side, settings).flops_per_row
    images = estimator.workload.image_sizes
    return sum(each.fraction * estimator.footprint(side, settings, size=each.size).flops_per_row for each in images)


def _forward_pass_equivalents(estimator: Estimator, side: str, settings: Settings, chunking: Chunking) -> float:
    """Returns this tower's work for one pair in one step, in units of a forward pass."""
    workload = estimator.workload
    extra_captions = workload.hard_negatives_per_pair if side == "text" else 0
    if side in workload.precomputed_sides or side not in workload.trained_sides:
        return workload.forward_passes(side) + extra_captions
    training_pass = 1 + BACKWARD_COST + estimator.checkpointed_fraction(side, chunking.checkpointing(side))
    if estimator.model.trains_only_its_head(side):
        training_pass = 1
    kept_fraction = min(1, chunking.kept_chunks(side) * chunking.image_chunk / settings.local_batch)
    # The gradient cache runs a chunk once more without a graph, unless it keeps that chunk's graph.
    first_pass = 1 - kept_fraction if side in workload.mode.replayed_sides else 0
    queue_key_pass = 1 if side in workload.key_encoder_sides else 0
    return first_pass + training_pass + queue_key_pass + extra_captions * (1 + training_pass)


def _head_flops(workload: Workload) -> float:
    """Returns a pair's FLOPs in the heads on stored features: two forward passes, and a backward pass."""
    weights = sum(workload.parameters.trained_by_side[side] for side in workload.precomputed_sides)
    return 2 * weights * (2 + BACKWARD_COST)


def _loss_flops(workload: Workload, settings: Settings, chunking: Chunking) -> float:
    """Returns the FLOPs of a pair's dot products with all its candidates, for the logits and their gradients."""
    mode, queue = workload.mode, workload.queue
    batch_candidates = mode.candidates(settings.batch, chunking) * (1 + workload.hard_negatives_per_pair)
    products_per_logit = 3 if workload.loss == "sigmoid" else 4
    products = products_per_logit * batch_candidates * mode.has_in_batch_term
    products += 2 * len(workload.queued_sides) * (settings.batch + (queue.sample or queue.size))
    return 2 * workload.embed_dim * products  # a multiplication and an addition for each dimension


def locked_tower_flops(estimator: Estimator, settings: Settings) -> float:
    """Returns the FLOPs of one sample in those of the model's towers that a step does not run."""
    return sum(_forward_flops(estimator, side, settings) for side in estimator.workload.precomputed_sides)


def stored_flops(estimator: Estimator, settings: Settings) -> float:
    """Returns the FLOPs of precomputing one sample: in the locked towers, or for sentences in the original tower."""
    if original_clip := estimator.workload.original_clip:
        return _forward_flops(Estimator.of(TrainConfig(model=original_clip), estimator.device), "text", settings)
    return locked_tower_flops(estimator, settings)


def run_cost(estimator: Estimator, settings: Settings, chunking: Chunking) -> Cost:
    """Returns the cost of the estimator's run with these settings and this chunking."""
    workload = estimator.workload
    passes = {side: _forward_pass_equivalents(estimator, side, settings, chunking) for side in SIDES}
    tower_flops = sum(passes[side] * _forward_flops(estimator, side, settings) for side in SIDES)
    teacher_flops = 0.0
    if workload.teacher:
        teacher = Estimator.of(TrainConfig(model=workload.teacher), estimator.device)
        teacher_flops = sum(_forward_flops(teacher, side, settings) for side in SIDES)
    muon_flops = sum(map(muon.orthogonalisation_flops, workload.parameters.matrices)) / settings.batch
    per_pair = tower_flops + _head_flops(workload) + _loss_flops(workload, settings, chunking) + muon_flops
    return Cost(
        per_pair=per_pair, teacher_per_sample=teacher_flops, stored_per_sample=stored_flops(estimator, settings)
    )


def show_costs(estimator: Estimator, cost: Cost, epochs: float | None) -> dict[str, float]:
    """Prints the run's operations, and returns them for --json.

    A run that is meant to be cheaper, with a teacher or small images, is also compared with the main recipe.
    """
    say(f"Cost: {cost.describe(epochs)} (traced)")
    figures = {"flops_per_pair": cost.per_pair, "teacher_flops_per_sample": cost.teacher_per_sample}
    figures["stored_flops_per_sample"] = cost.stored_per_sample
    has_small_images = len(estimator.workload.image_sizes) > 1
    if cost.teacher_per_sample or has_small_images:
        main_estimator = Estimator.of(MAIN_RECIPE, torch.device("cuda"))
        settings = resolve_settings(read_ds_config(MAIN_RECIPE.ds_config), 1, main_estimator.device)
        assert settings.micro_batch and MAIN_RECIPE.epochs
        main_chunking = default_chunking(settings, settings.micro_batch, main_estimator.workload)
        main_cost = run_cost(main_estimator, settings, main_chunking)
        say(f"  recipes/main.yaml takes {main_cost.describe(MAIN_RECIPE.epochs)}")
        if epochs:
            figures["cost_beside_main_recipe"] = cost.per_sample(epochs) / main_cost.per_sample(MAIN_RECIPE.epochs)
            say(f"  so this run takes {figures['cost_beside_main_recipe']:.0%} of that")
    return figures
