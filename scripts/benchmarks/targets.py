"""The project's targets: memory, time and accuracy against plain training at the same precision.

recipes/dynamic.yaml is held to all three. Memory and time are those of ViT-B/32 beside open_clip's trainer: measured on
a GPU if there is one, and otherwise traced and measured on the CPU. Accuracy is on the scenes of dynamic.py.
"""

import argparse
import dataclasses
import os
import statistics
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import torch

from scripts.benchmarks.accuracy import dynamic
from scripts.benchmarks.shared import turns
from scripts.benchmarks.shared.arms import run_all
from scripts.benchmarks.shared.common import GIB, TINY_MODEL, cpu_has_bf16, gpu_gib, measured_on, mixed_precision, table
from scripts.benchmarks.shared.scenes import parser
from scripts.benchmarks.shared.shards import write_shards
from scripts.benchmarks.speed import throughput

MICRO_BATCHES = dynamic.MICRO_BATCHES
BATCH = dynamic.RECIPE["step.batch"]
CPU_BATCH = 64
PLAIN_MIXED_GIB_PER_PAIR = 0.04
PLAIN, DYNAMIC = "Plain training", "recipes/dynamic.yaml"
OPTIONS = {DYNAMIC: dynamic.METHOD | {"filter.after": 0}}
"""The filter is on in the steps that are timed, as in most of a run."""
Column = dict[str, float]
"""A figure for each row."""


def traced_memory(model: str) -> tuple[Column, str]:
    # These import webdataset, of which the process that runs open_clip's trainer needs another version.
    from dsclip import load_recipe
    from dsclip.engine.json.file import read_ds_config
    from dsclip.engine.json.settings import resolve
    from dsclip.memory.estimate import Estimator
    from dsclip.memory.search import default_chunking
    from scripts.benchmarks.shared import plain_step

    config, device = load_recipe("dynamic", {"model.name": model}), torch.device("cuda")
    settings, estimator = resolve(read_ds_config(config.ds_config), 1, device, BATCH), Estimator.of(config, device)
    own = estimator.estimate(settings, default_chunking(settings, settings.micro, estimator.workload)).tensors
    peaks = {PLAIN: plain_step.traced(model, plain_step.Means(mixed=True), BATCH), DYNAMIC: own}
    return peaks, f"Memory is traced at batch {BATCH:,} in 16 bits, with captions of full length."


def steps_in_turn(model: str, batch: int, precision: str, data: Path | None, rounds: int) -> list[turns.Trainer]:
    trainers = [turns.Trainer(PLAIN, turns.open_clip, model, batch, 1, precision=precision)]
    for name, options in OPTIONS.items():
        trainers.append(
            turns.Trainer(name, turns.dsclip, model, batch // MICRO_BATCHES, MICRO_BATCHES, options, precision)
        )
    with tempfile.TemporaryDirectory() as scratch:
        shards = write_shards(Path(scratch, "shards"), data, 2, 4 * batch)
        turns.take_turns(trainers, shards, rounds, Path(scratch))
    return trainers


def on_the_cpu(model: str, data: Path | None, rounds: int, batch: int, precision: str) -> tuple[Column, Column, str]:
    """Time, and operations for each pair."""
    plain, *others = trainers = steps_in_turn(model, batch, precision, data, rounds)
    by_round = {each.name: plain.speedups(each) for each in others}
    times = {PLAIN: 1.0} | {name: statistics.median(ratios) for name, ratios in by_round.items()}
    listed = "; ".join(", ".join(f"{ratio:.2f}" for ratio in ratios) for ratios in by_round.values())
    how = f"Time: {measured_on()}, at batch {batch} in {precision}. By round: {listed}."
    return times, {each.name: each.gflop_a_pair for each in trainers}, how


def on_the_gpu(model: str, data: Path | None, rounds: int, small: bool) -> tuple[Column, Column, str]:
    """Memory, and time without the loaders."""
    batch = 16 if small else min(BATCH, int((gpu_gib() - 4) / PLAIN_MIXED_GIB_PER_PAIR) // 32 * 32)
    plain = dataclasses.replace(throughput.baselines(small)[1], name=PLAIN, model=model, batch=batch, micro=batch)
    versus = partial(plain.versus, micro=batch // MICRO_BATCHES, memory_fraction=None)
    results = throughput.run_cases(
        [plain, *(versus(name, options=flags) for name, flags in OPTIONS.items())], data, rounds
    )
    peaks = {name: max(each["bytes"] for each in found) for name, found in results.items()}
    times = {name: 1 / statistics.median(each["preloaded"] for each in found) for name, found in results.items()}
    return peaks, times, f"Memory and time: {measured_on()}, at batch {batch} in {mixed_precision()}."


def accuracy(given: argparse.Namespace) -> tuple[Column, str]:
    """Each side tunes its learning rate on the first seed."""
    scenes = dynamic.open_scenes(given)
    arms = {PLAIN: dynamic.plain_arm(scenes, given.pairs), DYNAMIC: dynamic.recipe_arm(scenes, given.pairs)}
    run_all(scenes, list(arms.values()), given.seeds, given.jobs)
    by_seed = "; ".join(arm.cells()[0] for arm in arms.values())
    how = f"Accuracy is the top-1 on the scenes, at batch {dynamic.BATCH} in bf16. By seed: {by_seed}."
    return {name: arm.mean for name, arm in arms.items()}, how


def report(columns: dict[str, Column]) -> str:
    def cell(kind: str, name: str) -> str:
        own, plain = columns[kind][name], columns[kind][PLAIN]
        if kind == "Top-1 (%)":
            return f"{own:.1f}" if name == PLAIN else f"**{own - plain:+.1f}** ({own:.1f})"
        ratio = "1" if name == PLAIN else f"**{own / plain:.2f}**"
        amounts = {"Memory": f" ({own / GIB:.1f} GiB)", "Operations": f" ({own:.1f} GFLOP a pair)"}
        return ratio + amounts.get(kind, "")

    targets = {"Memory": "0.5", "Time": "0.67", "Top-1 (%)": "-0.5"}
    rows: list[list[Any]] = [[name, *(cell(kind, name) for kind in columns)] for name in (PLAIN, DYNAMIC)]
    return table(["Run", *columns], [["The target", *(targets.get(kind, "") for kind in columns)], *rows])


def main() -> None:
    parts = ("memory", "time", "accuracy")
    arguments = parser(__doc__, dynamic.OUT)
    arguments.add_argument("--data", type=Path, default=os.environ.get("DSCLIP_DATA"), help="Has flickr8k/, captions/.")
    arguments.add_argument("--only", nargs="+", choices=parts, default=parts)
    arguments.add_argument("--rounds", type=int, help="Default: 5 on a CPU, and 2 on a GPU.")
    arguments.add_argument("--cpu_batch", type=int, default=CPU_BATCH, help="Of the steps that a CPU times.")
    arguments.add_argument("--cpu_precision", choices=["bf16", "fp32"], default="bf16" if cpu_has_bf16() else "fp32")
    arguments.add_argument("--pairs", type=int, default=dynamic.PAIRS)
    arguments.add_argument("--small", action="store_true", help="A tiny model, to try the script itself.")
    given = arguments.parse_args()
    model, data = (TINY_MODEL, None) if given.small else ("ViT-B-32", given.data)
    columns: dict[str, Column] = {}
    methods = {}
    if throughput.CUDA and {"memory", "time"} & set(given.only):
        columns["Memory"], columns["Time"], methods["gpu"] = on_the_gpu(model, data, given.rounds or 2, given.small)
    if not throughput.CUDA and "memory" in given.only:
        columns["Memory"], methods["memory"] = traced_memory(model)
    if not throughput.CUDA and "time" in given.only:
        timed = on_the_cpu(model, data, given.rounds or 5, given.cpu_batch, given.cpu_precision)
        columns["Time"], columns["Operations"], methods["time"] = timed
    if "accuracy" in given.only:
        columns["Top-1 (%)"], methods["accuracy"] = accuracy(given)
    print(report(columns), *methods.values(), sep="\n")


if __name__ == "__main__":
    main()
