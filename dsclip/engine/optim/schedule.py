"""dsclip's own learning rate schedules: a linear warm-up, and then a cosine or warmup-stable-decay (wsd) curve."""

import math
from dataclasses import dataclass, replace

MAX_DEFAULT_WARMUP = 5000
WSD_DECAY_FRACTION = 0.2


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
    rewarms_after: int = 0
    """If the run was extended after its learning rate had fallen, the update at which it warms up again. Else 0."""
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
        curve = self._curve(updates)
        if not self.rewarms_after or updates < self.rewarms_after:
            return curve
        rewarm_steps = 2 + default_warmup(self.steps - self.rewarms_after)
        progress = min(1, (updates - self.rewarms_after + 1) / rewarm_steps)
        return min(curve, self.rewarms_from + progress * (curve - self.rewarms_from))

    def _curve(self, updates: int) -> float:
        """Returns the fraction of the peak without any second warm-up."""
        if updates < self.warmup:
            return (updates + 1) / self.warmup
        if self.last_stable_step is not None:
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
            return replace(self, rewarms_after=earlier.rewarms_after, rewarms_from=earlier.rewarms_from)
        last_fraction = earlier.fraction_of_peak(max(0, updates - 1))
        would_jump = updates > self.warmup and self._curve(updates) > last_fraction
        return replace(self, rewarms_after=updates, rewarms_from=last_fraction) if would_jump else self
