"""Tells the user when a run goes wrong, and ends one that cannot succeed."""

import math
from collections import Counter, deque
from typing import Any, NoReturn

from dsclip.config import QueueConfig
from dsclip.engine.json.file import AUTO
from dsclip.engine.json.settings import Settings
from dsclip.errors import UserError
from dsclip.models.formats import probe
from dsclip.models.model import Model
from dsclip.run.saving import Saver
from dsclip.run.spec import RunSpec
from dsclip.run.vitals import CHANCE_MARGIN, MIN_STEPS, Trouble, Vitals
from dsclip.step.step import Step
from dsclip.utils.console import notice
from dsclip.utils.units import counted

MAX_NOT_FINITE_STEPS = 10
MAX_STEPS_BACK_AT_CHANCE = 500
STEPS_TO_LEARN, STEPS_TO_END_COLLAPSED = 100, 20
"""A shorter run may be a trial of speed or memory, so it need not beat chance."""
MANY_SKIPS, RECENT_STEPS = 8, 50
# In the ablation, healthy runs stay below 0.03, and a queue of the towers' own embeddings reaches 0.5.
STALE_DRIFT, STALE_STEPS = 0.1, 50
STARVED_FRACTION, STARVED_STEPS = 0.2, 5
USUAL_MOMENTUM = QueueConfig.momentum
SLOWER_EMA = f"Set --queue.momentum {USUAL_MOMENTUM}."
CHECK_DATA = "See with `dsclip check` whether images and captions match. If so, try more steps or another --optim.lr."
FILTER_LESS = "Lower --filter.threshold, or give a --filter.share in its place, which means the same for any model."
LEAST_UNFILTERED_FRACTION, MAX_OVERFILTERED_STEPS = 0.05, 10
"""Filters of web data keep a tenth or more."""


def can_embed(step: Step, model: Model) -> bool:
    """Whether both towers give embeddings of unit length, as ruined weights do not. Every rank must call it."""
    with step.phase("evaluation"), step.towers.evaluating():
        lengths = probe.embeddings(model, step.engine.encode, step.comm.device).norm(dim=1)
    return all(step.comm.exchange("can embed", bool((lengths > 0.5).all())))


def _lower_learning_rate(settings: Settings) -> str:
    """The advice to lower it, which must name the place that sets it."""
    for block, key in (("scheduler", "warmup_max_lr"), ("optimizer", "lr")):
        params = (settings.written.get(block) or {}).get("params") or {}
        if params.get(key, AUTO) != AUTO:
            return f'Lower "{block}.params.{key}" in the DeepSpeed JSON, which overrules --optim.lr.'
    return "Lower --optim.lr, or lengthen --optim.warmup."


class Health:
    """Every rank sees the same metrics, so all come to the same verdict at the same step."""

    def __init__(self, spec: RunSpec, vitals: Vitals, saver: Saver) -> None:
        self._config, self._settings, self._vitals, self._saver = spec.config, spec.settings, vitals, saver
        self._streaks: Counter[str] = Counter()
        self._recent_skips: deque[bool] = deque(maxlen=RECENT_STEPS)
        self._told: set[str] = set()
        self._last_row: dict[str, Any] = {}

    def check_step(self, row: dict[str, Any]) -> None:
        """Judge a step before its checkpoint is written. If it raises, the state is not one to save."""
        vitals = self._vitals
        vitals.observe(row)
        overfiltered_steps = self._streak("overfiltered", self._is_overfiltered(row))
        # The first such step began with weights that the filter had not harmed.
        self._saver.judge(row["step"] - 1, is_healthy=not vitals.unhealthy_steps and overfiltered_steps <= 1)
        if overfiltered_steps >= MAX_OVERFILTERED_STEPS:
            self._go_back(self._filter_diagnosis(row), FILTER_LESS)
        is_back_at_chance = vitals.has_learnt and vitals.margin < CHANCE_MARGIN
        is_beyond_recovery = is_back_at_chance and vitals.unhealthy_steps >= MAX_STEPS_BACK_AT_CHANCE
        if is_beyond_recovery or vitals.not_finite_steps >= MAX_NOT_FINITE_STEPS:
            self._go_back(self._diagnosis(), self._remedy())
        self._notice_trouble()
        self._notice_skips(row)
        self._notice_stale_queue(row)
        self._notice_starvation(row)
        self._last_row = row

    def check_end(self, can_embed: bool) -> None:
        """Raise unless the run has made a model to use. `can_embed` tells what the last update did."""
        vitals = self._vitals
        if vitals.trouble is Trouble.NOT_FINITE:
            self._go_back(self._diagnosis(), self._remedy())
        if not can_embed:
            self._go_back("The run diverged: its last weights give no finite embeddings.", self._remedy())
        if vitals.steps and vitals.skipped == vitals.steps:
            remedy = self._lower_loss_scale() if self._is_fp16 else self._remedy()
            self._go_back("The run learnt nothing: the gradient of every step was not finite.", remedy, to_start=True)
        if self._streaks["overfiltered"] >= min(MIN_STEPS, vitals.steps) > 0:
            self._go_back(self._filter_diagnosis(self._last_row), FILTER_LESS)
        if vitals.trouble or vitals.collapsed_steps >= STEPS_TO_END_COLLAPSED:
            raise UserError(
                f"{self._diagnosis()} model/ has its last weights all the same.\n"
                f"{self._remedy()} {self._saver.way_back()}"
            )
        if vitals.steps >= STEPS_TO_LEARN and vitals.best_margin < CHANCE_MARGIN:
            raise UserError(
                f"The run learnt nothing: after {vitals.steps:,} steps, an image is no nearer to its own caption "
                "than to the others. model/ has its last weights all the same.\n"
                f"{SLOWER_EMA if self._has_stale_keys else CHECK_DATA} Then start again in another --out."
            )
        if vitals.collapsed_steps >= MIN_STEPS:
            notice(f"The run ends with collapsed embeddings, so its model is of little use. {self._remedy()}")
        if vitals.skipped >= max(MANY_SKIPS, vitals.steps / 100):
            notice(f"{vitals.skipped:,} of the run's {vitals.steps:,} steps were skipped, and changed nothing.")
        if not vitals.unhealthy_steps:
            self._saver.finish()

    def _go_back(self, diagnosis: str, remedy: str, to_start: bool = False) -> NoReturn:
        raise UserError(f"{diagnosis}\n{remedy} {self._saver.go_back(to_start)}")

    @property
    def _is_fp16(self) -> bool:
        return self._settings.precision == "fp16"

    @property
    def _has_stale_keys(self) -> bool:
        return self._config.queue.size > 0 and self._config.queue.momentum < 0.9

    def _diagnosis(self) -> str:
        vitals = self._vitals
        if vitals.trouble is Trouble.NOT_FINITE:
            steps = counted(vitals.not_finite_steps, "step")
            symptom = f"the loss or its gradient was not finite for {steps} in a row, so none of them was applied"
        elif vitals.collapsed_steps >= MIN_STEPS:
            symptom = "the embeddings have collapsed, so that one tower gives all its inputs nearly the same one"
        else:
            symptom = f"its loss has risen from {vitals.best_loss:.3g}, and it has lost most of what it had learnt"
        return f"The run diverged at step {vitals.first_unhealthy_step:,}: {symptom}."

    def _is_overfiltered(self, row: dict[str, Any]) -> bool:
        """Whether --filter.threshold has left almost no pair in this step."""
        unfiltered = 1 - row["filtered_pairs"] / self._settings.batch
        return self._config.filter.threshold is not None and unfiltered < LEAST_UNFILTERED_FRACTION

    def _filter_diagnosis(self, row: dict[str, Any]) -> str:
        median, highest = row["filter_median_similarity"], row["filter_highest_similarity"]
        return (
            f"The filter has dropped almost every pair for {counted(self._streaks['overfiltered'], 'step')}, so the "
            f"run cannot learn. --filter.threshold is {self._config.filter.threshold:g}, and at step {row['step']:,} "
            f"the pairs' median similarity was {median:.2f} and the highest {highest:.2f}."
        )

    def _remedy(self) -> str:
        lower_learning_rate = _lower_learning_rate(self._settings)
        if self._vitals.not_finite_steps and self._is_fp16:
            return f"{lower_learning_rate} fp16 overflows easily, so use bf16 if the GPU has it."
        if not self._vitals.not_finite_steps and self._has_stale_keys:
            return SLOWER_EMA
        return lower_learning_rate

    def _lower_loss_scale(self) -> str:
        power = int(math.log2(max(1, self._vitals.loss_scale)))
        return f'fp16\'s loss scale has fallen to 2^{power}: set "fp16.initial_scale_power" to at most {power}.'

    def _streak(self, name: str, holds: bool) -> int:
        """For how many steps in a row, this one included, the condition has held."""
        self._streaks[name] = self._streaks[name] + 1 if holds else 0
        return self._streaks[name]

    def _notice_once(self, topic: str, message: str) -> None:
        if topic not in self._told:
            self._told.add(topic)
            notice(message)

    def _notice_trouble(self) -> None:
        """A loss that is still finite may come down again, so the run goes on and the user decides."""
        if self._vitals.trouble in (Trouble.COLLAPSED, Trouble.FORGETTING) and "trouble" not in self._told:
            advice = f"{self._remedy()} {self._saver.way_back()}"
            self._notice_once("trouble", f"{self._diagnosis()}\nIt goes on, and may recover. If not, stop it. {advice}")
        elif "trouble" in self._told and not self._vitals.unhealthy_steps:
            self._told.remove("trouble")
            notice(f"The run has recovered at step {self._vitals.last_step:,}.")

    def _notice_skips(self, row: dict[str, Any]) -> None:
        """It waits for a step that is applied, whose loss scale is one that works."""
        self._recent_skips.append(row["skipped"])
        skips = sum(self._recent_skips)
        if skips < MANY_SKIPS or row["skipped"]:
            return
        skipped = f"{skips} of the last {len(self._recent_skips)} steps were skipped"
        if not self._is_fp16:
            message = f"{skipped}, because their gradient was not finite. {_lower_learning_rate(self._settings)}"
        elif self._vitals.steps <= RECENT_STEPS:
            message = f"{skipped}, because their gradient overflowed. {self._lower_loss_scale()}"
        else:
            message = f"{skipped}, because their gradient overflowed fp16. Use bf16 if the GPU has it."
        self._notice_once("skips", message)

    def _notice_stale_queue(self, row: dict[str, Any]) -> None:
        """Drift alone is no harm: a healthy run has it too, while the queue holds keys from its first steps."""
        momentum = self._config.queue.momentum
        oldest_key_step = row["step"] - 2 * row.get("queue_age", 0)
        has_settled = oldest_key_step > 1 / (1 - momentum)  # until then, the EMA is a plain mean of all steps
        is_stale = has_settled and row.get("queue_drift", 0) > STALE_DRIFT and self._vitals.margin < CHANCE_MARGIN
        if self._streak("stale", is_stale) == STALE_STEPS:
            advice = SLOWER_EMA if momentum < USUAL_MOMENTUM else "Lower --queue.size or --optim.lr."
            notice(
                f"Training is collapsing: for {STALE_STEPS} steps, the towers have told the queue's keys apart by "
                f"their age, not their content. {advice}"
            )

    def _notice_starvation(self, row: dict[str, Any]) -> None:
        if self._streak("starved", row["wait_share"] > STARVED_FRACTION) == STARVED_STEPS:
            self._notice_once(
                "starved",
                f"The device waits for the loader {row['wait_share']:.0%} of the time. "
                "Raise --data.workers, or store smaller images with `dsclip pack`.",
            )
