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
    peak_kibibytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak_kibibytes * 1024


class Profile:
    """Traces the second step, or the first if there is only one, and times the phases of the steps after it."""

    def __init__(self, step_numbers: range, trace_path: Path) -> None:
        self._traced_step_number = step_numbers[1] if len(step_numbers) > 1 else step_numbers[0]
        self._trace_path = trace_path
        self._seconds_by_step: dict[int, dict[str, float]] = {}

    @contextmanager
    def step(self, step_number: int, phase_seconds: dict[str, float]) -> Iterator[None]:
        """Wraps one step. When the block ends, `phase_seconds` must hold the time of each of its phases."""
        if step_number == self._traced_step_number:
            with torch.profiler.profile() as profiler:
                yield
            profiler.export_chrome_trace(str(self._trace_path))
        else:
            yield
        self._seconds_by_step[step_number] = dict(phase_seconds)

    def report(self) -> None:
        """Prints the mean time of each phase, and where to find the trace."""
        later_steps = [step_number for step_number in self._seconds_by_step if step_number > self._traced_step_number]
        timings = [self._seconds_by_step[step_number] for step_number in later_steps or [self._traced_step_number]]
        mean_seconds = {phase: sum(seconds.get(phase, 0) for seconds in timings) / len(timings) for phase in PHASES}
        say(f"Seconds a step, over the last {len(timings)}:")
        for phase, mean in mean_seconds.items():
            say(f"  {phase:9}{mean:9.3f}{mean / sum(mean_seconds.values()):6.0%}")
        say(f"Open {self._trace_path} at ui.perfetto.dev for step {self._traced_step_number}.")
