"""The shards that the benchmarks read: real photographs under real web captions, or else made-up ones like them.

No two captions are equal, since a step would encode those once.
"""

import io
import itertools
import json
import math
import random
from collections.abc import Iterator
from pathlib import Path

from PIL import Image

# The mean and the deviation of the logarithm of a caption's tokens, in a sample of 25,647 from the web. With the start
# and the end token, their mean length is 13.7.
LOG_LENGTH = (2.31, 0.52)
WORDS = ("a", "the", "of", "in", "on", "with", "and", "red", "old", "new", "dog", "tree", "house", "river", "photo")


def _images(data: Path | None) -> list[bytes]:
    from dsclip.config import DataConfig
    from dsclip.data.find.dataset import Dataset
    from dsclip.data.find.resolver import open_dataset
    from dsclip.data.read.synthetic import Synthetic

    dataset = open_dataset(str(data / "flickr8k/train"), DataConfig(workers=0)) if data else Dataset([Synthetic()])
    return [dataset.read(number).image for number in range(min(500, len(dataset)))]


def captions(data: Path | None) -> Iterator[str]:
    """The real captions and then, without end, random words of a token each in captions of the same lengths."""
    rng, seen = random.Random(0), set()
    texts = [path.read_text(encoding="utf-8") for path in sorted(data.glob("captions/*.txt"))] if data else []
    real = [line for text in texts for line in text.split("\n") if line.strip()]
    lengths = (max(3, round(rng.lognormvariate(*LOG_LENGTH))) for _ in itertools.count())
    made_up = (" ".join(rng.choices(WORDS, k=length)) for length in lengths)
    for caption in itertools.chain(rng.sample(real, len(real)), made_up):
        if (as_tokenized := "".join(caption.lower().split())) not in seen:
            seen.add(as_tokenized)
            yield caption


def _stored(images: list[bytes], size: tuple[int, int]) -> bytes:
    """A JPEG of this size. Small photographs are laid side by side, so that it has a real one's detail."""
    canvas, opened = Image.new("RGB", size), [Image.open(io.BytesIO(image)) for image in images]
    side = 2 * min(opened[0].size)
    places = itertools.product(range(0, size[0], side), range(0, size[1], side))
    for place, image in zip(places, itertools.cycle(opened), strict=False):
        canvas.paste(image.resize((side, side), Image.Resampling.BICUBIC), place)
    encoded = io.BytesIO()
    canvas.save(encoded, "JPEG", quality=90)
    return encoded.getvalue()


def jpegs(data: Path | None, size: tuple[int, int], count: int) -> list[bytes]:
    """So many different images of this size."""
    images, rng = _images(data), random.Random(0)
    tiles = min(50, math.ceil(size[0] / 192) * math.ceil(size[1] / 192))
    return [_stored(rng.sample(images, tiles), size) for _ in range(count)]


def write_shards(
    folder: Path, data: Path | None, shards: int, samples: int, size: tuple[int, int] = (256, 256), long: bool = False
) -> str:
    """Returns the shards' pattern. With `long`, every caption fills CLIP's context."""
    from webdataset import TarWriter

    texts, stored = captions(data), itertools.cycle(jpegs(data, size, max(4, 2**25 // (size[0] * size[1]))))
    folder.mkdir(parents=True)
    for shard in range(shards):
        with TarWriter(str(folder / f"{shard:05d}.tar"), encoder=False) as writer:
            for number in range(samples):
                caption = next(texts) + " a" * 77 * long
                writer.write({"__key__": f"{shard}-{number}", "jpg": next(stored), "txt": caption.encode()})
    (folder / "sizes.json").write_text(json.dumps({f"{shard:05d}.tar": samples for shard in range(shards)}))
    return f"{folder}/{{00000..{shards - 1:05d}}}.tar"
