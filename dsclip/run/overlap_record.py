"""Records how a run kept its training and evaluation images apart.

With this record, a resumed run and `dsclip evaluate` score on the same images as the run did.
"""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dsclip.config import DataConfig
from dsclip.data.find.train_eval import TrainEvalData, TrainingHistory
from dsclip.dist.comm import Comm
from dsclip.migrate.image_ids import as_signed_digests, overlap_rows, protected_sources_of_old_run
from dsclip.storage.run_folder import OVERLAP, OVERLAP_FORMAT, write_rows

# Keys in `Identity.pinned_settings`, the record that a resumed run inherits from its earlier starts.
HELD_OUT = "held out"
"""The digests of the images or sentences that were taken out of training, to be scored on."""
PROTECTED = "protected"
"""The fingerprints of the evaluation sources whose copies training has skipped."""
FIRST_CHECKSUM = "first scored checksum"
"""The checksum of the evaluation images when the run began."""


@dataclass(frozen=True)
class OverlapRecord:
    """What a run's earlier starts trained on and held out. A new run's record is empty."""

    history: TrainingHistory = field(default_factory=TrainingHistory)
    rows: list[dict[str, Any]] = field(default_factory=list)
    """The rows of overlap.jsonl: one for each image that was left out of the scores."""

    @classmethod
    def read(
        cls, run_path: Path, pinned_settings: dict[str, Any], datasets: TrainEvalData, config: DataConfig, comm: Comm
    ) -> "OverlapRecord":
        """Reads the record of the run in folder `run_path`, for the data that is given now. Every rank must call it."""
        rows = overlap_rows(run_path, datasets.scored_dataset(), config, comm)
        trained_on = {row["image"] for row in rows}
        protected_sources = pinned_settings.get(PROTECTED)
        if protected_sources is None:  # An older release began the run.
            protected_sources = protected_sources_of_old_run(pinned_settings, datasets, trained_on, config, comm)
        held_out_digests = as_signed_digests(pinned_settings.get(HELD_OUT, []))
        return cls(TrainingHistory(held_out_digests, trained_on, protected_sources), rows)

    def write(self, run_path: Path, datasets: TrainEvalData, step: int) -> None:
        """Writes overlap.jsonl, adding the images that are now left out of the scores.

        `step` is the number of steps that were done before this process started.
        """
        rows_by_image = {row["image"]: {"step": step} | row | {"format": OVERLAP_FORMAT} for row in datasets.left_out}
        new_rows = [row for digest, row in rows_by_image.items() if digest not in self.history.trained_on]
        rows = self.rows + new_rows
        if rows:
            write_rows(run_path / OVERLAP, rows)
        else:
            (run_path / OVERLAP).unlink(missing_ok=True)


def with_overlap_settings(pinned_settings: dict[str, Any], datasets: TrainEvalData) -> dict[str, Any]:
    """Returns the pinned settings, updated with what this data holds out of training and scores on."""
    protected_sources = datasets.scored_images.fingerprints() if datasets.scored_images else []
    new_settings = pinned_settings | {HELD_OUT: datasets.held_out_digests, PROTECTED: protected_sources}
    if datasets.scored_images:
        new_settings.setdefault(FIRST_CHECKSUM, datasets.scored_images.checksum)
    return new_settings


def scored_data_revision(pinned_settings: dict[str, Any], datasets: TrainEvalData) -> int | None:
    """Returns the checksum of the evaluation images if they have changed since the run began, and otherwise None.

    The checksum shows edits that the files' names, sizes and sampled content do not.
    """
    if datasets.scored_images and datasets.scored_images.checksum != pinned_settings[FIRST_CHECKSUM]:
        return datasets.scored_images.checksum
    return None
