"""Helpers for every benchmark: running dsclip, reading its metrics, describing the machine and printing tables."""

import json
import multiprocessing
import os
import resource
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
    """Returns a Markdown table."""
    lines = [header, ["---"] * len(header), *rows]
    return "".join(f"| {' | '.join(map(str, line))} |\n" for line in lines)


def flags(values: dict[str, Any]) -> list[str]:
    """Returns `{"steps": 2}` as `["--steps", "2"]`."""
    return [word for name, value in values.items() for word in (f"--{name}", str(value))]


def run(command: Sequence[object], checkout: Path = ROOT, **environment: object) -> str:
    """Runs a command with `checkout` first on Python's path, and returns its standard output.

    If the command fails, this process exits with the end of the command's output.
    """
    variables = os.environ | {name: str(value) for name, value in environment.items()}
    variables["PYTHONPATH"] = os.pathsep.join(filter(None, [str(checkout), variables.get("PYTHONPATH")]))
    arguments = list(map(str, command))
    process = subprocess.run(arguments, env=variables, capture_output=True, text=True)
    if process.returncode:
        sys.exit(f"{' '.join(arguments)} failed:\n{process.stdout[-2000:]}{process.stderr[-4000:]}")
    return process.stdout


def dsclip_command() -> list[object]:
    """Returns the arguments with which Python starts dsclip, on the simulated GPU if that is in use."""
    simulator = [ROOT / "tests/pretend_cuda.py"] if SIMULATED else []
    return [*simulator, "-m", "dsclip"]


def dsclip(*arguments: object, **environment: object) -> dict[str, Any]:
    """Runs a dsclip command in a subprocess, and returns the result that it prints with --json."""
    return json.loads(run([sys.executable, *dsclip_command(), *arguments, "--json"], **environment))


def write_json(path: Path, content: object) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content, indent=1))
    return path


def metrics(out: Path, steps: bool = True) -> list[dict[str, Any]]:
    """Returns the rows of a run's metrics.jsonl: those of its steps, or with `steps=False` those of its evaluations."""
    rows = map(json.loads, (out / "metrics.jsonl").read_text().splitlines())
    return [row for row in rows if ("loss" in row) == steps]


def in_own_process(function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls `function` in a fresh process and returns its result, so that no measurement inherits another's memory.

    The process is forked from a server that has imported torch and open_clip, and has not touched CUDA.
    """
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["open_clip", "torch._inductor.compile_fx"])
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(_call_quietly, function, *arguments).result()


def _call_quietly(function: Callable[..., Any], *arguments: Any) -> Any:
    from dsclip.utils.console import stdout_redirected
    from dsclip.utils.logs import quieten_libraries

    multiprocessing.set_start_method("fork", force=True)  # for loaders, as in a process started by hand
    quieten_libraries()
    with stdout_redirected(sys.stderr.fileno()):
        return function(*arguments)


def train_config(options: dict[str, Any]) -> Any:
    """Returns the `TrainConfig` that `dsclip train` would make of these flags."""
    from dsclip.cli.parsing import parse

    return parse("train", flags(options))[0]


def train_here(ds_config: dict[str, Any], options: dict[str, Any], train: Any = None) -> list[dict[str, Any]]:
    """Trains in this process, without scoring or saving a model, and returns each step's metrics."""
    from dsclip import fit
    from dsclip.run.loop import Run
    from dsclip.run.scoring import Scoring

    Run.finish = Scoring.evaluate_if_due = lambda *_: None
    with tempfile.TemporaryDirectory() as folder:
        files = {"ds_config": write_json(Path(folder, "ds.json"), ds_config), "out": Path(folder, "run")}
        return metrics(fit(train_config(files | {"save.keep": 0} | options), train=train))


def ds_config(batch: int, micro: int | str, precision: str, stage: int = 1, offload: bool = False) -> dict[str, Any]:
    """Returns a DeepSpeed config. `precision` is fp32, fp16, bf16 or autocast, and `stage` is ZeRO's."""
    config: dict[str, Any] = {"train_batch_size": batch, "train_micro_batch_size_per_gpu": micro}
    if precision == "autocast":
        config["torch_autocast"] = {"enabled": True, "dtype": "bfloat16"}
    elif precision != "fp32":
        config[precision] = {"enabled": True}
    config["zero_optimization"] = {"stage": stage}
    if offload:
        config["zero_optimization"]["offload_optimizer"] = {"device": "cpu", "pin_memory": True}
    return config


def stop_trimming_captions() -> None:
    """Makes this process compute every caption at the full context length, padding included."""
    from dsclip.models.towers.text import CausalText, TextTower

    CausalText.lengths = TextTower.lengths


def treat_queue_as_full() -> None:
    """Makes every queue in this process count as full, so that it costs what it does in a long run."""
    from dsclip.objective.queue import Queue

    Queue.entry_count = property(lambda queue: queue.size)


def after_each_update(action: Callable[[], object]) -> None:
    """Makes DeepSpeed call `action` at the end of each step.

    An optimizer hook would not do, since DeepSpeed steps its optimizer once for each group of parameters.
    """
    import deepspeed

    original_step = deepspeed.DeepSpeedEngine.step

    def step(engine: Any) -> None:
        original_step(engine)
        action()

    deepspeed.DeepSpeedEngine.step = step


def peak_resident_bytes() -> int:
    """Returns the most host memory that this process has held."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def child_cpu_seconds() -> float:
    """Returns the CPU time of all child processes that have ended so far."""
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def machine() -> str:
    """Describes this machine's device, cores and torch version."""
    import torch

    name = torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"
    return f"{name}, {len(os.sched_getaffinity(0))} cores, torch {torch.__version__}"


def measured_on() -> str:
    """Returns the line that goes before a table, such as "Measured on CPU, 2 cores, torch 2.14"."""
    return f"{'Simulated' if SIMULATED else 'Measured'} on {machine()}"


def mixed_precision() -> str:
    """Returns bf16, or fp16 on a GPU that lacks bf16."""
    import torch

    lacks_bf16 = torch.cuda.is_available() and not torch.cuda.is_bf16_supported(including_emulation=False)
    return "fp16" if lacks_bf16 else "bf16"


def cpu_has_bf16() -> bool:
    return bool({"avx512_bf16", "amx_bf16", "bf16"} & set(Path("/proc/cpuinfo").read_text().split()))


def gpu_gib() -> float:
    """Returns the first GPU's total memory in GiB."""
    import torch

    return torch.cuda.get_device_properties(0).total_memory / GIB
