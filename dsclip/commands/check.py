import itertools
import random
import textwrap
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from dsclip.commands.options import CheckConfig
from dsclip.data.dataset import Dataset
from dsclip.data.images import Transform, decode, open_image
from dsclip.data.readers import tokenize
from dsclip.data.sample import BadSample, by_cause
from dsclip.data.sources.discovery import open_dataset
from dsclip.data.workers import Workers
from dsclip.errors import require
from dsclip.models.load import load_model
from dsclip.models.model import Model
from dsclip.storage import run_folder
from dsclip.training.data import too_many_bad
from dsclip.utils.comm import cores_per_rank
from dsclip.utils.console import counted, progress_bar, say
from dsclip.utils.seeds import derive_seed, digest

PIECE = 256
SHEET_COLUMNS, SHEET_ROWS, CELL, CAPTION_HEIGHT = 6, 4, 224, 56


@dataclass
class _Findings:
    """A row for each readable image (number, digest, shorter side), and for each caption (digest, tokens)."""

    images: np.ndarray
    captions: np.ndarray
    truncated: int
    bad: list[dict[str, str]] = field(default_factory=list)


def _inspect(dataset: Dataset, model: Model, numbers: range) -> _Findings:
    images, captions, bad = [], [], []
    for number in numbers:
        try:
            sample = dataset.read(number)
            side = min((image := open_image(sample.image)).size)
            decode(image, min(model.image_size))
        except BadSample as cause:
            bad.append(dataset.fault(number, cause))
            continue
        images.append((number, digest(sample.image), side))
        captions += sample.captions
    tokens, truncated = tokenize(model.tokenizer, captions)
    padding = model.tokenizer([""])[0, -1].item()
    lengths = tokens.shape[1] - (tokens != padding)[:, ::-1].argmax(1)
    rows = [(digest(caption.encode()), length) for caption, length in zip(captions, lengths, strict=True)]
    return _Findings(np.array(images, int).reshape(-1, 3), np.array(rows, int).reshape(-1, 2), truncated, bad)


def _contact_sheet(dataset: Dataset, numbers: list[int], model: Model, augment: bool) -> Image.Image:
    sheet = Image.new("RGB", (SHEET_COLUMNS * (CELL + 8), SHEET_ROWS * (CELL + CAPTION_HEIGHT)), "white")
    transform, canvas = Transform.of(model.preprocess), ImageDraw.Draw(sheet)
    for (row, column), number in zip(itertools.product(range(SHEET_ROWS), range(SHEET_COLUMNS)), numbers, strict=False):
        sample, left, top = dataset.read(number), 4 + column * (CELL + 8), 4 + row * (CELL + CAPTION_HEIGHT)
        seen = transform(sample.image, random.Random(derive_seed("sheet", number)) if augment else None)
        sheet.paste(Image.fromarray(seen).resize((CELL, CELL), Image.Resampling.NEAREST), (left, top))
        canvas.text((left, top + CELL + 2), textwrap.fill(sample.captions[0], 38, max_lines=3), "black", font_size=11)
    return sheet


def _spread(values: np.ndarray) -> dict[str, int]:
    found = np.percentile(values, [0, 50, 95, 100], method="nearest").tolist()
    return dict(zip(("least", "median", "p95", "most"), found, strict=True))


def run(config: CheckConfig) -> dict[str, Any]:
    dataset, model = open_dataset(config.data.train, config.data), load_model(config.model, weights=False)
    everything, out, pieces = range(len(dataset)), Path(config.out).expanduser(), []
    require(not (out / run_folder.SUMMARY).exists(), f"{out} holds a run and its own records. Choose another --out.")
    out.mkdir(parents=True, exist_ok=True)
    workers = cores_per_rank() if config.data.workers is None else config.data.workers
    with (
        Workers(lambda numbers: _inspect(dataset, model, numbers), workers) as pool,
        progress_bar(len(dataset), "checking", unit="sample") as bar,
    ):
        for piece in pool.map(everything[at : at + PIECE] for at in everything[::PIECE]):
            pieces.append(piece)
            bar.update(len(piece.images) + len(piece.bad))
    images, captions = (np.concatenate([getattr(p, kind) for p in pieces]) for kind in ("images", "captions"))
    bad = [fault for piece in pieces for fault in piece.bad]
    run_folder.write_rows(out / run_folder.BAD_SAMPLES, bad)

    passed = bool(len(images)) and not too_many_bad(len(bad), len(dataset), config.data.max_bad_share)
    result: dict[str, Any] = {"passed": passed, "samples": len(dataset), "bad_samples": len(bad)}
    say(f"{dataset.describe()}: {len(images):,} good, {len(bad):,} bad")
    for count, cause, example in by_cause(bad, 5):
        say(f"  {count:,} x {cause} ({example})")
    if bad:
        say(f"  {out / run_folder.BAD_SAMPLES} lists them.{' Training would stop on so many.' * (not passed)}")
    if not len(images):
        return result

    shown = random.Random(0).sample(range(len(images)), min(len(images), SHEET_COLUMNS * SHEET_ROWS))
    sheet = _contact_sheet(dataset, sorted(images[shown, 0].tolist()), model, config.data.augment)
    sheet.save(out / "contact_sheet.png")
    result |= {
        "captions": len(captions),
        "duplicate_pictures": len(images) - len(np.unique(images[:, 1])),
        "duplicate_captions": len(captions) - len(np.unique(captions[:, 0])),
        "caption_tokens": _spread(captions[:, 1]),
        "truncated_captions": sum(piece.truncated for piece in pieces),
        "shorter_side": _spread(images[:, 2]),
        "small_pictures": int((images[:, 2] < min(model.image_size)).sum()),
        "contact_sheet": out / "contact_sheet.png",
    }
    spread = "{least:,} to {most:,}, median {median:,}, 95% within {p95:,}".format_map
    say(
        f"duplicates  {counted(result['duplicate_pictures'], 'image')} (byte for byte), "
        f"{counted(result['duplicate_captions'], 'caption')}\n"
        f"captions    {len(captions):,}; tokens {spread(result['caption_tokens'])}; "
        f"{result['truncated_captions']:,} cut at {model.context_length}\n"
        f"images    shorter side {spread(result['shorter_side'])}; "
        f"{result['small_pictures']:,} below the model's {min(model.image_size)} px\n"
        f"What {model.name} will see: {result['contact_sheet']}"
    )
    return result
