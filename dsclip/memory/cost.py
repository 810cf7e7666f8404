"""The operations that a run takes, traced. They compare recipes, and do not depend on the machine."""

from dataclasses import dataclass

import torch

from dsclip.config import ModelConfig, QueueConfig, TrainConfig
from dsclip.config.model import DEFAULT_MODEL
from dsclip.engine.json.file import read_ds_config
from dsclip.engine.json.settings import Settings, resolve
from dsclip.engine.optim import muon
from dsclip.memory.estimate import Estimator
from dsclip.memory.search import TYPICAL_CAPTION_TOKENS, default_chunking
from dsclip.models.towers.pair import SIDES
from dsclip.step.modes import BACKWARD_PASS
from dsclip.step.passes.chunks import Chunking
from dsclip.step.workload import Workload
from dsclip.utils.console import say
from dsclip.utils.units import format_epochs

MAIN_RECIPE = TrainConfig(
    "24gb-bf16", epochs=32, model=ModelConfig(DEFAULT_MODEL), queue=QueueConfig(65536, sides="text")
)
"""What recipes/main.yaml says."""


@dataclass(frozen=True)
class Cost:
    """In floating-point operations."""

    per_pair: float
    """In a step, as the mean over the run's image sizes."""
    teacher_per_sample: float
    """For an image with one caption, once."""
    stored_per_sample: float
    """The same, of the locked towers whose embeddings are stored."""

    @property
    def once_per_sample(self) -> float:
        """Of the passes over the data before the first step."""
        return self.teacher_per_sample + self.stored_per_sample

    def per_sample(self, epochs: float) -> float:
        """Of the whole run, for each sample of its data."""
        return epochs * self.per_pair + self.once_per_sample

    def describe(self, epochs: float | None) -> str:
        """In one line."""
        text = f"{self.per_pair / 1e9:,.3g} GFLOP a pair"
        if epochs:
            text += f" for {format_epochs(epochs)}"
        if self.teacher_per_sample:
            text += f", and {self.teacher_per_sample / 1e9:,.3g} for the teacher's one pass"
        if self.stored_per_sample:
            text += f", and {self.stored_per_sample / 1e9:,.3g} for the locked towers' one pass"
        return text + (f": {self.per_sample(epochs) / 1e12:,.3g} TFLOP for each sample of the data" if epochs else "")


def _forward(estimator: Estimator, side: str, settings: Settings) -> float:
    """Of one image, as the mean over the run, or of one caption of typical length."""
    if side == "text":
        model = estimator.model
        typical = model.tokenizer(["a " * (TYPICAL_CAPTION_TOKENS - 2)])  # with its start and end tokens
        fraction = int(estimator.towers.text.lengths(typical)) / model.context_length
        return fraction * estimator.footprint(side, settings).flops_per_row
    images = estimator.workload.images
    return sum(each.fraction * estimator.footprint(side, settings, size=each.size).flops_per_row for each in images)


def _passes(estimator: Estimator, side: str, settings: Settings, chunking: Chunking) -> float:
    """What a pair takes of this tower in one step, in forward passes."""
    workload = estimator.workload
    extra = workload.extra_captions if side == "text" else 0
    if side in workload.stored_sides or side not in workload.trained_sides:
        return workload.passes(side) + extra
    with_graph = 1 + BACKWARD_PASS + estimator.checkpointed_fraction(side, chunking.checkpointing(side))
    if estimator.model.trains_only_its_head(side):
        with_graph = 1
    kept = min(1, chunking.kept_chunks(side) * chunking.image_chunk / settings.local_batch)
    first_pass = (1 - kept) * (side in workload.mode.cached_sides)
    return first_pass + with_graph + (side in workload.keyed_sides) + extra * (1 + with_graph)


def _heads(workload: Workload) -> float:
    """A pair's operations in the heads on stored features. A head is embedded, replayed and taken backward."""
    weights = sum(workload.parameters.trained_by_side[side] for side in workload.stored_sides)
    return 2 * weights * (2 + BACKWARD_PASS)


def _loss(workload: Workload, settings: Settings, chunking: Chunking) -> float:
    """A pair's part of the products with all its candidates, for the logits and for their gradients."""
    mode, queue = workload.mode, workload.queue
    in_batch = mode.candidates(settings.batch, chunking) * (1 + workload.extra_captions)
    products_per_logit = 3 if workload.loss == "sigmoid" else 4
    products = products_per_logit * in_batch * mode.has_in_batch_term
    products += 2 * len(workload.queued_sides) * (settings.batch + (queue.sample or queue.size))
    return 2 * workload.embed_dim * products


def run_cost(estimator: Estimator, settings: Settings, chunking: Chunking) -> Cost:
    """The cost of the estimator's run with this plan."""
    towers = sum(_passes(estimator, side, settings, chunking) * _forward(estimator, side, settings) for side in SIDES)
    teachers = 0.0
    if estimator.workload.teacher:
        teacher = Estimator.of(TrainConfig(model=estimator.workload.teacher), estimator.device)
        teachers = sum(_forward(teacher, side, settings) for side in SIDES)
    update = sum(map(muon.orthogonalisation_flops, estimator.workload.parameters.matrices)) / settings.batch
    stored = sum(_forward(estimator, side, settings) for side in estimator.workload.stored_sides)
    per_pair = towers + _heads(estimator.workload) + _loss(estimator.workload, settings, chunking) + update
    return Cost(per_pair, teachers, stored)


def show_costs(estimator: Estimator, cost: Cost, epochs: float | None) -> dict[str, float]:
    """Print and return the run's operations. A run that is meant to be cheaper is set beside the main recipe."""
    say(f"Cost: {cost.describe(epochs)} (traced)")
    figures = {"flops_per_pair": cost.per_pair, "teacher_flops_per_sample": cost.teacher_per_sample}
    figures["stored_flops_per_sample"] = cost.stored_per_sample
    if cost.teacher_per_sample or len(estimator.workload.images) > 1:
        main = Estimator.of(MAIN_RECIPE, torch.device("cuda"))
        settings = resolve(read_ds_config(MAIN_RECIPE.ds_config), 1, main.device)
        assert settings.micro and MAIN_RECIPE.epochs
        main_cost = run_cost(main, settings, default_chunking(settings, settings.micro, main.workload))
        say(f"  recipes/main.yaml takes {main_cost.describe(MAIN_RECIPE.epochs)}")
        if epochs:
            figures["cost_beside_main_recipe"] = cost.per_sample(epochs) / main_cost.per_sample(MAIN_RECIPE.epochs)
            say(f"  so this run takes {figures['cost_beside_main_recipe']:.0%} of that")
    return figures
