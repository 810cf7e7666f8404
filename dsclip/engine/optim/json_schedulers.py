"""The JSON's "scheduler" block: one of DeepSpeed's or torch's learning rate schedulers, used as it is written."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.optim import Optimizer

from dsclip.engine.json.file import AUTO
from dsclip.engine.json.screening import read_params
from dsclip.engine.optim.schedule import Schedule
from dsclip.engine.startup import deepspeed
from dsclip.errors import UserError, first_line

_PEAK_KEYS = ("warmup_max_lr", "max_lr", "cycle_max_lr")
_LENGTH_KEYS = ("total_num_steps", "total_steps", "T_max")
# Unlike its siblings, WarmupDecayLR does not fall back on the optimizer's learning rate.
_DEFAULT_PEAKS = {"WarmupDecayLR": 1e-3}
_DEFAULT_WARMUP_STEPS = 1000
"""The default of DeepSpeed's Warmup schedulers."""
_NEGLIGIBLE_LR_FRACTION = 1e-6
"""Below this fraction of the highest learning rate, a step learns nothing."""
_MAX_IDLE_FRACTION = 0.02
"""The fraction of a run's steps that may come after its schedule's end, as where a length was rounded."""


def overriding_peak(block: dict[str, Any], schedule: Schedule) -> float | None:
    """Returns the peak learning rate that this scheduler uses instead of the optimizer's, or None if it has none."""
    parameters = _parameters(block, schedule)
    for key in _PEAK_KEYS:
        if key in parameters:
            follows_optimizer = block["params"][key] == AUTO
            return None if follows_optimizer else parameters[key]
    return _DEFAULT_PEAKS.get(str(block.get("type")))


def gives_peak(block: dict[str, Any]) -> bool:
    """Returns whether the block gives a peak learning rate, as opposed to leaving it at the scheduler's default."""
    return any((block.get("params") or {}).get(key) is not None for key in _PEAK_KEYS)


def warmup_steps(block: dict[str, Any], schedule: Schedule) -> int:
    """Returns the warm-up steps to compare with --optim.warmup. Only DeepSpeed's Warmup schedulers have any."""
    if (block.get("params") or {}).get("warmup_num_steps") == AUTO:
        return schedule.warmup
    default_steps = _DEFAULT_WARMUP_STEPS if str(block.get("type")).startswith("Warmup") else 0
    return _parameters(block, schedule).get("warmup_num_steps", default_steps)


def _parameters(block: dict[str, Any], schedule: Schedule) -> dict[str, Any]:
    """Returns the block's "params", with each "auto" taken from `schedule`."""
    auto_values = {
        "warmup_min_lr": 0.0,
        "warmup_min_ratio": 0.0,
        "warmup_num_steps": max(1, schedule.warmup),
        **dict.fromkeys(_PEAK_KEYS, schedule.peak),
        **dict.fromkeys(_LENGTH_KEYS, schedule.steps),
    }
    return read_params("scheduler", block, auto_values)


def build(block: dict[str, Any], schedule: Schedule, optimizer: Optimizer) -> Any:
    """Returns the scheduler that the block names, with each "auto" taken from `schedule`."""
    name = str(block.get("type"))
    torch_class = getattr(torch.optim.lr_scheduler, name, None)
    scheduler_class = getattr(deepspeed().runtime.lr_schedules, name, torch_class)
    if not isinstance(scheduler_class, type) or name == "ReduceLROnPlateau":
        raise UserError(f'"scheduler.type" cannot be {name}. Try WarmupCosineLR or WarmupDecayLR.')
    try:
        return scheduler_class(optimizer, **_parameters(block, schedule))
    except (TypeError, ValueError, KeyError, ArithmeticError) as error:
        raise UserError(f'The JSON\'s "scheduler" block is wrong: {first_line(error)}') from error


@contextmanager
def step_order_warning_ignored() -> Iterator[None]:
    """Hides torch's warning about stepping a scheduler before its optimizer, for code that does so on purpose."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=r"Detected call of `lr_scheduler\.step\(\)` before")
        yield


def dry_run(block: dict[str, Any], schedule: Schedule, optimizer: Optimizer) -> str | None:
    """Steps through the whole schedule on a throwaway optimizer, and raises a `UserError` if the scheduler fails.

    Returns a message if the schedule ends well before the run does, and otherwise None.
    """
    scheduler, name = build(block, schedule, optimizer), block["type"]
    last_learning_step, highest_lr = 0, 0.0
    with step_order_warning_ignored():
        for step in range(1, schedule.steps + 1):
            lr = optimizer.param_groups[0]["lr"]
            highest_lr = max(highest_lr, lr)
            if lr > _NEGLIGIBLE_LR_FRACTION * highest_lr:
                last_learning_step = step
            try:
                scheduler.step()
            except (TypeError, ValueError, ArithmeticError) as error:
                raise UserError(
                    f"The JSON's scheduler, {name}, would fail at step {step:,} of {schedule.steps:,}: "
                    f'{first_line(error)}\nIf it is too short, write "{AUTO}" for its length.'
                ) from error

    parameters = _parameters(block, schedule)
    max_idle_steps = max(1, _MAX_IDLE_FRACTION * schedule.steps)
    min_length = schedule.steps - max_idle_steps
    too_short_keys = [key for key in _LENGTH_KEYS if parameters.get(key) and parameters[key] < min_length]
    if too_short_keys:
        advice = f'Write "{AUTO}" for "{too_short_keys[0]}"'
    else:
        advice = "It counts in steps, not in epochs. Change it"
    advice += " to fit it to the run, or shorten the run with --steps."
    if 0 < last_learning_step < min_length:
        return (
            f"The JSON's scheduler, {name}, is at a learning rate of about 0 after step {last_learning_step:,} "
            f"of {schedule.steps:,}, so the later steps learn nothing.\n{advice}"
        )
    if too_short_keys:
        length = parameters[too_short_keys[0]]
        return f"The JSON's scheduler, {name}, ends at step {length:,} of {schedule.steps:,}.\n{advice}"
    return None
