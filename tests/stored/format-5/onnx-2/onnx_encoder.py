"""Embeds images and captions with the ONNX files in its folder, as the model was trained.

dsclip copies this file into each ONNX export. It needs neither torch nor dsclip:
pip install onnxruntime 'tokenizers<1' pillow ftfy
"""

import html
import io
import json
import math
import os
from collections.abc import Callable, Iterable
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
"""What makes an image upright, by its EXIF orientation."""


class Encoder:
    """Each method returns fp32, with a row of unit length for each input. `options` go to onnxruntime's sessions."""

    def __init__(self, folder: str | os.PathLike = Path(__file__).parent, **options: Any) -> None:
        import onnxruntime
        from tokenizers import Tokenizer

        self.settings = json.loads(Path(folder, "preprocess.json").read_bytes())
        self._tokenizer = Tokenizer.from_file(str(Path(folder, "tokenizer.json")))
        self._image, self._text = (
            onnxruntime.InferenceSession(Path(folder, name), **options) for name in ("image.onnx", "text.onnx")
        )

    def encode_images(self, images: Iterable[str | os.PathLike | Image.Image], batch_size: int = 32) -> np.ndarray:
        """Of paths or Pillow images."""
        return self._run(self._image, lambda some: np.stack(list(map(self.pixels, some))), images, batch_size)

    def encode_texts(self, texts: Iterable[str], batch_size: int = 256) -> np.ndarray:
        """A caption that is longer than the model's context is cut."""
        return self._run(self._text, self.tokens, texts, batch_size)

    def _run(self, session: Any, prepare: Callable[[list], np.ndarray], inputs: Any, batch_size: int) -> np.ndarray:
        remaining = iter([inputs] if isinstance(inputs, str | os.PathLike | Image.Image) else inputs)
        parts = [np.empty((0, self.settings["embedding_width"]), np.float32)]
        while some := list(islice(remaining, batch_size)):
            parts += session.run(None, {session.get_inputs()[0].name: prepare(some)})
        return np.concatenate(parts)

    def tokens(self, texts: list[str]) -> np.ndarray:
        """The input of text.onnx."""
        if self.settings["text"]["repairs_text"]:
            import ftfy

            texts = [html.unescape(html.unescape(ftfy.fix_text(text))) for text in texts]
        return np.array([encoding.ids for encoding in self._tokenizer.encode_batch(texts)], np.int64)

    def pixels(self, image: str | os.PathLike | Image.Image) -> np.ndarray:
        """One input of image.onnx: upright, in 8 bits, with transparent parts on white, and at the model's size."""
        opened = image if isinstance(image, Image.Image) else Image.open(image)
        low_bytes, upright = _low_bytes(opened), _upright(opened)
        values = np.nan_to_num(np.asarray(upright), posinf=0, neginf=0) if upright.mode.startswith(("I", "F")) else None
        if low_bytes:
            values = (256 * np.asarray(upright, np.int32) + np.asarray(_upright(low_bytes)))[..., :3]
        if values is not None:
            shown = Image.fromarray(_in_eight_bits(values, **self.settings.get("pixel_range") or _own_range(values)))
            if upright.mode == "RGBA":
                shown.putalpha(upright.getchannel("A"))
            upright = shown
        if upright.has_transparency_data:
            upright = Image.alpha_composite(Image.new("RGBA", upright.size, "white"), upright.convert("RGBA"))
        return np.asarray(_fitted(upright.convert("RGB"), **self.settings["image"]))


def _upright(image: Image.Image) -> Image.Image:
    image.load()  # which turns a TIFF itself
    try:
        turn = _TURNS.get(image.getexif().get(0x0112))  # type: ignore[arg-type]
    except Exception:  # a damaged EXIF block raises errors of many kinds, and the pixels are sound
        turn = None
    return image if turn is None else image.transpose(turn)


def _low_bytes(image: Any) -> Image.Image | None:
    """Of 16-bit RGB, Pillow keeps each value's high byte. Read with the other byte order, it gives the low one."""
    if image.format not in ("PNG", "TIFF") or not image.mode.startswith("RGB") or ";16" not in str(image.tile):
        return None
    image.fp.seek(0)
    file: Any = Image.open(io.BytesIO(image.fp.read()))
    for number, tile in enumerate(file.tile):
        raw_mode, *others = [tile.args] if isinstance(tile.args, str) else tile.args
        swapped = raw_mode[:-1] + ("L" if raw_mode.endswith("B") else "B")
        file.tile[number] = tile._replace(args=(swapped, *others) if others else swapped)
    return file


def _own_range(values: np.ndarray) -> dict[str, Any]:
    """For a model that was trained on no deep image: the first of 8, 10, 12 bits and so on that holds the values."""
    lowest, highest = float(values.min()), float(values.max())
    white = 4 ** math.ceil(math.log2(max(highest, 255) + 1) / 2) - 1
    if values.dtype.kind == "f" and highest < 1.5:
        white = 1
    black = -(2 ** math.ceil(math.log2(-lowest))) if lowest < -white / 20 else 0
    return {"black": black, "white": white, "is_window": True}


def _in_eight_bits(values: np.ndarray, black: float, white: float, is_window: bool) -> np.ndarray:
    """Only a window may clip much. Otherwise the image is of another depth, and would come out white or black."""
    is_clipped = (abs(values - (black + white) / 2) > 0.6 * (white - black)).mean() > 0.05
    is_too_dark = values.dtype.kind == "f" and 0 < values.max() < 1.5 and white >= 255
    if (is_clipped or is_too_dark) and not is_window:
        raise ValueError(f"The image's values do not fit the model's range, {black:g} to {white:g}. Scale it first.")
    return ((values.astype(np.float32) - black) * (255 / (white - black))).round().clip(0, 255).astype(np.uint8)


def _fitted(
    image: Image.Image, height: int, width: int, resize_mode: str, interpolation: str, fill: int, library: str
) -> Image.Image:
    resample = Image.Resampling[interpolation.upper()]
    ratios = (image.width / width, image.height / height)
    if resize_mode == "squash":
        across, down = width, height
    elif resize_mode == "shortest" and max(image.size) > 50 * min(image.size):
        return ImageOps.fit(image, (width, height), resample)  # enlarging all of a thin strip takes gigabytes
    elif resize_mode == "shortest" and width == height:
        across, down = (int(width * side / min(image.size)) for side in image.size)
    else:
        ratio = max(ratios) if resize_mode == "longest" else min(ratios)
        across, down = (max(1, round(side / ratio)) for side in image.size)

    if library == "transformers":
        turned = _resized_as_in_torch(np.asarray(image).swapaxes(0, 1), across, interpolation)
        resized = Image.fromarray(_resized_as_in_torch(turned.swapaxes(0, 1), down, interpolation))
    else:
        resized = image.resize((across, down), resample)
    left, top = (
        round(spare / 2) if spare < 0 and library != "transformers" else int(spare / 2)
        for spare in (width - across, height - down)
    )
    canvas = Image.new("RGB", (width, height), (fill,) * 3)
    canvas.paste(resized, (left, top))
    return canvas


def _resized_as_in_torch(pixels: np.ndarray, rows: int, interpolation: str) -> np.ndarray:
    """Along the first axis. torch uses Pillow's filters with 16-bit weights, so some of its pixels round otherwise."""
    if rows == len(pixels):
        return pixels
    scale = len(pixels) / rows
    stretch = max(scale, 1)
    reach = stretch * (2 if interpolation == "bicubic" else 1)
    centres = scale * (np.arange(rows)[:, None] + 0.5)
    taps = np.floor(centres - reach).astype(int) + np.arange(int(2 * reach) + 2)
    x = np.abs(taps + 0.5 - centres) / stretch
    if interpolation == "bicubic":
        weights = np.where(x < 1, (1.5 * x - 2.5) * x * x + 1, ((-0.5 * x + 2.5) * x - 4) * x + 2) * (x < 2)
    else:
        weights = (1 - x).clip(0)
    weights *= (taps >= 0) & (taps < len(pixels))
    weights /= weights.sum(1, keepdims=True)

    bits = next((bits for bits in range(22) if weights.max() * 2 ** (bits + 1) + 0.5 >= 2**15), 22)
    whole = np.trunc(weights * 2**bits + np.copysign(0.5, weights)).astype(np.int32)
    pixels = np.ascontiguousarray(pixels)
    sums = np.full((rows, *pixels.shape[1:]), 2 ** (bits - 1), np.int32)
    for tap, weight in zip(taps.T, whole.T, strict=True):
        sums += pixels.take(tap, axis=0, mode="clip") * weight[:, None, None]
    return (sums >> bits).clip(0, 255).astype(np.uint8)
