"""dsclip's own learning rate schedules: a linear warm-up, and then a cosine or warmup-stable-decay (wsd) curve."""

import math
from dataclasses import dataclass, replace

MAX_DEFAULT_WARMUP = 5000
WSD_DECAY_FRACTION = 0.2
NO_SECOND_WARMUP = 0
_MIN_SECOND_WARMUP_STEPS = 2


def default_warmup(steps: int) -> int:
    """Returns the default warm-up for a run of this length: a fifth of it, up to `MAX_DEFAULT_WARMUP`."""
    return min(MAX_DEFAULT_WARMUP, steps // 5)


@dataclass(frozen=True)
class Schedule:
    """A run's learning rate curve and weight decay. Its fields are stored with the run, under these names."""

    peak: float
    """The highest learning rate."""
    warmup: int
    """The number of warm-up steps."""
    steps: int
    """The run's length."""
    weight_decay: float
    shape: str = "cosine"
    """The curve after the warm-up: cosine or wsd."""
    rewarms_after: int = NO_SECOND_WARMUP
    """The number of updates after which a second warm-up starts, in a run extended after its rate had fallen."""
    rewarms_from: float = 1.0
    """The fraction of the peak from which that second warm-up starts."""

    @property
    def last_stable_step(self) -> int | None:
        """The last step before wsd's decay, or None for cosine. Up to that step, a longer run is identical."""
        return self.steps - math.ceil(WSD_DECAY_FRACTION * self.steps) if self.shape == "wsd" else None

    def describe_decay(self) -> str:
        return "cosine decay" if self.last_stable_step is None else f"linear decay after step {self.last_stable_step:,}"

    def fraction_of_peak(self, updates: int) -> float:
        """Returns the learning rate after this many updates, as a fraction of its peak."""
        target_fraction = self._fraction_without_second_warmup(updates)
        start_update, start_fraction = self.rewarms_after, self.rewarms_from
        if start_update == NO_SECOND_WARMUP or updates < start_update:
            return target_fraction
        second_warmup_steps = _MIN_SECOND_WARMUP_STEPS + default_warmup(self.steps - start_update)
        progress = min(1, (updates - start_update + 1) / second_warmup_steps)
        return min(target_fraction, start_fraction + progress * (target_fraction - start_fraction))

    def _with_second_warmup(self, start_update: int, start_fraction: float) -> "Schedule":
        """Returns a copy that warms up again after `start_update` updates, from this fraction of the peak."""
        return replace(self, rewarms_after=start_update, rewarms_from=start_fraction)

    def _fraction_without_second_warmup(self, updates: int) -> float:
        if updates < self.warmup:
            return (updates + 1) / self.warmup
        if self.last_stable_step is not None:  # wsd: constant, and then a linear decay
            remaining_steps = max(0, self.steps - updates)
            decay_steps = self.steps - self.last_stable_step + 1
            return min(1, remaining_steps / decay_steps)
        progress = min(1, (updates - self.warmup) / max(1, self.steps - self.warmup))
        return 0.5 * (1 + math.cos(math.pi * progress))

    def resumed_from(self, earlier: "Schedule", updates: int) -> "Schedule":
        """Returns this schedule for a run that has already taken `updates` under the `earlier` one.

        If the learning rate would jump up at that point, the result warms up again from the rate last used.
        """
        if (earlier.steps, earlier.shape) == (self.steps, self.shape):
            # The curve is unchanged, so any second warm-up of the earlier run goes on.
            return self._with_second_warmup(start_update=earlier.rewarms_after, start_fraction=earlier.rewarms_from)
        last_fraction = earlier.fraction_of_peak(max(0, updates - 1))
        would_jump = updates > self.warmup and self._fraction_without_second_warmup(updates) > last_fraction
        return self._with_second_warmup(start_update=updates, start_fraction=last_fraction) if would_jump else self
