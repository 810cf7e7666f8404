"""Measures the self-checks' time as a fraction of an hour's run, and on a GPU their peak memory beside the step's.

    python -m scripts.benchmarks.speed.self_checks [--precision bf16] [--stage 2]
    torchrun --nproc_per_node 2 -m scripts.benchmarks.speed.self_checks
    DSCLIP_SIMULATE_GPU=1 python -m scripts.benchmarks.speed.self_checks

No check depends on the batch, so the batch is small. That also gives the step its lowest peak.
"""

import argparse
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch

from dsclip import fit
from dsclip.dist.comm import join_ranks
from dsclip.run.model_writer import ModelWriter
from dsclip.run.saving import Saver
from dsclip.run.scoring import Scoring
from dsclip.step.step import Step
from dsclip.verify.self_check import SelfCheck
from scripts.benchmarks.shared.common import ds_config, machine, table, train_config, write_json

PAIRS_PER_RANK = 2
# With the default flags an hour has two checkpoints by the clock and a last one, and the first update is checked.
# best/ takes as long to reload as model/.
CHECKS_IN_AN_HOUR = {"check at the start": 1, "check at a save": 4, "reloading model/": 2}
PARTS = {
    "check at the start": (SelfCheck, "at_start"),
    "check at a save": (SelfCheck, "after_step"),
    "reloading model/": (ModelWriter, "check"),
    "writing a checkpoint": (Saver, "save"),
    "gradient": (Step, "gradient"),
    "update": (Step, "update"),
}
seconds: defaultdict[str, float] = defaultdict(float)
peaks: defaultdict[str, int] = defaultdict(int)


def instrument(part: str, owner: type, method: str, on_gpu: bool) -> None:
    """Wraps a method so that it records its longest time in `seconds` and its highest GPU memory in `peaks`."""
    original = getattr(owner, method)

    def measured(*arguments: Any, **keywords: Any) -> Any:
        if on_gpu:
            torch.cuda.synchronize()
            torch.cuda.reset_peak_memory_stats()
        started = time.perf_counter()
        result = original(*arguments, **keywords)
        if on_gpu:
            torch.cuda.synchronize()
            peaks[part] = max(peaks[part], torch.cuda.max_memory_allocated())
        seconds[part] = max(seconds[part], time.perf_counter() - started)
        return result

    setattr(owner, method, measured)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="ViT-B-32")
    parser.add_argument("--precision", default="fp32")
    parser.add_argument("--stage", type=int, default=1)
    args = parser.parse_args()
    comm = join_ranks()
    Scoring.is_due = lambda *_: False
    for part, (owner, method) in PARTS.items():
        instrument(part, owner, method, comm.device.type == "cuda")

    with tempfile.TemporaryDirectory() as rank_folder:
        config = ds_config(PAIRS_PER_RANK * comm.world, PAIRS_PER_RANK, args.precision, args.stage)
        write_json(Path(rank_folder, "ds.json"), config)
        folder = Path(comm.exchange("folder", rank_folder)[0])
        options = {"ds_config": folder / "ds.json", "out": folder / "run", "model.name": args.model}
        options |= {"steps": 2, "queue.size": 64, "data.workers": 0}
        fit(train_config(options))
        comm.exchange("done")
    if comm.rank == 0:
        rows = [(part, f"{seconds[part]:.2f}", f"{peaks[part] / 2**20:,.0f}" if peaks[part] else "") for part in PARTS]
        print(f"\n{args.model}, {args.precision}, ZeRO {args.stage}, ranks: {comm.world}, {machine()}")
        print(table(["Part", "Seconds", "GPU peak, MiB"], rows))
        seconds_per_hour = sum(count * seconds[part] for part, count in CHECKS_IN_AN_HOUR.items())
        print(f"The checks take {seconds_per_hour:.1f} s of an hour: {seconds_per_hour / 3600:.2%}.")


if __name__ == "__main__":
    main()
