"""From an image's bytes to the model's input, in uint8 throughout."""

import io
import math
import random
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from dsclip.data.sample import BadSample
from dsclip.errors import first_line

# A 200-megapixel phone's JPEG passes. Other formats cannot be decoded at a reduced size.
MAX_JPEG_PIXELS = 210_000_000
MAX_PIXELS = 100_000_000
# Not EPS and its like, which Pillow hands to another program to run.
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "AVIF", "PPM")
CROP_AREA, CROP_RATIO = (0.9, 1.0), (3 / 4, 4 / 3)  # open_clip's

Image.MAX_IMAGE_PIXELS = MAX_JPEG_PIXELS


@contextmanager
def _decoding() -> Iterator[None]:
    try:
        yield
    except (BadSample, MemoryError):
        raise
    except Image.UnidentifiedImageError:
        raise BadSample(f"the image is not one of {', '.join(FORMATS)}") from None
    except Exception as error:  # Pillow's decoders raise errors of many kinds
        raise BadSample(f"the image does not decode: {first_line(error)}") from None


def open_image(data: bytes) -> Image.Image:
    """Reads only the header."""
    with _decoding():
        Image.init()
        image = Image.open(io.BytesIO(data), formats=[name for name in FORMATS if name in Image.OPEN])
    limit = MAX_JPEG_PIXELS if image.format in ("JPEG", "MPO") else MAX_PIXELS
    if image.width * image.height > limit:
        raise BadSample(f"the image has {image.width} x {image.height} pixels, above the limit of {limit:,}")
    return image


def decode(image: Image.Image, shortest_side: int | None = None) -> Image.Image:
    """Upright and in RGB. Given a `shortest_side`, a JPEG may be decoded smaller, down to that."""
    with _decoding():
        if shortest_side:
            image.draft(None, (shortest_side, shortest_side))
        image.load()
        ImageOps.exif_transpose(image, in_place=True)
        if image.mode.startswith(("I", "F")):  # Pillow's own conversion clips these to white
            values = np.nan_to_num(np.asarray(image, dtype=np.float32))
            white = 65535 if image.mode != "F" else 1 if values.max() <= 1 else max(255, values.max())
            image = Image.fromarray((values * (255 / white)).round().clip(0, 255).astype(np.uint8))
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image if image.mode == "RGB" else image.convert("RGB")


@dataclass(frozen=True)
class Transform:
    """open_clip's transforms, up to but without normalisation."""

    height: int
    width: int
    resample: Image.Resampling = Image.Resampling.BICUBIC
    resize_mode: str = "shortest"
    fill: int = 0

    @classmethod
    def of(cls, preprocess: dict[str, Any]) -> "Transform":
        height, width = np.broadcast_to(preprocess["size"], 2).tolist()
        bilinear = preprocess["interpolation"] == "bilinear"
        resample = Image.Resampling.BILINEAR if bilinear else Image.Resampling.BICUBIC
        return cls(height, width, resample, preprocess["resize_mode"], preprocess["fill_color"])

    def __call__(self, data: bytes, rng: random.Random | None = None) -> np.ndarray:
        """With `rng`, a random crop. Without, the evaluation transform, to the bit."""
        if rng is None:
            return np.asarray(self._fit(decode(open_image(data))))
        # No crop's side is less than this share of the image's shorter side.
        least = math.sqrt(CROP_AREA[0] * CROP_RATIO[0])
        image = decode(open_image(data), math.ceil(max(self.height, self.width) / least))
        box = _random_box(*image.size, rng)
        return np.asarray(image.resize((self.width, self.height), self.resample, box))

    def _fit(self, image: Image.Image) -> Image.Image:
        target = (self.width, self.height)
        if self.resize_mode == "squash":
            return image.resize(target, self.resample)
        if self.resize_mode == "shortest" and max(image.size) > 50 * min(image.size):
            return ImageOps.fit(image, target, self.resample)  # enlarging all of a thin strip takes gigabytes
        ratios = (image.width / self.width, image.height / self.height)
        if self.resize_mode == "shortest" and self.width == self.height:
            width, height = (int(self.width * side / min(image.size)) for side in image.size)
        else:
            ratio = max(ratios) if self.resize_mode == "longest" else min(ratios)
            width, height = (max(1, round(side / ratio)) for side in image.size)
        canvas = Image.new("RGB", target, (self.fill,) * 3)
        left, top = (
            spare // 2 if spare > 0 else round(spare / 2) for spare in (self.width - width, self.height - height)
        )
        canvas.paste(image.resize((width, height), self.resample), (left, top))
        return canvas


def _random_box(width: int, height: int, rng: random.Random) -> tuple[int, int, int, int]:
    for _ in range(10):
        area = width * height * rng.uniform(*CROP_AREA)
        ratio = math.exp(rng.uniform(*map(math.log, CROP_RATIO)))
        across, down = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
        if 0 < across <= width and 0 < down <= height:
            left, top = (int(rng.random() * (width - across + 1)), int(rng.random() * (height - down + 1)))
            return left, top, left + across, top + down
    across, down = min(width, round(height * CROP_RATIO[1])), min(height, round(width / CROP_RATIO[0]))
    left, top = (width - across) // 2, (height - down) // 2
    return left, top, left + across, top + down
