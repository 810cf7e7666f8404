"""Steps of dsclip beside those of its peers or of another checkout, on a CPU. turns.py has the method."""

import argparse
import os
import statistics
import sys
import tempfile
from functools import partial
from pathlib import Path

from scripts.benchmarks.shared import sentence_transformers_peer, turns
from scripts.benchmarks.shared.common import GIB, measured_on, metrics, table
from scripts.benchmarks.shared.shards import write_shards
from scripts.benchmarks.shared.turns import Trainer

OPEN_CLIP, SENTENCE_TRANSFORMERS = PEERS = ("open_clip", "sentence-transformers")
SAME_STEP = {"fp32": {"loss": 1e-3, "grad_norm": 1e-2}, "bf16": {"loss": 1e-2, "grad_norm": 1e-1}}
"""The relative differences that pass. The two libraries round pixels otherwise, and clean captions otherwise."""
Comparisons = list[tuple[Trainer, Trainer]]
"""Each a run of this checkout, and the one that it is set against."""


def comparisons(given: argparse.Namespace, folder: Path) -> Comparisons:
    trainer, model = partial(Trainer, micro=given.micro, chunks=given.chunks, precision=given.precision), given.model[0]
    if given.teacher:
        taught = trainer("With a teacher", turns.dsclip, model, options={"distill.teacher": given.teacher})
        return [(taught, trainer("Without one", turns.dsclip, model))]
    if given.locked:
        locked = {"model.lock_image": True, "data.augment": False}
        return [
            (
                trainer(f"{model}, stored", turns.dsclip, model, options=locked),
                trainer(f"{model}, no shortcuts", turns.dsclip, model, options=locked | {"step.shortcuts": False}),
            )
            for model in given.model
        ]

    pairs, peers = [], []
    if SENTENCE_TRANSFORMERS in given.peers:
        exported = sentence_transformers_peer.export(model, folder)
        peers.append(trainer(SENTENCE_TRANSFORMERS, turns.sentence_transformers, str(exported)))
    if OPEN_CLIP in given.peers:  # with --siglip, its step takes the same operations
        peers.append(trainer(f"open_clip, `--accum-freq {given.chunks}`", turns.open_clip, model))
    for loss in given.loss:
        options = {"loss.kind": loss} | (sentence_transformers_peer.SAME_LOSS if loss == "softmax" else {})
        own = trainer(f"dsclip, {loss}", turns.dsclip, model, options=options)
        pairs += [(own, peer) for peer in peers]
        if given.other and loss == given.loss[0]:
            pairs.append(
                (own, trainer("The other checkout", turns.dsclip, model, options=options, checkout=given.other))
            )
    return pairs


def same_step(own: Trainer, peer: Trainer) -> str:
    """Both began with the same weights and the same batch, so their first steps must agree."""
    ours, theirs = (metrics(trainer.folder / "run")[0] for trainer in (own, peer))
    bounds = SAME_STEP[own.precision]
    figures = "; ".join(f"{name} {ours[name]:.4f} and {theirs[name]:.4f}" for name in bounds)
    if any(abs(ours[name] / theirs[name] - 1) > bound for name, bound in bounds.items()):
        sys.exit(f"dsclip and {peer.name} took different first steps: {figures}.")
    return f"dsclip and {peer.name} took the same first step: {figures}."


def report(trainers: list[Trainer], pairs: Comparisons) -> str:
    runs = [
        [each.name, f"{each.gflop_a_pair:.1f}", f"{each.pairs_per_second:.2f}", f"{each.peak_bytes / GIB:.1f}"]
        for each in trainers
    ]
    ratios = []
    for own, other in pairs:
        by_round = own.speedups(other)
        figures = f"{other.operations / own.operations:.2f}x", f"**{statistics.median(by_round):.2f}x**"
        ratios.append([own.name, other.name, *figures, ", ".join(f"{ratio:.2f}" for ratio in by_round)])
    tables = (
        table(["Run", "GFLOP a pair", "Pairs/s", "Peak GiB"], runs),
        table(["Run", "Against", "By operations", "By time, median", "By round"], ratios),
    )
    return "\n".join(tables)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=os.environ.get("DSCLIP_DATA"), help="Has flickr8k/ and captions/.")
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
    given = parser.parse_args()
    batch, is_stored = given.micro * given.chunks, given.locked or given.teacher
    if SENTENCE_TRANSFORMERS in given.peers and not is_stored and not sentence_transformers_peer.is_installed():
        sys.exit(sentence_transformers_peer.MISSING)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        pairs = comparisons(given, folder)
        trainers = list({each.name: each for own, other in pairs for each in (other, own)}.values())
        # Where embeddings are stored, each step is an epoch, which keeps the first pass short.
        shards = write_shards(folder / "shards", given.data, 2, batch // 2 if is_stored else 4 * batch)
        turns.take_turns(trainers, shards, given.rounds, folder)
        huge_pages = "with" if os.environ.get("THP_MEM_ALLOC_ENABLE") == "1" else "without"
        print(
            f"{measured_on()}, {given.chunks} chunks of {given.micro} in {given.precision}, {huge_pages} huge pages.\n"
        )
        print(report(trainers, pairs))
        for own, other in pairs:
            if other.name == SENTENCE_TRANSFORMERS and own.options["loss.kind"] == "softmax":
                print(same_step(own, other))


if __name__ == "__main__":
    main()
