"""dsclip beside open_clip's own trainer: ViT-B/32 on the same machine, data, precision and threads.

Runs alternate, each in a fresh process, and one clock times them all: from one optimizer step to the next.
On CUDA a run goes on with batches that are already loaded, which shows the step without its loader.
"""

import argparse
import contextlib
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
from common import ds_config, fit, full_queue, in_own_process, machine, table
from shards import write_shards
from torch.optim.optimizer import register_optimizer_step_post_hook

GIB, CHUNKS = 2**30, 8
PLAIN_FLOPS = 3 * 14.78e9  # of one pair through ViT-B/32, forward and backward
CUDA = torch.cuda.is_available()
MICRO, PLAIN_BATCH = (256, 768) if CUDA else (8, 64)
# Steps of warm-up, with the loader, and without it.
WARM_UP, LOADED, PRELOADED = (3, 10, 12) if CUDA else (1, 2, 0)
# On a CPU: what malloc keeps of freed tensors, and the queue with its EMA encoders, which the peer lacks.
HEAP_WASTE_BYTES, QUEUE_BYTES = GIB // 8, GIB
QUEUE = {"queue.size": 65536}
KEYS_ONLY = QUEUE | {"step.cache": False}
WORKERS = min(32, len(os.sched_getaffinity(0)) - 1)


@dataclass(frozen=True)
class Case:
    name: str
    batch: int
    micro: int
    precision: str = "bf16" if CUDA else "fp32"
    against: "Case | None" = None
    """The run of open_clip whose memory is this one's budget. Without one, this is a run of open_clip."""
    options: dict[str, Any] = field(default_factory=dict)
    memory_share: float = 1.0
    long_captions: bool = False


def cases() -> list[Case]:
    batch = CHUNKS * MICRO
    accumulating = Case(f"open_clip, `--accum-freq {CHUNKS}`", batch, MICRO)
    plain = Case("open_clip, plain", PLAIN_BATCH, PLAIN_BATCH)
    found = [
        accumulating,
        Case("dsclip", batch, MICRO, against=accumulating),
        Case("dsclip, queue, no cache", batch, MICRO, against=accumulating, options=KEYS_ONLY),
        Case("dsclip, queue and cache", batch, MICRO, against=accumulating, options=QUEUE),
        Case("dsclip, full-length captions", batch, MICRO, against=accumulating, long_captions=True),
        plain,
        Case("dsclip, as much memory", PLAIN_BATCH, 0, against=plain),
    ]
    if CUDA:
        found.insert(2, Case("dsclip, autocast", batch, MICRO, "autocast", accumulating))
    return found


def headline_cases() -> list[Case]:
    """Accumulation with mixed precision and a queue, against plain training in both precisions."""
    fp32, mixed = (Case(f"open_clip, plain, {kind}", PLAIN_BATCH, PLAIN_BATCH, kind) for kind in ("fp32", "bf16"))
    share = 0.5 if CUDA else 1.0  # at a CPU's batch, the weights and their state alone are half of the peak
    return [fp32, mixed, Case("dsclip, queue, no cache, bf16", PLAIN_BATCH, 0, "bf16", mixed, KEYS_ONLY, share)]


class Finished(Exception):
    pass


class Clock:
    """Notes the time at each step of the towers' optimizer, and ends the run after the last."""

    def __init__(self) -> None:
        self.times: list[float] = []
        register_optimizer_step_post_hook(self._tick)

    def _tick(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        if sum(p.numel() for group in optimizer.param_groups for p in group["params"]) > 10**6:
            if CUDA:
                torch.cuda.synchronize()
            self.times.append(time.perf_counter())
            if len(self.times) == WARM_UP + LOADED + PRELOADED:
                raise Finished

    def then_repeated(self, batches: Iterable[Any], a_step: int) -> Iterator[Any]:
        """The loader's batches, and when those have been timed, the last step's again and again."""
        batches = iter(batches)
        for _ in range(WARM_UP + LOADED):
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

    stock, main.train_one_epoch = main.train_one_epoch, train_one_epoch
    words = [*peer.arguments(shards, case.micro, WORKERS), "--accum-freq", str(case.batch // case.micro)]
    words += ["--precision", "fp32" if case.precision == "fp32" else "amp_bf16", "--device", "cuda" if CUDA else "cpu"]
    with tempfile.TemporaryDirectory() as logs:
        main.main([*words, "--logs", logs])


def train_dsclip(case: Case, shards: str, clock: Clock, peer_bytes: int) -> None:
    from dsclip.data.loader import Loader
    from dsclip.engine.startup import deepspeed
    from dsclip.planner.estimate import CUDA_CONTEXT_BYTES

    full_queue()
    batches = Loader.batches
    Loader.batches = lambda loader, shares, _: clock.then_repeated(batches(loader, shares), 1)
    deepspeed()
    # A budget counts the context, which the allocator's peak does not; resident memory counts the libraries.
    outside = -CUDA_CONTEXT_BYTES if CUDA else psutil.Process().memory_info().rss + HEAP_WASTE_BYTES
    budget = case.memory_share * peer_bytes - outside + QUEUE_BYTES * ("queue.size" in case.options and not CUDA)
    options = {"data.train": shards, "data.workers": WORKERS, "steps": 1000, "memory": f"{budget / GIB:.3f}GiB"}
    stage = int(case.precision == "bf16")
    fit(ds_config(case.batch, case.micro or "auto", case.precision, stage), options | case.options)


def measure(case: Case, shards: str, peer_bytes: int) -> dict[str, Any]:
    clock = Clock()
    with contextlib.suppress(Finished):
        train_dsclip(case, shards, clock, peer_bytes) if case.against else train_peer(case, shards, clock)
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    loaded = clock.times[WARM_UP - 1 : WARM_UP + LOADED]
    # The loaders' queues take a few steps to fill up and fall idle.
    preloaded = clock.times[WARM_UP + LOADED + PRELOADED // 3 :]
    return {
        "bytes": torch.cuda.max_memory_allocated() if CUDA else resident,
        "loaded": case.batch * LOADED / (loaded[-1] - loaded[0]),
        "preloaded": case.batch * (len(preloaded) - 1) / (preloaded[-1] - preloaded[0]) if PRELOADED else None,
    }


def matrix_peak(mixed: bool) -> float:
    """The best of some large products, in operations a second."""
    side, dtype = 8192 if CUDA else 2048, torch.bfloat16 if mixed else torch.float32
    matrix, seconds = torch.randn(side, side, dtype=dtype, device="cuda" if CUDA else "cpu"), []
    for _ in range(10):
        started = time.perf_counter()
        float((matrix @ matrix)[0, 0])
        seconds.append(time.perf_counter() - started)
    return 2 * side**3 / min(seconds)


def report(chosen: list[Case], results: dict[str, list[dict[str, Any]]], peak: float) -> str:
    def rates(case: Case, kind: str) -> list[float]:
        return [result[kind] for result in results[case.name]]

    kinds, rows = ["loaded", "preloaded"][: 1 + CUDA], []
    for case in chosen:
        row: list[object] = [case.name, f"{case.batch:,}"]
        for kind in kinds:
            own, digits = rates(case, kind), 0 if CUDA else 2
            row.append(f"{statistics.mean(own):,.{digits}f} ± {(max(own) - min(own)) / 2:,.{digits}f}")
            row.append(f"{sum(own) / sum(rates(case.against, kind)):.2f}x" if case.against else "")
        share = statistics.mean(rates(case, kinds[-1])) * PLAIN_FLOPS / peak
        rows.append([*row, f"{max(rates(case, 'bytes')) / GIB:.1f}", f"{share:.0%}"])
    header = ["Run", "Batch", "Pairs/s", "Ratio", *["Without the loader", "Ratio"] * CUDA, "Peak GiB", "Of peak FLOP/s"]
    return f"Measured on {machine()}; matrix products peak at {peak / 1e12:.3g} TFLOP/s.\n\n{table(header, rows)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=os.environ.get("DSCLIP_DATA"), help="Has flickr8k/ and captions/.")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--headline", action="store_true", help="The headline's runs. A CPU needs bf16 instructions.")
    given = parser.parse_args()
    chosen = headline_cases() if given.headline else cases()
    peer.environment()
    results: dict[str, list[dict[str, Any]]] = {case.name: [] for case in chosen}
    with tempfile.TemporaryDirectory() as folder:
        sizes = (2 * WORKERS, 256) if CUDA else (2, 256)
        shards = [write_shards(Path(folder, str(long)), given.data, *sizes, long=long) for long in (False, True)]
        for _, case in itertools.product(range(given.rounds), chosen):
            peer_bytes = results[case.against.name][-1]["bytes"] if case.against else 0
            results[case.name].append(in_own_process(measure, case, shards[case.long_captions], peer_bytes))
            print(f"\n{case.name}: {results[case.name][-1]}", file=sys.stderr, flush=True)
    print(report(chosen, results, in_own_process(matrix_peak, CUDA or given.headline)))
    print("Real photographs and web captions." if given.data else "Drawn images and their short captions.")


if __name__ == "__main__":
    main()
