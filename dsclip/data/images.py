"""From an image's bytes to the model's input, in uint8 throughout."""

import io
import math
import random
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image, ImageOps, JpegImagePlugin

from dsclip.data.sample import BadSample
from dsclip.errors import first_line

# A 200-megapixel phone's JPEG passes. Other formats cannot be decoded at a reduced size.
MAX_JPEG_PIXELS = 210_000_000
MAX_PIXELS = 100_000_000
# Not EPS and its like, which Pillow hands to another program to run.
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "AVIF", "PPM")
CROP_AREA, CROP_RATIO = (0.9, 1.0), (3 / 4, 4 / 3)  # open_clip's
JPEG_SIGNATURE = b"\xff\xd8\xff"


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
    """Read an image's header, and refuse an image that is too large to decode."""
    is_jpeg = data.startswith(JPEG_SIGNATURE)
    image: Image.Image
    with _decoding():
        if is_jpeg:
            # Image.open would apply Pillow's lower limit, which is the whole process's and not ours to raise.
            image = JpegImagePlugin.JpegImageFile(io.BytesIO(data))
        else:
            Image.init()
            image = Image.open(io.BytesIO(data), formats=[name for name in FORMATS if name in Image.OPEN])
    limit = MAX_JPEG_PIXELS if is_jpeg else MAX_PIXELS
    if image.width * image.height > limit:
        raise BadSample(f"the image has {image.width} x {image.height} pixels, above the limit of {limit:,}")
    return image


def _to_eight_bits(image: Image.Image) -> Image.Image:
    """Scale an integer or float image. Its file does not say which value is white, so its values must."""
    values = np.nan_to_num(np.asarray(image, dtype=np.float32), posinf=0, neginf=0)
    lowest, highest = float(values.min()), float(values.max())
    if image.mode != "F":
        white = 255 if highest <= 255 else max(65535, highest)
    elif highest < 1.5:  # resampling overshoots 1 a little
        white = 1
    else:
        white = highest if highest < 32 else max(255, highest)
    black = lowest if lowest < -white / 4 else 0
    return Image.fromarray(((values - black) * (255 / (white - black))).round().clip(0, 255).astype(np.uint8))


def decode(image: Image.Image, shortest_side: int | None = None) -> Image.Image:
    """Decode an image, upright and in RGB. Given a `shortest_side`, a JPEG may be decoded smaller, down to that."""
    with _decoding():
        if shortest_side:
            image.draft(None, (shortest_side, shortest_side))
        image.load()
        ImageOps.exif_transpose(image, in_place=True)
        if image.mode.startswith(("I", "F")):  # Pillow's own conversion clips these to white
            image = _to_eight_bits(image)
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
        """The transform that open_clip's preprocessing settings describe."""
        height, width = np.broadcast_to(preprocess["size"], 2).tolist()
        bilinear = preprocess["interpolation"] == "bilinear"
        resample = Image.Resampling.BILINEAR if bilinear else Image.Resampling.BICUBIC
        return cls(height, width, resample, preprocess["resize_mode"], preprocess["fill_color"])

    def __call__(self, data: bytes, rng: random.Random | None = None) -> np.ndarray:
        """With `rng`, a random crop. Without, the evaluation transform, to the bit."""
        if rng is None:
            return np.asarray(self._fit(decode(open_image(data))))
        image, box = self._draw_crop(data, rng)
        return np.asarray(image.resize((self.width, self.height), self.resample, box))

    def scan(self, data: bytes, rng: random.Random | None = None) -> None:
        """Fail and draw from `rng` just as a call would, without the cost of resizing."""
        if rng is None:
            decode(open_image(data))
        else:
            self._draw_crop(data, rng)

    def _draw_crop(self, data: bytes, rng: random.Random) -> tuple[Image.Image, tuple[int, int, int, int]]:
        # No crop's side is less than this fraction of the image's shorter side.
        least = math.sqrt(CROP_AREA[0] * CROP_RATIO[0])
        image = decode(open_image(data), math.ceil(max(self.height, self.width) / least))
        return image, _random_box(*image.size, rng)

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
        corner = (_centred(self.width - width), _centred(self.height - height))
        canvas.paste(image.resize((width, height), self.resample), corner)
        return canvas


def _centred(spare: int) -> int:
    """The offset that centres an image. torchvision rounds down when it pads, and to the nearest when it crops."""
    return spare // 2 if spare > 0 else round(spare / 2)


def _random_box(width: int, height: int, rng: random.Random) -> tuple[int, int, int, int]:
    """The crop of torchvision's RandomResizedCrop, drawn from `rng`."""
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
