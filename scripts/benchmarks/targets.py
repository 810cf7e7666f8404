"""Compares recipes/dynamic.yaml with plain training at the same precision, in memory, time and accuracy.

Memory and time are those of ViT-B/32 beside open_clip's trainer. With a GPU, both are measured there. Without one,
memory is traced and time is measured on the CPU. Accuracy is measured as in accuracy/dynamic.py.
"""

import argparse
import dataclasses
import statistics
import tempfile
from pathlib import Path
from typing import Any

import torch

from scripts.benchmarks.accuracy import dynamic
from scripts.benchmarks.shared import turns
from scripts.benchmarks.shared.common import GIB, TINY_MODEL, cpu_has_bf16, gpu_gib, measured_on, mixed_precision, table
from scripts.benchmarks.shared.scenes import scenes_parser
from scripts.benchmarks.shared.shards import add_optional_data_flag, write_shards
from scripts.benchmarks.shared.sweeps import run_sweeps
from scripts.benchmarks.speed import throughput

MICRO_BATCHES = dynamic.MICRO_BATCHES
BATCH = dynamic.RECIPE["step.batch"]
CPU_BATCH = 64
PLAIN_MIXED_GIB_PER_PAIR = 0.04
PLAIN, DYNAMIC = "Plain training", "recipes/dynamic.yaml"
TIMED_FLAGS = dynamic.METHOD_FLAGS | {"filter.after": 0}
"""The filter is on in the steps that are timed, as in most of a run."""
Column = dict[str, float]
"""Maps a run's name to its figure."""


def traced_memory(model: str) -> tuple[Column, str]:
    """Returns the traced peaks in bytes, and a line on the method."""
    # These import webdataset, of which the process that runs open_clip's trainer needs another version.
    from dsclip import load_recipe
    from dsclip.engine.json.file import read_ds_config
    from dsclip.engine.json.settings import resolve_settings
    from dsclip.memory.estimate import Estimator
    from dsclip.memory.search import default_chunking
    from scripts.benchmarks.shared import plain_step

    config, device = load_recipe("dynamic", {"model.name": model}), torch.device("cuda")
    settings, estimator = (
        resolve_settings(read_ds_config(config.ds_config), 1, device, BATCH),
        Estimator.of(config, device),
    )
    recipe_peak = estimator.estimate(
        settings, default_chunking(settings, settings.micro_batch, estimator.workload)
    ).tensor_bytes
    peaks = {
        PLAIN: plain_step.traced_peak(model, plain_step.Techniques(mixed_precision=True), BATCH),
        DYNAMIC: recipe_peak,
    }
    return peaks, f"Memory is traced at batch {BATCH:,} in 16 bits, with captions of full length."


def measure_on_cpu(
    model: str, data: Path | None, rounds: int, batch: int, precision: str
) -> tuple[Column, Column, str]:
    """Returns a step's time relative to plain training, the GFLOP a pair, and a line on the method."""
    plain = turns.Trainer(PLAIN, turns.train_open_clip, model, micro=batch, chunks=1, precision=precision)
    recipe = turns.Trainer(
        DYNAMIC,
        turns.train_dsclip,
        model,
        micro=batch // MICRO_BATCHES,
        chunks=MICRO_BATCHES,
        options=TIMED_FLAGS,
        precision=precision,
    )
    with tempfile.TemporaryDirectory() as scratch:
        shards = write_shards(Path(scratch, "shards"), data, 2, 4 * batch)
        turns.take_turns([plain, recipe], shards, rounds, Path(scratch))
    time_ratios = plain.speedups(recipe)
    times = {PLAIN: 1.0, DYNAMIC: statistics.median(time_ratios)}
    operations = {PLAIN: plain.gflop_per_pair, DYNAMIC: recipe.gflop_per_pair}
    by_round = ", ".join(f"{ratio:.2f}" for ratio in time_ratios)
    return times, operations, f"Time: {measured_on()}, at batch {batch} in {precision}. By round: {by_round}."


def measure_on_gpu(model: str, data: Path | None, rounds: int, small: bool) -> tuple[Column, Column, str]:
    """Returns the peak bytes, a pair's time without the loader, and a line on the method."""
    largest_plain_batch = int((gpu_gib() - 4) / PLAIN_MIXED_GIB_PER_PAIR) // 32 * 32
    batch = 16 if small else min(BATCH, largest_plain_batch)
    _, without_accumulation = throughput.baselines(small)
    plain = dataclasses.replace(without_accumulation, name=PLAIN, model=model, batch=batch, micro=batch)
    recipe = plain.versus(DYNAMIC, micro=batch // MICRO_BATCHES, memory_fraction=None, options=TIMED_FLAGS)
    results = throughput.run_cases([plain, recipe], data, rounds)
    peaks = {name: max(run["bytes"] for run in runs) for name, runs in results.items()}
    times = {name: 1 / statistics.median(run["preloaded"] for run in runs) for name, runs in results.items()}
    return peaks, times, f"Memory and time: {measured_on()}, at batch {batch} in {mixed_precision()}."


def accuracy(args: argparse.Namespace) -> tuple[Column, str]:
    """Returns the mean top-1 on the scenes, and a line on the method. Each run tunes its learning rate on seed 0."""
    scenes = dynamic.open_scenes(args)
    sweeps = {PLAIN: dynamic.plain_sweep(scenes, args.pairs), DYNAMIC: dynamic.recipe_sweep(scenes, args.pairs)}
    run_sweeps(scenes, list(sweeps.values()), args.seeds, args.jobs)
    by_seed = "; ".join(sweep.cells()[0] for sweep in sweeps.values())
    method = f"Accuracy is the top-1 on the scenes, at batch {dynamic.BATCH} in bf16. By seed: {by_seed}."
    return {name: sweep.mean_score for name, sweep in sweeps.items()}, method


def report(columns: dict[str, Column]) -> str:
    def cell(column: str, name: str) -> str:
        figure, plain = columns[column][name], columns[column][PLAIN]
        if column == "Top-1 (%)":
            return f"{figure:.1f}" if name == PLAIN else f"**{figure - plain:+.1f}** ({figure:.1f})"
        ratio = "1" if name == PLAIN else f"**{figure / plain:.2f}**"
        amounts = {"Memory": f" ({figure / GIB:.1f} GiB)", "Operations": f" ({figure:.1f} GFLOP a pair)"}
        return ratio + amounts.get(column, "")

    targets = {"Memory": "0.5", "Time": "0.67", "Top-1 (%)": "-0.5"}
    rows: list[list[Any]] = [[name, *(cell(column, name) for column in columns)] for name in (PLAIN, DYNAMIC)]
    return table(["Run", *columns], [["The target", *(targets.get(column, "") for column in columns)], *rows])


def main() -> None:
    parts = ("memory", "time", "accuracy")
    parser = scenes_parser(__doc__, dynamic.OUT)
    add_optional_data_flag(parser)
    parser.add_argument(
        "--only",
        nargs="+",
        choices=parts,
        default=parts,
        help="memory takes seconds, and is the cheapest. time takes minutes, and first installs open_clip's "
        "training dependencies under runs/peer. accuracy trains many small models, for the longest time.",
    )
    parser.add_argument("--rounds", type=int, help="Default: 5 on a CPU, and 2 on a GPU.")
    parser.add_argument("--cpu_batch", type=int, default=CPU_BATCH, help="The batch that a CPU times.")
    parser.add_argument("--cpu_precision", choices=["bf16", "fp32"], default="bf16" if cpu_has_bf16() else "fp32")
    parser.add_argument("--pairs", type=int, default=dynamic.PAIRS, help="The pairs that each run for accuracy sees.")
    parser.add_argument("--small", action="store_true", help="A tiny model, to try the script itself.")
    args = parser.parse_args()
    model, data = (TINY_MODEL, None) if args.small else ("ViT-B-32", args.data)
    columns: dict[str, Column] = {}
    methods = {}
    if throughput.CUDA and {"memory", "time"} & set(args.only):
        columns["Memory"], columns["Time"], methods["gpu"] = measure_on_gpu(model, data, args.rounds or 2, args.small)
    if not throughput.CUDA and "memory" in args.only:
        columns["Memory"], methods["memory"] = traced_memory(model)
    if not throughput.CUDA and "time" in args.only:
        measurements = measure_on_cpu(model, data, args.rounds or 5, args.cpu_batch, args.cpu_precision)
        columns["Time"], columns["Operations"], methods["time"] = measurements
    if "accuracy" in args.only:
        columns["Top-1 (%)"], methods["accuracy"] = accuracy(args)
    print(report(columns), *methods.values(), sep="\n")


if __name__ == "__main__":
    main()
