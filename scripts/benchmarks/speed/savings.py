"""Times what each optimisation of the step saves, whether a pair's time grows with the batch, and the loss alone.

One engine takes ViT-B/32 steps on batches that are already loaded, and the variants alternate.
"""

import argparse
import dataclasses
import statistics
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

from dsclip.config import DataConfig, OptimConfig, TrainConfig
from dsclip.data.find.resolver import open_dataset
from dsclip.data.load.batch import Batch
from dsclip.data.load.loader import Loader
from dsclip.data.load.readers import TrainingReader
from dsclip.data.transform import Transform
from dsclip.dist.comm import join_ranks
from dsclip.engine.json.settings import resolve_settings
from dsclip.engine.optim.optimizers import UpdateRule
from dsclip.engine.optim.schedule import Schedule
from dsclip.models.loading.starting_model import starting_model
from dsclip.models.towers.blocks import BlockStack
from dsclip.models.towers.packing import PADDED_LAYOUT
from dsclip.models.towers.text import CausalText, TextTower
from dsclip.objective.infonce import infonce
from dsclip.objective.tiles import spans
from dsclip.step.assemble import assemble
from dsclip.step.passes.chunks import Chunking, TokenChunks
from dsclip.step.step import Step
from dsclip.step.workload import Workload
from dsclip.utils.logs import quieten_libraries
from scripts.benchmarks.shared.common import ds_config, gpu_gib, measured_on, mixed_precision, table
from scripts.benchmarks.shared.shards import add_optional_data_flag, write_shards

CUDA = torch.cuda.is_available()
# Keeping all eight chunks' graphs takes about 27 GiB at 256, so a smaller GPU gets smaller chunks.
MICRO, ROUNDS = (min(256, 32 * max(1, int(gpu_gib() / 5.5))), 5) if CUDA else (4, 3)
LARGE_BATCH = 32768
Variant = tuple[dict[str, int], list[Any]]
"""The changes to a step's chunking, and the patches that turn optimisations off."""


def seconds(action: Callable[[], object]) -> float:
    started = time.perf_counter()
    action()
    if CUDA:
        torch.cuda.synchronize()
    return time.perf_counter() - started


def operations(action: Callable[[], object]) -> float:
    """Returns the operations in the action's matrix products. Unlike a time, that count has no noise."""
    with FlopCounterMode(display=False) as counter:
        action()
    return counter.get_total_flops()


def variants(step: Step) -> dict[str, Variant]:
    """Returns the table's rows, each with one more optimisation than the row before."""
    forward = BlockStack.forward
    padded = patch.object(step, "cutter", dataclasses.replace(step.cutter, packs_captions=False))
    every_token = patch.object(
        BlockStack, "forward", lambda stack, x, at, _=None: PADDED_LAYOUT.at_positions(forward(stack, x, None), at)
    )
    unsorted = patch.object(
        TokenChunks, "by_length", lambda tokens, lengths, _, comm: TokenChunks.in_order(tokens, lengths, MICRO, comm)
    )
    untrimmed = patch.object(CausalText, "lengths", TextTower.lengths)
    all_kept = {"kept_image_chunks": 8, "kept_text_chunks": 8}
    return {
        "A plain gradient cache": ({}, [padded, every_token, unsorted, untrimmed]),
        "+ padding cut in each chunk": ({}, [padded, every_token, unsorted]),
        "+ captions sorted, chunks sized by tokens": ({}, [padded, every_token]),
        "+ last block for the pooled token only": ({}, [padded]),
        "+ captions of mixed lengths packed": ({}, []),
        "+ last chunk's graph kept (the default)": ({"kept_image_chunks": 1}, []),
        "+ all graphs kept (`--memory`)": (all_kept, []),
        "+ patch dropout 0.5 (changes the input)": (all_kept, [patch.object(step.towers.image, "patch_dropout", 0.5)]),
    }


def train(step: Step, batch: Batch, pairs: int, chunks: int) -> None:
    """Trains on the first `pairs` pairs of `batch`, in steps of `chunks` chunks."""
    for rows in spans(pairs, chunks * MICRO):
        step.update(step.gradient(Batch.dummy(batch.pixels.whole()[rows], batch.tokens[rows]), 1))


def time_savings(step: Step, batch: Batch, compiled: bool) -> None:
    """Prints the table of the variants' operations and speeds."""
    base_chunking, pairs = step.chunking, 8 * MICRO

    def per_pair(measure: Callable[..., float], changes: dict[str, int], patches: list[Any]) -> float:
        with ExitStack() as stack:
            for active_patch in (
                patch.object(step, "chunking", dataclasses.replace(base_chunking, **changes)),
                *patches,
            ):
                stack.enter_context(active_patch)
            return measure(lambda: train(step, batch, pairs, 8)) / pairs

    def time_alternately(runs: dict[str, Variant]) -> dict[str, list[float]]:
        for run in list(runs.values())[: None if CUDA else 1]:  # warm-up
            per_pair(seconds, *run)
        rounds = [{name: per_pair(seconds, *run) for name, run in runs.items()} for _ in range(ROUNDS)]
        return {name: [times[name] for times in rounds] for name in runs}

    times_by_variant = time_alternately(variants(step))
    gflop = {name: f"{per_pair(operations, *variant) / 1e9:.1f}" for name, variant in variants(step).items()}
    if compiled:
        step.towers.compile_blocks()
        times_by_variant |= time_alternately({"The default with `--step.compile`": ({"kept_image_chunks": 1}, [])})
    plain_time = statistics.median(next(iter(times_by_variant.values())))
    rows = []
    for name, times in times_by_variant.items():
        median, low, high = (f"{1 / pick(times):,.{0 if CUDA else 2}f}" for pick in (statistics.median, max, min))
        rows.append(
            [name, gflop.get(name, ""), median, f"{low} to {high}", f"{plain_time / statistics.median(times):.2f}x"]
        )
    print(table([f"8 chunks of {MICRO}", "GFLOP a pair", "Pairs/s", "Range", "Ratio"], rows))


def time_scaling(step: Step, batch: Batch) -> None:
    """Prints a pair's time in one step of 80 chunks over that in ten steps of 8, and the loss's share of a step.

    Both take the same pairs, so that they meet as much of the machine's noise.
    """
    pairs = len(batch.tokens)
    train(step, batch, pairs if CUDA else 8 * MICRO, 8)  # warm-up
    rounds = [[seconds(partial(train, step, batch, pairs, chunks)) for chunks in (8, 80)] for _ in range(ROUNDS)]
    ratios = ", ".join(f"{many / few:.3f}x" for few, many in rounds)
    print(f"With no graph kept, a pair's time at 80 chunks over its time at 8 is, by round: {ratios}.")

    images, texts = F.normalize(torch.randn(2, LARGE_BATCH, 512, device=step.comm.device), dim=2)
    loss_seconds = min(
        seconds(lambda: infonce(images, texts, step.temperature.scale, step.comm)) for _ in range(ROUNDS)
    )
    share = loss_seconds / (loss_seconds + LARGE_BATCH / pairs * statistics.median(many for _, many in rounds))
    print(f"The loss alone at batch {LARGE_BATCH:,} takes {loss_seconds:.3g} s: {share:.1%} of an extrapolated step.\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_optional_data_flag(parser)
    parser.add_argument("--compile", action="store_true", help="Add a row for torch.compile.")
    parser.add_argument("--only", choices=("savings", "scaling"), help="Run one of the two parts.")
    args = parser.parse_args()
    quieten_libraries()
    comm, config, pairs = join_ranks(), TrainConfig(), 80 * MICRO
    model = starting_model(config)
    settings = resolve_settings(ds_config(8 * MICRO, MICRO, mixed_precision() if CUDA else "fp32", 1), 1, comm.device)
    rule = UpdateRule.read(settings, Schedule(1e-5, 0, 10**4, 0.2), OptimConfig(warmup=0))
    with tempfile.TemporaryDirectory() as folder:
        dataset = open_dataset(write_shards(Path(folder, "shards"), args.data, 8, pairs // 8), DataConfig())
        reader = TrainingReader(dataset, Transform.of(model.preprocess), model.tokenizer, 0, True)
        with closing(Loader(reader, pairs, None)) as loader:
            loaded = next(loader.batches([range(pairs)]))
            (images,) = loaded.pixels.chunks([slice(0, pairs)], pinned=CUDA)
            batch = Batch.dummy(images, loaded.tokens)
            step, _ = assemble(
                config, model, Workload.of(config, model), settings, Chunking(MICRO, MICRO * 77, 0), rule, comm
            )
            print(f"{measured_on()}.\n")
            if args.only != "savings":
                time_scaling(step, batch)
            if args.only != "scaling":
                time_savings(step, batch, args.compile)


if __name__ == "__main__":
    main()
