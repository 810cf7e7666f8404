"""One real step at 224 px and a large batch within --host_memory, with all of the run's processes counted."""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from scripts.benchmarks.shared.common import (
    GIB,
    ROOT,
    TINY_MODEL,
    ds_config,
    flags,
    measured_on,
    metrics,
    table,
    write_json,
)
from scripts.benchmarks.shared.shards import write_shards


def resident_bytes(process: psutil.Process) -> int:
    """Of the process and its children. A page that they share counts once."""
    total = 0
    with contextlib.suppress(psutil.Error):
        for member in (process, *process.children(recursive=True)):
            total += member.memory_full_info().pss
    return total


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=os.environ.get("DSCLIP_DATA"), help="Has flickr8k/ and captions/.")
    parser.add_argument("--batch", type=int, default=65536)
    parser.add_argument("--host_memory", default="4GiB")
    parser.add_argument("--loss", default="softmax")
    given = parser.parse_args()
    model = json.loads(Path(TINY_MODEL).read_text())
    model["vision_cfg"] |= {"image_size": 224, "patch_size": 56}
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        options = {
            "ds_config": write_json(folder / "ds.json", ds_config(given.batch, 128, "fp32")),
            "model.name": write_json(folder / "model.json", model),
            "data.train": write_shards(folder / "shards", given.data, 2, 512),
            "data.workers": 2,
            "loss.kind": given.loss,
            "host_memory": given.host_memory,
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
        loader = json.loads((folder / "run/run.json").read_text())["summary"]["loader"]
        row = [f"{given.batch:,}", given.host_memory, f"{peak / GIB:.2f}", f"{metrics(folder / 'run')[0]['loss']:.2f}"]
    print(f"{measured_on()}; {loader}.\n\n{table(['Batch', 'Budget', 'Peak GiB', 'Loss'], [row])}")


if __name__ == "__main__":
    main()
