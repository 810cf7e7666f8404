"""Writes docs/memory-table.md, and a plot of its first table.

Every cell is traced. With CUDA, the first table's cells also run for real, under a memory cap.
"""

import argparse
import functools
import gc
import itertools
import sys
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from dsclip.config import ModelConfig, QueueConfig, TrainConfig
from dsclip.engine.json.settings import resolve_settings
from dsclip.errors import UserError
from dsclip.memory.estimate import ALLOCATOR_SLACK, CUDA_CONTEXT_BYTES, Estimator
from dsclip.memory.layouts import layouts, ranked_plans
from dsclip.memory.search import default_chunking, min_budget_bytes
from dsclip.utils.logs import quieten_libraries
from dsclip.utils.units import GIB
from scripts.benchmarks.shared import plain_step
from scripts.benchmarks.shared.common import (
    ds_config,
    in_own_process,
    machine,
    stop_trimming_captions,
    table,
    train_here,
    treat_queue_as_full,
)
from scripts.benchmarks.shared.plain_step import CHUNK, Techniques

MODEL, BATCHES, QUEUE, GPU = "ViT-B-32", (256, 1024, 4096, 16384, 32768), 65536, torch.device("cuda")
GPU_GIBS = (8, 12, 16, 24)
MODELS = ("ViT-B-32", "ViT-B-16", "ViT-L-14", "ViT-H-14", "ViT-g-14", "ViT-bigG-14")


@dataclass(frozen=True)
class DsclipRow:
    """A row of the first table that runs dsclip's trainer."""

    queue_size: int
    offload: bool = False


MIXED = Techniques(mixed_precision=True)
CHECKPOINTED = replace(MIXED, checkpointing=True)
CACHED = replace(CHECKPOINTED, gradient_cache=True)
# Stock open_clip in a plain loop, and then dsclip's trainer.
ROWS: dict[str, Techniques | DsclipRow] = {
    "Plain open_clip, fp32": Techniques(),
    "+ mixed precision": MIXED,
    "+ activation checkpointing": CHECKPOINTED,
    "+ gradient cache": CACHED,
    "+ tiled loss": replace(CACHED, tiled_loss=True),
    "+ pixels on the host (dsclip)": DsclipRow(queue_size=0),
    "+ queue of 65,536 captions": DsclipRow(QUEUE),
    "+ ZeRO with offload": DsclipRow(QUEUE, offload=True),
}
Cell = tuple[str, int]
"""A row's name and a batch."""
Peaks = tuple[int, int] | None
"""The allocated and the reserved bytes on a GPU, or None if it ran out of memory."""


@functools.cache
def estimator(model: str, queue: int) -> Estimator:
    return Estimator.of(TrainConfig(model=ModelConfig(name=model), queue=QueueConfig(size=queue, sides="text")), GPU)


def dsclip_config(batch: int, offload: bool) -> dict[str, Any]:
    return ds_config(batch, CHUNK, "bf16", 1, offload) | {"activation_checkpointing": {}}


def show(*figures: object) -> None:
    """Prints a figure as soon as it is known, since the tables take minutes."""
    print(*figures, sep=" | ", file=sys.stderr, flush=True)


def traced_cell(row: str, batch: int) -> int:
    """Returns the traced peak of a cell's tensors, in bytes."""
    if isinstance(setup := ROWS[row], Techniques):
        return plain_step.traced_peak(MODEL, setup, batch)
    settings = resolve_settings(dsclip_config(batch, setup.offload), 1, GPU)
    row_estimator = estimator(MODEL, setup.queue_size)
    return row_estimator.estimate(settings, default_chunking(settings, CHUNK, row_estimator.workload)).tensor_bytes


def run_cells(cells: list[Cell], cap: int) -> dict[Cell, Peaks]:
    """Runs these cells on the GPU with at most `cap` bytes, and returns their peaks."""
    torch.cuda.set_per_process_memory_fraction(min(1.0, cap / torch.cuda.mem_get_info()[1]))
    stop_trimming_captions()
    treat_queue_as_full()
    peaks: dict[Cell, Peaks] = dict.fromkeys(cells)
    for row, batch in cells:
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        try:
            if isinstance(setup := ROWS[row], Techniques):
                plain_step.run_on_cuda(MODEL, setup, batch)
            else:
                options = {"model.name": MODEL, "queue.size": setup.queue_size, "queue.sides": "text", "steps": 2}
                options["data.workers"] = 4
                train_here(dsclip_config(batch, setup.offload), options)
            peaks[row, batch] = torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()
            show(row, f"batch {batch:,}", f"{torch.cuda.max_memory_allocated() / GIB:.1f} GiB on the GPU")
        except (torch.OutOfMemoryError, UserError):
            show(row, f"batch {batch:,}", "over the cap")
    return peaks


def measure_on_gpu(cap: int, jobs: int) -> dict[Cell, Peaks]:
    """Runs every cell of the first table, in `jobs` processes at a time, and returns their peaks."""
    cells = list(itertools.product(ROWS, BATCHES))
    open_clip_cells = [cell for cell in cells if isinstance(ROWS[cell[0]], Techniques)]
    groups = [open_clip_cells] + [
        [cell] for cell in cells if cell not in open_clip_cells
    ]  # an engine never lets go of its memory
    with ThreadPoolExecutor(jobs) as pool:
        results = pool.map(lambda group: in_own_process(run_cells, group, cap), groups)
        return {cell: peaks for result in results for cell, peaks in result.items()}


def usable_bytes(gigabytes: int) -> int:
    """Returns the bytes that a GPU of this nominal size offers."""
    return int((gigabytes - 0.5) * GIB)


def largest(candidates: Iterable[Any], peak_bytes: Callable[[Any], float], capacity: int) -> Any:
    """Returns the last of the ascending candidates before the first whose peak does not fit, or "none"."""
    best = "none"
    for candidate in candidates:
        if peak_bytes(candidate) > capacity:
            break
        best = candidate
    return best


def with_margin(tensor_bytes: float) -> float:
    """Adds the planner's margin for the allocator's waste and the CUDA context."""
    return tensor_bytes * (1 + ALLOCATOR_SLACK) + CUDA_CONTEXT_BYTES


def open_clip_peak(techniques: Techniques, batch: int) -> float:
    """Returns open_clip's peak without a gradient cache, from the line through its traces at two batches."""
    low, high = (plain_step.traced_peak(MODEL, techniques, size) for size in (256, 1024))
    return with_margin(low + (high - low) * (batch - 256) / (1024 - 256))


def open_clip_model_peak(model: str) -> float:
    """Returns open_clip's peak for a model at batch 256, with activation checkpointing."""
    return with_margin(plain_step.traced_peak(model, CHECKPOINTED, 256))


def cached_peak(batch: int, tiled_loss: bool) -> float:
    """Returns the peak of a gradient cache that keeps the batch's images on the GPU, with chunks of only 32.

    That stands for sentence-transformers with `tiled_loss`, and for open_clip's --accum-freq without.
    """
    return with_margin(plain_step.traced_peak(MODEL, replace(CACHED, tiled_loss=tiled_loss, chunk=32), batch))


@functools.cache
def dsclip_peak(model: str, batch: int) -> int:
    """Returns the least memory in which dsclip trains a model with the queue, over all ZeRO settings."""
    return min(min_budget_bytes(estimator(model, QUEUE), settings) for settings in layouts(GPU, batch, 1, "bf16"))


def gpu_table() -> str:
    """Returns the table of the largest batch and the largest model for each size of GPU."""
    small_batches, large_batches = range(16, 2**14, 16), range(2048, 2**16, 2048)
    powers_of_two = [2**exponent for exponent in range(15, 24)]
    rows = []
    for gib in GPU_GIBS:
        capacity = usable_bytes(gib)
        batches = [
            largest(small_batches, partial(open_clip_peak, MIXED), capacity),
            largest(small_batches, partial(open_clip_peak, CHECKPOINTED), capacity),
            largest(large_batches, partial(cached_peak, tiled_loss=False), capacity),
            largest(large_batches, partial(cached_peak, tiled_loss=True), capacity),
            largest(powers_of_two, partial(dsclip_peak, MODEL), capacity),
        ]
        models = [
            largest(MODELS, open_clip_model_peak, capacity),
            largest(MODELS, partial(dsclip_peak, batch=32768), capacity),
        ]
        rows.append([f"{gib} GB", *(f"{batch:,}" for batch in batches), *models])
        show(*rows[-1])
    header = [
        "GPU (all traced, with the margin)",
        "Batch: open_clip",
        "with checkpointing",
        "and `--accum-freq`",
        "sentence-transformers",
        "dsclip",
        "Model: open_clip at batch 256, checkpointing",
        "dsclip at batch 32,768",
    ]
    return table(header, rows)


def plan_table() -> str:
    """Returns the table of the planner's best settings for some models and GPUs."""
    rows = []
    for model, gib in (("ViT-B-32", 6), ("ViT-B-32", 24), ("ViT-B-16", 24), ("ViT-L-14", 24), ("ViT-bigG-14", 24)):
        plan = ranked_plans(estimator(model, QUEUE), list(layouts(GPU, 32768, 1, "bf16")), usable_bytes(gib))[0]
        layout = plan.settings.describe().rpartition(",")[0]
        sizes = (f"{size / GIB:.1f}" for size in (plan.device_memory.peak_bytes, sum(plan.host_parts.values())))
        rows.append([model, gib, f"{layout}; {plan.chunking.describe()}", *sizes])
        show(*rows[-1])
    return table(
        ["Plan (traced), batch 32,768, 65,536 captions queued", "GPU GB", "Settings", "Device GiB", "Host GiB"], rows
    )


def plot(path: Path, predictions: dict[Cell, int], peaks: dict[Cell, Peaks]) -> None:
    from matplotlib.figure import Figure

    figure = Figure((8.5, 4.2), layout="constrained")
    axes = figure.subplots()
    for row in ROWS:
        (line,) = axes.loglog(BATCHES, [predictions[row, batch] / GIB for batch in BATCHES], label=row)
        measured_gib = {batch: cell_peaks[0] / GIB for batch in BATCHES if (cell_peaks := peaks.get((row, batch)))}
        axes.plot(list(measured_gib), list(measured_gib.values()), "o", color=line.get_color(), markersize=4)
    axes.axhline(24, color="black", linestyle=":", label="24 GB GPU")
    axes.set_xticks(BATCHES, [f"{batch:,}" for batch in BATCHES])
    axes.set_yticks([2, 6, 24, 100, 1000], ["2", "6", "24", "100", "1,000"])
    axes.minorticks_off()
    title = "ViT-B/32. Lines: traced." + (" Dots: measured on a GPU." if peaks else "")
    axes.set(xlabel="Batch", ylabel="Peak GiB", title=title)
    figure.legend(loc="outside right center", frameon=False)
    figure.savefig(path, dpi=110)


def cell_text(prediction: int, peaks: dict[Cell, Peaks], cell: Cell) -> str:
    text = f"{prediction / GIB:,.1f} traced"
    if cell not in peaks:
        return text
    cell_peaks = peaks[cell]
    return (
        f"**{cell_peaks[0] / GIB:.1f}** / {cell_peaks[1] / GIB:.1f} GPU, {text}"
        if cell_peaks
        else f"over the cap, {text}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("docs"), help="Gets memory-table.md and memory-table.png.")
    parser.add_argument("--cap", type=float, default=23.5, help="GiB that a cell may reserve on the GPU.")
    parser.add_argument("--jobs", type=int, default=1, help="Cells on the GPU at a time.")
    args = parser.parse_args()
    cells = list(itertools.product(ROWS, BATCHES))
    quieten_libraries()
    with ThreadPoolExecutor() as pool:
        largest_sizes, plans = (pool.submit(in_own_process, make) for make in (gpu_table, plan_table))
        measurement = pool.submit(measure_on_gpu, int(args.cap * GIB), args.jobs) if torch.cuda.is_available() else None
        predictions = {}
        for row, batch in cells:
            predictions[row, batch] = traced_cell(row, batch)
            show(row, f"batch {batch:,}", f"{predictions[row, batch] / GIB:,.1f} GiB traced")
    peaks = measurement.result() if measurement else {}
    rows = [[row, *(cell_text(predictions[row, batch], peaks, (row, batch)) for batch in BATCHES)] for row in ROWS]
    gpu_note = (
        f"GPU figures are **allocated** / reserved, under a cap of {args.cap:g} GiB on {machine()}.\n" if peaks else ""
    )
    args.out.mkdir(parents=True, exist_ok=True)
    plot(args.out / "memory-table.png", predictions, peaks)
    (args.out / "memory-table.md").write_text(
        "# Memory tables\n\nWritten by `python -m scripts.benchmarks.memory.memory_table`.\n"
        "[Benchmarks](benchmarks.md#how-the-figures-were-obtained) defines *traced*, "
        "and [Memory](memory.md) has the method.\n\n"
        f"## One technique at a time\n\nPeak GiB of a ViT-B/32 step: chunks of {CHUNK}, full-length captions.\n"
        f"{gpu_note}\n"
        f"{table(['Batch', *(f'{batch:,}' for batch in BATCHES)], rows)}\n![The table as a plot](memory-table.png)\n\n"
        f"## The largest batch of ViT-B/32, and the largest model\n\n{largest_sizes.result()}\n"
        "`--accum-freq` is traced as a gradient cache with chunks of 32, the batch's images on the GPU and dense "
        "logits, in steps of 2,048. sentence-transformers' cached loss is traced as the same with a tiled loss. "
        "dsclip's batch goes in powers of two, with the queue.\n\n"
        f"## Plans\n\n{plans.result()}"
    )
    print(f"Wrote {args.out / 'memory-table.md'}")


if __name__ == "__main__":
    main()
