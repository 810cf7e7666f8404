"""Judges a run's health from its metrics alone, so that a resumed run can restore the verdict by replaying them.

A step's metrics describe the weights that the step began with. So they say nothing about a checkpoint that is written
after that step: only the next step's metrics do.

What a model has learnt is measured by its margin: how far the logit of a matching pair lies above the mean logit of the
others. It is 0 at chance under every loss and batch size, and above 10 for a trained CLIP.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

CHANCE_MARGIN = 0.1
"""A model with a lower margin is at chance."""
LEARNT_MARGIN = 0.5
"""A model that reaches this margin is clearly better than chance."""
SMOOTHING = 0.1
"""The weight of the newest step in the moving averages."""
COLLAPSED_SPREAD = 1e-3
"""Embeddings whose spread is lower have collapsed to one point."""
MIN_STEPS = 3
"""A symptom counts after this many steps in a row. Fewer may be due to bad batches."""
# A model that has learnt nothing yet often collapses for some steps, and recovers. So a collapse that begins before
# any learning, or in the first EARLY_STEPS steps, counts only after EARLY_COLLAPSE_STEPS.
EARLY_STEPS, EARLY_COLLAPSE_STEPS = 10, 50
LOSS_TOLERANCE = 1
"""A loss is in excess once it lies this far above both the best loss and the loss at chance."""
MAX_SHORTFALL = 30
"""The `shortfall` at which a run counts as forgetting. A large setback reaches it soon, and a small one late."""


class Divergence(Enum):
    """The ways in which a run diverges."""

    NOT_FINITE = auto()
    COLLAPSED = auto()
    FORGETTING = auto()


@dataclass
class HealthState:
    """A summary of a run's metrics so far, from which its health is judged."""

    chance_loss: float
    """The loss of a model that guesses."""
    sums_positives: bool = False
    """Whether the loss grows with the number of a pair's positives, as the sigmoid loss does."""
    steps: int = 0
    skipped_steps: int = 0
    last_step: int = 0
    # These three count the steps in a row, up to the last one, that had the symptom.
    unhealthy_steps: int = 0
    not_finite_steps: int = 0
    collapsed_steps: int = 0
    shortfall: float = 0.0
    """The margin that was lost or the loss that was in excess, summed over the steps of the current setback."""
    # Moving averages.
    margin: float = 0.0
    loss: float | None = None
    # The moving averages at the last step at which either of them improved.
    best_margin: float = 0.0
    best_loss: float = math.inf
    loss_scale: float = math.inf
    """fp16's loss scale at the last step, or 1 in other precisions. It is infinite before the first step."""
    image_size: int | None = None
    """The side of the last step's images. It is None unless the run trains on several sizes."""

    @classmethod
    def replay(cls, rows: Iterable[dict[str, Any]], candidates: float, sums_positives: bool = False) -> "HealthState":
        """Returns the state after these rows of metrics.jsonl. An image chooses among at most `candidates` captions."""
        state = cls(chance_loss=math.log(candidates), sums_positives=sums_positives)
        for row in rows:
            if "loss" in row:  # The other rows are evaluations.
                state.observe(row)
        return state

    def observe(self, row: dict[str, Any]) -> None:
        """Updates the state with one step's metrics."""
        self.steps += 1
        self.skipped_steps += row["skipped"]
        self.last_step = row["step"]
        if row.get("image_size") != self.image_size:  # a new size raises the loss, but is no divergence
            self.image_size, self.loss, self.best_loss = row.get("image_size"), None, math.inf
        if self._track_finiteness(row):
            self.not_finite_steps = 0
            is_healthy = self._track_learning(row)
        else:
            self.not_finite_steps += 1
            is_healthy = False
        self.unhealthy_steps = 0 if is_healthy else self.unhealthy_steps + 1

    def _track_finiteness(self, row: dict[str, Any]) -> bool:
        """Notes the step's loss scale, and returns whether its loss and gradient count as finite."""
        scale, previous_scale = row.get("loss_scale", 1.0), self.loss_scale
        self.loss_scale = scale
        values = (row[name] for name in ("loss", "logit_scale", "positive_similarity"))
        if not all(value is not None and math.isfinite(value) for value in values):
            return False
        # A skipped update is normal while fp16's loss scale is still falling towards a value that works.
        is_scale_falling = 1 <= scale < previous_scale
        return not row["skipped"] or is_scale_falling

    def _track_learning(self, row: dict[str, Any]) -> bool:
        """Updates the moving averages, and returns whether the model matches pairs about as well as it once did."""
        positive_cosine, negative_cosine = row["positive_similarity"], row["negative_similarity"]
        positives_per_pair = row.get("positives_per_pair", 1)
        batch_size = row["samples"] / row["step"]
        if positives_per_pair >= batch_size > 1:
            # All pairs are positives for each other, so there is no margin to judge by, and the last verdict stands.
            return not self.unhealthy_steps
        loss = row["loss"] / positives_per_pair if self.sums_positives else row["loss"]
        margin = row["logit_scale"] * (positive_cosine - negative_cosine)
        self.margin += SMOOTHING * (margin - self.margin)
        self.loss = loss if self.loss is None else self.loss + SMOOTHING * (loss - self.loss)

        # An embedding whose length overflows is normalised to zero.
        is_collapsed = row["embedding_spread"] < COLLAPSED_SPREAD or positive_cosine == negative_cosine == 0
        # An overconfident model lowers its loss by giving margin up, so both must have worsened. A margin near
        # chance is mostly noise, so losing it cannot begin an unhealthy stretch, but it has to be regained to end one.
        has_worsened = margin < self.best_margin / 2 and loss > self.best_loss
        is_forgetting = has_worsened and (self.has_learnt or self.unhealthy_steps > 0)
        excess_loss = loss - max(self.best_loss, self.chance_loss) - LOSS_TOLERANCE
        lost_margin = self.best_margin - margin if is_forgetting else 0
        step_shortfall = max(lost_margin, excess_loss)
        self.shortfall = self.shortfall + step_shortfall if step_shortfall else 0.0
        self.collapsed_steps = self.collapsed_steps + 1 if is_collapsed else 0
        if is_collapsed or step_shortfall:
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
        """The step at which the current stretch of unhealthy steps began. In a healthy run, it is the next step."""
        return self.last_step + 1 - self.unhealthy_steps

    @property
    def divergence(self) -> Divergence | None:
        """The way in which the run has diverged, once a symptom has lasted too long to be noise. Otherwise None."""
        if self.not_finite_steps >= MIN_STEPS:
            return Divergence.NOT_FINITE
        had_begun_to_learn = self.best_margin >= CHANCE_MARGIN and self.first_unhealthy_step > EARLY_STEPS
        collapse_limit = MIN_STEPS if self.has_learnt or had_begun_to_learn else EARLY_COLLAPSE_STEPS
        if self.collapsed_steps >= collapse_limit:
            return Divergence.COLLAPSED
        if self.unhealthy_steps >= MIN_STEPS and self.shortfall >= MAX_SHORTFALL:
            return Divergence.FORGETTING
        return None
