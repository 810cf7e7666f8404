"""How long a plan's run will take: estimated for a notional GPU, or measured on this machine."""

import math
from dataclasses import dataclass
from typing import Any

import torch

from dsclip.data.find.dataset import Dataset
from dsclip.data.load.readers import TrainingReader
from dsclip.data.workers import default_workers
from dsclip.dist.machine import cores_per_rank
from dsclip.errors import require
from dsclip.memory.cost import Cost
from dsclip.memory.estimate import Estimator
from dsclip.memory.layouts import DECODES_PER_SECOND, Plan, assumed_workers
from dsclip.memory.search import FLOPS, overhead_seconds, relative_time, seconds_per_operation
from dsclip.memory.timing import LoaderTiming, StepTiming, Trial, time_loader, time_steps
from dsclip.utils.console import notice, say
from dsclip.utils.units import counted, format_speed

CHUNKINGS_TIMED = 3
CLOSE_ENOUGH = 1.15
"""Another layout is timed too if the planner expects it to take at most this much longer."""
WORTH_COMPILING = 1.05
"""A smaller gain is within the noise, and not worth the wait at each start."""
READING_COST = 0.15
"""Of reading a sample and tokenizing its caption, in whole decodes."""


@dataclass(frozen=True)
class Forecast:
    """The times of one rank."""

    plan: Plan
    step_seconds: float
    """With the batch already loaded."""
    loading_seconds: float
    """That the loader takes for a local batch."""
    workers: int
    contention: float = 0.0
    """The fraction of the loading time that the workers take from the step, for lack of cores."""
    seconds_per_stored_sample: float = 0.0
    """In the passes before the first step."""
    compiled: bool = False
    is_measured: bool = False

    @property
    def pairs_per_second(self) -> float:
        """Of the whole run, with loading."""
        if not self.workers:
            return self.plan.settings.batch / (self.step_seconds + self.loading_seconds)
        computing = self.step_seconds + self.contention * self.loading_seconds
        return self.plan.settings.batch / max(self.loading_seconds, computing)

    @property
    def cores_needed(self) -> int:
        """For each rank: the workers that keep up with the model, and the rank itself."""
        return math.ceil(self.loading_seconds * max(1, self.workers) / self.step_seconds) + 1

    def figures(self, steps: int | None, samples: int = 0) -> dict[str, Any]:
        """What --json adds. `samples` is the size of the data, where it is known."""
        settings = self.plan.settings
        figures = {
            "pairs_per_second": self.pairs_per_second,
            "model_pairs_per_second": settings.batch / self.step_seconds,
            "loader_pairs_per_second": settings.batch / self.loading_seconds,
            "cores_needed": self.cores_needed,
            "times_are_measured": self.is_measured,
        }
        if not steps:
            return figures
        storing = samples * self.seconds_per_stored_sample / settings.world
        return figures | {"hours": (storing + steps * settings.batch / self.pairs_per_second) / 3600}

    def describe(self, steps: int | None, samples: int = 0) -> str:
        """The same in a few lines."""
        figures = self.figures(steps, samples)
        model, loader = figures["model_pairs_per_second"], figures["loader_pairs_per_second"]
        how = "measured" if self.is_measured else "estimated"
        limit = "loader" if loader < model else "model"
        lines = [
            f"Speed: {format_speed(self.pairs_per_second)}, limited by the {limit} ({how})",
            f"  the model takes {format_speed(model)}{', compiled' if self.compiled else ''}",
            f"  the loader gives {format_speed(loader)} with {counted(self.workers, 'worker')} a rank",
            f"  to keep up, a rank needs {counted(self.cores_needed, 'core')}",
        ]
        if not self.is_measured:
            lines.append(
                f"  this assumes a GPU of {FLOPS / 1e12:g} TFLOP/s and images of 256 px; --measure times yours"
            )
        elif loader < model:
            lines.append("  `dsclip pack` shrinks large images once, which makes them faster to load")
        if steps:
            lines.append(f"Time: {_format_hours(figures['hours'])}, without scoring and saving ({how})")
        else:
            hours = 1e6 / self.pairs_per_second / 3600
            lines.append(f"Time: {_format_hours(hours)} for each million pairs ({how})")
        return "\n".join(lines)


def _format_hours(hours: float) -> str:
    return f"{hours:,.1f} hours" if hours >= 1 else f"{60 * hours:.1f} minutes"


def estimate(estimator: Estimator, plan: Plan, cost: Cost) -> Forecast:
    """The forecast for a notional 24 GB GPU, from the traced operations."""
    settings, workers = plan.settings, assumed_workers(estimator.config)
    per_operation = seconds_per_operation(settings)
    per_decode = 1 / DECODES_PER_SECOND / max(1, workers)
    products = settings.local_batch * cost.per_pair * per_operation
    return Forecast(
        plan,
        step_seconds=products + overhead_seconds(estimator, settings, plan.chunking),
        loading_seconds=settings.local_batch * (plan.loading.decodes_per_image or READING_COST) * per_decode,
        workers=workers,
        seconds_per_stored_sample=cost.once_per_sample and max(cost.once_per_sample * per_operation, per_decode),
    )


def _measured(plan: Plan, timing: StepTiming, loader: LoaderTiming, device: torch.device) -> Forecast:
    decodes = plan.loading.decodes_per_image
    per_pair = decodes / loader.pairs_per_second if decodes else 1 / loader.pairs_per_second_undecoded
    # On a CPU, the workers may have to take their time from the towers' cores.
    wanted_cores = loader.workers + (torch.get_num_threads() if device.type == "cpu" else 1)
    missing_cores = min(loader.workers, max(0, wanted_cores - cores_per_rank()))
    storing = timing.seconds_per_stored_sample
    return Forecast(
        plan,
        step_seconds=timing.seconds,
        loading_seconds=plan.settings.local_batch * per_pair,
        workers=loader.workers,
        contention=missing_cores / cores_per_rank(),
        seconds_per_stored_sample=storing and max(storing, 1 / loader.pairs_per_second),
        compiled=timing.compiled,
        is_measured=True,
    )


def _shortlist(estimator: Estimator, plans: list[Plan]) -> list[list[Plan]]:
    """The best plans of the best layout, and the best one that offloads otherwise if it comes close."""
    best = plans[0]
    limit = CLOSE_ENOUGH * relative_time(estimator, best.settings, best.chunking)
    rivals = [
        plan
        for plan in plans
        if plan.settings.offload_optimizer != best.settings.offload_optimizer
        and plan.chunking != best.chunking  # with the same chunks, offload can only be slower
        and relative_time(estimator, plan.settings, plan.chunking) <= limit
    ]
    own = [plan for plan in plans if plan.settings == best.settings]
    return [own[:CHUNKINGS_TIMED], *([rivals[:1]] if rivals and estimator.device.type == "cuda" else [])]


def measure(estimator: Estimator, plans: list[Plan], dataset: Dataset, ranks_on_node: int) -> Forecast:
    """Time the loader and the best of these plans, which come fastest first, and return the winner's forecast."""
    config, settings, device = estimator.config, plans[0].settings, estimator.device
    if device.type == "cpu":
        notice("This machine has no GPU, so the plan and its times are for the CPU.")
    if settings.world > 1:
        notice("One rank is timed, so the time that ranks spend sending gradients is left out.")
    workers = config.data.workers
    if workers is None:
        workers = max(0, (default_workers() + 1) // ranks_on_node - 1)
    say("Timing the loader")
    reader = TrainingReader.of(config, dataset, estimator.model.preprocess, estimator.model.tokenizer)
    loader = time_loader(reader, workers, also_undecoded="image" in estimator.workload.stored_sides)
    say(f"  {format_speed(loader.pairs_per_second):>18} with {counted(workers, 'worker')}")

    forecasts: list[Forecast] = []
    for group in _shortlist(estimator, plans):
        say(f"Timing {group[0].settings.describe()}")
        by_chunking = {plan.chunking: plan for plan in group}
        to_beat = min((forecast.step_seconds for forecast in forecasts if not forecast.compiled), default=math.inf)
        trial = Trial(config, estimator.workload, group[0].settings, list(by_chunking), loader, to_beat)
        forecasts += (_measured(by_chunking[each.chunking], each, loader, device) for each in time_steps(trial))
    require(forecasts, "Every plan ran out of memory. Stop other programs on the GPU, or lower --memory.")
    say("")
    return min(forecasts, key=lambda forecast: forecast.step_seconds * (WORTH_COMPILING if forecast.compiled else 1))
