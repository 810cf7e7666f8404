"""Measures where a step's time goes, for `--profile`."""

import resource
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from dsclip.utils.console import say

PHASES = ("wait", "embed", "contrast", "replay", "update")


def peak_memory(device: torch.device) -> int:
    """Returns the peak bytes so far: allocated memory on a GPU, or resident memory on a CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


class Profile:
    """Traces the second step, or the first if there is only one, and times the phases of the steps after it."""

    def __init__(self, steps: range, trace_path: Path) -> None:
        self._traced_step, self._trace_path = steps[min(1, len(steps) - 1)], trace_path
        self._seconds_by_step: dict[int, dict[str, float]] = {}

    @contextmanager
    def step(self, step_number: int, phase_seconds: dict[str, float]) -> Iterator[None]:
        """Wraps one step. When the block ends, `phase_seconds` must hold the time of each of its phases."""
        if step_number == self._traced_step:
            with torch.profiler.profile() as profiler:
                yield
            profiler.export_chrome_trace(str(self._trace_path))
        else:
            yield
        self._seconds_by_step[step_number] = dict(phase_seconds)

    def report(self) -> None:
        """Prints the mean time of each phase, and where to find the trace."""
        timed_steps = [
            seconds for step_number, seconds in self._seconds_by_step.items() if step_number > self._traced_step
        ]
        timed_steps = timed_steps or [self._seconds_by_step[self._traced_step]]
        means = {phase: sum(seconds.get(phase, 0) for seconds in timed_steps) / len(timed_steps) for phase in PHASES}
        say(f"Seconds a step, over the last {len(timed_steps)}:")
        for phase, mean in means.items():
            say(f"  {phase:9}{mean:9.3f}{mean / sum(means.values()):6.0%}")
        say(f"Open {self._trace_path} at ui.perfetto.dev for step {self._traced_step}.")
