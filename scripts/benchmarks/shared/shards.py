"""Writes the shards that the speed and memory benchmarks read: photographs with web captions, or synthetic pairs.

No two captions are equal, since a step would encode equal ones only once.
"""

import argparse
import io
import itertools
import json
import math
import os
import random
from collections.abc import Iterator
from pathlib import Path

from PIL import Image

# The mean and the deviation of the logarithm of a caption's tokens, in a sample of 25,647 from the web. With the start
# and the end token, their mean length is 13.7.
LOG_LENGTH = (2.31, 0.52)
DISTINCT_PIXELS = 2**25
"""Shards repeat their images after about this many pixels, which keeps them quick to write."""
WORDS = ("a", "the", "of", "in", "on", "with", "and", "red", "old", "new", "dog", "tree", "house", "river", "photo")


def add_optional_data_flag(parser: argparse.ArgumentParser) -> None:
    """Adds --data to a script that can also run on synthetic pairs."""
    meaning = "A folder with flickr8k/ and captions/. Default: $DSCLIP_DATA, or else synthetic pairs."
    parser.add_argument("--data", type=Path, default=os.environ.get("DSCLIP_DATA"), help=meaning)


class OnePixelPairs:
    """A data set of distinct pairs whose images are a single pixel, and so cost nothing to read."""

    def __init__(self, count: int) -> None:
        self._count = count

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, number: int) -> tuple[bytes, str]:
        return b"P6 1 1 255 " + number.to_bytes(3), f"the picture with the number {number}"


def _source_images(data: Path | None) -> list[bytes]:
    """Returns up to 500 encoded images: Flickr8k's if `data` is given, and otherwise synthetic ones."""
    from dsclip.config import DataConfig
    from dsclip.data.find.dataset import Dataset
    from dsclip.data.find.resolver import open_dataset
    from dsclip.data.read.synthetic import Synthetic

    dataset = open_dataset(str(data / "flickr8k/train"), DataConfig(workers=0)) if data else Dataset([Synthetic()])
    return [dataset.read(number).image for number in range(min(500, len(dataset)))]


def captions(data: Path | None) -> Iterator[str]:
    """Yields distinct captions without end: first those in `data`, then random words with web captions' lengths."""
    rng, seen = random.Random(0), set()
    texts = [path.read_text(encoding="utf-8") for path in sorted(data.glob("captions/*.txt"))] if data else []
    real = [line for text in texts for line in text.split("\n") if line.strip()]
    lengths = (max(3, round(rng.lognormvariate(*LOG_LENGTH))) for _ in itertools.count())
    made_up = (" ".join(rng.choices(WORDS, k=length)) for length in lengths)
    for caption in itertools.chain(rng.sample(real, len(real)), made_up):
        if (as_tokenized := "".join(caption.lower().split())) not in seen:
            seen.add(as_tokenized)
            yield caption


def _collage(images: list[bytes], size: tuple[int, int]) -> bytes:
    """Returns a JPEG of this size that is tiled with the small images, so that it has a real photograph's detail."""
    canvas, opened = Image.new("RGB", size), [Image.open(io.BytesIO(image)) for image in images]
    side = 2 * min(opened[0].size)
    places = itertools.product(range(0, size[0], side), range(0, size[1], side))
    for place, image in zip(places, itertools.cycle(opened), strict=False):
        canvas.paste(image.resize((side, side), Image.Resampling.BICUBIC), place)
    encoded = io.BytesIO()
    canvas.save(encoded, "JPEG", quality=90)
    return encoded.getvalue()


def jpegs(data: Path | None, size: tuple[int, int], count: int) -> list[bytes]:
    """Returns `count` different JPEGs of this size."""
    images, rng = _source_images(data), random.Random(0)
    tiles = min(50, math.ceil(size[0] / 192) * math.ceil(size[1] / 192))
    return [_collage(rng.sample(images, tiles), size) for _ in range(count)]


def write_shards(
    folder: Path, data: Path | None, shards: int, samples: int, size: tuple[int, int] = (256, 256), long: bool = False
) -> str:
    """Writes shards of `samples` pairs each, and returns their pattern. With `long`, captions fill CLIP's context."""
    from webdataset import TarWriter

    distinct_images = max(4, DISTINCT_PIXELS // (size[0] * size[1]))
    texts, images = captions(data), itertools.cycle(jpegs(data, size, distinct_images))
    filler = " a" * 77 if long else ""
    folder.mkdir(parents=True)
    for shard in range(shards):
        with TarWriter(str(folder / f"{shard:05d}.tar"), encoder=False) as writer:
            for number in range(samples):
                caption = next(texts) + filler
                writer.write({"__key__": f"{shard}-{number}", "jpg": next(images), "txt": caption.encode()})
    (folder / "sizes.json").write_text(json.dumps({f"{shard:05d}.tar": samples for shard in range(shards)}))
    return f"{folder}/{{00000..{shards - 1:05d}}}.tar"
