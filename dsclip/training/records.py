"""A run's metrics: the rows of metrics.jsonl, which also go to the JSON's monitors."""

from typing import Any

from dsclip.engine.monitor import open_monitor
from dsclip.engine.settings import Settings
from dsclip.storage.run_folder import METRICS, RunFolder


class Records:
    def __init__(self, folder: RunFolder, settings: Settings, done: int) -> None:
        """Forgets what an earlier process recorded after step `done`."""
        self.folder, self._global_batch = folder, settings.batch
        self._monitor = open_monitor(settings)
        self.evaluations = folder.rewind(done)

    def add_step(self, step: int, metrics: dict[str, Any]) -> dict[str, Any]:
        """Record a step, and return its row."""
        return self._add("Train", step, metrics)

    def add_evaluation(self, step: int, scores: dict[str, Any]) -> None:
        """Record the scores of the model after this step."""
        self.evaluations.append(self._add("Eval", step, scores))

    def _add(self, section: str, step: int, metrics: dict[str, Any]) -> dict[str, Any]:
        samples = step * self._global_batch
        row = {"step": step, "samples": samples} | metrics
        self.folder.append(METRICS, [row])
        if self._monitor:
            figures = {name: value for name, value in metrics.items() if name != "scored_on"}
            self._monitor.write_events([(f"{section}/{n}", float(value), samples) for n, value in figures.items()])
        return row
