"""Measures what recipes/long-captions.yaml gains on long captions, and whether short queries stay as good.

A long caption begins with sentences that fit any image, enough to fill the model's context, and only then describes its
own. The model is scored before, after a plain fine-tune at the longer context, and after the recipe. The score is
text-to-image recall at 1. Further flags go to every fine-tune.

`siglip` fine-tunes SigLIP on Flickr8k: a long caption ends in an image's five captions, and a short query is one.
`scenes` first pretrains a small causal CLIP on the scenes: a long caption ends in a sentence for each of the four
items, and a short query names all four in one sentence, as in pretraining.
"""

import argparse
import io
import random
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from scripts.benchmarks import ROOT
from scripts.benchmarks.shared.common import (
    ds_config,
    flags,
    in_own_process,
    measured_on,
    mixed_precision,
    table,
    write_json,
)
from scripts.benchmarks.shared.flickr import add_flickr_flag, read_flickr
from scripts.benchmarks.shared.scenes import SOURCE, Scenes

SIGLIP = "hf-hub:google/siglip-base-patch16-224"
GENERIC_SENTENCES = [
    "This is a photograph.",
    "The picture is in colour.",
    "It was taken with an ordinary camera.",
    "The image has been made smaller.",
    "No title came with it.",
    "The photographer is not named.",
    "It comes from a collection on the web.",
    "The file is a JPEG.",
    "Its date is not known.",
    "The description follows below.",
    "Several people were asked to describe it.",
    "The picture has no frame.",
    "It was shared on a website for photographs.",
    "The image is of modest quality.",
    "Nothing has been added to it.",
    "The format is square.",
]
ITEMS = ["top", "trouser", "sweater", "dress", "coat", "sandal", "shirt", "sneaker", "bag", "boot"]
PLACES = ["first", "second", "third", "fourth"]
POOL = 1000
"""The most images among which a query is ranked. A larger set is scored in several such pools."""

Pairs = list[tuple[bytes, str]]
Hits = dict[str, np.ndarray]
"""For "long" and for "short": the fraction of each image's queries that rank it first."""


@dataclass
class Task:
    """A pretrained model, with the data to fine-tune and score it on."""

    model: str
    training: Pairs
    flags: dict[str, Any]
    """The fine-tunes' flags beyond the recipe's."""
    images: list[bytes]
    queries: dict[str, list[list[str]]]
    """For "long" and for "short", one or more lists with a query for each image."""
    precision: str
    """Of the scoring."""


def long_caption_maker(model_name: str, rng: random.Random) -> Callable[[list[str]], str]:
    """Returns a function that puts generic sentences before the given ones, until they fill the model's context."""
    from dsclip.config import ModelConfig
    from dsclip.data.truncation import token_counts
    from dsclip.models.loading.load import load_model

    tokenizer = load_model(ModelConfig(model_name), with_weights=False).tokenizer
    special_tokens, *counts = token_counts(tokenizer, ["", *GENERIC_SENTENCES])
    lengths = {sentence: count - special_tokens for sentence, count in zip(GENERIC_SENTENCES, counts, strict=True)}

    def long_caption(telling_sentences: list[str]) -> str:
        unused, opening = rng.sample(GENERIC_SENTENCES, len(GENERIC_SENTENCES)), []
        while special_tokens + sum(map(lengths.get, opening)) < tokenizer.context_length:
            opening.append(unused.pop())
        return " ".join(opening + telling_sentences)

    return long_caption


def as_sentence(text: str) -> str:
    text = text.strip(" .")
    return f"{text[0].upper()}{text[1:]}."


def siglip_task(args: argparse.Namespace) -> Task:
    long_caption = long_caption_maker(SIGLIP, random.Random(0))

    def long_pairs(samples: list[Any]) -> Pairs:
        return [(sample.image, long_caption(list(map(as_sentence, sample.captions)))) for sample in samples]

    training = long_pairs(read_flickr(args.data, "train", 640))
    scored = read_flickr(args.data, args.split, 500)
    queries = {
        "long": [[caption for _, caption in long_pairs(scored)]],
        "short": [[sample.captions[number] for sample in scored] for number in range(2)],
    }
    precision = mixed_precision()
    run_flags = {"ds_config": write_json(args.out / "ds.json", ds_config(32, 32, precision)), "epochs": 2}
    return Task(SIGLIP, training, run_flags, [sample.image for sample in scored], queries, precision)


def scenes_task(args: argparse.Namespace) -> Task:
    scenes, rng = Scenes(args.source, args.out, side=28), random.Random(0)

    def draw(split: str, count: int) -> list[tuple[bytes, list[str]]]:
        """Returns each scene's file, and a phrase such as "third coat" for each of its items."""
        drawn = []
        for pixels, classes in zip(*scenes.draw(split, count), strict=True):
            file = io.BytesIO()
            Image.fromarray(pixels).save(file, "PPM")
            drawn.append(
                (file.getvalue(), [f"{place} {ITEMS[item]}" for place, item in zip(PLACES, classes, strict=True)])
            )
        return drawn

    def short_caption(phrases: list[str], count: int) -> str:
        return as_sentence(", ".join(rng.sample(phrases, count)))

    drawn = draw("train", 125_000)
    pretraining, fine_tuning, validation = drawn[:100_000], drawn[100_000:120_000], drawn[120_000:]
    scored = validation if args.split == "val" else draw("t10k", len(validation))
    batch = {"ds_config": write_json(args.out / "ds.json", ds_config(128, 128, "fp32", stage=0))}
    pairs = [(image, short_caption(phrases, rng.choice([1, 2, 2, 3, 4]))) for image, phrases in pretraining]
    model = str(pretrain(args.out, pairs, batch))

    long_caption = long_caption_maker(model, rng)

    def long_pairs(some: list[tuple[bytes, list[str]]]) -> Pairs:
        return [(image, long_caption(list(map(as_sentence, rng.sample(phrases, 4))))) for image, phrases in some]

    training = long_pairs(fine_tuning)
    queries = {
        "long": [[caption for _, caption in long_pairs(scored)]],
        "short": [[short_caption(phrases, 4) for _, phrases in scored]],
    }
    run_flags = batch | {"steps": 600, "optim.lr": 2e-4}
    return Task(model, training, run_flags, [image for image, _ in scored], queries, "fp32")


def pretrain(folder: Path, pairs: Pairs, batch: dict[str, Any]) -> Path:
    """Trains a causal CLIP with a context of 16 tokens, and returns its folder."""
    text = {"context_length": 16, "width": 64, "heads": 4, "layers": 2}
    # One patch holds the whole scene. With a patch for each item, so short a run never learns where the items are.
    vision = {"image_size": 28, "patch_size": 28, "width": 128, "head_width": 16, "layers": 2}
    config = {
        "model_cfg": {"embed_dim": 64, "vision_cfg": vision, "text_cfg": text},
        "preprocess_cfg": {"mean": [0.29] * 3, "std": [0.35] * 3},
    }
    run_flags = batch | {"model.name": write_json(folder / "causal.json", config), "steps": 2000, "optim.lr": 2e-3}
    return train(folder / "pretrained", pairs, flags(run_flags | {"data.augment": False}))


def train(out: Path, pairs: Pairs, arguments: list[str], patch: Callable[[], None] | None = None) -> Path:
    """Trains a run unless it has finished before, and returns its model's folder."""
    if not (out / "model").exists():
        shared = {"out": out, "data.workers": 0, "data.cache_dir": out.parent / "cache", "save.keep": 0}
        in_own_process(_train, pairs, [*flags(shared), *arguments], patch)
    return out / "model"


def _train(pairs: Pairs, arguments: list[str], patch: Callable[[], None] | None) -> None:
    from dsclip import fit
    from dsclip.cli.parsing import parse

    if patch:
        patch()
    fit(parse("train", arguments)[0], train=pairs)


def embed_images(task: Task) -> np.ndarray:
    """Returns the scored images' embeddings, which are those of every fine-tune too, since their tower is locked."""
    from dsclip import load

    return load(task.model, precision=task.precision).encode_images(task.images).numpy()


def score(model: str, queries: dict[str, list[list[str]]], images: np.ndarray, precision: str) -> Hits:
    from dsclip import load

    encoder, hits = load(model, precision=precision), {"long": [], "short": []}
    for length, query_lists in queries.items():
        for texts in query_lists:
            embeddings = encoder.encode_texts(texts).numpy()
            pools = [embeddings[at : at + POOL] @ images[at : at + POOL].T for at in range(0, len(images), POOL)]
            hits[length].append(np.concatenate([pool.argmax(1) == np.arange(len(pool)) for pool in pools]))
    return {length: np.mean(rows, axis=0) for length, rows in hits.items()}


class Variant(NamedTuple):
    """How a fine-tune differs from the recipe."""

    short_captions: float | None = None
    """Another value for --data.short_captions."""
    interpolates: bool | None = None
    """Whether a causal tower's new positions are interpolated or copied, if dsclip is not to decide."""
    draw: Callable[[list[str], random.Random], list[str]] | None = None
    """Another way to pick a short caption's sentences."""

    def patch(self) -> None:
        """Makes dsclip behave so in this process, where no flag can."""
        from dsclip.data.load import readers
        from dsclip.data.short_captions import split_sentences
        from dsclip.models.loading import resizing

        if self.draw:
            readers.shorten = lambda caption, rng: " ".join(map(str.strip, self.draw(split_sentences(caption), rng)))
        if self.interpolates is not None:
            fit_positions = resizing.fit_text_positions
            resizing.fit_text_positions = lambda clip, weights, _: fit_positions(clip, weights, self.interpolates)


def first_sentence(sentences: list[str], _: random.Random) -> list[str]:
    return sentences[:1]


def one_sentence(sentences: list[str], rng: random.Random) -> list[str]:
    return [rng.choice(sentences)]


def up_to_half(sentences: list[str], rng: random.Random) -> list[str]:
    return rng.sample(sentences, rng.randint(1, len(sentences) // 2))


PLAIN = "Plain fine-tune"
FINE_TUNES = {PLAIN: Variant(short_captions=0), "The recipe": Variant()}
CAUSAL_FINE_TUNES = FINE_TUNES | {"Plain, with interpolated positions": Variant(short_captions=0, interpolates=True)}
ALTERNATIVES = {
    "Copied positions": Variant(interpolates=False),
    "Copied, up to half of the sentences": Variant(interpolates=False, draw=up_to_half),
    "Copied, up to half, for a quarter of the pairs": Variant(short_captions=0.25, interpolates=False, draw=up_to_half),
    "Copied, the first sentence": Variant(interpolates=False, draw=first_sentence),
    "Copied, one random sentence": Variant(interpolates=False, draw=one_sentence),
}


def difference(hits: np.ndarray, baseline: np.ndarray) -> str:
    """Returns the difference in recall in points, with its standard error over the images."""
    gains = 100 * (hits - baseline)
    return f"{gains.mean():+.1f} ± {gains.std(ddof=1) / len(gains) ** 0.5:.1f}"


def main() -> None:
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=formatter, allow_abbrev=False)
    parser.add_argument("task", choices=["siglip", "scenes"])
    add_flickr_flag(parser)
    parser.add_argument("--source", type=Path, default=SOURCE, help="Fashion-MNIST's folder.")
    parser.add_argument("--out", type=Path, default=Path("runs/long-captions"), help="Finished runs there are reused.")
    parser.add_argument("--split", choices=["val", "test"], default="test")
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--alternatives", action="store_true", help="Also try other ways to draw short captions.")
    args, more_flags = parser.parse_known_args()
    args.out = args.out.absolute() / args.task

    task = siglip_task(args) if args.task == "siglip" else scenes_task(args)
    images = in_own_process(embed_images, task)
    results = {"Before": in_own_process(score, task.model, task.queries, images, task.precision)}
    fine_tunes = CAUSAL_FINE_TUNES if args.task == "scenes" else FINE_TUNES
    for name, variant in (fine_tunes | (ALTERNATIVES if args.alternatives else {})).items():
        changes = {} if variant.short_captions is None else {"data.short_captions": variant.short_captions}
        hits_by_seed = []
        for seed in range(args.seeds):
            run_flags = {"config": ROOT / "recipes/long-captions.yaml", "model.name": task.model, "seed": seed}
            out = args.out / f"{''.join(filter(str.isalnum, name.title()))}-seed{seed}"
            model = train(out, task.training, flags(run_flags | task.flags | changes) + more_flags, variant.patch)
            hits = in_own_process(score, str(model), task.queries, images, task.precision)
            print(f"{name}, seed {seed}: long {hits['long'].mean():.1%}, short {hits['short'].mean():.1%}", flush=True)
            hits_by_seed.append(hits)
        results[name] = {length: np.mean([hits[length] for hits in hits_by_seed], axis=0) for length in task.queries}

    rows = [
        [
            name,
            f"{100 * hits['long'].mean():.1f}",
            "" if name in ("Before", PLAIN) else difference(hits["long"], results[PLAIN]["long"]),
            f"{100 * hits['short'].mean():.1f}",
            "" if name == "Before" else difference(hits["short"], results["Before"]["short"]),
        ]
        for name, hits in results.items()
    ]
    header = ["", "Long", "Against the plain fine-tune", "Short", "Against before"]
    print(f"{measured_on()}, on {len(images):,} {args.split} images.\n\n{table(header, rows)}")


if __name__ == "__main__":
    main()
