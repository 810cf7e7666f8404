"""Reads what the report needs from a run's folder. Rows are read in blocks, so a long run takes no more memory."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from dsclip.data.sample import commonest_causes
from dsclip.errors import require
from dsclip.evaluate.scores import best_evaluation_index
from dsclip.migrate.faults import upgraded_fault
from dsclip.migrate.secrets import redacted
from dsclip.report.charts import thinned
from dsclip.report.settings import effective_settings
from dsclip.storage import run_folder

BLOCK_ROWS = 10_000
MAX_CAUSES = 20
_AXES = ("step", "samples")


class RunRecord:
    """The records of one run, with a curve for each of `charted_metrics` and a total for each of `summed_metrics`."""

    def __init__(self, folder: Path, charted_metrics: Sequence[str], summed_metrics: Sequence[str]) -> None:
        self.name = str(folder)
        self.curves: defaultdict[str, list[np.ndarray]] = defaultdict(list)
        """For each metric, one array for each block of rows. Its columns are the step, the samples and the value."""
        self.totals: Counter[str] = Counter()
        self.evaluations: list[dict[str, Any]] = []
        self.last_step: int | None = None
        rows = run_folder.stream_rows(folder / run_folder.METRICS)
        rows = (row for row in rows if all(axis in row for axis in _AXES))
        while block := list(islice(rows, BLOCK_ROWS)):
            self._extend_curves(block, charted_metrics)
            self.totals.update({name: sum(row.get(name) or 0 for row in block) for name in summed_metrics})
            self.evaluations += [row for row in block if "loss" not in row]  # Only a training step has a loss.
            self.last_step = block[-1]["step"]
        require(
            self.last_step is not None,
            f"{folder} has no {run_folder.METRICS} with rows in it. Name a run's --out folder.",
        )
        faults = run_folder.stream_rows(folder / run_folder.BAD_SAMPLES)
        faults_without_secrets = (redacted(upgraded_fault(fault)) for fault in faults)
        self.bad_sample_causes = list(commonest_causes(faults_without_secrets, MAX_CAUSES))
        record = redacted(run_folder.read_json(folder / run_folder.SUMMARY))
        self.summary: dict[str, str] = record.get("summary", {})
        self.original_scores: dict[str, Any] = record.get(run_folder.ORIGINAL_SCORES, {})
        """In a run on sentences, the scores of the CLIP with its original text tower."""
        self.is_finished = bool(record.get("finished"))
        identity = record.get("identity", {})
        self.planned_steps: int | None = identity.get("adjustable", {}).get("schedule.steps")
        first_scale = None
        if "logit_scale" in self.curves:
            _, first_scale = self.curve("logit_scale", "step")[0]
        self.settings = effective_settings(identity, first_logit_scale=first_scale)
        self.examples = run_folder.read_json(folder / run_folder.EXAMPLES)
        self._scores_in_best = run_folder.read_json(folder / run_folder.BEST / run_folder.PROBE_FILE).get("scores")
        self.notices: dict[str, int] = {}
        """Each of the run's notices, with the step after which it was first given."""
        for row in run_folder.stream_rows(folder / run_folder.NOTICES):
            self.notices.setdefault(row["notice"], row["step"])

    def best_scores(self) -> dict[str, Any]:
        """Returns the scores of best/. They may be from a step that the run has since undone by resuming."""
        return self._scores_in_best or self.evaluations[best_evaluation_index(self.evaluations)]

    def position(self, step: int, axis: str) -> int:
        """Returns where a step lies on the axis "step" or "samples"."""
        last_row = self.evaluations[-1]  # Both axes grow in proportion, so any row gives their ratio.
        return step * last_row[axis] // max(1, last_row["step"])

    def describe_progress(self) -> str:
        """Returns how far the run has come, in words."""
        if self.is_finished:
            return f"finished at step {self.last_step:,}"
        if not self.planned_steps:
            return f"not finished, at step {self.last_step:,}"
        return f"not finished, at step {self.last_step:,} of {self.planned_steps:,}"

    def _extend_curves(self, rows: list[dict[str, Any]], names: Sequence[str]) -> None:
        for name in names:
            points = [(row["step"], row["samples"], row[name]) for row in rows if row.get(name) is not None]
            if points:
                self.curves[name].append(thinned(np.array(points, dtype=float)))

    def curve(self, name: str, axis: str) -> np.ndarray:
        """Returns a metric's points, as rows of x and y. `axis` is "step" or "samples"."""
        x_column, y_column = _AXES.index(axis), -1
        return np.concatenate(self.curves[name])[:, [x_column, y_column]]
