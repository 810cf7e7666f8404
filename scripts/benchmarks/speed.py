"""dsclip beside open_clip's own trainer: ViT-B/32 on the same machine, data, precision and threads.

Runs alternate, each in a fresh process, and one clock times them all: from one optimizer step to the next.
On CUDA a run goes on with batches that are already loaded, which shows the step without its loader.
On a CPU, where steps are slow and noisy, in_turn.py gives steadier ratios.
"""

import argparse
import contextlib
import dataclasses
import itertools
import os
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import peer
import psutil
import torch
from common import (
    GIB,
    SIMULATED,
    TINY_MODEL,
    ds_config,
    fit,
    full_queue,
    gpu_gib,
    in_own_process,
    measured_on,
    mixed_precision,
    table,
)
from shards import write_shards
from torch.optim.optimizer import register_optimizer_step_post_hook

CHUNKS = 16
PLAIN_FLOPS = 3 * 14.78e9  # of one pair through ViT-B/32, forward and backward
PLAIN_GIB_PER_PAIR = 0.07  # in fp32, with the allocator's waste
CUDA = torch.cuda.is_available()
# On a CPU: what malloc keeps of freed tensors, and the queue with its EMA encoders, which the peer lacks.
HEAP_WASTE_BYTES, QUEUE_BYTES = GIB // 8, GIB
QUEUE = {"queue.size": 65536}
SIGMOID = {"loss.kind": "sigmoid"}
KEYS_ONLY = QUEUE | {"step.cache": False}
WORKERS = min(32, len(os.sched_getaffinity(0)) - 1)


@dataclass(frozen=True)
class Steps:
    warm_up: int
    loaded: int
    preloaded: int
    """Steps on batches that are already loaded."""


@dataclass(frozen=True)
class Case:
    name: str
    batch: int
    micro: int
    precision: str
    model: str
    steps: Steps
    against: "Case | None" = None
    """The run of open_clip that this one is compared with. Without one, this is a run of open_clip."""
    options: dict[str, Any] = field(default_factory=dict)
    memory_fraction: float | None = 1.0
    """dsclip's budget, as a fraction of that run's peak. None leaves the chunks as a recipe has them."""
    long_captions: bool = False

    def versus(self, name: str, **changes: Any) -> "Case":
        """A run of dsclip to compare with this one."""
        return dataclasses.replace(self, name=name, against=self, **changes)


def baselines(small: bool) -> tuple[Case, Case]:
    """open_clip with accumulation and without, sized for this machine."""
    if small:
        model, micro, plain_batch, steps = TINY_MODEL, 2, 16, Steps(1, 1, 2)
    elif CUDA:
        fitting = int((gpu_gib() - 4) / PLAIN_GIB_PER_PAIR) // 32 * 32
        model, micro, plain_batch, steps = "ViT-B-32", min(256, fitting), min(768, fitting), Steps(3, 6, 9)
    else:
        model, micro, plain_batch, steps = "ViT-B-32", 8, 64, Steps(1, 2, 0)
    precision = mixed_precision() if CUDA else "fp32"
    return (
        Case(f"open_clip, `--accum-freq {CHUNKS}`", CHUNKS * micro, micro, precision, model, steps),
        Case("open_clip, plain", plain_batch, plain_batch, precision, model, steps),
    )


def cases(small: bool) -> list[Case]:
    accumulating, plain = baselines(small)
    sigmoid = dataclasses.replace(accumulating, name=f"{accumulating.name} `--siglip`", options=SIGMOID)
    autocast = [accumulating.versus("dsclip, autocast", precision="autocast")]
    return [
        accumulating,
        accumulating.versus("dsclip"),
        *(autocast if accumulating.precision == "bf16" else []),
        accumulating.versus("dsclip, queue, no cache", options=KEYS_ONLY),
        accumulating.versus("dsclip, queue and cache", options=QUEUE),
        accumulating.versus("dsclip, full-length captions", long_captions=True),
        sigmoid,
        sigmoid.versus("dsclip, sigmoid"),
        plain,
        plain.versus("dsclip, as much memory", micro=0),
    ]


def main_cases(small: bool) -> list[Case]:
    """The main recipe. open_clip keeps its whole batch of images on the GPU, so its own batch is smaller."""
    accumulating, _ = baselines(small)
    recipe: dict[str, Any] = {"batch": 32768, "micro": 512, "options": QUEUE, "steps": Steps(1, 2, 0)}
    if small or not CUDA:
        recipe = {"options": {"queue.size": 64} if small else QUEUE}
    return [
        accumulating,
        accumulating.versus("dsclip, the same gradient", memory_fraction=None),
        accumulating.versus("dsclip, the main recipe", memory_fraction=None, **recipe),
    ]


def headline_cases(small: bool) -> list[Case]:
    """Accumulation with mixed precision and a queue, against plain training in both precisions."""
    _, plain = baselines(small)
    fp32, mixed = (
        dataclasses.replace(plain, name=f"open_clip, plain, {precision}", precision=precision)
        for precision in ("fp32", mixed_precision())
    )
    fraction = 0.5 if CUDA else 1.0  # at a CPU's batch, the weights and their state alone are half of the peak
    name = f"dsclip, queue, no cache, {mixed.precision}"
    return [fp32, mixed, mixed.versus(name, micro=0, options=KEYS_ONLY, memory_fraction=fraction)]


class Finished(Exception):
    pass


class Clock:
    """Notes the time at the end of each step, and ends the run after the last."""

    def __init__(self, steps: Steps) -> None:
        self._steps = steps
        self.times: list[float] = []

    def tick(self, *_: object) -> None:
        if CUDA:
            torch.cuda.synchronize()
        self.times.append(time.perf_counter())
        if len(self.times) == sum(dataclasses.astuple(self._steps)):
            raise Finished

    def then_repeated(self, batches: Iterable[Any], a_step: int) -> Iterator[Any]:
        """The loader's batches, and when those have been timed, the last step's again and again."""
        batches = iter(batches)
        for _ in range(self._steps.warm_up + self._steps.loaded):
            last = []
            for batch in itertools.islice(batches, a_step):
                last.append(batch)
                yield batch
        yield from itertools.cycle(last)


def train_peer(case: Case, shards: str, clock: Clock) -> None:
    peer.enter()
    from open_clip_train import main

    class Batches:
        def __init__(self, loader: Any) -> None:
            self.loader, self.num_batches, self.num_samples = loader, loader.num_batches, loader.num_samples

        def __iter__(self) -> Iterator[Any]:
            return clock.then_repeated(self.loader, case.batch // case.micro)

    def train_one_epoch(state: Any, data: Any, *rest: Any, **options: Any) -> None:
        data["train"].dataloader = Batches(data["train"].dataloader)
        stock(state, data, *rest, **options)

    register_optimizer_step_post_hook(clock.tick)
    stock, main.train_one_epoch = main.train_one_epoch, train_one_epoch
    words = [*peer.arguments(shards, case.micro, WORKERS, case.model), "--accum-freq", str(case.batch // case.micro)]
    precision = {"fp32": "fp32", "bf16": "amp_bf16", "fp16": "amp"}[case.precision]
    words += ["--precision", precision, "--device", "cuda" if CUDA else "cpu"]
    words += ["--siglip"] * (case.options == SIGMOID)
    with tempfile.TemporaryDirectory() as logs:
        main.main([*words, "--logs", logs])


def train_dsclip(case: Case, shards: str, clock: Clock, peer_bytes: int) -> None:
    from dsclip.data.loader import Loader
    from dsclip.engine.runtime import Engine
    from dsclip.engine.startup import deepspeed
    from dsclip.planner.estimate import CUDA_CONTEXT_BYTES
    from dsclip.training.fitting import Fitting

    def step(engine: Engine) -> Any:
        update = stock_step(engine)
        clock.tick()
        return update

    # Not at the optimizer's step, which ZeRO takes once for each group of parameters.
    stock_step, Engine.step = Engine.step, step
    Fitting.rehearse = lambda fitting: None  # it would take time, and is not timed
    full_queue()
    batches = Loader.batches
    Loader.batches = lambda loader, positions, _: clock.then_repeated(batches(loader, positions), 1)
    deepspeed()
    options = {"model.name": case.model, "data.train": shards, "data.workers": WORKERS, "steps": 1000}
    if case.memory_fraction:
        # A budget counts the context, which the allocator's peak does not; resident memory counts the libraries.
        outside = -CUDA_CONTEXT_BYTES if CUDA else psutil.Process().memory_info().rss + HEAP_WASTE_BYTES
        for_queue = QUEUE_BYTES if "queue.size" in case.options and not CUDA else 0
        options["memory"] = f"{(case.memory_fraction * peer_bytes - outside + for_queue) / GIB:.3f}GiB"
    fit(ds_config(case.batch, case.micro or "auto", case.precision), options | case.options)


def measure(case: Case, shards: str, peer_bytes: int) -> dict[str, Any]:
    def pairs_per_second(times: list[float]) -> float | None:
        return case.batch * (len(times) - 1) / (times[-1] - times[0]) if times else None

    clock, steps = Clock(case.steps), case.steps
    with contextlib.suppress(Finished):
        train_dsclip(case, shards, clock, peer_bytes) if case.against else train_peer(case, shards, clock)
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return {
        "bytes": torch.cuda.max_memory_allocated() if CUDA else resident,
        "loaded": pairs_per_second(clock.times[steps.warm_up - 1 : steps.warm_up + steps.loaded]),
        # The loaders' queues take a few steps to fill up and fall idle.
        "preloaded": pairs_per_second(clock.times[steps.warm_up + steps.loaded + steps.preloaded // 3 :]),
    }


def matrix_peak(mixed: bool) -> float:
    """The best of some large products, in operations a second."""
    mixed_dtype = torch.bfloat16 if mixed_precision() == "bf16" else torch.float16
    side, dtype = 256 if SIMULATED else 8192 if CUDA else 2048, mixed_dtype if mixed else torch.float32
    matrix, seconds = torch.randn(side, side, dtype=dtype, device="cuda" if CUDA else "cpu"), []
    for _ in range(10):
        started = time.perf_counter()
        float((matrix @ matrix)[0, 0])
        seconds.append(time.perf_counter() - started)
    return 2 * side**3 / min(seconds)


def report(chosen: list[Case], results: dict[str, list[dict[str, Any]]], peak: float) -> str:
    def figures(case: Case, kind: str) -> list[float]:
        return [result[kind] for result in results[case.name] if result[kind]]

    def speed_and_ratio(case: Case, kind: str) -> list[str]:
        own, digits = figures(case, kind), 0 if CUDA else 2
        if not own:
            return ["", ""]
        speed = f"{statistics.mean(own):,.{digits}f}"
        spread = f" ± {(max(own) - min(own)) / 2:,.{digits}f}" if len(own) > 1 else ""
        return [speed + spread, f"{sum(own) / sum(figures(case.against, kind)):.2f}x" if case.against else ""]

    rows = []
    for case in chosen:
        speeds = speed_and_ratio(case, "loaded") + (speed_and_ratio(case, "preloaded") if CUDA else [])
        of_peak = statistics.mean(figures(case, "preloaded") or figures(case, "loaded")) * PLAIN_FLOPS / peak
        memory = f"{max(figures(case, 'bytes')) / GIB:.1f}"
        rows.append([case.name, f"{case.batch:,}", *speeds, memory, f"{of_peak:.0%}" * (case.model == "ViT-B-32")])
    header = ["Run", "Batch", "Pairs/s", "Ratio", *["Without the loader", "Ratio"] * CUDA, "Peak GiB", "Of peak FLOP/s"]
    return f"{measured_on()}; matrix products peak at {peak / 1e12:.3g} TFLOP/s.\n\n{table(header, rows)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=os.environ.get("DSCLIP_DATA"), help="Has flickr8k/ and captions/.")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--headline", action="store_true", help="The headline's runs. A CPU needs bf16 instructions.")
    parser.add_argument("--main", action="store_true", help="Only the main recipe and its baseline.")
    parser.add_argument("--small", action="store_true", help="A tiny model, to try the script itself.")
    given = parser.parse_args()
    chosen = (headline_cases if given.headline else main_cases if given.main else cases)(given.small)
    peer.environment()
    results: dict[str, list[dict[str, Any]]] = {case.name: [] for case in chosen}
    with tempfile.TemporaryDirectory() as folder:
        sizes = (2, 16) if given.small else (max(2, 2 * WORKERS), 256) if CUDA else (2, 256)
        data = None if given.small else given.data
        lengths = {case.long_captions for case in chosen}
        shards = {long: write_shards(Path(folder, str(long)), data, *sizes, long=long) for long in lengths}
        for _, case in itertools.product(range(given.rounds), chosen):
            peer_bytes = results[case.against.name][-1]["bytes"] if case.against else 0
            results[case.name].append(in_own_process(measure, case, shards[case.long_captions], peer_bytes))
            print(f"\n{case.name}: {results[case.name][-1]}", file=sys.stderr, flush=True)
    print(report(chosen, results, in_own_process(matrix_peak, CUDA or given.headline)))
    print("Real photographs and web captions." if data else "Synthetic images and their short captions.")


if __name__ == "__main__":
    main()
