"""A run's metrics: the rows of metrics.jsonl, which also go to the JSON's monitors and to a program that listens."""

import os
import threading
import uuid
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from dsclip.dist.comm import Comm
from dsclip.engine.json.settings import Settings
from dsclip.engine.monitor import Monitors, enabled_monitors
from dsclip.errors import first_line
from dsclip.storage.run_folder import METRICS, NOTICES, WANDB, RunFolder, as_written, read_json
from dsclip.utils.console import notice, unrecorded_notices

Listener = Callable[[dict[str, Any]], None]
UPLOAD_SECONDS = 10
"""How long a run that stops waits for its monitors. A launcher kills it 30 s after the signal."""


def _wandb_id(folder: RunFolder, resumes: bool) -> str:
    """The id of this run in W&B. A run that starts again is a new one there too."""
    stored = read_json(folder.path / WANDB).get("id") if resumes else None
    run_id = os.environ.get("WANDB_RUN_ID") or stored or uuid.uuid4().hex[:8]
    folder.write(WANDB, {"id": run_id})
    return run_id


class Records:
    """Every rank keeps the evaluations, and the first one writes."""

    def __init__(self, folder: RunFolder, settings: Settings, done: int, comm: Comm, listener: Listener | None) -> None:
        """Forgets what an earlier process recorded after step `done`."""
        self.folder, self._global_batch = folder, settings.batch
        self._listener = listener if comm.rank == 0 else None
        self._monitors: Monitors | None = None
        if (blocks := enabled_monitors(settings)) and comm.rank == 0:
            self._monitors = Monitors(blocks, _wandb_id(folder, resumes=done > 0) if "wandb" in blocks else "")
        self.evaluations = folder.rewind(done)
        self._step = done
        self._add_notices()

    def add_step(self, step: int, metrics: dict[str, Any]) -> dict[str, Any]:
        """Record a step, and return its row."""
        return self._add("Train", step, metrics)

    def add_evaluation(self, step: int, scores: dict[str, Any]) -> None:
        """Record the scores of the model after this step."""
        self.evaluations.append(self._add("Eval", step, scores))

    def _add(self, section: str, step: int, metrics: dict[str, Any]) -> dict[str, Any]:
        self._add_notices()
        self._step = step
        samples = step * self._global_batch
        row = {"step": step, "samples": samples} | metrics
        self.folder.append(METRICS, [row])
        if self._listener:
            self._listener(as_written(row))
        if monitors := self._monitors:
            figures = {f"{section}/{name}": float(value) for name, value in metrics.items() if name != "scored_on"}
            try:
                monitors.write(figures, samples)
            except Exception as error:  # no failure of a logging library is worth the run
                self.close()
                notice(f"The monitors failed, so from step {step:,} on only {METRICS} is written: {first_line(error)}")
        return row

    def _add_notices(self) -> None:
        """Record what the user has been told since the last row, for the report."""
        while unrecorded_notices:
            self.folder.append(NOTICES, [{"step": self._step, "notice": unrecorded_notices.popleft()}])

    def close(self, has_finished: bool = False) -> None:
        """End the monitors' logs. Unless the run has finished, it does not wait long for a network that is down."""
        self._add_notices()
        monitors, self._monitors = self._monitors, None
        if monitors is None:
            return

        def close_monitors() -> None:
            with suppress(Exception):  # the library reports its own failures
                monitors.close(has_finished)

        closing = threading.Thread(target=close_monitors, daemon=True)
        closing.start()
        closing.join(None if has_finished else UPLOAD_SECONDS)
