"""Compares the planner's prediction with the peak memory of real runs through DeepSpeed.

Without a GPU, set DSCLIP_SIMULATE_GPU=1. Each run has three chunks a step, and captions that fill the context.
"""

import argparse
import itertools
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import torch

from scripts.benchmarks.shared.common import (
    GIB,
    SIMULATED,
    TINY_MODEL,
    ds_config,
    flags,
    in_own_process,
    measured_on,
    mixed_precision,
    stop_trimming_captions,
    table,
    train_here,
    treat_queue_as_full,
)

TOLERANCE = 0.1


@dataclass(frozen=True)
class Case:
    model: str
    chunk: int
    precision: str
    stage: int = 1
    offload: bool = False
    checkpointing: bool = False
    options: dict[str, Any] = field(default_factory=dict)

    def ds_config(self) -> dict[str, Any]:
        config = ds_config(3 * self.chunk, self.chunk, self.precision, self.stage, self.offload)
        if self.precision == "fp16":
            config["fp16"]["initial_scale_power"] = 4  # a skipped step has no update to measure
        return config | ({"activation_checkpointing": {}} if self.checkpointing else {})

    def describe(self) -> str:
        extras = [self.offload and "offload", self.checkpointing and "checkpointing", " ".join(flags(self.options))]
        return ", ".join(filter(None, [self.precision, f"ZeRO {self.stage}", *extras]))


@dataclass(frozen=True)
class Comparison:
    """A run's predicted and real peaks in bytes, and the phase of the step in which the prediction peaks."""

    phase: str
    predicted: int
    allocated: int
    with_margin: int
    reserved: int

    @property
    def error(self) -> float:
        return self.predicted / self.allocated - 1


def compare(case: Case) -> Comparison:
    """Trains a case, and returns its predicted and real peaks. The real ones cover the start-up too.

    It takes two steps, since the optimizer creates its state in the first.
    """
    from dsclip.memory.estimate import Estimator
    from dsclip.models.loading.starting_model import starting_model
    from dsclip.run import build

    estimates, peaks = [], []
    original_plan, reset_peaks = build.plan_training, torch.cuda.reset_peak_memory_stats

    def plan_and_estimate(config: Any, workload: Any, settings: Any, rule: Any, comm: Any) -> Any:
        chunking = original_plan(config, workload, settings, rule, comm)
        estimator = Estimator(
            config, starting_model(config, with_weights=False), workload, comm.device, rule.states_per_weight()
        )
        estimates.append(estimator.estimate(settings, chunking))
        return chunking

    def note_peaks(*device: object) -> None:
        peaks.append((torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()))
        reset_peaks(*device)

    build.plan_training, torch.cuda.reset_peak_memory_stats = plan_and_estimate, note_peaks
    stop_trimming_captions()
    treat_queue_as_full()
    train_here(
        case.ds_config(),
        {"model.name": case.model, "step.shortcuts": False, "steps": 2, "data.workers": 0} | case.options,
    )
    note_peaks()
    allocated, reserved = map(max, zip(*peaks, strict=True))
    estimate = estimates[0]
    return Comparison(
        phase=estimate.phase,
        predicted=estimate.tensor_bytes,
        allocated=allocated,
        with_margin=estimate.peak_bytes,
        reserved=reserved,
    )


def layouts(model: str, chunk: int) -> list[Case]:
    """Returns a case for each precision, stage and offload. Stage 1 in fp32 without offload runs as stage 0."""
    combinations = itertools.product(("fp32", "autocast", "bf16", "fp16"), (1, 2, 3), (False, True))
    return [Case(model, chunk, *layout) for layout in combinations]


def main_cases(small: bool) -> list[Case]:
    """Returns the main recipe, and the settings in which DeepSpeed's own buffers weigh most."""
    precision, queue = mixed_precision(), {"queue.size": 64 if small else 65536, "queue.sides": "text"}
    if small:
        return [Case(TINY_MODEL, 16, precision, options=queue)]
    small_chunk, large_chunk = (2, 16) if SIMULATED else (64, 512)
    return [
        Case("ViT-B-32", large_chunk, precision, options=queue),
        Case("ViT-B-32", small_chunk, precision, offload=True, checkpointing=True),
        Case("ViT-S-32", small_chunk, precision, stage=2, offload=True),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--all", action="store_true", help="Also every precision, stage and offload.")
    parser.add_argument("--small", action="store_true", help="A tiny model.")
    parser.add_argument("--jobs", type=int, default=1, help="Runs at a time.")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("torch sees no GPU. Set DSCLIP_SIMULATE_GPU=1 to simulate one.")
    cases = main_cases(args.small)
    if args.all:
        cases += layouts(TINY_MODEL if args.small else "ViT-S-32", 2 if SIMULATED else 64)
    with ThreadPoolExecutor(args.jobs) as pool:
        results = list(pool.map(lambda case: in_own_process(compare, case), cases))

    rows = []
    for case, result in zip(cases, results, strict=True):
        sizes = (
            f"{size / GIB:.3f}" for size in (result.predicted, result.allocated, result.with_margin, result.reserved)
        )
        rows.append([case.model.rpartition("/")[2], case.chunk, case.describe(), *sizes, f"{result.error:+.1%}"])
    header = ["Model", "Chunk", "Settings", "Predicted GiB", "Allocated", "With the margin", "Reserved", "Error"]
    print(f"{measured_on()}.\n\n{table(header, rows)}")
    if any(abs(result.error) > TOLERANCE for result in results):
        sys.exit(f"A prediction is off by more than {TOLERANCE:.0%}.")


if __name__ == "__main__":
    main()
