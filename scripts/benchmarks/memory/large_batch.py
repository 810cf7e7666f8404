"""Measures the peak memory of real steps at batch 32,768, through the launcher.

On CUDA it trains ViT-B/32 with the shipped configs. On a CPU it trains the small model, also at batch 512, and gives
resident memory.
"""

import argparse
import json
import os
import tempfile
from pathlib import Path
from typing import Any

import torch

from scripts.benchmarks import ROOT
from scripts.benchmarks.shared.common import (
    GIB,
    ds_config,
    flags,
    measured_on,
    metrics,
    run,
    table,
    write_json,
)

QUEUE = {"queue.size": 65536, "steps": 3}  # the third step finds it full


def cases() -> dict[str, tuple[dict[str, Any], dict[str, Any]]]:
    """Returns each row's DeepSpeed config and flags."""
    if not torch.cuda.is_available():
        small, large = (ds_config(batch, 512, "fp32") for batch in (512, 32768))
        return {"Batch 512": (small, {}), "Batch 32,768": (large, {}), "With a full queue of 65,536": (large, QUEUE)}
    bf16, fp16 = (json.loads((ROOT / f"ds_configs/24gb-{kind}.json").read_text()) for kind in ("bf16", "fp16"))
    model = {"model.name": "ViT-B-32", "steps": 3}
    return {"24gb-bf16": (bf16, model), "24gb-fp16": (fp16, model), "24gb-bf16, full queue": (bf16, model | QUEUE)}


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    rows = []
    first_visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    one_gpu = {"CUDA_VISIBLE_DEVICES": first_visible} if torch.cuda.is_available() else {}
    for name, (config, options) in cases().items():
        with tempfile.TemporaryDirectory() as folder:
            files = {"ds_config": write_json(Path(folder, "ds.json"), config), "out": Path(folder, "run")}
            words = flags(files | {"steps": 2, "save.keep": 0} | options)
            run(["deepspeed", ROOT / "dsclip/train.py", *words], **one_gpu)
            last = metrics(files["out"])[-1]
        figures = f"{last['peak_memory_bytes'] / GIB:.2f}", f"{last['pairs_per_second']:,.0f}", f"{last['loss']:.3f}"
        rows.append([name, *figures, "skipped" if last["skipped"] else "applied"])
    print(f"{measured_on()}.\n\n{table(['Last step', 'Peak GiB', 'Pairs/s', 'Loss', 'Update'], rows)}")


if __name__ == "__main__":
    main()
