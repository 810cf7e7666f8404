"""Turns an image's bytes into the model's input: decodes, crops, resizes and augments it, all in uint8."""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageEnhance, ImageOps

from dsclip.config import DataConfig, ModelConfig
from dsclip.data.images import decode, open_image
from dsclip.data.pixel_range import PixelRange
from dsclip.errors import require
from dsclip.utils.seeds import seeded_host_generators

CROP_SCALE, CROP_RATIO = 0.9, (3 / 4, 4 / 3)  # open_clip's
CROP_ATTEMPTS = 10  # torchvision's
THIN_STRIP_RATIO = 50
SEED_BITS = 62
Box = tuple[int, int, int, int]
"""Left, top, right and bottom."""
Augmentation = Callable[[Image.Image], Image.Image]


@dataclass(frozen=True)
class _RandomChoices:
    """The random choices that augment one image."""

    box: Box | None
    """The crop, or None to resize the image as evaluation does."""
    is_flipped: bool
    enhancements: list[tuple[Any, float]]
    """Pillow's enhancers, each with its factor."""
    user_seed: int | None = None
    """The seed of a user's augmentation. That may resize the image, so the other choices are drawn after it has run."""


@dataclass(frozen=True)
class Transform:
    """Reproduces open_clip's or transformers' image preprocessing, except for the normalisation."""

    height: int
    width: int
    resample: Image.Resampling = Image.Resampling.BICUBIC
    resize_mode: str = "shortest"
    fill: int = 0
    """The grey value of any padding."""
    library: str = "open_clip"
    """The library whose resizing is reproduced: open_clip or transformers."""
    crop_scale: float = CROP_SCALE
    """A random crop's least share of the image's area. With 1, no random crop is taken."""
    flip: bool = False
    color_jitter: float = 0.0
    pixel_range: PixelRange | None = None
    """Scales images with more than 8 bits per channel. Without it, each such image is scaled by its own values."""
    augment: Augmentation | None = None
    """The user's augmentation, which is applied before the crop."""

    @classmethod
    def of(cls, preprocess: dict[str, Any]) -> "Transform":
        """Returns the transform that a model's preprocessing settings describe."""
        height, width = np.broadcast_to(preprocess["size"], 2).tolist()
        is_bilinear = preprocess["interpolation"] == "bilinear"
        return cls(
            height,
            width,
            resample=Image.Resampling.BILINEAR if is_bilinear else Image.Resampling.BICUBIC,
            resize_mode=preprocess["resize_mode"],
            fill=preprocess["fill_color"],
            library=preprocess.get("library", "open_clip"),
            pixel_range=PixelRange.from_settings(preprocess),
        )

    def resize_settings(self) -> dict[str, Any]:
        """Returns the settings that bring an image to the model's size. They are part of a tower's fingerprint."""
        settings = {name: getattr(self, name) for name in ("height", "width", "resize_mode", "fill", "library")}
        return settings | {"interpolation": self.resample.name.lower()}

    def with_augmentation(self, data: DataConfig, model: ModelConfig) -> "Transform":
        """Returns a copy of the transform with the crop, flip and colour jitter that the flags ask for."""
        crop_scale = data.crop_scale or (1 if model.fit in ("squash", "pad") else CROP_SCALE)
        return replace(self, crop_scale=crop_scale, flip=data.flip, color_jitter=data.color_jitter)

    def __call__(self, data: bytes, rng: random.Random | None = None) -> np.ndarray:
        """Returns an image file's pixels: augmented if `rng` is given, else exactly as the library evaluates them."""
        image, choices = self.decode(data, rng)
        return self.apply(image, choices)

    def decode(self, data: bytes, rng: random.Random | None = None) -> tuple[Image.Image, _RandomChoices]:
        """Decodes an image file and draws its random choices, for `apply`. Raises `BadSample` if it does not decode.

        All failures and all draws from `rng` happen here, so a caller that needs no pixels can skip `apply`.
        An augmentation that is switched off draws nothing. The caption is drawn from the same `rng` afterwards, so an
        extra draw would change the captions of a resumed run.
        """
        no_choices = _RandomChoices(box=None, is_flipped=False, enhancements=[])
        if rng is None:
            return decode(open_image(data), pixel_range=self.pixel_range), no_choices
        if self.augment:  # the user's augmentation sees the image at full size
            image = decode(open_image(data), pixel_range=self.pixel_range)
            return image, replace(no_choices, user_seed=rng.getrandbits(SEED_BITS))
        # No crop's side is less than this fraction of the image's shorter side.
        least_crop_fraction = math.sqrt(self.crop_scale * CROP_RATIO[0])
        shortest_side = math.ceil(max(self.height, self.width) / least_crop_fraction)
        image = decode(open_image(data), shortest_side, self.pixel_range)
        return image, self._draw_choices(image.size, rng)

    def apply(self, image: Image.Image, choices: _RandomChoices) -> np.ndarray:
        """Crops or resizes, flips and jitters a decoded image. Returns its pixels as height x width x RGB."""
        if choices.user_seed is not None:
            return self.apply_with_user_augmentation(image, random.Random(choices.user_seed))
        pixels = self._cropped(image, choices.box) if choices.box else self.fit(image)
        if choices.is_flipped:
            pixels = pixels[:, ::-1]  # left to right
        if not choices.enhancements:
            return pixels
        image = Image.fromarray(pixels)
        for enhancer, factor in choices.enhancements:
            image = enhancer(image).enhance(factor)
        return np.asarray(image)

    def apply_with_user_augmentation(self, image: Image.Image, rng: random.Random) -> np.ndarray:
        """Applies the user's augmentation, seeded from `rng`, and then the built-in one. Returns the pixels."""
        assert self.augment
        with seeded_host_generators(rng.getrandbits(SEED_BITS)):
            augmented = self.augment(image)
        is_image = isinstance(augmented, Image.Image) and min(augmented.size) > 0
        require(is_image, f"augment= must return a Pillow image, not {type(augmented).__name__}. dsclip normalises it.")
        augmented = decode(augmented, pixel_range=self.pixel_range)  # brings any mode to RGB
        return self.apply(augmented, self._draw_choices(augmented.size, rng))

    def fit(self, image: Image.Image) -> np.ndarray:
        """Resizes a decoded image to the model's size without augmentation, and returns its pixels."""
        return np.asarray(self._fit(image))

    def _cropped(self, image: Image.Image, box: Box) -> np.ndarray:
        """Returns the pixels inside `box`, resized to the model's size."""
        left, top, right, bottom = box
        return resized_in_torch(np.array(image)[top:bottom, left:right], self.width, self.height, self.resample)

    def _draw_choices(self, size: tuple[int, int], rng: random.Random) -> _RandomChoices:
        box = _random_box(*size, self.crop_scale, rng) if self.crop_scale < 1 else None
        enhancers = (ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color) if self.color_jitter else ()
        enhancements = [(enhancer, 1 + self.color_jitter * rng.uniform(-1, 1)) for enhancer in enhancers]
        is_flipped = self.flip and rng.random() < 0.5
        return _RandomChoices(box, is_flipped, enhancements)

    def _resized(self, image: Image.Image, width: int, height: int) -> Image.Image:
        """Resizes an image as the model's own library does: transformers with torch, and open_clip with Pillow."""
        if self.library == "transformers":
            return Image.fromarray(resized_in_torch(np.array(image), width, height, self.resample))
        return image.resize((width, height), self.resample)

    def _fit(self, image: Image.Image) -> Image.Image:
        """Squashes the image, or fits its shortest side and crops it, or fits its longest side and pads it."""
        target = (self.width, self.height)
        if self.resize_mode == "squash":
            return self._resized(image, *target)
        if self.resize_mode == "shortest" and max(image.size) > THIN_STRIP_RATIO * min(image.size):
            return ImageOps.fit(image, target, self.resample)  # enlarging all of a thin strip takes gigabytes
        ratios = (image.width / self.width, image.height / self.height)
        if self.resize_mode == "shortest" and self.width == self.height:
            width, height = (int(self.width * side / min(image.size)) for side in image.size)
        else:
            ratio = max(ratios) if self.resize_mode == "longest" else min(ratios)
            width, height = (max(1, round(side / ratio)) for side in image.size)
        canvas = Image.new("RGB", target, (self.fill,) * 3)
        corner = (self._centring_offset(self.width - width), self._centring_offset(self.height - height))
        canvas.paste(self._resized(image, width, height), corner)
        return canvas

    def _centring_offset(self, spare_pixels: int) -> int:
        """Returns the offset that centres an image on the canvas. `spare_pixels` is negative if the image is cropped.

        open_clip's crop, which is torchvision's, rounds to the nearest pixel. Every other case rounds towards 0.
        """
        is_torchvision_crop = spare_pixels < 0 and self.library != "transformers"
        return round(spare_pixels / 2) if is_torchvision_crop else int(spare_pixels / 2)


def resized_in_torch(pixels: np.ndarray, width: int, height: int, resample: Image.Resampling) -> np.ndarray:
    """Resizes RGB pixels with the same filter as Pillow, in a quarter of the time. A few pixels round differently."""
    batch_of_one = torch.from_numpy(pixels)[None].permute(0, 3, 1, 2)  # NCHW, but still channels-last in memory
    resized = F.interpolate(batch_of_one, (height, width), mode=resample.name.lower(), antialias=True)
    return resized[0].permute(1, 2, 0).numpy()


def _random_box(width: int, height: int, scale: float, rng: random.Random) -> Box:
    """Draws a crop from `rng` in the way of torchvision's RandomResizedCrop. `scale` is its least share of the area."""
    for _ in range(CROP_ATTEMPTS):
        area = width * height * rng.uniform(scale, 1.0)
        log_ratio = rng.uniform(*map(math.log, CROP_RATIO))
        ratio = math.exp(log_ratio)
        crop_width, crop_height = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
        if 0 < crop_width <= width and 0 < crop_height <= height:
            left = int(rng.random() * (width - crop_width + 1))
            top = int(rng.random() * (height - crop_height + 1))
            return left, top, left + crop_width, top + crop_height
    # No attempt fitted inside the image, so take a central crop.
    crop_width, crop_height = min(width, round(height * CROP_RATIO[1])), min(height, round(width / CROP_RATIO[0]))
    left, top = (width - crop_width) // 2, (height - crop_height) // 2
    return left, top, left + crop_width, top + crop_height
