"""Compares a run that loses GPU memory after its first step with one that does not. Their gradients must agree."""

import argparse
import sys
from typing import Any

import torch

from scripts.benchmarks.shared.common import (
    GIB,
    TINY_MODEL,
    ds_config,
    in_own_process,
    measured_on,
    mixed_precision,
    table,
    train_here,
)

REMAINING_FRACTION = 0.6
"""The share of the first step's memory, beyond the model's state, that the second step may still use."""
TOLERANCE = 0.05


def train(small: bool, loses_memory: bool) -> tuple[dict[str, Any], str, int]:
    """Takes two steps, and returns the second one's metrics, a description of its chunks, and its peak in bytes."""
    from dsclip.run.loop import Run

    take_step, chunk_sizes = Run._take_step, []

    def step_with_less_memory(run: Run, batches: Any, number: int) -> dict[str, Any]:
        if number == 2:
            state_bytes, peak = torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated()
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
            if loses_memory:
                limit = state_bytes + REMAINING_FRACTION * (peak - state_bytes)
                torch.cuda.set_per_process_memory_fraction(limit / torch.cuda.mem_get_info()[1])
        row = take_step(run, batches, number)
        chunk_sizes.append(run.step.chunking.describe())
        return row

    Run._take_step = step_with_less_memory
    model, chunk = (TINY_MODEL, 64) if small else ("ViT-B-32", 256)
    config = ds_config(2 * chunk, chunk, mixed_precision()) | {"optimizer": {"type": "SGD", "params": {"lr": 0.01}}}
    if "fp16" in config:
        config["fp16"]["initial_scale_power"] = 8  # so that no step is skipped
    last = train_here(config, {"model.name": model, "steps": 2, "data.workers": 0})[-1]
    return last, chunk_sizes[-1], torch.cuda.max_memory_allocated()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="A tiny model.")
    small = parser.parse_args().small
    runs = {"Undisturbed": in_own_process(train, small, False), "Loses memory": in_own_process(train, small, True)}
    rows = [
        [name, chunk_sizes, f"{peak / GIB:.3f}", f"{row['loss']:.4f}", f"{row['grad_norm']:.4f}"]
        for name, (row, chunk_sizes, peak) in runs.items()
    ]
    print(f"{measured_on()}.\n\n{table(['Second step', 'Chunks', 'Peak GiB', 'Loss', 'Gradient norm'], rows)}")
    (expected, first_chunks, _), (recovered, leaner_chunks, _) = runs.values()
    if leaner_chunks == first_chunks:
        sys.exit("The run did not run out of memory, so this shows nothing.")
    if abs(recovered["grad_norm"] / expected["grad_norm"] - 1) > TOLERANCE:
        sys.exit("The gradient changed.")


if __name__ == "__main__":
    main()
