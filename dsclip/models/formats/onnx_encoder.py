"""Embeds images and captions with the ONNX files in its folder, as the model was trained.

dsclip copies this file into each ONNX export. It needs neither torch nor dsclip:
pip install onnxruntime 'tokenizers<1' pillow ftfy
"""

import html
import io
import json
import math
import os
import warnings
from collections.abc import Callable, Iterable
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

_TRANSPOSE_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
"""The operation that makes an image upright, by its EXIF orientation."""

_EXIF_ORIENTATION = 0x0112
_MAX_ASPECT_RATIO = 50
"""A thinner image is cropped before it is resized, since enlarging all of it could take gigabytes."""
_MAX_WEIGHT_BITS = 22
"""The most fractional bits that torch gives a filter's weights."""


class Encoder:
    """Embeds images and captions in fp32, with a row of unit length for each input.

    `options` are passed to onnxruntime's sessions.
    """

    def __init__(self, folder: str | os.PathLike = Path(__file__).parent, **options: Any) -> None:
        import onnxruntime
        from tokenizers import Tokenizer

        self.settings = json.loads(Path(folder, "preprocess.json").read_bytes())
        self._tokenizer = Tokenizer.from_file(str(Path(folder, "tokenizer.json")))
        self._image_session = onnxruntime.InferenceSession(Path(folder, "image.onnx"), **options)
        self._text_session = onnxruntime.InferenceSession(Path(folder, "text.onnx"), **options)

    def encode_images(self, images: Iterable[str | os.PathLike | Image.Image], batch_size: int = 32) -> np.ndarray:
        """Returns the embeddings of images, each of which is a path or a Pillow image."""

        def stack_pixels(batch: list) -> np.ndarray:
            return np.stack([self.pixels(image) for image in batch])

        return self._run(self._image_session, stack_pixels, images, batch_size)

    def encode_texts(self, texts: Iterable[str], batch_size: int = 256) -> np.ndarray:
        """Returns the embeddings of captions. One that is longer than the model's context is cut, with a warning."""
        return self._run(self._text_session, self.tokens, texts, batch_size)

    def _run(self, session: Any, prepare: Callable[[list], np.ndarray], inputs: Any, batch_size: int) -> np.ndarray:
        """Runs a session over one input or many, in batches. `prepare` turns a batch into the session's input array."""
        remaining = iter([inputs] if isinstance(inputs, str | os.PathLike | Image.Image) else inputs)
        outputs = [np.empty((0, self.settings["embedding_width"]), np.float32)]
        while batch := list(islice(remaining, batch_size)):
            input_name = session.get_inputs()[0].name
            outputs += session.run(None, {input_name: prepare(batch)})  # None asks for all outputs, and there is one
        return np.concatenate(outputs)

    def tokens(self, texts: list[str]) -> np.ndarray:
        """Returns the captions' tokens, as text.onnx takes them, and warns if any caption is cut."""
        if self.settings["text"]["repairs_text"]:
            import ftfy

            texts = [html.unescape(html.unescape(ftfy.fix_text(text))) for text in texts]
        encodings = self._tokenizer.encode_batch(texts)
        if cut_count := sum(bool(encoding.overflowing) for encoding in encodings):
            warnings.warn(
                f"Cut the ends off {cut_count:,} of {len(texts):,} texts, since the context is "
                f"{self.settings['text']['context_length']:,} tokens. "
                "dsclip's recipes/long-captions.yaml fine-tunes a model to read more.",
                stacklevel=2,
            )
        return np.array([encoding.ids for encoding in encodings], np.int64)

    def pixels(self, image: str | os.PathLike | Image.Image) -> np.ndarray:
        """Returns an image as image.onnx takes it: upright, in 8 bits, on white if transparent, and resized."""
        opened = image if isinstance(image, Image.Image) else Image.open(image)
        low_bytes, upright = _low_bytes(opened), _upright(opened)
        deep_values = None  # the pixels' values, if they have more than 8 bits
        if low_bytes:
            sixteen_bit = 256 * np.asarray(upright, np.int32) + np.asarray(_upright(low_bytes))
            deep_values = sixteen_bit[..., :3]  # without any alpha
        elif upright.mode.startswith(("I", "F")):  # one channel of integers or floats
            deep_values = np.nan_to_num(np.asarray(upright), posinf=0, neginf=0)
        if deep_values is not None:
            pixel_range = self.settings.get("pixel_range") or _guess_pixel_range(deep_values)
            eight_bit = Image.fromarray(_to_eight_bits(deep_values, **pixel_range))
            if upright.mode == "RGBA":
                eight_bit.putalpha(upright.getchannel("A"))
            upright = eight_bit
        if upright.has_transparency_data:
            upright = Image.alpha_composite(Image.new("RGBA", upright.size, "white"), upright.convert("RGBA"))
        return np.asarray(_resize_to_fit(upright.convert("RGB"), **self.settings["image"]))


def _upright(image: Image.Image) -> Image.Image:
    """Returns the image, rotated and flipped as its EXIF orientation says."""
    image.load()  # loading a TIFF applies its orientation already
    try:
        transpose = _TRANSPOSE_BY_ORIENTATION.get(image.getexif().get(_EXIF_ORIENTATION))  # type: ignore[arg-type]
    except Exception:  # a damaged EXIF block raises many kinds of error, while the pixels are fine
        transpose = None
    return image if transpose is None else image.transpose(transpose)


def _low_bytes(image: Any) -> Image.Image | None:
    """Returns the low byte of each value of a 16-bit RGB file as an image, or None for any other image.

    Pillow keeps only the high bytes. Decoding the file again with the opposite byte order gives the low ones.
    """
    if image.format not in ("PNG", "TIFF") or not image.mode.startswith("RGB") or ";16" not in str(image.tile):
        return None
    image.fp.seek(0)
    reopened: Any = Image.open(io.BytesIO(image.fp.read()))
    for index, tile in enumerate(reopened.tile):
        raw_mode, *other_args = [tile.args] if isinstance(tile.args, str) else tile.args
        # A raw mode such as "RGB;16B" ends in its byte order, where B is big-endian and L little-endian.
        swapped_mode = raw_mode[:-1] + ("L" if raw_mode.endswith("B") else "B")
        reopened.tile[index] = tile._replace(args=(swapped_mode, *other_args) if other_args else swapped_mode)
    return reopened


def _guess_pixel_range(values: np.ndarray) -> dict[str, Any]:
    """Returns black and white for an image deeper than 8 bits, where the model has no pixel range of its own.

    White is the largest number in the smallest depth of 8, 10, 12 and so on bits that holds the values. For floats
    whose maximum is near 1, it is 1. Black is 0, or minus a power of two if some values are clearly negative.
    """
    lowest, highest = float(values.min()), float(values.max())
    needed_bits = math.log2(max(highest, 255) + 1)
    bits = 2 * math.ceil(needed_bits / 2)  # rounded up to an even number
    is_unit_scale = values.dtype.kind == "f" and highest < 1.5
    white = 1 if is_unit_scale else 2**bits - 1
    is_signed = lowest < -white / 20
    black = -(2 ** math.ceil(math.log2(-lowest))) if is_signed else 0
    return {"black": black, "white": white, "is_window": True}


def _to_eight_bits(values: np.ndarray, black: float, white: float, is_window: bool) -> np.ndarray:
    """Scales the values from `black`..`white` to 0..255.

    `is_window` says that the range is meant to clip, as a CT window does. Otherwise, values that do not fit raise
    ValueError: the image is then of another depth, and would come out white or black.
    """
    is_far_outside = abs(values - (black + white) / 2) > 0.6 * (white - black)  # by over a tenth of the range
    is_clipped = is_far_outside.mean() > 0.05
    is_too_dark = values.dtype.kind == "f" and 0 < values.max() < 1.5 and white >= 255
    if (is_clipped or is_too_dark) and not is_window:
        raise ValueError(f"The image's values do not fit the model's range, {black:g} to {white:g}. Scale it first.")
    scaled = (values.astype(np.float32) - black) * (255 / (white - black))
    return scaled.round().clip(0, 255).astype(np.uint8)


def _resize_to_fit(
    image: Image.Image, height: int, width: int, resize_mode: str, interpolation: str, fill: int, library: str
) -> Image.Image:
    """Resizes the image, and crops or pads it to `height` x `width`, pixel for pixel as `library` does.

    `resize_mode` is "squash" to stretch it, "shortest" to crop its longer side, or "longest" to pad its shorter side
    with the grey level `fill`.
    """
    resample = Image.Resampling[interpolation.upper()]
    ratios = (image.width / width, image.height / height)
    if resize_mode == "squash":
        new_width, new_height = width, height
    elif resize_mode == "shortest" and max(image.size) > _MAX_ASPECT_RATIO * min(image.size):
        return ImageOps.fit(image, (width, height), resample)
    elif resize_mode == "shortest" and width == height:
        new_width, new_height = (int(width * length / min(image.size)) for length in image.size)
    else:
        ratio = max(ratios) if resize_mode == "longest" else min(ratios)
        new_width, new_height = (max(1, round(length / ratio)) for length in image.size)

    if library == "transformers":
        columns_first = np.asarray(image).swapaxes(0, 1)
        at_new_width = _resize_like_torch(columns_first, new_width, interpolation).swapaxes(0, 1)
        resized = Image.fromarray(_resize_like_torch(at_new_width, new_height, interpolation))
    else:
        resized = image.resize((new_width, new_height), resample)

    def centring_offset(margin: int) -> int:
        """Returns half the margin. A negative one is a crop, which open_clip rounds and transformers truncates."""
        return round(margin / 2) if margin < 0 and library != "transformers" else int(margin / 2)

    left, top = centring_offset(width - new_width), centring_offset(height - new_height)
    canvas = Image.new("RGB", (width, height), (fill,) * 3)
    canvas.paste(resized, (left, top))
    return canvas


def _resize_like_torch(pixels: np.ndarray, new_length: int, interpolation: str) -> np.ndarray:
    """Resizes the first axis of uint8 pixels to `new_length`, exactly as torch's antialiased resizing does.

    torch uses Pillow's filters with 16-bit fixed-point weights, so some of its pixels round differently from Pillow's.
    """
    if new_length == len(pixels):
        return pixels
    scale = len(pixels) / new_length
    filter_scale = max(scale, 1)  # shrinking widens the filter, which is the antialiasing
    radius = filter_scale * (2 if interpolation == "bicubic" else 1)
    centres = scale * (np.arange(new_length)[:, None] + 0.5)
    taps = np.floor(centres - radius).astype(int) + np.arange(int(2 * radius) + 2)  # each output row's input rows
    x = np.abs(taps + 0.5 - centres) / filter_scale  # each input row's distance from the output row's centre
    if interpolation == "bicubic":  # Keys' cubic kernel, with a = -0.5
        weights = np.where(x < 1, (1.5 * x - 2.5) * x * x + 1, ((-0.5 * x + 2.5) * x - 4) * x + 2) * (x < 2)
    else:
        weights = (1 - x).clip(0)
    weights *= (taps >= 0) & (taps < len(pixels))  # rows beyond the image's edges count for nothing
    weights /= weights.sum(1, keepdims=True)

    bits = 0  # as many fractional bits as let the largest weight fit into an int16
    while bits < _MAX_WEIGHT_BITS and weights.max() * 2 ** (bits + 1) + 0.5 < 2**15:
        bits += 1
    integer_weights = np.trunc(weights * 2**bits + np.copysign(0.5, weights)).astype(np.int32)  # halves away from 0
    pixels = np.ascontiguousarray(pixels)
    sums = np.full((new_length, *pixels.shape[1:]), 2 ** (bits - 1), np.int32)  # a half, so that the shift rounds
    for tap, weight in zip(taps.T, integer_weights.T, strict=True):
        sums += pixels.take(tap, axis=0, mode="clip") * weight[:, None, None]
    return (sums >> bits).clip(0, 255).astype(np.uint8)
