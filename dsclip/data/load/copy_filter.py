"""Tells the loader which training samples to skip, because they are copies of images that are scored."""

from dsclip.data.find.originals import Originals, Preview, shared_zeros
from dsclip.data.find.sides import Sides


class CopyFilter:
    """Judges each sample once. Make it before the workers are forked, so that they share the verdicts."""

    def __init__(self, scored: Originals, samples: int) -> None:
        self.scored = scored
        self._bits = shared_zeros(samples // 8 + 1, 2)
        """Two bits a sample: that it is no copy, and that it is one. One that a race loses only costs another look."""

    @classmethod
    def of(cls, sides: Sides) -> "CopyFilter | None":
        """That for a run's data, if anything is scored."""
        return cls(sides.images.originals, len(sides.training)) if sides.images and sides.training else None

    def verdict(self, number: int) -> bool | None:
        """Whether this sample is a copy, or None if it has yet to be judged."""
        is_cleared, is_copy = (bits >> (number & 7) & 1 for bits in self._bits[number >> 3].tolist())
        return bool(is_copy) if is_cleared or is_copy else None

    def judge(self, number: int, encoded: bytes, preview: Preview, image_digest: int) -> bool:
        """Whether this sample is a copy."""
        is_copy = next(self.scored.of(encoded, preview, image_digest), None) is not None
        self._bits[number >> 3, int(is_copy)] |= 1 << (number & 7)
        return is_copy
