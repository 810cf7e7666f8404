"""What a few of a source's samples show about all: where its captions are, and which values are black and white."""

import io
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import replace

import numpy as np

from dsclip.data import images
from dsclip.data.part import Part, View
from dsclip.data.pixel_range import PixelRange
from dsclip.data.read import pairing
from dsclip.data.read.changes import evenly_spaced
from dsclip.data.read.columns import WITHOUT_NEGATIVES
from dsclip.data.sample import BadSample, Sample, decode_text
from dsclip.errors import require

PROBED_SAMPLES, PROBED_FOR_NEGATIVES = 32, 1000


def first_of_each_kind(parts: Sequence[Part]) -> list[Part]:
    return list({part.kind: part for part in reversed(parts)}.values())


def some_samples(parts: Sequence[Part], most: int = PROBED_SAMPLES) -> Iterator[Sample]:
    """Readable samples from all over the first part of each kind. Reading them shows at once whether it can be read."""
    for part in first_of_each_kind(parts):
        with closing(part):
            for index in evenly_spaced(part.count, most):
                with suppress(BadSample):
                    yield part.read(index)


def caption_files(parts: Sequence[Part], encoding: str) -> tuple[bool, int]:
    """Whether most .txt files have several lines, and the longest list in a JSON that holds the .txt's caption."""
    have_lines, listed = [], 0
    for part in first_of_each_kind(parts):
        for index in evenly_spaced(part.count, PROBED_SAMPLES):
            with suppress(BadSample):
                text = decode_text(part.text(index, "txt"), encoding).strip()
                have_lines.append(len(text.splitlines()) > 1)
                captions = pairing.json_fields(decode_text(part.text(index, "json"), encoding)).get(pairing.LIST_FIELD)
                if isinstance(captions, list) and text in (str(caption).strip() for caption in captions):
                    listed = max(listed, len(captions))
        part.close()
    return 2 * sum(have_lines) > len(have_lines), listed


def _deep_values(sample: Sample) -> np.ndarray | None:
    with suppress(BadSample):
        return None if sample.image.startswith(images.JPEG_SIGNATURE) else images.load(images.open_image(sample.image))
    return None


def pixel_range(samples: Iterable[Sample]) -> PixelRange | None:
    """Black and white for those of these images that are deeper than 8 bits, if there are any."""
    extremes = [np.array([values.min(), values.max()]) for values in map(_deep_values, samples) if values is not None]
    return PixelRange.of(extremes) if extremes else None


class EightBits(View):
    """A part whose deep images are scaled by one range, so that a dark image stays darker than a bright one."""

    def __init__(self, whole: Part, levels: PixelRange) -> None:
        super().__init__(whole)
        self._levels = levels

    def read(self, index: int) -> Sample:
        sample = super().read(index)
        if _deep_values(sample) is None:
            return sample
        encoded = io.BytesIO()
        images.decode(images.open_image(sample.image), levels=self._levels).save(encoded, "PNG", compress_level=1)
        return replace(sample, image=encoded.getvalue())

    def version(self) -> tuple[object, ...]:
        return super().version(), self._levels


def require_negatives(parts: Sequence[Part], name: str) -> None:
    """A mistyped field would look like samples that happen to have no hard negatives."""
    require(
        any(sample.negatives for sample in some_samples(parts, PROBED_FOR_NEGATIVES)),
        f"No sample that was tried in {parts[0].name} has wrong captions in a column or JSON field {name!r}.\n"
        f"Correct --data.negatives. {WITHOUT_NEGATIVES}",
    )
