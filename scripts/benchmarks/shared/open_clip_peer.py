"""open_clip's own trainer and loader, unchanged, in the environment that they need."""

import os
import sys
from pathlib import Path

from scripts.benchmarks.shared.common import ROOT, run

# Its trainer fails with webdataset 1.0, and imports pandas.
PACKAGES = ("webdataset==0.2.86", "pandas", "python-dateutil", "six")


def environment() -> Path:
    """A folder whose packages come before dsclip's. Offline, PIP_FIND_LINKS can name a folder of wheels."""
    folder = ROOT / "runs/peer"
    if not (folder / "pandas").is_dir():
        run([sys.executable, "-m", "pip", "install", "--no-deps", "--target", folder, *PACKAGES])
    return folder


def enter() -> None:
    assert "webdataset" not in sys.modules, "the peer needs a process of its own"
    sys.path.insert(0, str(environment()))


def arguments(shards: str, batch: int, workers: int, model: str = "ViT-B-32") -> list[str]:
    """The trainer's flags. `model` may be a config file."""
    if model.endswith(".json"):
        import open_clip

        open_clip.add_model_config(model)
        model = Path(model).stem
    data = f"--dataset-type webdataset --dataset-resampled --train-num-samples {10**8} --workers {workers}"
    rest = f"--model {model} --batch-size {batch} --epochs 1 --warmup 100 --grad-clip-norm 1 --opt-kwargs fused=True"
    return ["--train-data", shards, *f"{data} {rest}".split(), "--name", f"peer-{os.getpid()}"]


def step_arguments(chunks: int, precision: str, is_sigmoid: bool) -> list[str]:
    """The further flags of a trainer that takes steps."""
    precision = {"fp32": "fp32", "bf16": "amp_bf16", "fp16": "amp"}[precision]
    return ["--accum-freq", str(chunks), "--precision", precision, *["--siglip"] * is_sigmoid]
