"""Normalises runs' settings, so that two runs differ only where they would train differently."""

import os
from typing import Any

# Each of these is one of several ways to set a value. The report leaves them out, and compares the resulting values.
_INDIRECT_SETTINGS = {
    "--ds_config",
    "--step.batch",
    "ds_config.train_batch_size",
    "ds_config.gradient_accumulation_steps",
    "--steps",
    "--epochs",
    "--optim.lr",
    "--optim.warmup",
    "--optim.weight_decay",
    "--temperature.start",
}
_RESOLVED_LABELS = {
    "schedule.steps": "steps",
    "schedule.peak": "peak learning rate",
    "schedule.warmup": "steps of warm-up",
    "schedule.weight_decay": "weight decay",
    "ranks": "ranks",
}


def _normalised(value: Any) -> Any:
    """Returns the value with lists joined and local paths in their shortest form."""
    if isinstance(value, list):
        return " ".join(str(_normalised(item)) for item in value)
    if isinstance(value, str) and value and "://" not in value:
        return os.path.normpath(value.removeprefix("local-dir:"))
    return value


def effective_settings(identity: dict[str, Any], first_logit_scale: float | None) -> dict[str, Any]:
    """Returns a run's settings by name, from the "identity" entry of its run.json. An unset flag is None."""
    recorded_settings = identity.get("adjustable", {})
    settings = {label: recorded_settings[name] for name, label in _RESOLVED_LABELS.items() if name in recorded_settings}
    if batch := identity.get("essential", {}).get("batch"):
        settings["batch"] = batch
    if first_logit_scale:
        settings["first temperature"] = f"{1 / first_logit_scale:.3g}"
    for name, value in recorded_settings.items():
        is_switched_off = name.startswith("ds_config.") and value is False  # the same as a missing key
        if name.startswith(("--", "ds_config.")) and name not in _INDIRECT_SETTINGS and not is_switched_off:
            settings[name] = _normalised(value)
    return settings


def differing_settings(settings_by_run: list[dict[str, Any]]) -> list[str]:
    """Returns the names of the settings in which the runs differ. A flag that a run did not record is no difference."""
    differing_names = []
    for name in dict.fromkeys(name for settings in settings_by_run for name in settings):
        is_json_key = name.startswith("ds_config.")  # For those, a missing key does count as a value.
        values = [settings.get(name) for settings in settings_by_run if name in settings or is_json_key]
        if any(value != values[0] for value in values):
            differing_names.append(name)
    return differing_names
