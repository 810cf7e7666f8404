"""The values that mean black and white in images with more than 8 bits per channel. Their files do not state them."""

import json
import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dsclip.data.sample import BadSample
from dsclip.errors import UserError, as_user_error, require

KEY = "pixel_range"
"""The key of the range in a model's preprocessing settings, and in an index's manifest."""
FILE = ".pixel_range.json"
"""A file beside shards that dsclip wrote. It holds the range by which their images were scaled to 8 bits."""
MAX_CLIPPED_FRACTION = 0.05
"""The fraction of an image's values that may lie well outside the range."""
_MAX_UNIT_FLOAT = 1.5
"""Floats below this are taken to run from 0 to 1. It is above 1 because resampling overshoots a little."""


class PixelRange(NamedTuple):
    """The values that are scaled to 0 and 255. Stored files and keys contain the names of the class and its fields."""

    black: float
    white: float
    is_window: bool = False
    """Whether values beyond the range are clipped on purpose, as by a window on a CT scan."""

    def __str__(self) -> str:
        return f"{self.black:g}..{self.white:g}"

    @classmethod
    def parse(cls, option: str) -> "PixelRange":
        """Parses the value of a source's option `::pixels=BLACK..WHITE`."""
        number = r"-?\d*\.?\d+(?:e[+-]?\d+)?"
        match = re.fullmatch(rf"({number})\.\.({number})", option)
        if not match or float(match[1]) >= float(match[2]):
            raise UserError(f"pixels={option} must be BLACK..WHITE, such as 0..4095.")
        return cls(float(match[1]), float(match[2]), is_window=True)

    @classmethod
    def of(cls, images: Sequence[np.ndarray]) -> "PixelRange":
        """Returns the smallest range of 8, 10, 12 or more bits that holds the images' values, or 0 to 1 for floats."""
        lowest = float(min(image.min() for image in images))
        highest = float(max(image.max() for image in images))
        needed_bits = math.log2(max(highest, 255) + 1)
        even_bits = 2 * math.ceil(needed_bits / 2)
        white = 2**even_bits - 1
        if any(map(_is_float, images)) and highest < _MAX_UNIT_FLOAT:
            white = 1
        is_signed = lowest < -white / 20  # values just below zero are only clipped
        black = -(2 ** math.ceil(math.log2(-lowest))) if is_signed else 0  # the next power of two below
        return cls(float(black), float(white))

    @classmethod
    def from_settings(cls, settings: dict[str, Any]) -> "PixelRange | None":
        """Returns the range in a model's preprocessing settings or an index's manifest, or None if they have none."""
        if not settings.get(KEY):
            return None
        with as_user_error(f"{KEY} must have the numbers black and white"):
            recorded = cls(**settings[KEY])
            black, white = float(recorded.black), float(recorded.white)
        require(black < white, f"In {KEY}, black must be below white.")
        return cls(black, white, bool(recorded.is_window))

    @classmethod
    def of_shards_in(cls, folder: Path) -> "PixelRange | None":
        """Returns the range that `save_in` wrote to a folder of shards, or None if there is none."""
        if not (folder / FILE).is_file():
            return None
        with as_user_error(f"{folder / FILE} is damaged"):
            return cls.from_settings(json.loads((folder / FILE).read_bytes()))

    def save_in(self, folder: Path) -> None:
        """Writes the range to a folder of shards, so that a model that is trained on them records it."""
        (folder / FILE).write_text(json.dumps(self.record()))

    def record(self) -> dict[str, Any]:
        """Returns the range as an entry for settings or a manifest, which `from_settings` reads."""
        return {KEY: self._asdict()}

    def require_fit(self, values: np.ndarray) -> None:
        """Raises `BadSample` if an image's values suggest another bit depth, and would come out white or black."""
        if self.is_window:
            return
        middle, width = (self.black + self.white) / 2, self.white - self.black
        is_far_outside = abs(values - middle) > 0.6 * width  # by more than a tenth of the range
        is_clipped = is_far_outside.mean() > MAX_CLIPPED_FRACTION
        is_from_0_to_1 = _is_float(values) and 0 < values.max() < _MAX_UNIT_FLOAT
        if is_clipped or (is_from_0_to_1 and self.white >= 255):
            raise BadSample(
                f"its values do not fit the range {self}; scale it, or end its source in ::pixels=BLACK..WHITE",
                f"{values.min():g} to {values.max():g}",
            )

    def to_eight_bits(self, values: np.ndarray) -> np.ndarray:
        """Returns the values as uint8, scaled so that black is 0 and white is 255."""
        scaled = (values.astype(np.float32) - self.black) * (255 / (self.white - self.black))
        return scaled.round().clip(0, 255).astype(np.uint8)


def _is_float(values: np.ndarray) -> bool:
    return values.dtype.kind == "f"
