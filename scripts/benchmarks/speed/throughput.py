"""dsclip beside its peers: ViT-B/32 on the same machine, data, precision and threads.

Runs alternate, each in a fresh process, and one clock times them all: from one optimizer step to the next.
On CUDA a run goes on with a batch that is already decoded, which shows the step without its loader.
On a CPU, where steps are slow and noisy, in_turn.py gives steadier ratios.
"""

import argparse
import contextlib
import dataclasses
import itertools
import math
import os
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from dsclip.data.workers import default_workers
from scripts.benchmarks.shared import open_clip_peer, sentence_transformers_peer
from scripts.benchmarks.shared.common import (
    GIB,
    SIMULATED,
    TINY_MODEL,
    after_each_update,
    ds_config,
    fit,
    full_queue,
    gpu_gib,
    in_own_process,
    measured_on,
    mixed_precision,
    table,
)
from scripts.benchmarks.shared.shards import write_shards

CHUNKS = 16
SHARDS = 32
"""open_clip gives each loader worker shards of its own."""
PLAIN_FLOPS = 3 * 14.78e9  # of one pair through ViT-B/32, forward and backward
PLAIN_GIB_PER_PAIR = 0.07  # in fp32, with the allocator's waste
CUDA = torch.cuda.is_available()
# On a CPU: what malloc keeps of freed tensors, and the queue with its EMA encoders, which the peer lacks.
HEAP_WASTE_BYTES, QUEUE_BYTES = GIB // 8, GIB
QUEUE = {"queue.size": 65536, "queue.sides": "text"}
SIGMOID = {"loss.kind": "sigmoid"}
ACCUMULATED = QUEUE | {"step.cache": False}
WORKERS = default_workers()
Results = dict[str, list[dict[str, Any]]]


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
    trainer: str = "open_clip"
    against: "Case | None" = None
    """The run of open_clip that this one is compared with."""
    options: dict[str, Any] = field(default_factory=dict)
    memory_fraction: float | None = 1.0
    """dsclip's budget, as a fraction of that run's peak. None leaves the chunks as a recipe has them."""
    long_captions: bool = False

    def versus(self, name: str, **changes: Any) -> "Case":
        """A run to compare with this one, by default of dsclip."""
        return dataclasses.replace(self, **{"name": name, "trainer": "dsclip", "against": self} | changes)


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


def with_sentence_transformers(accumulating: Case) -> list[Case]:
    """That run, and the other peer at the same batch and chunks."""
    other = accumulating.versus("sentence-transformers, cached loss", trainer="sentence-transformers")
    return [accumulating, other] if sentence_transformers_peer.is_installed() else [accumulating]


def cases(small: bool) -> list[Case]:
    accumulating, plain = baselines(small)
    sigmoid = dataclasses.replace(accumulating, name=f"{accumulating.name} `--siglip`", options=SIGMOID)
    autocast = [accumulating.versus("dsclip, autocast", precision="autocast")]
    return [
        *with_sentence_transformers(accumulating),
        accumulating.versus("dsclip"),
        *(autocast if accumulating.precision == "bf16" else []),
        accumulating.versus("dsclip, caption queue, no cache", options=ACCUMULATED),
        accumulating.versus("dsclip, caption queue and cache", options=QUEUE),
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
        recipe = {"options": QUEUE | {"queue.size": 64} if small else QUEUE}
    return [
        *with_sentence_transformers(accumulating),
        accumulating.versus("dsclip, the same gradient", memory_fraction=None),
        accumulating.versus("dsclip, the main recipe", memory_fraction=None, **recipe),
    ]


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

    def then_repeated(
        self, batches: Iterable[Any], a_step: int = 1, hold: Callable[[Any], Any] = lambda batch: batch
    ) -> Iterator[Any]:
        """The loader's batches, and when those have been timed, the last step's again and again."""
        batches = iter(batches)
        for _ in range(self._steps.warm_up + self._steps.loaded):
            last = []
            for batch in itertools.islice(batches, a_step):
                last.append(batch)
                yield batch
        yield from itertools.cycle([hold(batch) for batch in last])


def train_open_clip(case: Case, shards: str, clock: Clock) -> None:
    open_clip_peer.enter()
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
    words = open_clip_peer.arguments(shards, case.micro, WORKERS, case.model)
    words += open_clip_peer.step_arguments(case.batch // case.micro, case.precision, case.options == SIGMOID)
    words += ["--device", "cuda" if CUDA else "cpu"]
    with tempfile.TemporaryDirectory() as logs:
        main.main([*words, "--logs", logs])


def train_sentence_transformers(case: Case, shards: str, clock: Clock) -> None:
    """Its `model` is an exported folder."""
    peer = sentence_transformers_peer.Peer(Path(case.model), case.micro, case.precision)
    chunks = case.batch // case.micro
    for _ in peer.steps(clock.then_repeated(peer.pieces(shards, WORKERS), chunks), chunks):
        clock.tick()


def decoded(batch: Any) -> Any:
    """A batch that holds its images. The loader's own gives them up in its step, and would decode them again."""
    from dsclip.data.load.batch import HeldPixels

    return dataclasses.replace(batch, pixels=HeldPixels(batch.pixels.whole()))


def train_dsclip(case: Case, shards: str, clock: Clock, peer_bytes: int) -> None:
    from dsclip.data.load.loader import Loader
    from dsclip.engine.startup import deepspeed
    from dsclip.memory.estimate import CUDA_CONTEXT_BYTES
    from dsclip.memory.fitting import Fitting

    deepspeed()
    after_each_update(clock.tick)
    Fitting.rehearse = lambda fitting: None  # it would take time, and is not timed
    full_queue()
    batches = Loader.batches
    Loader.batches = lambda loader, positions, _: clock.then_repeated(batches(loader, positions), hold=decoded)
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
        if case.trainer == "dsclip":
            train_dsclip(case, shards, clock, peer_bytes)
        elif case.trainer == "open_clip":
            train_open_clip(case, shards, clock)
        else:
            train_sentence_transformers(case, shards, clock)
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


def run_cases(chosen: list[Case], data: Path | None, rounds: int) -> Results:
    """Each case's figures, round by round."""
    open_clip_peer.environment()
    results: Results = {case.name: [] for case in chosen}
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        # An epoch is whole batches, or a step could meet a sample twice, and would encode its caption once.
        epoch = math.lcm(SHARDS, *(case.batch for case in chosen if case.trainer == "dsclip"))
        lengths = {case.long_captions for case in chosen}
        shards = {long: write_shards(folder / str(long), data, SHARDS, epoch // SHARDS, long=long) for long in lengths}
        ready = list(chosen)
        for index, case in enumerate(chosen):
            if case.trainer == "sentence-transformers":
                exported = sentence_transformers_peer.export(case.model, folder)
                ready[index] = dataclasses.replace(case, model=str(exported))
        for _, case in itertools.product(range(rounds), ready):
            peer_bytes = results[case.against.name][-1]["bytes"] if case.against else 0
            results[case.name].append(in_own_process(measure, case, shards[case.long_captions], peer_bytes))
            print(f"\n{case.name}: {results[case.name][-1]}", file=sys.stderr, flush=True)
    return results


def report(chosen: list[Case], results: Results, peak: float) -> str:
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
    parser.add_argument("--main", action="store_true", help="Only the main recipe and its baseline.")
    parser.add_argument("--small", action="store_true", help="A tiny model, to try the script itself.")
    given = parser.parse_args()
    chosen, data = (main_cases if given.main else cases)(given.small), None if given.small else given.data
    results = run_cases(chosen, data, given.rounds)
    print(report(chosen, results, in_own_process(matrix_peak, CUDA)))
    print(
        "Real photographs and web captions." if data else "Synthetic images, and random words as long as web captions."
    )
    if not sentence_transformers_peer.is_installed():
        print(sentence_transformers_peer.MISSING)


if __name__ == "__main__":
    main()
