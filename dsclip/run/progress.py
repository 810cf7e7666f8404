"""The progress bar. It moves as soon as the first images are loaded, and gives an ETA from the first chunks."""

import time
from collections import Counter

import torch
from tqdm import tqdm

from dsclip.models.towers.pair import SIDES
from dsclip.run.spec import RunSpec
from dsclip.step.modes import BACKWARD_COST
from dsclip.utils.console import progress_bar
from dsclip.utils.units import format_speed

_BAR = "step {n:.2f}/{total_fmt} |{bar}| {elapsed}{postfix}"
SECONDS_PER_DAY = 86400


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
        self._costs = {
            side: self._forward_passes[side] + BACKWARD_COST * (side in workload.trained_sides) for side in SIDES
        }
        """The work that a pair causes in each tower, in forward passes."""
        self._bar = progress_bar(steps, "", initial=min(steps_done, steps), bar_format=_BAR)
        self._timed_rows: Counter[str] = Counter()
        self._timed_seconds = dict.fromkeys(SIDES, 0.0)
        """The time of one forward pass over `_timed_rows`, for the ETA during the first step."""
        self._first_step_ended: tuple[int, float] | None = None
        """The number of this process's first step, and the time at which it ended."""
        self._last_metrics = ""
        self.begin_step()

    def begin_step(self) -> None:
        """Starts the clock for a step. Call it before waiting for the step's batch."""
        self._step_start_time = self._last_event_time = time.monotonic()
        self._loading_seconds, self._rows_encoded = 0.0, 0

    def on_pairs_loaded(self, pairs: int) -> None:
        """Notes that this many pairs of the local batch have been loaded so far."""
        self._last_event_time = time.monotonic()
        self._loading_seconds = self._last_event_time - self._step_start_time
        if self._first_step_ended is None:
            time_left = describe_duration(self._loading_seconds * (self._local_batch - pairs) / pairs)
            self._show(
                self._steps_done,
                f"loading the first batch: {pairs:,} of {self._local_batch:,} pairs, {time_left} to go",
            )

    def on_chunk_encoded(self, side: str, rows: int) -> None:
        """Advances the bar after a chunk of this many rows has gone through a tower."""
        now = time.monotonic()
        if self._first_step_ended is None and self._timed_rows[side] < self._local_batch:
            # If the mode has no first pass without a graph, the time since the last chunk includes a backward pass.
            includes_backward = torch.is_grad_enabled() and self._forward_passes[side] == 1
            cost = 1 + BACKWARD_COST * includes_backward
            self._timed_seconds[side] += (now - self._last_event_time) / cost
            self._timed_rows[side] += rows
        self._last_event_time = now
        self._rows_encoded += rows
        step_fraction = self._rows_encoded / (self._local_batch * sum(self._forward_passes.values()))
        fractional_step = self._steps_done + min(step_fraction, 0.99)
        self._show(fractional_step, self._last_metrics, self._eta(fractional_step))

    def end_step(self, step_number: int, loss: float, pairs_per_second: float) -> None:
        """Shows the finished step's metrics."""
        self._steps_done, self._last_metrics = step_number, f"loss {loss:.3f}, {format_speed(pairs_per_second)}"
        self._first_step_ended = self._first_step_ended or (step_number, time.monotonic())
        self._last_step_end_time = time.monotonic()
        self._show(step_number, self._last_metrics, self._eta(step_number))

    def _step_seconds(self) -> float | None:
        """Estimates the time of one step: from whole steps after the first, or else from the first chunks.

        Returns None until a chunk has been timed.
        """
        if self._first_step_ended and self._steps_done > self._first_step_ended[0]:
            first_step, first_end_time = self._first_step_ended
            return (self._last_step_end_time - first_end_time) / (self._steps_done - first_step)
        if not self._timed_rows["image" if self._forward_passes["image"] else "text"]:
            return None
        seconds_per_pair = sum(
            self._costs[side] * self._timed_seconds[side] / rows for side, rows in self._timed_rows.items()
        )
        # The loader works while the towers do, so the slower of the two sets the pace.
        return max(seconds_per_pair * self._local_batch, self._loading_seconds)

    def _eta(self, fractional_step: float) -> str:
        seconds = self._step_seconds()
        return (
            "" if seconds is None else f"ETA {describe_duration(seconds * max(0, self._total_steps - fractional_step))}"
        )

    def _show(self, fractional_step: float, *remarks: str) -> None:
        self._bar.set_postfix_str(", ".join(filter(None, remarks)), refresh=False)
        self._bar.update(fractional_step - self._bar.n)

    def close(self) -> None:
        self._bar.close()
