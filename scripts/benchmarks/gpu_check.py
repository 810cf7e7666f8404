"""Runs the checks that need a GPU, and writes one Markdown report. It goes on after a section fails.

Without sections it runs verify, speed, planner and recovery, which are sized for 10 minutes on a 24 GB GPU.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from importlib.metadata import version
from pathlib import Path

from scripts.benchmarks import ROOT, simulate_gpu_if_requested

DEFAULT_SECTIONS = ("verify", "speed", "planner", "recovery")
TITLES = {
    "verify": "The gradient, against plain PyTorch",
    "speed": "The main recipe beside its peers",
    "planner": "The planner's error",
    "recovery": "Running out of memory",
    "layouts": "The planner's error at every precision, stage and offload",
    "steps": "Steps at batch 32,768 through the launcher",
    "tests": "The tests that run on a GPU",
    "memory": "The memory tables",
    "benchmark": "Every mode beside the peers",
    "targets": "The project's targets for memory and time",
    "savings": "What each saving gives",
}
PRINT_PLAIN_TEXT = ("verify", "tests", "memory")
COMMAND_SECONDS = 1800


def benchmark(name: str, *flags: object) -> list[object]:
    """Returns the arguments with which Python runs a benchmark, such as `speed.savings`."""
    return ["-m", f"scripts.benchmarks.{name}", *flags]


def commands(section: str, args: argparse.Namespace) -> list[list[object]]:
    """Returns the commands of a section, each as arguments of Python."""
    small = ["--small"] if args.simulate else []
    if section == "verify":
        from scripts.benchmarks.shared.common import TINY_MODEL, dsclip_command, mixed_precision

        precision = mixed_precision()
        configs = [f"24gb-{precision}"]
        if precision == "bf16" and not args.simulate:
            configs.append("24gb-large")
        model = TINY_MODEL if args.simulate else "ViT-B-32"
        run_flags = ["--model.name", model, "--queue.size", 64, "--queue.sides", "text"]
        return [[*dsclip_command(), "verify", "--ds_config", config, *run_flags] for config in configs]
    jobs = ["--jobs", args.jobs]
    return [
        {
            "speed": benchmark("speed.throughput", "--main", "--rounds", 1, *small),
            "planner": benchmark("memory.check_planner", *small, *jobs),
            "recovery": benchmark("memory.recovery", *small),
            "layouts": benchmark("memory.check_planner", "--all", *small, *jobs),
            "steps": benchmark("memory.large_batch"),
            "tests": ["-m", "pytest", "--quiet", "--numprocesses", args.jobs, "-m", "cuda"],
            "memory": benchmark("memory.memory_table", "--out", args.out.parent, *jobs),
            "benchmark": benchmark("speed.throughput", *small),
            "targets": benchmark("targets", "--only", "memory", "time", *small),
            "savings": benchmark("speed.savings", "--compile"),
        }[section]
    ]


def run(arguments: list[object]) -> tuple[str, str | None]:
    """Runs Python, and returns its standard output and, only if it failed, the end of its standard error."""
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as errors:
        words = [sys.executable, *map(str, arguments)]
        process = subprocess.Popen(words, stdout=out, stderr=errors, cwd=ROOT, start_new_session=True)
        try:
            process.wait(COMMAND_SECONDS)
        except subprocess.TimeoutExpired:
            errors.write(f"\nIt was stopped after {COMMAND_SECONDS} s.")
        finally:
            if process.poll() is None:  # with its children, which would keep the GPU's memory from the next section
                os.killpg(process.pid, signal.SIGKILL)
        out.seek(0)
        errors.seek(0)
        has_failed = process.wait() != 0
        last_errors = "\n".join(errors.read().splitlines()[-40:])
        return out.read().strip(), last_errors if has_failed else None


def fenced(text: str) -> str:
    return f"````text\n{text}\n````"


def check(section: str, args: argparse.Namespace) -> tuple[str, bool]:
    """Runs a section, and returns its Markdown and whether it passed."""
    started, parts, passed = time.monotonic(), [f"## {TITLES[section]}"], True
    for arguments in commands(section, args):
        output, failure = run(arguments)
        if output:
            parts.append(fenced(output) if section in PRINT_PLAIN_TEXT else output)
        if failure is not None:
            parts += ["**Failed.**", fenced(failure)]
            passed = False
    parts.append(f"`scripts/gpu_check.sh {section}` took {time.monotonic() - started:.0f} s.")
    return "\n\n".join(parts), passed


def heading() -> str:
    """Returns the report's title and a description of the machine. Exits if there is no GPU."""
    import torch

    from dsclip.dist.machine import local_device
    from dsclip.errors import UserError
    from dsclip.version import __version__
    from scripts.benchmarks.shared.common import measured_on

    try:
        if local_device().type != "cuda":
            sys.exit("torch sees no GPU. --simulate runs the checks on a simulated one.")
    except UserError as error:
        sys.exit(f"error: {error}")
    libraries = ", ".join(f"{name} {version(name)}" for name in ("deepspeed", "open_clip_torch"))
    memory = f"{torch.cuda.mem_get_info()[1] / 2**30:.1f} GiB"
    return (
        f"# GPU check\n\n{measured_on()}, with {memory}; CUDA {torch.version.cuda}, {libraries}, dsclip {__version__}."
    )


def main() -> None:
    results = Path(os.environ.get("RESULTS", "runs/gpu-check"))
    parser = argparse.ArgumentParser("scripts/gpu_check.sh", description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"Any of {', '.join(TITLES)}, or all.")
    parser.add_argument("--out", type=Path, default=results / "report.md", help="The Markdown file.")
    parser.add_argument("--jobs", type=int, default=os.environ.get("JOBS", 1), help="Runs that may share the GPU.")
    parser.add_argument("--simulate", action="store_true", help="Try the script itself: a simulated GPU, a tiny model.")
    args = parser.parse_args()
    sections = list(TITLES) if args.sections == ["all"] else args.sections or DEFAULT_SECTIONS
    if unknown := [section for section in sections if section not in TITLES]:
        parser.error(f"There is no section {unknown[0]}. Choose from: {', '.join(TITLES)}")
    os.environ |= {"DSCLIP_SIMULATE_GPU": "1"} if args.simulate else {"DSCLIP_TEST_DEVICE": "cuda"}
    simulate_gpu_if_requested()
    args.out = args.out.resolve()
    args.out.parent.mkdir(parents=True, exist_ok=True)

    parts, failed = [heading()], []
    for section in sections:
        print(f"Running {section}", flush=True)
        text, passed = check(section, args)
        print(f"{text}\n", flush=True)
        parts.append(text)
        if not passed:
            failed.append(section)
        args.out.write_text("\n\n".join(parts) + "\n")  # after each, in case the check is cut short
    print(f"Wrote {args.out}")
    if failed:
        sys.exit(f"These sections failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
