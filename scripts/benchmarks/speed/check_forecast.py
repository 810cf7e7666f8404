"""Compares the speed that `dsclip plan --measure` forecasts with that of the run that it plans.

One run is limited by the model, one by the loader, and one loads its images between its steps.
"""

import argparse
import shlex
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import torch

from scripts.benchmarks.shared.common import (
    ds_config,
    dsclip,
    flags,
    measured_on,
    metrics,
    mixed_precision,
    table,
    write_json,
)
from scripts.benchmarks.shared.shards import add_optional_data_flag, write_shards

CUDA = torch.cuda.is_available()
# Each run's flags, and the size of its stored images.
CASES: dict[str, tuple[dict[str, Any], tuple[int, int]]] = {
    "Limited by the model": (
        {"model.name": "ViT-B-32", "batch": 32768} if CUDA else {"model.name": "ViT-S-32-alt", "batch": 64},
        (256, 256),
    ),
    "Without workers": ({"model.name": "ViT-S-32", "batch": 48, "micro": 8, "data.workers": 0}, (256, 256)),
    "Limited by the loader": ({"model.name": "dsclip-small", "batch": 256}, (2400, 1800)),
}
STEPS = 6


def compare(folder: Path, data: Path | None, options: dict[str, Any], size: tuple[int, int]) -> list[object]:
    """Plans a run on images of this size, trains it, and returns its row of the table."""
    shards = write_shards(folder / "shards", data, 2, 128, size)
    plan_options = options | {"data.train": shards, "steps": STEPS, "out": folder / "plan.json"}
    if micro := plan_options.pop("micro", None):
        plan_options["ds_config"] = write_json(
            folder / "ds.json", ds_config(plan_options["batch"], micro, mixed_precision() if CUDA else "fp32")
        )
    started = time.monotonic()
    plan = dsclip("plan", "--measure", *flags(plan_options))
    seconds = time.monotonic() - started

    command = shlex.split(plan["command"])
    dsclip("train", *command[command.index("dsclip.train") + 1 :], "--out", folder / "run", "--save.keep", 0)
    # The first step waits for all of its batch, and the last has no next batch to load beside it.
    real_speed = statistics.harmonic_mean([row["pairs_per_second"] for row in metrics(folder / "run")[1:-1]])
    speeds = [plan["model_pairs_per_second"], plan["loader_pairs_per_second"], plan["pairs_per_second"], real_speed]
    error = plan["pairs_per_second"] / real_speed - 1
    return [options["model.name"], *(f"{speed:,.1f}" for speed in speeds), f"{error:+.0%}", f"{seconds:.0f} s"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_optional_data_flag(parser)
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    args = parser.parse_args()
    rows = []
    for name in args.only:
        with tempfile.TemporaryDirectory() as folder:
            rows.append([name, *compare(Path(folder), args.data, *CASES[name])])
    header = ["Pairs/s", "Model", "The model alone", "The loader alone", "Forecast", "Real", "Error", "Measuring took"]
    print(f"{measured_on()}.\n\n{table(header, rows)}")


if __name__ == "__main__":
    main()
