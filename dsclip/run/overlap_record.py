"""What a run records of the images on both sides, so that a resume and `dsclip evaluate` score on the same ones."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dsclip.config import DataConfig
from dsclip.data.find.sides import History, Sides
from dsclip.dist.comm import Comm
from dsclip.migrate.image_ids import overlap_rows, protected_by_watching, signed
from dsclip.storage.run_folder import OVERLAP, OVERLAP_FORMAT, write_rows

HELD_OUT, PROTECTED, FIRST_CHECKSUM = "held out", "protected", "first scored checksum"
"""Keys of `Identity.kept`: `Sides.held_out`, `History.protected`, and the first `ScoredImages.checksum`."""


@dataclass(frozen=True)
class OverlapRecord:
    """A new run has an empty one."""

    history: History = field(default_factory=History)
    rows: list[dict[str, Any]] = field(default_factory=list)
    """Those of overlap.jsonl."""

    @classmethod
    def read(cls, run: Path, kept: dict[str, Any], sides: Sides, config: DataConfig, comm: Comm) -> "OverlapRecord":
        """That of the run with this `Identity.kept`, for the data that is given now. Every rank must call it."""
        rows = overlap_rows(run, sides.scored(), config, comm)
        trained_on = {row["image"] for row in rows}
        protected = kept.get(PROTECTED)
        if protected is None:
            protected = protected_by_watching(kept, sides, trained_on, config, comm)
        return cls(History(signed(kept.get(HELD_OUT, [])), trained_on, protected), rows)

    def write(self, run: Path, sides: Sides, step: int) -> None:
        """Write overlap.jsonl, with the images that have left the scores at this start."""
        new = {row["image"]: {"step": step} | row | {"format": OVERLAP_FORMAT} for row in sides.left_out}
        rows = self.rows + [row for image, row in new.items() if image not in self.history.trained_on]
        if rows:
            write_rows(run / OVERLAP, rows)
        else:
            (run / OVERLAP).unlink(missing_ok=True)


def with_sides(kept: dict[str, Any], sides: Sides) -> dict[str, Any]:
    """`Identity.kept` for a run that goes on with these sides."""
    new = kept | {HELD_OUT: sides.held_out, PROTECTED: sides.images.fingerprints() if sides.images else []}
    if sides.images:
        new.setdefault(FIRST_CHECKSUM, sides.images.checksum)
    return new


def revision(kept: dict[str, Any], sides: Sides) -> int | None:
    """The checksum of the scored data, if that is not what the run began with. It shows edits that a survey misses."""
    return sides.images.checksum if sides.images and sides.images.checksum != kept[FIRST_CHECKSUM] else None
