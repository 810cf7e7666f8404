"""Reads and decodes every sample of a data set, for `dsclip check`."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from dsclip.data.find.dataset import Dataset
from dsclip.data.find.originals import PREVIEW_SIDE, CopyFinder, Preview
from dsclip.data.images import decode, open_image
from dsclip.data.same_picture import THUMBNAIL_BYTES
from dsclip.data.sample import BadSample
from dsclip.data.truncation import token_counts
from dsclip.data.workers import Workers
from dsclip.utils.console import progress_bar
from dsclip.utils.seeds import digest

SAMPLES_PER_TASK = 256
MAX_COMPARED_SAMPLES = 100_000
"""Only this many samples, the first ones, are searched for near-duplicates, since the work is quadratic."""
_IMAGE_DTYPE = np.dtype([("sample_id", "i8"), ("digest", "i8"), ("shorter_side", "i4"), ("negatives", "i4")])
_CAPTION_DTYPE = np.dtype([("digest", "i8"), ("tokens", "i4")])


@dataclass
class Findings:
    """What reading every sample of a data set found."""

    images: np.ndarray
    """A row of `_IMAGE_DTYPE` for each readable image."""
    captions: np.ndarray
    """A row of `_CAPTION_DTYPE` for each caption of a readable image."""
    bad: dict[int, dict[str, str]]
    """The name and the cause of each bad sample, by its id."""
    thumbnails: np.ndarray
    """A thumbnail of each readable image among the first `MAX_COMPARED_SAMPLES`."""
    sizes: np.ndarray
    """The width and the height of each image that has a thumbnail."""

    def lookalike_groups(self, dataset: Dataset) -> list[np.ndarray]:
        """Returns the groups of rows of `images` that show the same picture, the largest group first."""
        compared = self.images[: len(self.thumbnails)]
        finder = CopyFinder(dataset, compared["sample_id"], compared["digest"], self.sizes, self.thumbnails)
        groups = finder.duplicate_groups()
        return [self.images[group] for group in sorted(groups, key=len, reverse=True)]


def _inspect_samples(dataset: Dataset, sample_ids: range, tokenizer: Any, min_side: int) -> Findings:
    """Reads and decodes these samples, in a worker."""
    image_rows, captions, bad_samples, previews = [], [], {}, []
    for sample_id in sample_ids:
        try:
            sample = dataset.read(sample_id)
            image = open_image(sample.image)
            shorter_side = min(image.size)
            decoded = decode(image, max(min_side, PREVIEW_SIDE))
        except BadSample as cause:
            bad_samples[sample_id] = dataset.fault_record(sample_id, cause)
            continue
        image_rows.append((sample_id, digest(sample.image), shorter_side, len(sample.negatives)))
        captions += sample.captions
        if sample_id < MAX_COMPARED_SAMPLES:
            previews.append(Preview.of(decoded))
    digests = (digest(caption.encode()) for caption in captions)
    caption_rows = list(zip(digests, token_counts(tokenizer, captions), strict=True))
    thumbnails = np.array([preview.thumbnail for preview in previews], np.uint8).reshape(-1, THUMBNAIL_BYTES)
    sizes = np.array([preview.size for preview in previews], np.int64).reshape(-1, 2)
    images = np.array(image_rows, _IMAGE_DTYPE)
    return Findings(images, np.array(caption_rows, _CAPTION_DTYPE), bad_samples, thumbnails, sizes)


def inspect(dataset: Dataset, tokenizer: Any, min_side: int, workers: int) -> Findings:
    """Reads every sample, decoding its image at no less than `min_side` pixels, and returns what it found."""
    all_ids = range(len(dataset))
    tasks = (all_ids[start : start + SAMPLES_PER_TASK] for start in range(0, len(dataset), SAMPLES_PER_TASK))
    results = []
    dataset.close()  # a database handle must not cross a fork
    with (
        Workers(lambda sample_ids: _inspect_samples(dataset, sample_ids, tokenizer, min_side), workers) as pool,
        progress_bar(len(dataset), "checking", unit="sample") as bar,
    ):
        for result in pool.map(tasks):
            results.append(result)
            bar.update(len(result.images) + len(result.bad))
    return Findings(
        images=np.concatenate([result.images for result in results]),
        captions=np.concatenate([result.captions for result in results]),
        bad={sample_id: fault for result in results for sample_id, fault in result.bad.items()},
        thumbnails=np.concatenate([result.thumbnails for result in results]),
        sizes=np.concatenate([result.sizes for result in results]),
    )
