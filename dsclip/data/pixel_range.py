"""Which values are black and white in images that are deeper than 8 bits. Their files do not say."""

import json
import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dsclip.data.sample import BadSample
from dsclip.errors import UserError, library_call, require

KEY = "pixel_range"
"""Its name in a model's preprocessing settings, and in an index's manifest."""
FILE = ".pixel_range.json"
"""Beside shards that dsclip wrote: the range by which their deep images were brought to 8 bits."""
MOST_CLIPPED = 0.05
"""The fraction of an image's values that may lie well outside the range."""


class PixelRange(NamedTuple):
    black: float
    white: float
    is_window: bool = False
    """If so, values beyond it are clipped on purpose, as by a window on a CT scan."""

    def __str__(self) -> str:
        return f"{self.black:g}..{self.white:g}"

    @classmethod
    def parse(cls, option: str) -> "PixelRange":
        """The window that a source's `::pixels=BLACK..WHITE` states."""
        number = r"-?\d*\.?\d+(?:e[+-]?\d+)?"
        match = re.fullmatch(rf"({number})\.\.({number})", option)
        if not match or float(match[1]) >= float(match[2]):
            raise UserError(f"pixels={option} must be BLACK..WHITE, such as 0..4095.")
        return cls(float(match[1]), float(match[2]), is_window=True)

    @classmethod
    def of(cls, images: Sequence[np.ndarray]) -> "PixelRange":
        """The first of 8, 10, 12 bits and so on that holds these images' values, or 0 to 1 for floats."""
        lowest, highest = float(min(each.min() for each in images)), float(max(each.max() for each in images))
        white = 4 ** math.ceil(math.log2(max(highest, 255) + 1) / 2) - 1
        if any(map(_is_float, images)) and highest < 1.5:  # resampling overshoots 1 a little
            white = 1
        black = -(2 ** math.ceil(math.log2(-lowest))) if lowest < -white / 20 else 0
        return cls(float(black), float(white))

    @classmethod
    def recorded_in(cls, settings: dict[str, Any]) -> "PixelRange | None":
        """The range in a model's preprocessing settings or an index's manifest, if they have one."""
        if not settings.get(KEY):
            return None
        with library_call(f"{KEY} must have the numbers black and white"):
            recorded = cls(**settings[KEY])
            black, white = float(recorded.black), float(recorded.white)
        require(black < white, f"In {KEY}, black must be below white.")
        return cls(black, white, bool(recorded.is_window))

    @classmethod
    def of_shards_in(cls, folder: Path) -> "PixelRange | None":
        """The range that `save_in` has left in a folder, if it has."""
        if not (folder / FILE).is_file():
            return None
        with library_call(f"{folder / FILE} is damaged"):
            return cls.recorded_in(json.loads((folder / FILE).read_bytes()))

    def save_in(self, folder: Path) -> None:
        """Leave the range beside shards, so that a model that is trained on them keeps it."""
        (folder / FILE).write_text(json.dumps(self.record()))

    def record(self) -> dict[str, Any]:
        """The entry that `recorded_in` reads."""
        return {KEY: self._asdict()}

    def require_fit(self, values: np.ndarray) -> None:
        """Raise `BadSample` for an image of another depth, which would come out white or black."""
        if self.is_window:
            return
        middle, width = (self.black + self.white) / 2, self.white - self.black
        is_clipped = (abs(values - middle) > 0.6 * width).mean() > MOST_CLIPPED
        is_from_0_to_1 = _is_float(values) and 0 < values.max() < 1.5
        if is_clipped or (is_from_0_to_1 and self.white >= 255):
            raise BadSample(
                f"its values do not fit the range {self}; scale it, or end its source in ::pixels=BLACK..WHITE",
                f"{values.min():g} to {values.max():g}",
            )

    def to_eight_bits(self, values: np.ndarray) -> np.ndarray:
        """The values from 0 for black to 255 for white."""
        scaled = (values.astype(np.float32) - self.black) * (255 / (self.white - self.black))
        return scaled.round().clip(0, 255).astype(np.uint8)


def _is_float(values: np.ndarray) -> bool:
    return values.dtype.kind == "f"
