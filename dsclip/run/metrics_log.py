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
from dsclip.storage.run_folder import METRICS, NOTICES, WANDB, RunFolder, read_json, with_json_safe_numbers
from dsclip.utils.console import notice, unrecorded_notices

MetricsCallback = Callable[[dict[str, Any]], None]
MAX_UPLOAD_SECONDS = 10
"""How long a stopping run waits for its monitors to upload. A launcher kills the run 30 s after the signal."""


def _choose_wandb_id(folder: RunFolder, resumes: bool) -> str:
    """Returns the run's id in W&B, and stores it. A run that starts again from step 0 gets a new id."""
    stored_id = read_json(folder.path / WANDB).get("id") if resumes else None
    run_id = os.environ.get("WANDB_RUN_ID") or stored_id or uuid.uuid4().hex[:8]
    folder.write(WANDB, {"id": run_id})
    return run_id


class MetricsLog:
    """A run's log of metrics and notices. The first rank writes it, and every rank keeps the evaluations in memory."""

    def __init__(
        self, folder: RunFolder, settings: Settings, steps_done: int, comm: Comm, on_metrics: MetricsCallback | None
    ) -> None:
        """Opens the log, and drops the rows that an earlier process wrote after step `steps_done`."""
        self.folder, self._global_batch = folder, settings.batch
        self._on_metrics = on_metrics if comm.rank == 0 else None
        self._monitors: Monitors | None = None
        if (monitor_configs := enabled_monitors(settings)) and comm.rank == 0:
            wandb_id = _choose_wandb_id(folder, resumes=steps_done > 0) if "wandb" in monitor_configs else ""
            self._monitors = Monitors(monitor_configs, wandb_id)
        self.evaluations = folder.rewind(steps_done)
        """The evaluations' rows of metrics.jsonl, oldest first."""
        self._last_step_number = steps_done
        self._add_notices()

    def add_step(self, step_number: int, metrics: dict[str, Any]) -> dict[str, Any]:
        """Logs a step's metrics, and returns its row."""
        return self._add_row("Train", step_number, metrics)

    def add_evaluation(self, step_number: int, scores: dict[str, Any]) -> None:
        """Logs the scores of the model after this step."""
        self.evaluations.append(self._add_row("Eval", step_number, scores))

    def _add_row(self, section: str, step_number: int, metrics: dict[str, Any]) -> dict[str, Any]:
        """Writes one row everywhere, and returns it. `section` is the prefix of its names in the monitors."""
        self._add_notices()
        self._last_step_number = step_number
        samples_seen = step_number * self._global_batch
        row = {"step": step_number, "samples": samples_seen} | metrics
        self.folder.append(METRICS, [row])
        if self._on_metrics:
            self._on_metrics(with_json_safe_numbers(row))
        if monitors := self._monitors:
            # "scored_on" is a fingerprint of the evaluation data, and no measurement.
            scalars = {f"{section}/{name}": float(value) for name, value in metrics.items() if name != "scored_on"}
            try:
                monitors.write(scalars, samples_seen)
            except Exception as error:  # A logging library's failure must not end the run.
                self.close()
                cause = first_line(error)
                notice(f"The monitors failed, so from step {step_number:,} on only {METRICS} is written: {cause}")
        return row

    def _add_notices(self) -> None:
        """Logs the notices that the user was given since the last row, for the report."""
        while unrecorded_notices:
            self.folder.append(NOTICES, [{"step": self._last_step_number, "notice": unrecorded_notices.popleft()}])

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
        closing_thread.join(None if has_finished else MAX_UPLOAD_SECONDS)
