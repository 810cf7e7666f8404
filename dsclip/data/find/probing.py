"""Reads a few of a source's samples, to learn where its captions are and which pixel values are black and white.

A `Part` is one shard, table or folder of samples. A "deep" image has more than 8 bits per channel.
"""

import io
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from dsclip.data import images
from dsclip.data.part import Part, PartView
from dsclip.data.pixel_range import PixelRange
from dsclip.data.read import caption_files
from dsclip.data.read.changes import evenly_spaced
from dsclip.data.read.columns import WITHOUT_NEGATIVES
from dsclip.data.sample import BadSample, Sample, decode_text
from dsclip.errors import require

PROBED_SAMPLES, PROBED_FOR_NEGATIVES = 32, 1000


def first_of_each_kind(parts: Sequence[Part]) -> list[Part]:
    """Returns the first shard, the first table and so on among these parts."""
    first_of_kind = {part.kind: part for part in reversed(parts)}  # reversed, so that the first is written last
    return list(first_of_kind.values())


def probe_samples(parts: Sequence[Part], max_samples: int = PROBED_SAMPLES) -> Iterator[Sample]:
    """Yields up to `max_samples` evenly spaced samples from the first part of each kind, skipping bad ones.

    A part that cannot be read at all raises its error here, before any training.
    """
    for part in first_of_each_kind(parts):
        with closing(part):
            for index in evenly_spaced(part.count, max_samples):
                with suppress(BadSample):
                    yield part.read(index)


class CaptionFiles(NamedTuple):
    """What a few samples show about a source's .txt and .json files."""

    have_several_lines: bool
    """Whether most .txt files have more than one line."""
    longest_json_list: int
    """The length of the longest list of captions in a .json file that includes its .txt's caption, or 0."""


def probe_caption_files(parts: Sequence[Part], encoding: str) -> CaptionFiles:
    """Reads the caption files of a few samples in the first part of each kind."""
    is_multiline, longest_list = [], 0
    for part in first_of_each_kind(parts):
        for index in evenly_spaced(part.count, PROBED_SAMPLES):
            with suppress(BadSample):
                text = decode_text(part.text(index, "txt"), encoding).strip()
                is_multiline.append(len(text.splitlines()) > 1)
                json_text = decode_text(part.text(index, "json"), encoding)
                captions = caption_files.json_fields(json_text).get(caption_files.LIST_FIELD)
                if isinstance(captions, list) and text in (str(caption).strip() for caption in captions):
                    longest_list = max(longest_list, len(captions))
        part.close()
    return CaptionFiles(have_several_lines=2 * sum(is_multiline) > len(is_multiline), longest_json_list=longest_list)


def _deep_values(sample: Sample) -> np.ndarray | None:
    """Returns the values of the sample's image if it decodes and has more than 8 bits per channel, else None."""
    if sample.image.startswith(images.JPEG_SIGNATURE):
        return None
    with suppress(BadSample):
        return images.full_depth_values(images.open_image(sample.image))
    return None


def infer_pixel_range(samples: Iterable[Sample]) -> PixelRange | None:
    """Returns a range that holds the values of those images that have more than 8 bits, or None if none has."""
    extremes = [np.array([values.min(), values.max()]) for values in map(_deep_values, samples) if values is not None]
    return PixelRange.of(extremes) if extremes else None


class EightBitPart(PartView):
    """Converts a part's deeper images to 8-bit PNG. One range scales all, so that a dark image stays dark."""

    def __init__(self, wrapped: Part, pixel_range: PixelRange) -> None:
        super().__init__(wrapped)
        self._pixel_range = pixel_range

    def read(self, index: int) -> Sample:
        sample = super().read(index)
        if _deep_values(sample) is None:
            return sample
        image = images.decode(images.open_image(sample.image), pixel_range=self._pixel_range)
        encoded = io.BytesIO()
        image.save(encoded, "PNG", compress_level=1)
        return replace(sample, image=encoded.getvalue())

    def version(self) -> tuple[object, ...]:
        return super().version(), self._pixel_range


def require_negatives(parts: Sequence[Part], field_name: str) -> None:
    """Raises `UserError` if no probed sample has hard negatives in this field, whose name is then likely a typo."""
    require(
        any(sample.negatives for sample in probe_samples(parts, PROBED_FOR_NEGATIVES)),
        f"No sample that was tried in {parts[0].name} has wrong captions in a column or JSON field {field_name!r}.\n"
        f"Correct --data.negatives. {WITHOUT_NEGATIVES}",
    )
