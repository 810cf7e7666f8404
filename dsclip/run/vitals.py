"""Whether a run is healthy, judged from its steps' metrics alone, so that a resumed run can replay them.

A step's metrics describe the weights that it began with. So they tell nothing about a checkpoint that is written
after that step: only the next step does.

What a model has learnt is measured by its margin: how far the logit of a matching pair lies above the mean logit of
the others. It is 0 at chance under every loss and batch size, and above 10 for a trained CLIP.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

CHANCE_MARGIN, LEARNT_MARGIN = 0.1, 0.5
SMOOTHING = 0.1
COLLAPSED_SPREAD = 1e-3
MIN_STEPS = 3
"""Fewer unhealthy steps in a row may be due to their batches."""
EARLY_STEPS, EARLY_COLLAPSE_STEPS = 10, 50
"""A model that has learnt nothing yet often collapses for some steps, and recovers."""
MAX_SHORTFALL = 30
"""Missing margin or excess loss, summed over steps. So a large setback counts soon, and one within the noise late."""


class Trouble(Enum):
    """The ways in which a run diverges."""

    NOT_FINITE = auto()
    COLLAPSED = auto()
    FORGETTING = auto()


@dataclass
class Vitals:
    """What the steps so far add up to."""

    chance_loss: float
    """The loss of a model that guesses."""
    sums_positives: bool = False
    """Whether the loss grows with the number of a pair's positives, as the sigmoid loss does."""
    steps: int = 0
    skipped: int = 0
    last_step: int = 0
    unhealthy_steps: int = 0
    """In a row, up to the last step. The same holds for the next three."""
    not_finite_steps: int = 0
    collapsed_steps: int = 0
    shortfall: float = 0.0
    margin: float = 0.0
    """A moving average, as is the loss."""
    loss: float | None = None
    best_margin: float = 0.0
    """The moving averages when one of the two last improved."""
    best_loss: float = math.inf
    loss_scale: float = math.inf
    image_size: int | None = None

    @classmethod
    def replay(cls, rows: Iterable[dict[str, Any]], candidates: float, sums_positives: bool = False) -> "Vitals":
        """From the rows of metrics.jsonl. An image chooses among at most `candidates` captions."""
        vitals = cls(math.log(candidates), sums_positives)
        for row in rows:
            if "loss" in row:
                vitals.observe(row)
        return vitals

    def observe(self, row: dict[str, Any]) -> None:
        """Take in one step's metrics."""
        self.steps += 1
        self.skipped += row["skipped"]
        self.last_step = row["step"]
        if row.get("image_size") != self.image_size:  # the setback that another size brings is no divergence
            self.image_size, self.loss, self.best_loss = row.get("image_size"), None, math.inf
        if self._is_finite(row):
            self.not_finite_steps = 0
            is_healthy = self._follow_learning(row)
        else:
            self.not_finite_steps += 1
            is_healthy = False
        self.unhealthy_steps = 0 if is_healthy else self.unhealthy_steps + 1

    def _is_finite(self, row: dict[str, Any]) -> bool:
        scale, previous_scale = row.get("loss_scale", 1.0), self.loss_scale
        self.loss_scale = scale
        figures = (row[name] for name in ("loss", "logit_scale", "positive_similarity"))
        if not all(figure is not None and math.isfinite(figure) for figure in figures):
            return False
        # While fp16's loss scale still falls under a finite loss, it is only finding its level.
        return not row["skipped"] or 1 <= scale < previous_scale

    def _follow_learning(self, row: dict[str, Any]) -> bool:
        """Returns whether the model still tells its pairs apart about as well as it once did."""
        positive, negative, loss = row["positive_similarity"], row["negative_similarity"], row["loss"]
        positives = row.get("positives_per_pair", 1)
        if positives * row["step"] >= row["samples"] > row["step"]:  # one group has no negatives to be judged by
            return not self.unhealthy_steps
        loss /= positives if self.sums_positives else 1
        margin = row["logit_scale"] * (positive - negative)
        self.margin += SMOOTHING * (margin - self.margin)
        self.loss = loss if self.loss is None else self.loss + SMOOTHING * (loss - self.loss)

        # An embedding whose length overflows is normalised to zero.
        is_collapsed = row["embedding_spread"] < COLLAPSED_SPREAD or positive == negative == 0
        # An overconfident model lowers its loss by giving margin up, so both must have worsened. A margin near
        # chance is mostly noise: it cannot begin an unhealthy stretch, but has to be regained to end one.
        has_worsened = margin < self.best_margin / 2 and loss > self.best_loss
        is_forgetting = has_worsened and (self.has_learnt or self.unhealthy_steps > 0)
        excess_loss = loss - max(self.best_loss, self.chance_loss) - 1
        shortfall = max(self.best_margin - margin if is_forgetting else 0, excess_loss)
        self.shortfall = self.shortfall + shortfall if shortfall else 0.0
        self.collapsed_steps = self.collapsed_steps + 1 if is_collapsed else 0
        if is_collapsed or shortfall:
            return False
        if self.margin > self.best_margin or self.loss < self.best_loss:
            self.best_margin, self.best_loss = self.margin, self.loss
        return True

    @property
    def has_learnt(self) -> bool:
        """Whether the model has been clearly better than chance."""
        return self.best_margin >= LEARNT_MARGIN

    @property
    def first_unhealthy_step(self) -> int:
        """Where the present stretch of unhealthy steps began. In a healthy run, it is the step to come."""
        return self.last_step + 1 - self.unhealthy_steps

    @property
    def trouble(self) -> Trouble | None:
        """What is wrong with the run, once it has lasted too long to be noise."""
        if self.not_finite_steps >= MIN_STEPS:
            return Trouble.NOT_FINITE
        had_begun_to_learn = self.best_margin >= CHANCE_MARGIN and self.first_unhealthy_step > EARLY_STEPS
        if self.collapsed_steps >= (MIN_STEPS if self.has_learnt or had_begun_to_learn else EARLY_COLLAPSE_STEPS):
            return Trouble.COLLAPSED
        if self.unhealthy_steps >= MIN_STEPS and self.shortfall >= MAX_SHORTFALL:
            return Trouble.FORGETTING
        return None
