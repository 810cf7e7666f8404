"""Warns the user when a run goes wrong, and ends a run that cannot succeed.

health_state.py keeps the statistics by which it judges. Chief among them is the margin: how far the logit of a matching
pair lies above the mean logit of the others, which is 0 at chance.
"""

import math
from collections import Counter, deque
from typing import Any, NoReturn

from dsclip.config import QueueConfig
from dsclip.engine.json.file import AUTO
from dsclip.engine.json.settings import Settings
from dsclip.errors import UserError
from dsclip.models.formats import probe
from dsclip.models.model import Model
from dsclip.run.health_state import CHANCE_MARGIN, MIN_STEPS, Divergence, HealthState
from dsclip.run.saving import Saver
from dsclip.run.spec import RunSpec
from dsclip.step.step import Step
from dsclip.utils.console import notice
from dsclip.utils.units import pluralize

# A run is ended after so many steps in a row with one of these symptoms.
MAX_NOT_FINITE_STEPS = 10
MAX_STEPS_BACK_AT_CHANCE = 500
MAX_OVERFILTERED_STEPS = 10
MIN_UNFILTERED_FRACTION = 0.05
"""A step in which fewer pairs pass the filter is overfiltered. Filters of web data keep a tenth or more."""

STEPS_TO_LEARN = 100
"""A run of this length fails unless it beats chance. A shorter one may be a trial of speed or memory."""
FINAL_COLLAPSED_STEPS = 20
"""A run fails if its embeddings were collapsed in this many of its last steps."""
MIN_EMBEDDING_LENGTH = 0.5
"""Embeddings are normalised to length 1, so a shorter one has been zeroed by an overflow."""

# A warning is given once MANY_SKIPS of the last RECENT_STEPS updates were skipped.
MANY_SKIPS, RECENT_STEPS = 8, 50
# The queue is stale once its drift exceeds STALE_DRIFT for STALE_STEPS steps. In the ablation, healthy runs stay
# below 0.03, and a queue of the towers' own embeddings reaches 0.5.
STALE_DRIFT, STALE_STEPS = 0.1, 50
# The device is starved once it waits for the loader for this fraction of the time, in so many steps in a row.
STARVED_FRACTION, STARVED_STEPS = 0.2, 5

DEFAULT_MOMENTUM = QueueConfig.momentum
MIN_SAFE_MOMENTUM = 0.9
"""With a lower one, the EMA encoders change so fast that the queue's keys go stale."""
MOMENTUM_ADVICE = f"Set --queue.momentum {DEFAULT_MOMENTUM}."
DATA_ADVICE = "See with `dsclip check` whether images and captions match. If so, try more steps or another --optim.lr."
FILTER_ADVICE = "Lower --filter.threshold, or give a --filter.share in its place, which means the same for any model."


def can_embed(step: Step, model: Model) -> bool:
    """Returns whether both towers give embeddings of unit length. Every rank must call it.

    Weights that have diverged give NaN or zero embeddings.
    """
    with step.phase("evaluation"), step.towers.evaluating():
        lengths = probe.embeddings(model, step.engine.encode, step.comm.device).norm(dim=1)
    return all(step.comm.exchange("can embed", bool((lengths > MIN_EMBEDDING_LENGTH).all())))


def _learning_rate_advice(settings: Settings) -> str:
    """Returns the advice to lower the learning rate, naming the flag or JSON key that actually sets it."""
    for block, key in (("scheduler", "warmup_max_lr"), ("optimizer", "lr")):
        params = (settings.user_json.get(block) or {}).get("params") or {}
        if params.get(key, AUTO) != AUTO:
            return f'Lower "{block}.params.{key}" in the DeepSpeed JSON, which overrules --optim.lr.'
    return "Lower --optim.lr, or lengthen --optim.warmup."


class HealthMonitor:
    """Judges a run from its metrics.

    Every rank sees the same metrics, so all reach the same verdict at the same step.
    """

    def __init__(self, spec: RunSpec, state: HealthState, saver: Saver) -> None:
        self._config, self._settings, self._state, self._saver = spec.config, spec.settings, state, saver
        self._streaks: Counter[str] = Counter()
        """For each named condition, the number of steps in a row in which it has held."""
        self._recent_skip_flags: deque[bool] = deque(maxlen=RECENT_STEPS)
        self._reported_topics: set[str] = set()
        self._last_row: dict[str, Any] = {}

    def check_step(self, row: dict[str, Any]) -> None:
        """Checks a step's row of metrics, and warns or raises if the run is going wrong.

        Call it before the step's checkpoint is written: if it raises, the state must not be saved.
        """
        state = self._state
        state.observe(row)
        overfiltered_steps = self._update_streak("overfiltered", self._drops_almost_all_pairs(row))
        # A step's metrics describe the weights after the step before it. The first overfiltered step still began
        # with weights that the filter had not harmed.
        is_healthy = not state.unhealthy_steps and overfiltered_steps <= 1
        self._saver.record_health(row["step"] - 1, is_healthy)
        if overfiltered_steps >= MAX_OVERFILTERED_STEPS:
            self._roll_back_and_fail(self._filter_diagnosis(row), FILTER_ADVICE)
        is_back_at_chance = state.has_learnt and state.margin < CHANCE_MARGIN
        is_beyond_recovery = is_back_at_chance and state.unhealthy_steps >= MAX_STEPS_BACK_AT_CHANCE
        if is_beyond_recovery or state.not_finite_steps >= MAX_NOT_FINITE_STEPS:
            self._roll_back_and_fail(self._diagnosis(), self._remedy())
        self._warn_of_divergence()
        self._warn_of_skipped_updates(row)
        self._warn_of_stale_queue(row)
        self._warn_of_slow_loader(row)
        self._last_row = row

    def check_end(self, can_embed: bool) -> None:
        """Raises unless the run has produced a usable model.

        `can_embed` says whether the final weights give embeddings, since no step's metrics describe the last update.
        """
        state = self._state
        if state.divergence is Divergence.NOT_FINITE:
            self._roll_back_and_fail(self._diagnosis(), self._remedy())
        if not can_embed:
            self._roll_back_and_fail("The run diverged: its last weights give no finite embeddings.", self._remedy())
        if state.steps and state.skipped_steps == state.steps:
            remedy = self._loss_scale_advice() if self._is_fp16 else self._remedy()
            diagnosis = "The run learnt nothing: the gradient of every step was not finite."
            self._roll_back_and_fail(diagnosis, remedy, to_start=True)
        if state.steps and self._streaks["overfiltered"] >= min(MIN_STEPS, state.steps):
            self._roll_back_and_fail(self._filter_diagnosis(self._last_row), FILTER_ADVICE)
        if state.divergence or state.collapsed_steps >= FINAL_COLLAPSED_STEPS:
            raise UserError(
                f"{self._diagnosis()} model/ has its last weights all the same.\n"
                f"{self._remedy()} {self._saver.describe_resumption()}"
            )
        if state.steps >= STEPS_TO_LEARN and state.best_margin < CHANCE_MARGIN:
            raise UserError(
                f"The run learnt nothing: after {state.steps:,} steps, an image is no nearer to its own caption "
                "than to the others. model/ has its last weights all the same.\n"
                f"{MOMENTUM_ADVICE if self._has_stale_keys else DATA_ADVICE} Then start again in another --out."
            )
        if state.collapsed_steps >= MIN_STEPS:
            notice(f"The run ends with collapsed embeddings, so its model is of little use. {self._remedy()}")
        if state.skipped_steps >= max(MANY_SKIPS, state.steps / 100):
            notice(f"{state.skipped_steps:,} of the run's {state.steps:,} steps were skipped, and changed nothing.")
        if not state.unhealthy_steps:
            self._saver.finish()

    def _roll_back_and_fail(self, diagnosis: str, remedy: str, to_start: bool = False) -> NoReturn:
        """Sets the unhealthy checkpoints aside, or all with `to_start`, and ends the run with this explanation."""
        raise UserError(f"{diagnosis}\n{remedy} {self._saver.roll_back(to_start)}")

    @property
    def _is_fp16(self) -> bool:
        return self._settings.precision == "fp16"

    @property
    def _has_stale_keys(self) -> bool:
        return self._config.queue.size > 0 and self._config.queue.momentum < MIN_SAFE_MOMENTUM

    def _diagnosis(self) -> str:
        """Returns a sentence that says at which step the run diverged, and how that shows."""
        state = self._state
        if state.divergence is Divergence.NOT_FINITE:
            steps = pluralize(state.not_finite_steps, "step")
            symptom = f"the loss or its gradient was not finite for {steps} in a row, so none of them was applied"
        elif state.collapsed_steps >= MIN_STEPS:
            symptom = "the embeddings have collapsed, so that one tower gives all its inputs nearly the same one"
        else:
            symptom = f"its loss has risen from {state.best_loss:.3g}, and it has lost most of what it had learnt"
        return f"The run diverged at step {state.first_unhealthy_step:,}: {symptom}."

    def _drops_almost_all_pairs(self, row: dict[str, Any]) -> bool:
        """Returns whether --filter.threshold has dropped almost every pair of this step."""
        unfiltered_fraction = 1 - row["filtered_pairs"] / self._settings.batch
        return self._config.filter.threshold is not None and unfiltered_fraction < MIN_UNFILTERED_FRACTION

    def _filter_diagnosis(self, row: dict[str, Any]) -> str:
        """Returns the explanation for a run whose filter drops almost every pair."""
        median, highest = row["filter_median_similarity"], row["filter_highest_similarity"]
        return (
            f"The filter has dropped almost every pair for {pluralize(self._streaks['overfiltered'], 'step')}, so the "
            f"run cannot learn. --filter.threshold is {self._config.filter.threshold:g}, and at step {row['step']:,} "
            f"the pairs' median similarity was {median:.2f} and the highest {highest:.2f}."
        )

    def _remedy(self) -> str:
        """Returns the advice that best fits the symptoms of the divergence."""
        learning_rate_advice = _learning_rate_advice(self._settings)
        if self._state.not_finite_steps and self._is_fp16:
            return f"{learning_rate_advice} fp16 overflows easily, so use bf16 if the GPU has it."
        if not self._state.not_finite_steps and self._has_stale_keys:
            return MOMENTUM_ADVICE
        return learning_rate_advice

    def _loss_scale_advice(self) -> str:
        """Returns the advice to start fp16's loss scale at the value to which it has fallen."""
        power = int(math.log2(max(1, self._state.loss_scale)))
        return f'fp16\'s loss scale has fallen to 2^{power}: set "fp16.initial_scale_power" to at most {power}.'

    def _update_streak(self, name: str, holds: bool) -> int:
        """Returns for how many steps in a row, this one included, the named condition has held."""
        self._streaks[name] = self._streaks[name] + 1 if holds else 0
        return self._streaks[name]

    def _warn_once(self, topic: str, message: str) -> None:
        if topic not in self._reported_topics:
            self._reported_topics.add(topic)
            notice(message)

    def _warn_of_divergence(self) -> None:
        """Warns of a divergence whose loss is still finite, and reports a recovery from one.

        Such a loss may come down again, so the run goes on and the user decides.
        """
        may_recover = self._state.divergence in (Divergence.COLLAPSED, Divergence.FORGETTING)
        has_warned = "divergence" in self._reported_topics
        if may_recover and not has_warned:
            advice = f"{self._remedy()} {self._saver.describe_resumption()}"
            message = f"{self._diagnosis()}\nIt goes on, and may recover. If not, stop it. {advice}"
            self._warn_once("divergence", message)
        elif has_warned and not self._state.unhealthy_steps:
            self._reported_topics.remove("divergence")
            notice(f"The run has recovered at step {self._state.last_step:,}.")

    def _warn_of_skipped_updates(self, row: dict[str, Any]) -> None:
        """Warns if many recent updates were skipped.

        The warning waits for an update that is applied, so that it can name a loss scale that works.
        """
        self._recent_skip_flags.append(row["skipped"])
        skip_count = sum(self._recent_skip_flags)
        if skip_count < MANY_SKIPS or row["skipped"]:
            return
        symptom = f"{skip_count} of the last {len(self._recent_skip_flags)} steps were skipped"
        if not self._is_fp16:
            message = f"{symptom}, because their gradient was not finite. {_learning_rate_advice(self._settings)}"
        elif self._state.steps <= RECENT_STEPS:
            message = f"{symptom}, because their gradient overflowed. {self._loss_scale_advice()}"
        else:
            message = f"{symptom}, because their gradient overflowed fp16. Use bf16 if the GPU has it."
        self._warn_once("skips", message)

    def _warn_of_stale_queue(self, row: dict[str, Any]) -> None:
        """Warns if the queue's keys drift while the model stays at chance.

        Drift is how much less similar the images are to queued captions than to their batch's other captions.
        That alone is harmless: a healthy run has it too, while the queue holds keys from its first steps.
        """
        momentum = self._config.queue.momentum
        oldest_key_age = 2 * row.get("queue_age", 0)  # The metric is the mean age, and the ages are spread evenly.
        oldest_key_step = row["step"] - oldest_key_age
        has_settled = oldest_key_step > 1 / (1 - momentum)  # until then, the EMA is a plain mean of all steps
        is_stale = has_settled and row.get("queue_drift", 0) > STALE_DRIFT and self._state.margin < CHANCE_MARGIN
        if self._update_streak("stale", is_stale) == STALE_STEPS:
            advice = MOMENTUM_ADVICE if momentum < DEFAULT_MOMENTUM else "Lower --queue.size or --optim.lr."
            notice(
                f"Training is collapsing: for {STALE_STEPS} steps, the towers have told the queue's keys apart by "
                f"their age, not their content. {advice}"
            )

    def _warn_of_slow_loader(self, row: dict[str, Any]) -> None:
        """Warns if the device keeps waiting for the loader."""
        if self._update_streak("starved", row["wait_share"] > STARVED_FRACTION) == STARVED_STEPS:
            self._warn_once(
                "starved",
                f"The device waits for the loader {row['wait_share']:.0%} of the time. "
                "Raise --data.workers, or store smaller images with `dsclip pack`.",
            )
