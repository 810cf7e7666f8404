"""A run's settings in one spelling, so that two runs differ only where they would train differently."""

import os
from typing import Any

# Each of these is one way among several to give a value. The report compares the value that came of them.
_SPELLINGS = {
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
_OUTCOMES = {
    "schedule.steps": "steps",
    "schedule.peak": "peak learning rate",
    "schedule.warmup": "steps of warm-up",
    "schedule.weight_decay": "weight decay",
    "ranks": "ranks",
}


def _in_one_spelling(value: Any) -> Any:
    if isinstance(value, list):
        return " ".join(str(_in_one_spelling(each)) for each in value)
    if isinstance(value, str) and value and "://" not in value:
        return os.path.normpath(value.removeprefix("local-dir:"))
    return value


def effective_settings(identity: dict[str, Any], first_logit_scale: float | None) -> dict[str, Any]:
    """By name, from the identity in run.json. A flag that is left to its default has the value None."""
    recorded = identity.get("adjustable", {})
    settings = {label: recorded[name] for name, label in _OUTCOMES.items() if name in recorded}
    if batch := identity.get("essential", {}).get("batch"):
        settings["batch"] = batch
    if first_logit_scale:
        settings["first temperature"] = f"{1 / first_logit_scale:.3g}"
    for name, value in recorded.items():
        is_switched_off = name.startswith("ds_config.") and value is False  # which the JSON need not say
        if name.startswith(("--", "ds_config.")) and name not in _SPELLINGS and not is_switched_off:
            settings[name] = _in_one_spelling(value)
    return settings


def differing_settings(of_each_run: list[dict[str, Any]]) -> list[str]:
    """The names of those in which the runs differ. A flag that a run has no record of is no difference."""
    differing = []
    for name in dict.fromkeys(name for settings in of_each_run for name in settings):
        values = [each.get(name) for each in of_each_run if name in each or name.startswith("ds_config.")]
        if any(value != values[0] for value in values):
            differing.append(name)
    return differing
