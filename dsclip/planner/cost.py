"""The operations that a run takes, traced. They compare recipes, and do not depend on the machine."""

from dataclasses import dataclass

from dsclip.config import DEFAULT_MODEL, ModelConfig, QueueConfig, TrainConfig
from dsclip.engine.settings import Settings
from dsclip.models.names import about_the_teacher
from dsclip.models.towers.pair import SIDES
from dsclip.planner.estimate import Estimator
from dsclip.planner.search import TYPICAL_CAPTION_TOKENS
from dsclip.step.chunks import Chunking
from dsclip.step.modes import BACKWARD_PASS
from dsclip.utils.console import format_epochs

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

    def per_sample(self, epochs: float) -> float:
        """Of the whole run, for each sample of its data."""
        return epochs * self.per_pair + self.teacher_per_sample

    def describe(self, epochs: float | None) -> str:
        """In one line."""
        text = f"{self.per_pair / 1e9:,.3g} GFLOP a pair"
        if epochs:
            text += f" for {format_epochs(epochs)}"
        if self.teacher_per_sample:
            text += f", and {self.teacher_per_sample / 1e9:,.3g} for the teacher's one pass"
        return text + (f": {self.per_sample(epochs) / 1e12:,.3g} TFLOP for each sample of the data" if epochs else "")


def _forward(estimator: Estimator, side: str, settings: Settings) -> float:
    """Of one image, as the mean over the run, or of one caption of typical length."""
    full = estimator.footprint(side, settings).flops_per_row
    if side == "text":
        model = estimator.model
        typical = model.tokenizer(["a " * (TYPICAL_CAPTION_TOKENS - 2)])  # with its start and end tokens
        return full * int(estimator.towers.text.lengths(typical)) / model.context_length
    small = estimator.config.small_images
    if not small.size:
        return full
    reduced = estimator.footprint(side, settings, size=(small.size, small.size)).flops_per_row
    return small.fraction * reduced + (1 - small.fraction) * full


def _passes(estimator: Estimator, side: str, settings: Settings, chunking: Chunking) -> float:
    """What a pair takes of this tower in one step, in forward passes."""
    mode, config = estimator.mode, estimator.config
    negatives = config.data.negatives_per_pair if side == "text" else 0
    if side not in estimator.towers.trained_sides:
        return 1 + negatives
    with_graph = 1 + BACKWARD_PASS + estimator.checkpointed_fraction(side, chunking.checkpointing(side))
    kept = min(1, chunking.kept_chunks(side) * chunking.image_chunk / settings.local_batch)
    first_pass = (1 - kept) * (side in mode.cached_sides)
    return first_pass + with_graph + mode.key_passes(side, config.queue) + negatives * (1 + with_graph)


def _loss(estimator: Estimator, settings: Settings, chunking: Chunking) -> float:
    """A pair's part of the products with all its candidates, for the logits and for their gradients."""
    mode, config = estimator.mode, estimator.config
    in_batch = mode.candidates(settings.batch, chunking) * (1 + config.data.negatives_per_pair)
    products_per_logit = 3 if (config.loss.kind or estimator.model.loss) == "sigmoid" else 4
    products = products_per_logit * in_batch * mode.has_in_batch_term
    products += 2 * len(mode.queued_sides) * (settings.batch + (config.queue.sample or config.queue.size))
    return 2 * estimator.model.embed_dim * products


def run_cost(estimator: Estimator, settings: Settings, chunking: Chunking) -> Cost:
    """The cost of the estimator's run with this plan."""
    towers = sum(_passes(estimator, side, settings, chunking) * _forward(estimator, side, settings) for side in SIDES)
    teachers = 0.0
    if estimator.config.distill.teacher:
        with about_the_teacher():
            teacher = Estimator(TrainConfig(model=estimator.config.distill.model), estimator.device)
        teachers = sum(_forward(teacher, side, settings) for side in SIDES)
    return Cost(towers + _loss(estimator, settings, chunking), teachers)
