"""Measures the host memory of one real step at 224 px and a large batch under --host_memory, workers included."""

import argparse
import contextlib
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from scripts.benchmarks import ROOT
from scripts.benchmarks.shared.common import (
    GIB,
    TINY_MODEL,
    ds_config,
    flags,
    measured_on,
    metrics,
    table,
    write_json,
)
from scripts.benchmarks.shared.shards import add_optional_data_flag, write_shards


def resident_bytes(process: psutil.Process) -> int:
    """Returns the resident memory of a process and its children. A page that they share counts once."""
    total = 0
    with contextlib.suppress(psutil.Error):
        for member in (process, *process.children(recursive=True)):
            total += member.memory_full_info().pss
    return total


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_optional_data_flag(parser)
    parser.add_argument("--batch", type=int, default=65536)
    parser.add_argument("--host_memory", default="4GiB")
    parser.add_argument("--loss", default="softmax")
    args = parser.parse_args()
    model = json.loads(Path(TINY_MODEL).read_text())
    model["vision_cfg"] |= {"image_size": 224, "patch_size": 56}
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        options = {
            "ds_config": write_json(folder / "ds.json", ds_config(args.batch, 128, "fp32")),
            "model.name": write_json(folder / "model.json", model),
            "data.train": write_shards(folder / "shards", args.data, 2, 512),
            "data.workers": 2,
            "loss.kind": args.loss,
            "host_memory": args.host_memory,
            "steps": 1,
            "out": folder / "run",
        }
        command = [sys.executable, "-m", "dsclip", "train", *flags(options)]
        with subprocess.Popen(command, cwd=ROOT, stdout=sys.stderr) as run:
            process, peak = psutil.Process(run.pid), 0
            while run.poll() is None:
                peak = max(peak, resident_bytes(process))
                time.sleep(0.5)
        if run.returncode:
            sys.exit("The run failed.")
        loader_summary = json.loads((folder / "run/run.json").read_text())["summary"]["loader"]
        row = [f"{args.batch:,}", args.host_memory, f"{peak / GIB:.2f}", f"{metrics(folder / 'run')[0]['loss']:.2f}"]
    print(f"{measured_on()}; {loader_summary}.\n\n{table(['Batch', 'Budget', 'Peak GiB', 'Loss'], [row])}")


if __name__ == "__main__":
    main()
