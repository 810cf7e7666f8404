"""Tells the loader which training samples to skip, because they are copies of images that are scored."""

from dsclip.data.find.originals import CopyFinder, Preview, shared_zeros
from dsclip.data.find.train_eval import TrainEvalData


class CopyFilter:
    """Checks whether training samples are copies of scored images, and caches the verdicts in shared memory.

    Create it before the workers are forked, so that they share the verdicts.
    """

    def __init__(self, finder: CopyFinder, sample_count: int) -> None:
        self._finder = finder
        self._verdict_bits = shared_zeros(sample_count // 8 + 1, width=2)
        """Two bits a sample: column 0 has "not a copy" and column 1 "a copy". A bit lost in a race costs a recheck."""

    @classmethod
    def of(cls, datasets: TrainEvalData) -> "CopyFilter | None":
        """Returns the filter for a run's data, or None if nothing is scored or no images are trained on."""
        if not datasets.scored_images or not datasets.training or not datasets.training.has_images:
            return None
        return cls(datasets.scored_images.copy_finder, len(datasets.training))

    def cached_verdict(self, number: int) -> bool | None:
        """Returns whether the sample with this number is a copy, or None if it has not been checked yet."""
        byte_index, bit_index = divmod(number, 8)
        not_copy_byte, copy_byte = self._verdict_bits[byte_index].tolist()
        mask = 1 << bit_index
        is_not_copy, is_copy = not_copy_byte & mask, copy_byte & mask
        return bool(is_copy) if is_not_copy or is_copy else None

    def check(self, number: int, encoded: bytes, preview: Preview, image_digest: int) -> bool:
        """Compares a sample's image with the scored images, caches the verdict, and returns whether it is a copy."""
        is_copy = next(self._finder.find_originals(encoded, preview, image_digest), None) is not None
        byte_index, bit_index = divmod(number, 8)
        self._verdict_bits[byte_index, int(is_copy)] |= 1 << bit_index
        return is_copy
