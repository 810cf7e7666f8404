"""The progress bar. It moves as soon as the first images are loaded, and gives an ETA from the first chunks."""

import time
from collections import Counter
from typing import NamedTuple

import torch
from tqdm import tqdm

from dsclip.models.towers.pair import SIDES
from dsclip.run.spec import RunSpec
from dsclip.step.modes import BACKWARD_COST
from dsclip.utils.console import progress_bar
from dsclip.utils.units import format_speed

_BAR_FORMAT = "step {n:.2f}/{total_fmt} |{bar}| {elapsed}{postfix}"
SECONDS_PER_DAY = 86400
MAX_STEP_FRACTION = 0.99
"""The bar shows at most this much of a step until the step has ended."""


class _StepEnd(NamedTuple):
    step_number: int
    time: float


def describe_duration(seconds: float) -> str:
    """Formats a duration as 42:07 or 3:05:00, or in days if it is longer than two."""
    days = seconds / SECONDS_PER_DAY
    return f"{days:.1f} days" if days > 2 else tqdm.format_interval(seconds)


class Progress:
    """Shows how far a run has come, in fractions of a step, since one step may take minutes."""

    def __init__(self, spec: RunSpec, steps_done: int) -> None:
        workload, steps = spec.workload, spec.steps
        self._steps_done, self._total_steps, self._local_batch = steps_done, steps, spec.settings.local_batch
        self._forward_passes = {side: workload.forward_passes(side) for side in SIDES}
        backward_costs = {side: BACKWARD_COST if side in workload.trained_sides else 0 for side in SIDES}
        self._cost_per_pair = {side: self._forward_passes[side] + backward_costs[side] for side in SIDES}
        """The work that a pair causes in each tower, in forward passes."""
        self._bar = progress_bar(steps, "", initial=min(steps_done, steps), bar_format=_BAR_FORMAT)
        self._timed_row_counts: Counter[str] = Counter()
        self._timed_seconds = dict.fromkeys(SIDES, 0.0)
        """The time of one forward pass over `_timed_row_counts`, for the ETA during the first step."""
        self._first_step_end: _StepEnd | None = None
        """The number of this process's first step, and the time at which it ended."""
        self._last_metrics_text = ""
        self.begin_step()

    def begin_step(self) -> None:
        """Starts the clock for a step. Call it before waiting for the step's batch."""
        self._step_start_time = self._last_event_time = time.monotonic()
        self._loading_seconds, self._rows_encoded = 0.0, 0

    def on_pairs_loaded(self, pair_count: int) -> None:
        """Notes that this many pairs of the local batch have been loaded so far."""
        self._last_event_time = time.monotonic()
        self._loading_seconds = self._last_event_time - self._step_start_time
        if self._first_step_end is None:
            time_left = describe_duration(self._loading_seconds * (self._local_batch - pair_count) / pair_count)
            remark = f"loading the first batch: {pair_count:,} of {self._local_batch:,} pairs, {time_left} to go"
            self._show(self._steps_done, remark)

    def on_chunk_encoded(self, side: str, row_count: int) -> None:
        """Advances the bar after a chunk of this many rows has gone through a tower."""
        now = time.monotonic()
        if self._first_step_end is None and self._timed_row_counts[side] < self._local_batch:
            # If a tower runs only once and with a graph, the time since the last chunk includes a backward pass.
            includes_backward = torch.is_grad_enabled() and self._forward_passes[side] == 1
            cost = 1 + BACKWARD_COST if includes_backward else 1
            self._timed_seconds[side] += (now - self._last_event_time) / cost
            self._timed_row_counts[side] += row_count
        self._last_event_time = now
        self._rows_encoded += row_count
        rows_per_step = self._local_batch * sum(self._forward_passes.values())
        step_fraction = self._rows_encoded / rows_per_step
        fractional_step = self._steps_done + min(step_fraction, MAX_STEP_FRACTION)
        self._show(fractional_step, self._last_metrics_text, self._describe_eta(fractional_step))

    def end_step(self, step_number: int, loss: float, pairs_per_second: float) -> None:
        """Shows the finished step's metrics."""
        self._steps_done, self._last_metrics_text = step_number, f"loss {loss:.3f}, {format_speed(pairs_per_second)}"
        self._first_step_end = self._first_step_end or _StepEnd(step_number, time.monotonic())
        self._last_step_end_time = time.monotonic()
        self._show(step_number, self._last_metrics_text, self._describe_eta(step_number))

    def _step_seconds(self) -> float | None:
        """Estimates the time of one step: from whole steps after the first, or else from the first chunks.

        Returns None until a chunk has been timed.
        """
        if self._first_step_end and self._steps_done > self._first_step_end.step_number:
            first_step, first_end_time = self._first_step_end
            return (self._last_step_end_time - first_end_time) / (self._steps_done - first_step)
        main_side = "image" if self._forward_passes["image"] else "text"
        if not self._timed_row_counts[main_side]:
            return None
        seconds_per_pair = sum(
            self._cost_per_pair[side] * self._timed_seconds[side] / row_count
            for side, row_count in self._timed_row_counts.items()
        )
        # The loader works while the towers do, so the slower of the two sets the pace.
        return max(seconds_per_pair * self._local_batch, self._loading_seconds)

    def _describe_eta(self, fractional_step: float) -> str:
        """Returns the text that says how much time is left, which is empty until that can be estimated."""
        seconds = self._step_seconds()
        if seconds is None:
            return ""
        steps_left = max(0, self._total_steps - fractional_step)
        return f"ETA {describe_duration(seconds * steps_left)}"

    def _show(self, fractional_step: float, *remarks: str) -> None:
        self._bar.set_postfix_str(", ".join(filter(None, remarks)), refresh=False)
        self._bar.update(fractional_step - self._bar.n)

    def close(self) -> None:
        self._bar.close()
