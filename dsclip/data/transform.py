"""From an image's bytes to the model's input, in uint8 throughout."""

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
from dsclip.utils.seeds import seeded_everywhere

CROP_SCALE, CROP_RATIO = 0.9, (3 / 4, 4 / 3)  # open_clip's
Box = tuple[int, int, int, int]
Augmentation = Callable[[Image.Image], Image.Image]


@dataclass(frozen=True)
class _Choices:
    """What chance decides about one image."""

    box: Box | None
    is_flipped: bool
    enhancements: list[tuple[Any, float]]
    own_seed: int | None = None
    """For a user's augmentation. It may change the image's size, so the other choices follow from this, after it."""


@dataclass(frozen=True)
class Transform:
    """open_clip's or transformers' transforms, up to but without normalisation."""

    height: int
    width: int
    resample: Image.Resampling = Image.Resampling.BICUBIC
    resize_mode: str = "shortest"
    fill: int = 0
    library: str = "open_clip"
    crop_scale: float = CROP_SCALE
    flip: bool = False
    color_jitter: float = 0.0
    pixel_range: PixelRange | None = None
    """Without one, an image deeper than 8 bits is scaled by its own values."""
    augment: Augmentation | None = None
    """A user's own, which comes before the crop."""

    @classmethod
    def of(cls, preprocess: dict[str, Any]) -> "Transform":
        """The transform that a model's preprocessing settings describe."""
        height, width = np.broadcast_to(preprocess["size"], 2).tolist()
        bilinear = preprocess["interpolation"] == "bilinear"
        resample = Image.Resampling.BILINEAR if bilinear else Image.Resampling.BICUBIC
        library = preprocess.get("library", "open_clip")
        mode, fill, levels = preprocess["resize_mode"], preprocess["fill_color"], PixelRange.recorded_in(preprocess)
        return cls(height, width, resample, mode, fill, library, pixel_range=levels)

    def resizing(self) -> dict[str, Any]:
        """How it brings an image to the model's size, as plain values. They are part of a tower's fingerprint."""
        settings = {name: getattr(self, name) for name in ("height", "width", "resize_mode", "fill", "library")}
        return settings | {"interpolation": self.resample.name.lower()}

    def augmenting(self, data: DataConfig, model: ModelConfig) -> "Transform":
        """The same, with the augmentation that the flags ask for."""
        crop_scale = data.crop_scale or (1 if model.fit in ("squash", "pad") else CROP_SCALE)
        return replace(self, crop_scale=crop_scale, flip=data.flip, color_jitter=data.color_jitter)

    def __call__(self, data: bytes, rng: random.Random | None = None) -> np.ndarray:
        """With `rng`, an augmented image. Without, the evaluation transform, to the bit."""
        return self.apply(*self.decode(data, rng))

    def apply(self, image: Image.Image, choices: _Choices) -> np.ndarray:
        """The second half of a call."""
        if choices.own_seed is not None:
            return self.augmented(image, random.Random(choices.own_seed))
        pixels = self._cropped(image, choices.box) if choices.box else self.fit(image)
        if choices.is_flipped:
            pixels = pixels[:, ::-1]
        if not choices.enhancements:
            return pixels
        image = Image.fromarray(pixels)
        for enhancer, factor in choices.enhancements:
            image = enhancer(image).enhance(factor)
        return np.asarray(image)

    def augmented(self, image: Image.Image, rng: random.Random) -> np.ndarray:
        """The user's augmentation, seeded from `rng`, and then dsclip's own."""
        assert self.augment
        with seeded_everywhere(rng.getrandbits(62)):
            changed = self.augment(image)
        is_image = isinstance(changed, Image.Image) and min(changed.size) > 0
        require(is_image, f"augment= must return a Pillow image, not {type(changed).__name__}. dsclip normalises it.")
        changed = decode(changed, levels=self.pixel_range)  # which brings any mode to RGB
        return self.apply(changed, self._choices(changed.size, rng))

    def _cropped(self, image: Image.Image, box: Box) -> np.ndarray:
        left, top, right, bottom = box
        return resized_in_torch(np.array(image)[top:bottom, left:right], self.width, self.height, self.resample)

    def fit(self, image: Image.Image) -> np.ndarray:
        """The evaluation transform of a decoded image."""
        return np.asarray(self._fit(image))

    def decode(self, data: bytes, rng: random.Random | None = None) -> tuple[Image.Image, _Choices]:
        """The first half of a call, which fails and draws from `rng` as the whole does.

        What is switched off draws nothing, so that a stored run goes on with the captions that it would have.
        """
        if rng is None:
            return decode(open_image(data), levels=self.pixel_range), _Choices(None, False, [])
        if self.augment:  # it sees the image at full size
            return decode(open_image(data), levels=self.pixel_range), _Choices(None, False, [], rng.getrandbits(62))
        # No crop's side is less than this fraction of the image's shorter side.
        least = math.sqrt(self.crop_scale * CROP_RATIO[0])
        image = decode(open_image(data), math.ceil(max(self.height, self.width) / least), self.pixel_range)
        return image, self._choices(image.size, rng)

    def _choices(self, size: tuple[int, int], rng: random.Random) -> _Choices:
        box = _random_box(*size, self.crop_scale, rng) if self.crop_scale < 1 else None
        enhancers = (ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color) if self.color_jitter else ()
        enhancements = [(enhancer, 1 + self.color_jitter * rng.uniform(-1, 1)) for enhancer in enhancers]
        return _Choices(box, self.flip and rng.random() < 0.5, enhancements)

    def _resized(self, image: Image.Image, width: int, height: int) -> Image.Image:
        """As the model's own library does it."""
        if self.library == "transformers":
            return Image.fromarray(resized_in_torch(np.array(image), width, height, self.resample))
        return image.resize((width, height), self.resample)

    def _fit(self, image: Image.Image) -> Image.Image:
        target = (self.width, self.height)
        if self.resize_mode == "squash":
            return self._resized(image, *target)
        if self.resize_mode == "shortest" and max(image.size) > 50 * min(image.size):
            return ImageOps.fit(image, target, self.resample)  # enlarging all of a thin strip takes gigabytes
        ratios = (image.width / self.width, image.height / self.height)
        if self.resize_mode == "shortest" and self.width == self.height:
            width, height = (int(self.width * side / min(image.size)) for side in image.size)
        else:
            ratio = max(ratios) if self.resize_mode == "longest" else min(ratios)
            width, height = (max(1, round(side / ratio)) for side in image.size)
        canvas = Image.new("RGB", target, (self.fill,) * 3)
        corner = (self._centred(self.width - width), self._centred(self.height - height))
        canvas.paste(self._resized(image, width, height), corner)
        return canvas

    def _centred(self, spare: int) -> int:
        """The offset that centres an image. torchvision crops at the nearest one, and all else rounds towards 0."""
        return round(spare / 2) if spare < 0 and self.library != "transformers" else int(spare / 2)


def resized_in_torch(pixels: np.ndarray, width: int, height: int, resample: Image.Resampling) -> np.ndarray:
    """RGB pixels at another size, by Pillow's filter in a quarter of its time. Some pixels round otherwise."""
    channels_last = torch.from_numpy(pixels)[None].permute(0, 3, 1, 2)
    resized = F.interpolate(channels_last, (height, width), mode=resample.name.lower(), antialias=True)
    return resized[0].permute(1, 2, 0).numpy()


def _random_box(width: int, height: int, scale: float, rng: random.Random) -> Box:
    """The crop of torchvision's RandomResizedCrop, drawn from `rng`."""
    for _ in range(10):
        area = width * height * rng.uniform(scale, 1.0)
        ratio = math.exp(rng.uniform(*map(math.log, CROP_RATIO)))
        across, down = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
        if 0 < across <= width and 0 < down <= height:
            left, top = (int(rng.random() * (width - across + 1)), int(rng.random() * (height - down + 1)))
            return left, top, left + across, top + down
    across, down = min(width, round(height * CROP_RATIO[1])), min(height, round(width / CROP_RATIO[0]))
    left, top = (width - across) // 2, (height - down) // 2
    return left, top, left + across, top + down
