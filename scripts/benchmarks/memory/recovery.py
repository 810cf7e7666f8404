"""A run that loses GPU memory after its first step, beside one that does not. Their gradients must agree."""

import argparse
import sys
from typing import Any

import torch

from scripts.benchmarks.shared.common import (
    GIB,
    TINY_MODEL,
    ds_config,
    fit,
    in_own_process,
    measured_on,
    mixed_precision,
    table,
)

KEPT_FRACTION = 0.6
"""Of the memory that the first step took beyond the model's state."""
TOLERANCE = 0.05


def train(small: bool, loses_memory: bool) -> tuple[dict[str, Any], str, int]:
    """The second step's metrics, its chunks, and its peak."""
    from dsclip.run.loop import Run

    take_step, chunks = Run._take_step, []

    def step_with_less_memory(run: Run, batches: Any, number: int) -> dict[str, Any]:
        if number == 2:
            state, peak = torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated()
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
            if loses_memory:
                limit = state + KEPT_FRACTION * (peak - state)
                torch.cuda.set_per_process_memory_fraction(limit / torch.cuda.mem_get_info()[1])
        row = take_step(run, batches, number)
        chunks.append(run.step.chunking.describe())
        return row

    Run._take_step = step_with_less_memory
    model, chunk = (TINY_MODEL, 64) if small else ("ViT-B-32", 256)
    config = ds_config(2 * chunk, chunk, mixed_precision()) | {"optimizer": {"type": "SGD", "params": {"lr": 0.01}}}
    if "fp16" in config:
        config["fp16"]["initial_scale_power"] = 8  # so that no step is skipped
    last = fit(config, {"model.name": model, "steps": 2, "data.workers": 0})[-1]
    return last, chunks[-1], torch.cuda.max_memory_allocated()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="A tiny model.")
    small = parser.parse_args().small
    runs = {"Undisturbed": in_own_process(train, small, False), "Loses memory": in_own_process(train, small, True)}
    rows = [
        [name, chunks, f"{peak / GIB:.3f}", f"{row['loss']:.4f}", f"{row['grad_norm']:.4f}"]
        for name, (row, chunks, peak) in runs.items()
    ]
    print(f"{measured_on()}.\n\n{table(['Second step', 'Chunks', 'Peak GiB', 'Loss', 'Gradient norm'], rows)}")
    (expected, first_chunks, _), (found, leaner_chunks, _) = runs.values()
    if leaner_chunks == first_chunks:
        sys.exit("The run did not run out of memory, so this shows nothing.")
    if abs(found["grad_norm"] / expected["grad_norm"] - 1) > TOLERANCE:
        sys.exit("The gradient changed.")


if __name__ == "__main__":
    main()
