"""Times a step of recipes/language.yaml beside sentence-transformers' MSELoss on the same encoder.

The peer is given what makes dsclip's step cheap: a frozen table of tokens, no dropout, and fused AdamW. Its targets are
computed beforehand too. Both tokenize within the step. shared/turns.py has the method.
"""

import argparse
import itertools
import json
import os
import random
import statistics
import tempfile
from pathlib import Path

from scripts.benchmarks.shared import multi30k, turns
from scripts.benchmarks.shared.common import measured_on, table
from scripts.benchmarks.shared.turns import Trainer, TurnTimer

TARGET_WIDTH = 768


def train_sentence_transformers(trainer: Trainer, source: str, timer: TurnTimer) -> None:
    import torch
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.losses import MSELoss
    from sentence_transformers.sentence_transformer.modules import Dense, Normalize

    path, _, language = source.partition("::caption=")
    sentences = [json.loads(line)[language] for line in Path(path).read_text().splitlines()]
    model = SentenceTransformer(trainer.model, device="cpu")
    model.append(Dense(model.get_embedding_dimension(), TARGET_WIDTH, bias=False, activation_function=None))
    model.append(Normalize())
    model[0].auto_model.get_input_embeddings().requires_grad_(False)
    model.eval()  # which switches dropout off
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    loss, optimizer = MSELoss(model), torch.optim.AdamW(parameters, 1e-5, fused=True)
    targets = torch.nn.functional.normalize(torch.randn(trainer.batch, TARGET_WIDTH))
    timer.begin_counting()
    for step in itertools.count():
        features = model.preprocess(random.Random(step).sample(sentences, trainer.batch))
        with torch.autocast("cpu", torch.bfloat16, enabled=trainer.precision == "bf16"):
            value = loss([features], targets)
        value.backward()
        optimizer.step()
        optimizer.zero_grad()
        timer.end_turn()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=os.environ.get("DSCLIP_DATA", "."), help=multi30k.DATA_HELP)
    parser.add_argument("--batch", type=int, nargs="+", default=[64, 256])
    parser.add_argument("--precision", default="bf16", choices=["fp32", "bf16"], help="The peer's bf16 is autocast.")
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    import dsclip

    recipe, results = dsclip.load_recipe("language").model, []
    options = {"model.text_tower": recipe.text_tower, "data.source_text": "en", "eval.every": 0}
    for batch in args.batch:
        sizes = {"micro": batch, "chunks": 1, "precision": args.precision}
        ours = Trainer("dsclip", turns.train_dsclip, recipe.name, options=options, **sizes)
        peer = Trainer("sentence-transformers", train_sentence_transformers, recipe.text_tower, **sizes)
        with tempfile.TemporaryDirectory() as scratch:
            sentences = Path(scratch, "sentences.jsonl")
            multi30k.write_parallel_rows(args.data, 512, sentences)
            turns.take_turns([peer, ours], f"{sentences}::caption=cs", args.rounds, Path(scratch))
        speedups = ours.speedups(peer)
        speeds = (f"{trainer.pairs_per_second:.0f}" for trainer in (ours, peer))
        results.append([batch, *speeds, f"{statistics.median(speedups):.2f}x", f"{min(speedups):.2f}x"])
    print(f"{measured_on()}, in {args.precision}.\n")
    print(table(["Batch", "dsclip, sentences/s", "Peer", "Median round", "Worst round"], results))


if __name__ == "__main__":
    main()
