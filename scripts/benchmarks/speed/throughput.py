"""Times ViT-B/32 in dsclip, open_clip and sentence-transformers, on the same data, precision and threads.

The runs alternate, each in a fresh process, and are all timed from one optimizer step to the next. On CUDA, a run then
repeats its last batch, which times the step without its loader. On a CPU, in_turn.py gives steadier ratios.
"""

import argparse
import contextlib
import dataclasses
import itertools
import math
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
    gpu_gib,
    in_own_process,
    measured_on,
    mixed_precision,
    peak_resident_bytes,
    table,
    train_here,
    treat_queue_as_full,
)
from scripts.benchmarks.shared.shards import add_optional_data_flag, write_shards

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
"""Maps a case's name to what `measure` returned in each round."""


@dataclass(frozen=True)
class StepCounts:
    warm_up: int
    loaded: int
    """Timed steps whose batches come from the loader."""
    preloaded: int
    """Timed steps that repeat the last batch, and so leave the loader out."""


@dataclass(frozen=True)
class Case:
    """One run to time, which is one row of the table."""

    name: str
    batch: int
    micro: int
    precision: str
    model: str
    steps: StepCounts
    trainer: str = "open_clip"
    baseline: "Case | None" = None
    """The run of open_clip that this one is compared with."""
    options: dict[str, Any] = field(default_factory=dict)
    memory_fraction: float | None = 1.0
    """dsclip's budget, as a fraction of the baseline's peak. None leaves the chunks as a recipe has them."""
    long_captions: bool = False

    def versus(self, name: str, **changes: Any) -> "Case":
        """Returns a case that has this one as its baseline. Its trainer is dsclip unless `changes` names another."""
        return dataclasses.replace(self, **{"name": name, "trainer": "dsclip", "baseline": self} | changes)


def baselines(small: bool) -> tuple[Case, Case]:
    """Returns open_clip's runs with gradient accumulation and without, sized for this machine."""
    if small:
        model, micro, plain_batch, steps = TINY_MODEL, 2, 16, StepCounts(1, 1, 2)
    elif CUDA:
        largest_batch = int((gpu_gib() - 4) / PLAIN_GIB_PER_PAIR) // 32 * 32
        model, micro, plain_batch, steps = (
            "ViT-B-32",
            min(256, largest_batch),
            min(768, largest_batch),
            StepCounts(3, 6, 9),
        )
    else:
        model, micro, plain_batch, steps = "ViT-B-32", 8, 64, StepCounts(1, 2, 0)
    precision = mixed_precision() if CUDA else "fp32"
    return (
        Case(f"open_clip, `--accum-freq {CHUNKS}`", CHUNKS * micro, micro, precision, model, steps),
        Case("open_clip, plain", plain_batch, plain_batch, precision, model, steps),
    )


def with_sentence_transformers(accumulating: Case) -> list[Case]:
    """Returns this case and, if sentence-transformers is installed, its run at the same batch and chunk size."""
    other = accumulating.versus("sentence-transformers, cached loss", trainer="sentence-transformers")
    return [accumulating, other] if sentence_transformers_peer.is_installed() else [accumulating]


def all_cases(small: bool) -> list[Case]:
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
    """Returns the main recipe and its baselines. open_clip's batch is smaller, since its images all stay on the GPU."""
    accumulating, _ = baselines(small)
    recipe: dict[str, Any] = {"batch": 32768, "micro": 512, "options": QUEUE, "steps": StepCounts(1, 2, 0)}
    if small or not CUDA:
        recipe = {"options": QUEUE | {"queue.size": 64} if small else QUEUE}
    return [
        *with_sentence_transformers(accumulating),
        accumulating.versus("dsclip, the same gradient", memory_fraction=None),
        accumulating.versus("dsclip, the main recipe", memory_fraction=None, **recipe),
    ]


class Finished(Exception):
    """Ends a trainer once all its steps are timed."""

    pass


class Clock:
    """Notes the time at the end of each step, and ends the run after the last."""

    def __init__(self, steps: StepCounts) -> None:
        self._steps = steps
        self.times: list[float] = []

    def tick(self, *_: object) -> None:
        if CUDA:
            torch.cuda.synchronize()
        self.times.append(time.perf_counter())
        if len(self.times) == sum(dataclasses.astuple(self._steps)):
            raise Finished

    def repeat_last_step(
        self, batches: Iterable[Any], batches_per_step: int = 1, hold: Callable[[Any], Any] = lambda batch: batch
    ) -> Iterator[Any]:
        """Yields the loader's batches until those steps are timed, and then the last step's batches without end."""
        batches = iter(batches)
        for _ in range(self._steps.warm_up + self._steps.loaded):
            last = []
            for batch in itertools.islice(batches, batches_per_step):
                last.append(batch)
                yield batch
        yield from itertools.cycle([hold(batch) for batch in last])


def train_open_clip(case: Case, shards: str, clock: Clock) -> None:
    open_clip_peer.use_packages()
    from open_clip_train import main

    class Batches:
        def __init__(self, loader: Any) -> None:
            self.loader, self.num_batches, self.num_samples = loader, loader.num_batches, loader.num_samples

        def __iter__(self) -> Iterator[Any]:
            return clock.repeat_last_step(self.loader, case.batch // case.micro)

    def train_one_epoch(state: Any, data: Any, *rest: Any, **options: Any) -> None:
        data["train"].dataloader = Batches(data["train"].dataloader)
        original_epoch(state, data, *rest, **options)

    register_optimizer_step_post_hook(clock.tick)
    original_epoch, main.train_one_epoch = main.train_one_epoch, train_one_epoch
    words = open_clip_peer.trainer_flags(
        shards,
        model=case.model,
        micro=case.micro,
        chunks=case.batch // case.micro,
        precision=case.precision,
        is_sigmoid=case.options == SIGMOID,
        workers=WORKERS,
    )
    words += ["--device", "cuda" if CUDA else "cpu"]
    with tempfile.TemporaryDirectory() as logs:
        main.main([*words, "--logs", logs])


def train_sentence_transformers(case: Case, shards: str, clock: Clock) -> None:
    """Trains the exported folder `case.model`."""
    peer = sentence_transformers_peer.Peer(Path(case.model), case.micro, case.precision)
    chunks = case.batch // case.micro
    for _ in peer.steps(clock.repeat_last_step(peer.read_chunks(shards, WORKERS), chunks), chunks):
        clock.tick()


def with_images_held(batch: Any) -> Any:
    """Returns a batch that keeps its images. The loader's batch frees them in a step, and would decode them again."""
    from dsclip.data.load.batch import TensorPixels

    return dataclasses.replace(batch, pixels=TensorPixels(batch.pixels.whole()))


def train_dsclip(case: Case, shards: str, clock: Clock, baseline_bytes: int) -> None:
    from dsclip.data.load.loader import Loader
    from dsclip.engine.startup import deepspeed
    from dsclip.memory.estimate import CUDA_CONTEXT_BYTES
    from dsclip.memory.retry import OutOfMemoryRetry

    deepspeed()
    after_each_update(clock.tick)
    OutOfMemoryRetry.rehearse = lambda fitting: None  # it would take time, and is not timed
    treat_queue_as_full()
    batches = Loader.batches
    Loader.batches = lambda loader, positions, _: clock.repeat_last_step(
        batches(loader, positions), hold=with_images_held
    )
    options = {"model.name": case.model, "data.train": shards, "data.workers": WORKERS, "steps": 1000}
    if case.memory_fraction:
        # A budget counts the context, which the allocator's peak does not; resident memory counts the libraries.
        unbudgeted_bytes = -CUDA_CONTEXT_BYTES if CUDA else psutil.Process().memory_info().rss + HEAP_WASTE_BYTES
        queue_bytes = QUEUE_BYTES if "queue.size" in case.options and not CUDA else 0
        options["memory"] = f"{(case.memory_fraction * baseline_bytes - unbudgeted_bytes + queue_bytes) / GIB:.3f}GiB"
    train_here(ds_config(case.batch, case.micro or "auto", case.precision), options | case.options)


def measure(case: Case, shards: str, baseline_bytes: int) -> dict[str, Any]:
    """Runs a case, and returns its peak `bytes` and its pairs a second on `loaded` and on `preloaded` batches."""

    def pairs_per_second(times: list[float]) -> float | None:
        return case.batch * (len(times) - 1) / (times[-1] - times[0]) if times else None

    clock, steps = Clock(case.steps), case.steps
    with contextlib.suppress(Finished):
        if case.trainer == "dsclip":
            train_dsclip(case, shards, clock, baseline_bytes)
        elif case.trainer == "open_clip":
            train_open_clip(case, shards, clock)
        else:
            train_sentence_transformers(case, shards, clock)
    return {
        "bytes": torch.cuda.max_memory_allocated() if CUDA else peak_resident_bytes(),
        "loaded": pairs_per_second(clock.times[steps.warm_up - 1 : steps.warm_up + steps.loaded]),
        # The loaders' queues take a few steps to fill up and fall idle.
        "preloaded": pairs_per_second(clock.times[steps.warm_up + steps.loaded + steps.preloaded // 3 :]),
    }


def peak_matmul_flops(mixed: bool) -> float:
    """Returns the best FLOP/s of ten large matrix products, in 16 bits if `mixed`."""
    mixed_dtype = torch.bfloat16 if mixed_precision() == "bf16" else torch.float16
    dtype = mixed_dtype if mixed else torch.float32
    side = 256 if SIMULATED else 8192 if CUDA else 2048
    matrix, seconds = torch.randn(side, side, dtype=dtype, device="cuda" if CUDA else "cpu"), []
    for _ in range(10):
        started = time.perf_counter()
        float((matrix @ matrix)[0, 0])
        seconds.append(time.perf_counter() - started)
    return 2 * side**3 / min(seconds)


def run_cases(cases: list[Case], data: Path | None, rounds: int) -> Results:
    """Measures every case once in each round. A baseline must come before the cases that refer to it."""
    open_clip_peer.install_packages()
    results: Results = {case.name: [] for case in cases}
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        # An epoch is whole batches, or a step could meet a sample twice, and would encode its caption once.
        epoch = math.lcm(SHARDS, *(case.batch for case in cases if case.trainer == "dsclip"))
        lengths = {case.long_captions for case in cases}
        shards = {long: write_shards(folder / str(long), data, SHARDS, epoch // SHARDS, long=long) for long in lengths}
        runnable = list(cases)
        for index, case in enumerate(cases):
            if case.trainer == "sentence-transformers":
                exported = sentence_transformers_peer.export(case.model, folder)
                runnable[index] = dataclasses.replace(case, model=str(exported))
        for _, case in itertools.product(range(rounds), runnable):
            baseline_bytes = results[case.baseline.name][-1]["bytes"] if case.baseline else 0
            results[case.name].append(in_own_process(measure, case, shards[case.long_captions], baseline_bytes))
            print(f"\n{case.name}: {results[case.name][-1]}", file=sys.stderr, flush=True)
    return results


def report(cases: list[Case], results: Results, peak: float) -> str:
    def figures(case: Case, kind: str) -> list[float]:
        return [result[kind] for result in results[case.name] if result[kind]]

    def speed_and_ratio(case: Case, kind: str) -> list[str]:
        speeds = figures(case, kind)
        digits = 0 if CUDA else 2
        if not speeds:
            return ["", ""]
        speed = f"{statistics.mean(speeds):,.{digits}f}"
        spread = f" ± {(max(speeds) - min(speeds)) / 2:,.{digits}f}" if len(speeds) > 1 else ""
        return [speed + spread, f"{sum(speeds) / sum(figures(case.baseline, kind)):.2f}x" if case.baseline else ""]

    rows = []
    for case in cases:
        speeds = speed_and_ratio(case, "loaded") + (speed_and_ratio(case, "preloaded") if CUDA else [])
        fraction_of_peak = statistics.mean(figures(case, "preloaded") or figures(case, "loaded")) * PLAIN_FLOPS / peak
        memory = f"{max(figures(case, 'bytes')) / GIB:.1f}"
        rows.append(
            [
                case.name,
                f"{case.batch:,}",
                *speeds,
                memory,
                f"{fraction_of_peak:.0%}" if case.model == "ViT-B-32" else "",
            ]
        )
    gpu_columns = ["Without the loader", "Ratio"] if CUDA else []
    header = ["Run", "Batch", "Pairs/s", "Ratio", *gpu_columns, "Peak GiB", "Of peak FLOP/s"]
    return f"{measured_on()}; matrix products peak at {peak / 1e12:.3g} TFLOP/s.\n\n{table(header, rows)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_optional_data_flag(parser)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--main", action="store_true", help="Only the main recipe and its baseline.")
    parser.add_argument("--small", action="store_true", help="A tiny model, to try the script itself.")
    args = parser.parse_args()
    cases = main_cases(args.small) if args.main else all_cases(args.small)
    data = None if args.small else args.data
    results = run_cases(cases, data, args.rounds)
    print(report(cases, results, in_own_process(peak_matmul_flops, CUDA)))
    print(
        "Real photographs and web captions." if data else "Synthetic images, and random words as long as web captions."
    )
    if not sentence_transformers_peer.is_installed():
        print(sentence_transformers_peer.MISSING)


if __name__ == "__main__":
    main()
