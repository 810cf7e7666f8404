"""What the measuring scripts share."""

import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from scripts.benchmarks import ROOT

GIB = 2**30
TINY_MODEL = str(Path(__file__).with_name("tiny-clip.json"))
SIMULATED = bool(os.environ.get("DSCLIP_SIMULATE_GPU"))


def table(header: Sequence[object], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "".join(f"| {' | '.join(map(str, line))} |\n" for line in lines)


def flags(values: dict[str, Any]) -> list[str]:
    return [word for name, value in values.items() for word in (f"--{name}", str(value))]


def run(command: Sequence[object], checkout: Path = ROOT, **environment: object) -> str:
    """A command's standard output. If it fails, show all that it said and stop."""
    variables = os.environ | {name: str(value) for name, value in environment.items()}
    variables["PYTHONPATH"] = os.pathsep.join(filter(None, [str(checkout), variables.get("PYTHONPATH")]))
    words = list(map(str, command))
    done = subprocess.run(words, env=variables, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{' '.join(words)} failed:\n{done.stdout[-2000:]}{done.stderr[-4000:]}")
    return done.stdout


def dsclip_command() -> list[object]:
    """Python's arguments that start dsclip."""
    return [*[ROOT / "tests/pretend_cuda.py"] * SIMULATED, "-m", "dsclip"]


def dsclip(*words: object, **environment: object) -> dict[str, Any]:
    return json.loads(run([sys.executable, *dsclip_command(), *words, "--json"], **environment))


def write_json(path: Path, content: object) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content, indent=1))
    return path


def metrics(out: Path, steps: bool = True) -> list[dict[str, Any]]:
    """A run's step rows, or else its evaluation rows."""
    rows = map(json.loads, (out / "metrics.jsonl").read_text().splitlines())
    return [row for row in rows if ("loss" in row) == steps]


def in_own_process(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call `function` in a fresh process, so that no measurement inherits memory from another.

    It is forked from a server that has imported torch and open_clip, and has not touched CUDA.
    """
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["open_clip", "torch._inductor.compile_fx"])
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(_quietly, function, *arguments).result()


def _quietly(function: Callable[..., Any], *arguments: Any) -> Any:
    from dsclip.utils.console import stdout_sent_to
    from dsclip.utils.logs import quieten_libraries

    multiprocessing.set_start_method("fork", force=True)  # for loaders, as in a process started by hand
    quieten_libraries()
    with stdout_sent_to(sys.stderr.fileno()):
        return function(*arguments)


def fit(ds_config: dict[str, Any], options: dict[str, Any], train: Any = None) -> list[dict[str, Any]]:
    """Train in this process, keep nothing, and return the steps' metrics."""
    from dsclip import fit
    from dsclip.cli.parsing import parse
    from dsclip.run.loop import Run
    from dsclip.run.scoring import Scoring

    Run.finish = Scoring.score_if_due = lambda *_: None
    with tempfile.TemporaryDirectory() as folder:
        files = {"ds_config": write_json(Path(folder, "ds.json"), ds_config), "out": Path(folder, "run")}
        return metrics(fit(parse("train", flags(files | {"save.keep": 0} | options))[0], train=train))


def ds_config(batch: int, micro: int | str, precision: str, stage: int = 1, offload: bool = False) -> dict[str, Any]:
    zero = {"stage": stage} | ({"offload_optimizer": {"device": "cpu", "pin_memory": True}} if offload else {})
    blocks = {"fp32": {}, "autocast": {"torch_autocast": {"enabled": True, "dtype": "bfloat16"}}}
    sizes = {"train_batch_size": batch, "train_micro_batch_size_per_gpu": micro}
    return sizes | blocks.get(precision, {precision: {"enabled": True}}) | {"zero_optimization": zero}


def full_length_captions() -> None:
    """From now on, this process trims no caption."""
    from dsclip.models.towers.text import CausalText, TextTower

    CausalText.lengths = TextTower.lengths


def full_queue() -> None:
    """From now on, a queue in this process counts as full, and so costs what it does in a long run."""
    from dsclip.objective.queue import Queue

    Queue.filled = property(lambda queue: queue.size)


def after_each_update(action: Callable[[], object]) -> None:
    """From now on, call this when DeepSpeed ends a step. Its optimizer steps once for each group of parameters."""
    import deepspeed

    stock = deepspeed.DeepSpeedEngine.step

    def step(engine: Any) -> None:
        stock(engine)
        action()

    deepspeed.DeepSpeedEngine.step = step


def machine() -> str:
    import torch

    name = torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"
    return f"{name}, {len(os.sched_getaffinity(0))} cores, torch {torch.__version__}"


def measured_on() -> str:
    """The words that go before a table of figures."""
    return f"{'Simulated' if SIMULATED else 'Measured'} on {machine()}"


def mixed_precision() -> str:
    """The 16-bit type that this machine computes in."""
    import torch

    lacks_bf16 = torch.cuda.is_available() and not torch.cuda.is_bf16_supported(including_emulation=False)
    return "fp16" if lacks_bf16 else "bf16"


def cpu_has_bf16() -> bool:
    return bool({"avx512_bf16", "amx_bf16", "bf16"} & set(Path("/proc/cpuinfo").read_text().split()))


def gpu_gib() -> float:
    """The GPU's memory."""
    import torch

    return torch.cuda.get_device_properties(0).total_memory / GIB
