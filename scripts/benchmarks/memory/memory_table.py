"""Writes the memory tables as Markdown, and the first as a plot.

Every cell is traced. With CUDA, those of the first table also run under a memory cap.
"""

import argparse
import functools
import gc
import itertools
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from dsclip.config import ModelConfig, QueueConfig, TrainConfig
from dsclip.engine.json.settings import resolve
from dsclip.errors import UserError
from dsclip.memory.estimate import ALLOCATOR_SLACK, CUDA_CONTEXT_BYTES, Estimator
from dsclip.memory.layouts import layouts, ranked_plans
from dsclip.memory.search import default_chunking, least_memory
from dsclip.utils.logs import quieten_libraries
from dsclip.utils.units import GIB
from scripts.benchmarks.shared import plain_step
from scripts.benchmarks.shared.common import (
    ds_config,
    fit,
    full_length_captions,
    full_queue,
    in_own_process,
    machine,
    table,
)
from scripts.benchmarks.shared.plain_step import CHUNK, Means

MODEL, BATCHES, QUEUE, GPU = "ViT-B-32", (256, 1024, 4096, 16384, 32768), 65536, torch.device("cuda")
GPU_GIBS = (8, 12, 16, 24)
MODELS = ("ViT-B-32", "ViT-B-16", "ViT-L-14", "ViT-H-14", "ViT-g-14", "ViT-bigG-14")
# Stock open_clip in a plain loop, and then dsclip's trainer with its queue and offload.
ROWS: dict[str, Means | tuple[int, bool]] = {
    "Plain open_clip, fp32": Means(),
    "+ mixed precision": Means(True),
    "+ activation checkpointing": Means(True, True),
    "+ gradient cache": Means(True, True, True),
    "+ tiled loss": Means(True, True, True, True),
    "+ pixels on the host (dsclip)": (0, False),
    "+ queue of 65,536 captions": (QUEUE, False),
    "+ ZeRO with offload": (QUEUE, True),
}
Cell = tuple[str, int]
Peaks = tuple[int, int] | None


@functools.cache
def estimator(model: str, queue: int) -> Estimator:
    return Estimator.of(TrainConfig(model=ModelConfig(name=model), queue=QueueConfig(size=queue, sides="text")), GPU)


def dsclip_config(batch: int, offload: bool) -> dict[str, Any]:
    return ds_config(batch, CHUNK, "bf16", 1, offload) | {"activation_checkpointing": {}}


def show(*figures: object) -> None:
    """The tables take minutes, so each figure is printed as it comes."""
    print(*figures, sep=" | ", file=sys.stderr, flush=True)


def traced(row: str, batch: int) -> int:
    if isinstance(means := ROWS[row], Means):
        return plain_step.traced(MODEL, means, batch)
    settings = resolve(dsclip_config(batch, means[1]), 1, GPU)
    traced = estimator(MODEL, means[0])
    return traced.estimate(settings, default_chunking(settings, CHUNK, traced.workload)).tensors


def run_cells(cells: list[Cell], cap: int) -> dict[Cell, Peaks]:
    """Each cell's allocated and reserved peak, or None where it runs out of memory."""
    torch.cuda.set_per_process_memory_fraction(min(1.0, cap / torch.cuda.mem_get_info()[1]))
    full_length_captions()
    full_queue()
    found: dict[Cell, Peaks] = dict.fromkeys(cells)
    for row, batch in cells:
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        try:
            if isinstance(means := ROWS[row], Means):
                plain_step.run_on_cuda(MODEL, means, batch)
            else:
                options = {"model.name": MODEL, "queue.size": means[0], "queue.sides": "text", "steps": 2}
                options["data.workers"] = 4
                fit(dsclip_config(batch, means[1]), options)
            found[row, batch] = torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()
            show(row, f"batch {batch:,}", f"{torch.cuda.max_memory_allocated() / GIB:.1f} GiB on the GPU")
        except (torch.OutOfMemoryError, UserError):
            show(row, f"batch {batch:,}", "over the cap")
    return found


def measured(cap: int, jobs: int) -> dict[Cell, Peaks]:
    cells = list(itertools.product(ROWS, BATCHES))
    plain = [cell for cell in cells if isinstance(ROWS[cell[0]], Means)]
    groups = [plain] + [[cell] for cell in cells if cell not in plain]  # an engine never lets go of its memory
    with ThreadPoolExecutor(jobs) as pool:
        results = pool.map(lambda group: in_own_process(run_cells, group, cap), groups)
        return {cell: peaks for result in results for cell, peaks in result.items()}


def usable(gigabytes: int) -> int:
    """The bytes that a GPU of this nominal size offers."""
    return int((gigabytes - 0.5) * GIB)


def largest(candidates: Any, fits: Callable[[Any], bool]) -> Any:
    return next(iter(list(itertools.takewhile(fits, candidates))[::-1]), "none")


def gpu_table() -> str:
    def with_margin(tensors: float) -> float:
        return tensors * (1 + ALLOCATOR_SLACK) + CUDA_CONTEXT_BYTES

    @functools.cache
    def least(model: str, batch: int) -> int:
        sizing = estimator(model, QUEUE)
        return min(least_memory(sizing, settings) for settings in layouts(GPU, batch, 1, "bf16"))

    def plain(means: Means, batch: int) -> float:
        low, high = (plain_step.traced(MODEL, means, size) for size in (256, 1024))
        return with_margin(low + (high - low) * (batch - 256) / 768)

    def caching(tiles: bool, batch: int) -> float:
        """Both peers keep the batch's images on the GPU, and open_clip's logits are dense. Small chunks suit them."""
        return with_margin(plain_step.traced(MODEL, Means(True, True, True, tiles, chunk=32), batch))

    rows = []
    for gib in GPU_GIBS:
        size = usable(gib)
        batches = [
            largest(range(16, 2**14, 16), lambda b, m=m, s=size: plain(m, b) <= s)
            for m in (Means(True), Means(True, True))
        ]
        for tiles in (False, True):
            batches.append(largest(range(2048, 2**16, 2048), lambda b, t=tiles, s=size: caching(t, b) <= s))
        batches.append(largest((2**n for n in range(15, 24)), lambda b, s=size: least(MODEL, b) <= s))
        stock = largest(MODELS, lambda m, s=size: with_margin(plain_step.traced(m, Means(True, True), 256)) <= s)
        rows.append(
            [f"{gib} GB", *(f"{b:,}" for b in batches), stock, largest(MODELS, lambda m, s=size: least(m, 32768) <= s)]
        )
        show(*rows[-1])
    header = [
        "GPU (all traced, with the margin)",
        "Batch: open_clip",
        "with checkpointing",
        "and `--accum-freq`",
        "sentence-transformers",
        "dsclip",
    ]
    return table([*header, "Model: open_clip at batch 256, checkpointing", "dsclip at batch 32,768"], rows)


def plan_table() -> str:
    rows = []
    for model, gib in (("ViT-B-32", 6), ("ViT-B-32", 24), ("ViT-B-16", 24), ("ViT-L-14", 24), ("ViT-bigG-14", 24)):
        sizing = estimator(model, QUEUE)
        plan = ranked_plans(sizing, list(layouts(GPU, 32768, 1, "bf16")), usable(gib))[0]
        layout = plan.settings.describe().rpartition(",")[0]
        sizes = (f"{size / GIB:.1f}" for size in (plan.device.peak, sum(plan.host.values())))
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
        ran = {batch: found[0] / GIB for batch in BATCHES if (found := peaks.get((row, batch)))}
        axes.plot(list(ran), list(ran.values()), "o", color=line.get_color(), markersize=4)
    axes.axhline(24, color="black", linestyle=":", label="24 GB GPU")
    axes.set_xticks(BATCHES, [f"{batch:,}" for batch in BATCHES])
    axes.set_yticks([2, 6, 24, 100, 1000], ["2", "6", "24", "100", "1,000"])
    axes.minorticks_off()
    axes.set(
        xlabel="Batch", ylabel="Peak GiB", title="ViT-B/32. Lines: traced." + " Dots: measured on a GPU." * bool(peaks)
    )
    figure.legend(loc="outside right center", frameon=False)
    figure.savefig(path, dpi=110)


def cell_text(prediction: int, peaks: dict[Cell, Peaks], cell: Cell) -> str:
    text = f"{prediction / GIB:,.1f} traced"
    if cell not in peaks:
        return text
    found = peaks[cell]
    return f"**{found[0] / GIB:.1f}** / {found[1] / GIB:.1f} GPU, {text}" if found else f"over the cap, {text}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("docs"), help="Gets memory-table.md and memory-table.png.")
    parser.add_argument("--cap", type=float, default=23.5, help="GiB that a cell may reserve on the GPU.")
    parser.add_argument("--jobs", type=int, default=1, help="Cells on the GPU at a time.")
    given, cells = parser.parse_args(), list(itertools.product(ROWS, BATCHES))
    quieten_libraries()
    with ThreadPoolExecutor() as pool:
        others = [pool.submit(in_own_process, make) for make in (gpu_table, plan_table)]
        running = pool.submit(measured, int(given.cap * GIB), given.jobs) if torch.cuda.is_available() else None
        predictions = {}
        for row, batch in cells:
            predictions[row, batch] = traced(row, batch)
            show(row, f"batch {batch:,}", f"{predictions[row, batch] / GIB:,.1f} GiB traced")
    peaks = running.result() if running else {}
    rows = [[row, *(cell_text(predictions[row, b], peaks, (row, b)) for b in BATCHES)] for row in ROWS]
    how = f"GPU figures are **allocated** / reserved, under a cap of {given.cap:g} GiB on {machine()}.\n" * bool(peaks)
    given.out.mkdir(parents=True, exist_ok=True)
    plot(given.out / "memory-table.png", predictions, peaks)
    (given.out / "memory-table.md").write_text(
        "# Memory tables\n\nWritten by `python -m scripts.benchmarks.memory.memory_table`.\n"
        "[memory.md](memory.md) has the method.\n\n"
        f"## One technique at a time\n\nPeak GiB of a ViT-B/32 step: chunks of {CHUNK}, full-length captions.\n{how}\n"
        f"{table(['Batch', *(f'{batch:,}' for batch in BATCHES)], rows)}\n![The table as a plot](memory-table.png)\n\n"
        f"## The largest batch of ViT-B/32, and the largest model\n\n{others[0].result()}\n"
        "`--accum-freq` is traced as a gradient cache with chunks of 32, the batch's images on the GPU and dense "
        "logits, in steps of 2,048. sentence-transformers' cached loss is traced as the same with a tiled loss. "
        "dsclip's batch goes in powers of two, with the queue.\n\n"
        f"## Plans\n\n{others[1].result()}"
    )
    print(f"Wrote {given.out / 'memory-table.md'}")


if __name__ == "__main__":
    main()
