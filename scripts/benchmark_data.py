"""The shards that the benchmarks read: real photographs under real web captions, or else drawn pictures."""

import io
import itertools
import json
import random
from pathlib import Path

from PIL import Image


def _sources(data: Path | None) -> tuple[list[bytes], list[str]]:
    from dsclip.config import DataConfig
    from dsclip.data.drawn import Drawn
    from dsclip.data.sources import Dataset, open_dataset

    dataset = open_dataset(str(data / "flickr8k/train"), DataConfig(workers=0)) if data else Dataset([Drawn()])
    samples = [dataset.read(number) for number in range(min(500, len(dataset)))]
    captions = [sample.captions[0] for sample in samples]
    if data:
        texts = (path.read_text(encoding="utf-8") for path in sorted(data.glob("captions/*.txt")))
        captions = [line for text in texts for line in text.split("\n") if line.strip()]
    return [sample.picture for sample in samples], random.Random(0).sample(captions, len(captions))


def _stored(pictures: list[bytes], size: tuple[int, int]) -> bytes:
    """A JPEG of this size. Small photographs are laid side by side, so that it has a real one's detail."""
    canvas, opened = Image.new("RGB", size), [Image.open(io.BytesIO(picture)) for picture in pictures]
    side = 2 * min(opened[0].size)
    places = itertools.product(range(0, size[0], side), range(0, size[1], side))
    for place, picture in zip(places, itertools.cycle(opened), strict=False):
        canvas.paste(picture.resize((side, side), Image.Resampling.BICUBIC), place)
    encoded = io.BytesIO()
    canvas.save(encoded, "JPEG", quality=90)
    return encoded.getvalue()


def write_shards(
    folder: Path, data: Path | None, shards: int, samples: int, size: tuple[int, int] = (256, 256), long: bool = False
) -> str:
    """Returns the shards' pattern. With `long`, every caption fills CLIP's context."""
    from webdataset import TarWriter

    pictures, captions = _sources(data)
    distinct = min(len(pictures), max(4, 2**25 // (size[0] * size[1])))
    stored = itertools.cycle([_stored(pictures[first : first + 50], size) for first in range(distinct)])
    texts = itertools.cycle(captions)
    folder.mkdir(parents=True)
    for shard in range(shards):
        with TarWriter(str(folder / f"{shard:05d}.tar"), encoder=False) as writer:
            for number in range(samples):
                caption = next(texts) + " a" * 77 * long
                writer.write({"__key__": f"{shard}-{number}", "jpg": next(stored), "txt": caption.encode()})
    (folder / "sizes.json").write_text(json.dumps({f"{shard:05d}.tar": samples for shard in range(shards)}))
    return f"{folder}/{{00000..{shards - 1:05d}}}.tar"
