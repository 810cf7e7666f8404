"""Times dsclip's step on a CPU beside other trainers' or another checkout's. shared/turns.py has the method."""

import argparse
import os
import statistics
import sys
import tempfile
from functools import partial
from pathlib import Path

from scripts.benchmarks.shared import sentence_transformers_peer, turns
from scripts.benchmarks.shared.common import GIB, measured_on, metrics, table
from scripts.benchmarks.shared.shards import add_optional_data_flag, write_shards
from scripts.benchmarks.shared.turns import Trainer

OPEN_CLIP, SENTENCE_TRANSFORMERS = PEERS = ("open_clip", "sentence-transformers")
FIRST_STEP_TOLERANCES = {"fp32": {"loss": 1e-3, "grad_norm": 1e-2}, "bf16": {"loss": 1e-2, "grad_norm": 1e-1}}
"""The relative differences that are allowed, since the two libraries round pixels and clean captions differently."""
Comparisons = list[tuple[Trainer, Trainer]]
"""Pairs of a dsclip run from this checkout and its baseline."""


def comparisons(args: argparse.Namespace, folder: Path) -> Comparisons:
    """Returns the runs that the flags ask for, each with its baseline."""
    trainer = partial(Trainer, micro=args.micro, chunks=args.chunks, precision=args.precision)
    model = args.model[0]
    if args.teacher:
        with_teacher = trainer("With a teacher", turns.train_dsclip, model, options={"distill.teacher": args.teacher})
        return [(with_teacher, trainer("Without one", turns.train_dsclip, model))]
    if args.locked:
        locked = {"model.lock_image": True, "data.augment": False}
        return [
            (
                trainer(f"{model}, stored", turns.train_dsclip, model, options=locked),
                trainer(
                    f"{model}, no shortcuts", turns.train_dsclip, model, options=locked | {"step.shortcuts": False}
                ),
            )
            for model in args.model
        ]

    pairs, peers = [], []
    if SENTENCE_TRANSFORMERS in args.peers:
        exported = sentence_transformers_peer.export(model, folder)
        peers.append(trainer(SENTENCE_TRANSFORMERS, turns.train_sentence_transformers, str(exported)))
    if OPEN_CLIP in args.peers:  # with --siglip, its step takes the same operations
        peers.append(trainer(f"open_clip, `--accum-freq {args.chunks}`", turns.train_open_clip, model))
    for loss in args.loss:
        options = {"loss.kind": loss} | (sentence_transformers_peer.SAME_LOSS if loss == "softmax" else {})
        candidate = trainer(f"dsclip, {loss}", turns.train_dsclip, model, options=options)
        pairs += [(candidate, peer) for peer in peers]
        if args.other and loss == args.loss[0]:
            pairs.append(
                (
                    candidate,
                    trainer("The other checkout", turns.train_dsclip, model, options=options, checkout=args.other),
                )
            )
    return pairs


def check_first_steps_agree(candidate: Trainer, peer: Trainer) -> str:
    """Exits if the two first steps differ, since both had the same weights and batch. Returns their figures."""
    our_step, their_step = (metrics(trainer.folder / "run")[0] for trainer in (candidate, peer))
    bounds = FIRST_STEP_TOLERANCES[candidate.precision]
    figures = "; ".join(f"{name} {our_step[name]:.4f} and {their_step[name]:.4f}" for name in bounds)
    if any(abs(our_step[name] / their_step[name] - 1) > bound for name, bound in bounds.items()):
        sys.exit(f"dsclip and {peer.name} took different first steps: {figures}.")
    return f"dsclip and {peer.name} took the same first step: {figures}."


def report(trainers: list[Trainer], pairs: Comparisons) -> str:
    runs = [
        [
            trainer.name,
            f"{trainer.gflop_per_pair:.1f}",
            f"{trainer.pairs_per_second:.2f}",
            f"{trainer.peak_bytes / GIB:.1f}",
        ]
        for trainer in trainers
    ]
    ratios = []
    for candidate, baseline in pairs:
        by_round = candidate.speedups(baseline)
        figures = f"{baseline.operations / candidate.operations:.2f}x", f"**{statistics.median(by_round):.2f}x**"
        ratios.append([candidate.name, baseline.name, *figures, ", ".join(f"{ratio:.2f}" for ratio in by_round)])
    tables = (
        table(["Run", "GFLOP a pair", "Pairs/s", "Peak GiB"], runs),
        table(["Run", "Against", "By operations", "By time, median", "By round"], ratios),
    )
    return "\n".join(tables)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_optional_data_flag(parser)
    parser.add_argument("--model", nargs="+", default=["ViT-B-32"], help="Several only with --locked.")
    parser.add_argument("--loss", nargs="+", default=["softmax", "sigmoid"])
    parser.add_argument("--peers", nargs="*", default=PEERS, choices=PEERS)
    parser.add_argument("--precision", default="fp32", choices=["fp32", "bf16"], help="The peers' bf16 is autocast.")
    parser.add_argument("--micro", type=int, default=8)
    parser.add_argument("--chunks", type=int, default=6)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--other", type=Path, help="Another checkout of dsclip, which runs with the first --loss.")
    parser.add_argument("--locked", action="store_true", help="Later epochs of a locked image tower, stored or run.")
    parser.add_argument("--teacher", help="Steps with this teacher's embeddings stored, beside steps without.")
    args = parser.parse_args()
    batch, stores_embeddings = args.micro * args.chunks, args.locked or args.teacher
    if SENTENCE_TRANSFORMERS in args.peers and not stores_embeddings and not sentence_transformers_peer.is_installed():
        sys.exit(sentence_transformers_peer.MISSING)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        pairs = comparisons(args, folder)
        trainers = list(
            {trainer.name: trainer for candidate, baseline in pairs for trainer in (baseline, candidate)}.values()
        )
        # Where embeddings are stored, each step is an epoch, which keeps the first pass short.
        shards = write_shards(folder / "shards", args.data, 2, batch // 2 if stores_embeddings else 4 * batch)
        turns.take_turns(trainers, shards, args.rounds, folder)
        huge_pages = "with" if os.environ.get("THP_MEM_ALLOC_ENABLE") == "1" else "without"
        print(f"{measured_on()}, {args.chunks} chunks of {args.micro} in {args.precision}, {huge_pages} huge pages.\n")
        print(report(trainers, pairs))
        for candidate, baseline in pairs:
            if baseline.name == SENTENCE_TRANSFORMERS and candidate.options["loss.kind"] == "softmax":
                print(check_first_steps_agree(candidate, baseline))


if __name__ == "__main__":
    main()
