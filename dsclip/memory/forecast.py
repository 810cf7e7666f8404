"""Forecasts how long a plan's run will take: estimated for the reference GPU, or measured on this machine.

A *layout* is a ZeRO stage with a choice of what is offloaded. A `Plan` is a layout with the sizes of its chunks.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch

from dsclip.data.find.dataset import Dataset
from dsclip.data.load.readers import TrainingReader
from dsclip.data.workers import default_workers
from dsclip.dist.machine import cores_per_rank
from dsclip.errors import require
from dsclip.memory.cost import Cost, precompute_flops, precomputed_tower_flops
from dsclip.memory.estimate import Estimator
from dsclip.memory.layouts import DECODES_PER_SECOND, Plan, assumed_workers
from dsclip.memory.speed_model import FLOPS_PER_SECOND, overhead_seconds, ranking_seconds, seconds_per_operation
from dsclip.memory.timing import LoaderTiming, StepTiming, TimingJob, time_loader, time_steps
from dsclip.utils.console import notice, say
from dsclip.utils.units import format_speed, pluralize

CHUNKINGS_TIMED = 3
MAX_RIVAL_SLOWDOWN = 1.15
"""A second layout is timed too, if it is expected to take at most this many times as long as the best."""
MIN_COMPILE_SPEEDUP = 1.05
"""A smaller gain from torch.compile is within the noise, and not worth the wait at each start."""
READING_COST = 0.15
"""The time to read a sample and tokenize its caption, as a fraction of the time to decode its image."""


@dataclass(frozen=True)
class Forecast:
    """The expected speed of a plan. Its times are those of one rank."""

    plan: Plan
    step_seconds: float
    """The time of a step whose batch is already loaded."""
    loading_seconds: float
    """The time that the loader takes for a local batch."""
    workers: int
    contention_fraction: float = 0.0
    """The fraction of the loading time that the workers take from the step, for lack of cores."""
    precompute_seconds_per_sample: float = 0.0
    """The time to precompute one sample's embeddings before the first step."""
    compiled: bool = False
    is_measured: bool = False

    @property
    def pairs_per_second(self) -> float:
        """The speed of all ranks together, including loading."""
        if not self.workers:  # the rank loads each batch itself, between steps
            return self.plan.settings.batch / (self.step_seconds + self.loading_seconds)
        compute_seconds = self.step_seconds + self.contention_fraction * self.loading_seconds
        return self.plan.settings.batch / max(self.loading_seconds, compute_seconds)

    @property
    def cores_needed(self) -> int:
        """The cores that a rank needs: one for itself, and one for each worker needed to keep up with the model."""
        loading_core_seconds = self.loading_seconds * max(1, self.workers)
        return 1 + math.ceil(loading_core_seconds / self.step_seconds)

    def figures(self, steps: int | None, sample_count: int = 0) -> dict[str, Any]:
        """Returns the forecast's entries for --json. `sample_count` is the data's size, or 0 if that is unknown."""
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
        precompute_seconds = sample_count * self.precompute_seconds_per_sample / settings.world
        training_seconds = steps * settings.batch / self.pairs_per_second
        return figures | {"hours": (precompute_seconds + training_seconds) / 3600}

    def describe(self, steps: int | None, sample_count: int = 0) -> str:
        """Returns the forecast as a few lines of text."""
        figures = self.figures(steps, sample_count)
        model_speed, loader_speed = figures["model_pairs_per_second"], figures["loader_pairs_per_second"]
        method = "measured" if self.is_measured else "estimated"
        bottleneck = "loader" if loader_speed < model_speed else "model"
        lines = [
            f"Speed: {format_speed(self.pairs_per_second)}, limited by the {bottleneck} ({method})",
            f"  the model takes {format_speed(model_speed)}{', compiled' if self.compiled else ''}",
            f"  the loader gives {format_speed(loader_speed)} with {pluralize(self.workers, 'worker')} a rank",
            f"  to keep up, a rank needs {pluralize(self.cores_needed, 'core')}",
        ]
        if not self.is_measured:
            tflops = FLOPS_PER_SECOND / 1e12
            lines.append(f"  this assumes a GPU of {tflops:g} TFLOP/s and images of 256 px; --measure times yours")
        elif loader_speed < model_speed:
            lines.append("  `dsclip pack` shrinks large images once, which makes them faster to load")
        if steps:
            lines.append(f"Time: {_format_hours(figures['hours'])}, without scoring and saving ({method})")
        else:
            hours = 1e6 / self.pairs_per_second / 3600
            lines.append(f"Time: {_format_hours(hours)} for each million pairs ({method})")
        return "\n".join(lines)


def _format_hours(hours: float) -> str:
    return f"{hours:,.1f} hours" if hours >= 1 else f"{60 * hours:.1f} minutes"


def estimated_forecast(estimator: Estimator, plan: Plan, cost: Cost) -> Forecast:
    """Returns the forecast for the reference GPU of speed_model.py, from the traced operations."""
    settings, workers = plan.settings, assumed_workers(estimator.config)
    operation_seconds = seconds_per_operation(settings)
    decode_seconds = 1 / DECODES_PER_SECOND / max(1, workers)
    matmul_seconds = settings.local_batch * cost.flops_per_pair * operation_seconds
    precompute_seconds = 0.0
    if cost.start_up_flops_per_sample:  # the GPU and the loader work at once, so the slower sets the pace
        precompute_seconds = max(cost.start_up_flops_per_sample * operation_seconds, decode_seconds)
    # A run whose image embeddings are precomputed decodes nothing, and still reads each sample.
    decodes_per_pair = plan.host_plan.decodes_per_image or READING_COST
    return Forecast(
        plan,
        step_seconds=matmul_seconds + overhead_seconds(estimator, settings, plan.chunking),
        loading_seconds=settings.local_batch * decodes_per_pair * decode_seconds,
        workers=workers,
        precompute_seconds_per_sample=precompute_seconds,
    )


def _measured(plan: Plan, timing: StepTiming, loader_timing: LoaderTiming, device: torch.device) -> Forecast:
    """Returns the forecast that follows from a timed step and a timed loader."""
    decodes_per_image = plan.host_plan.decodes_per_image
    if decodes_per_image:
        seconds_per_pair = decodes_per_image / loader_timing.pairs_per_second
    else:  # the image embeddings are precomputed
        seconds_per_pair = 1 / loader_timing.pairs_per_second_undecoded
    # On a CPU, the workers may have to take their time from the towers' cores.
    wanted_cores = loader_timing.workers + (torch.get_num_threads() if device.type == "cpu" else 1)
    missing_cores = min(loader_timing.workers, max(0, wanted_cores - cores_per_rank()))
    precompute_seconds = 0.0
    if timing.precompute_seconds_per_sample:
        precompute_seconds = max(timing.precompute_seconds_per_sample, 1 / loader_timing.pairs_per_second)
    return Forecast(
        plan,
        step_seconds=timing.seconds,
        loading_seconds=plan.settings.local_batch * seconds_per_pair,
        workers=loader_timing.workers,
        contention_fraction=missing_cores / cores_per_rank(),
        precompute_seconds_per_sample=precompute_seconds,
        compiled=timing.compiled,
        is_measured=True,
    )


def _shortlist(estimator: Estimator, plans: list[Plan]) -> list[list[Plan]]:
    """Returns the plans to time, grouped by layout.

    The first group holds the fastest few plans of the best layout. A second group holds the fastest plan that differs
    in whether it offloads the optimizer, if that plan is expected to be nearly as fast.
    """
    best = plans[0]
    max_seconds = MAX_RIVAL_SLOWDOWN * ranking_seconds(estimator, best.settings, best.chunking)
    rivals = [
        plan
        for plan in plans
        if plan.settings.offload_optimizer != best.settings.offload_optimizer
        and plan.chunking != best.chunking  # with the same chunks, offload can only be slower
        and ranking_seconds(estimator, plan.settings, plan.chunking) <= max_seconds
    ]
    same_layout = [plan for plan in plans if plan.settings == best.settings]
    groups = [same_layout[:CHUNKINGS_TIMED]]
    if rivals and estimator.device.type == "cuda":
        groups.append(rivals[:1])
    return groups


def measured_forecast(estimator: Estimator, plans: list[Plan], dataset: Dataset, ranks_on_node: int) -> Forecast:
    """Times the loader and the best of these plans, which come fastest first, and returns the winner's forecast."""
    config, settings, device = estimator.config, plans[0].settings, estimator.device
    if device.type == "cpu":
        notice("This machine has no GPU, so the plan and its times are for the CPU.")
    if settings.world > 1:
        notice("One rank is timed, so the time that ranks spend sending gradients is left out.")
    workers = config.data.workers
    if workers is None:
        node_cores = default_workers() + 1  # the default is for one rank, which keeps a core for itself
        workers = max(0, node_cores // ranks_on_node - 1)
    say("Timing the loader")
    reader = TrainingReader.of(config, dataset, estimator.model.preprocess, estimator.model.tokenizer)
    loader_timing = time_loader(reader, workers, also_undecoded="image" in estimator.workload.precomputed_sides)
    say(f"  {format_speed(loader_timing.pairs_per_second):>18} with {pluralize(workers, 'worker')}")

    forecasts: list[Forecast] = []
    for group in _shortlist(estimator, plans):
        say(f"Timing {group[0].settings.describe()}")
        plan_by_chunking = {plan.chunking: plan for plan in group}
        uncompiled_seconds = [forecast.step_seconds for forecast in forecasts if not forecast.compiled]
        job = TimingJob(
            config=config,
            workload=estimator.workload,
            settings=group[0].settings,
            chunkings=list(plan_by_chunking),
            loader_timing=loader_timing,
            seconds_to_beat=min(uncompiled_seconds, default=math.inf),
        )
        for timing in time_steps(job):
            if estimator.workload.original_clip:  # the image tower was timed in place of the original text tower
                flops_ratio = precompute_flops(estimator, settings) / precomputed_tower_flops(estimator, settings)
                scaled_seconds = flops_ratio * timing.precompute_seconds_per_sample
                timing = replace(timing, precompute_seconds_per_sample=scaled_seconds)
            forecasts.append(_measured(plan_by_chunking[timing.chunking], timing, loader_timing, device))
    require(forecasts, "Every plan ran out of memory. Stop other programs on the GPU, or lower --memory.")
    say("")
    return min(forecasts, key=_seconds_with_compile_handicap)


def _seconds_with_compile_handicap(forecast: Forecast) -> float:
    """Returns the step's time, with a handicap if it needs compiling."""
    return forecast.step_seconds * (MIN_COMPILE_SPEEDUP if forecast.compiled else 1)
