"""Sets up open_clip's own trainer, unchanged, with the package versions that it needs."""

import os
import sys
from pathlib import Path

from scripts.benchmarks import ROOT
from scripts.benchmarks.shared.common import flags, run

# Its trainer fails with webdataset 1.0, and imports pandas.
PACKAGES = ("webdataset==0.2.86", "pandas", "python-dateutil", "six")


def install_packages() -> Path:
    """Installs `PACKAGES` into a folder unless they are there, and returns it. Offline, set PIP_FIND_LINKS."""
    folder = ROOT / "runs/peer"
    if not (folder / "pandas").is_dir():
        run([sys.executable, "-m", "pip", "install", "--no-deps", "--target", folder, *PACKAGES])
    return folder


def use_packages() -> None:
    """Makes this process import `PACKAGES` in place of the versions that dsclip uses."""
    assert "webdataset" not in sys.modules, "the peer needs a process of its own"
    sys.path.insert(0, str(install_packages()))


def trainer_flags(
    shards: str, *, model: str, micro: int, chunks: int, precision: str, is_sigmoid: bool, workers: int
) -> list[str]:
    """Returns the flags of open_clip's trainer for steps of `chunks` micro batches. `model` may be a config file."""
    if model.endswith(".json"):
        import open_clip

        open_clip.add_model_config(model)
        model = Path(model).stem
    options = {
        "train-data": shards,
        "dataset-type": "webdataset",
        "train-num-samples": 10**8,
        "workers": workers,
        "model": model,
        "batch-size": micro,
        "accum-freq": chunks,
        "precision": {"fp32": "fp32", "bf16": "amp_bf16", "fp16": "amp"}[precision],
        "epochs": 1,
        "warmup": 100,
        "grad-clip-norm": 1,
        "opt-kwargs": "fused=True",
        "name": f"peer-{os.getpid()}",
    }
    return [*flags(options), "--dataset-resampled", *(["--siglip"] if is_sigmoid else [])]
