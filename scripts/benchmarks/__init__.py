"""The benchmarks. Run one from the repository's root, as in `python -m scripts.benchmarks.speed.in_turn`.

README.md lists them all.
"""

import importlib
import os
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def simulate_gpu_if_requested() -> None:
    """Gives this process the tests' simulated GPU if DSCLIP_SIMULATE_GPU is set."""
    if os.environ.get("DSCLIP_SIMULATE_GPU"):
        sys.path.append(str(ROOT / "tests"))
        importlib.import_module("pretend_cuda").install()


# Python imports this file first, so the simulated GPU is there before any benchmark asks torch for one.
simulate_gpu_if_requested()
