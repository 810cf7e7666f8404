"""Logs a run's metrics: to metrics.jsonl, to the monitors in the DeepSpeed JSON, and to a Python callback."""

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

MetricsCallback = Callable[[dict[str, Any]], None]
UPLOAD_SECONDS = 10
"""How long a stopping run waits for its monitors to upload. A launcher kills the run 30 s after the signal."""


def _wandb_id(folder: RunFolder, resumes: bool) -> str:
    """Returns the run's id in W&B, and stores it. A run that starts again from step 0 gets a new id."""
    stored_id = read_json(folder.path / WANDB).get("id") if resumes else None
    run_id = os.environ.get("WANDB_RUN_ID") or stored_id or uuid.uuid4().hex[:8]
    folder.write(WANDB, {"id": run_id})
    return run_id


class MetricsLog:
    """A run's log of metrics and notices. The first rank writes it, and every rank keeps the evaluations in memory."""

    def __init__(
        self, folder: RunFolder, settings: Settings, steps_done: int, comm: Comm, listener: MetricsCallback | None
    ) -> None:
        """Opens the log, and drops the rows that an earlier process wrote after step `steps_done`."""
        self.folder, self._global_batch = folder, settings.batch
        self._listener = listener if comm.rank == 0 else None
        self._monitors: Monitors | None = None
        if (monitor_configs := enabled_monitors(settings)) and comm.rank == 0:
            self._monitors = Monitors(
                monitor_configs, _wandb_id(folder, resumes=steps_done > 0) if "wandb" in monitor_configs else ""
            )
        self.evaluations = folder.rewind(steps_done)
        self._step = steps_done
        self._add_notices()

    def add_step(self, step: int, metrics: dict[str, Any]) -> dict[str, Any]:
        """Logs a step's metrics, and returns its row."""
        return self._add_row("Train", step, metrics)

    def add_evaluation(self, step: int, scores: dict[str, Any]) -> None:
        """Logs the scores of the model after this step."""
        self.evaluations.append(self._add_row("Eval", step, scores))

    def _add_row(self, section: str, step: int, metrics: dict[str, Any]) -> dict[str, Any]:
        """Writes one row everywhere, and returns it. `section` is the prefix of its names in the monitors."""
        self._add_notices()
        self._step = step
        samples = step * self._global_batch
        row = {"step": step, "samples": samples} | metrics
        self.folder.append(METRICS, [row])
        if self._listener:
            self._listener(as_written(row))
        if monitors := self._monitors:
            scalars = {f"{section}/{name}": float(value) for name, value in metrics.items() if name != "scored_on"}
            try:
                monitors.write(scalars, samples)
            except Exception as error:  # A logging library's failure must not end the run.
                self.close()
                notice(f"The monitors failed, so from step {step:,} on only {METRICS} is written: {first_line(error)}")
        return row

    def _add_notices(self) -> None:
        """Logs the notices that the user was given since the last row, for the report."""
        while unrecorded_notices:
            self.folder.append(NOTICES, [{"step": self._step, "notice": unrecorded_notices.popleft()}])

    def close(self, has_finished: bool = False) -> None:
        """Closes the monitors. Unless the run has finished, it waits only briefly, since the network may be down."""
        self._add_notices()
        monitors, self._monitors = self._monitors, None
        if monitors is None:
            return

        def close_monitors() -> None:
            with suppress(Exception):  # the library reports its own failures
                monitors.close(has_finished)

        closing_thread = threading.Thread(target=close_monitors, daemon=True)
        closing_thread.start()
        closing_thread.join(None if has_finished else UPLOAD_SECONDS)
