"""The JSON's "scheduler" block: one of DeepSpeed's or torch's learning rate schedulers, used as it is written."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.optim import Optimizer

from dsclip.engine.json.file import AUTO
from dsclip.engine.json.screening import parameters_of
from dsclip.engine.optim.schedule import Schedule
from dsclip.engine.startup import deepspeed
from dsclip.errors import UserError, first_line

_PEAK_KEYS = ("warmup_max_lr", "max_lr", "cycle_max_lr")
_LENGTH_KEYS = ("total_num_steps", "total_steps", "T_max")
# Unlike its siblings, WarmupDecayLR does not fall back on the optimizer's learning rate.
_DEFAULT_PEAKS = {"WarmupDecayLR": 1e-3}
_DEFAULT_WARMUP = 1000
"""That of DeepSpeed's Warmup schedulers."""
_NEGLIGIBLE = 1e-6
"""Below this fraction of the highest learning rate, a step learns nothing."""
_MOST_IDLE = 0.02
"""The fraction of a run's steps that may come after its schedule's end, as where a length was rounded."""


def own_peak(block: dict[str, Any], schedule: Schedule) -> float | None:
    """The peak learning rate that this scheduler puts in place of the optimizer's, if it does."""
    parameters = _parameters(block, schedule)
    for key in _PEAK_KEYS:
        if key in parameters:
            return None if block["params"][key] == AUTO else parameters[key]
    return _DEFAULT_PEAKS.get(str(block.get("type")))


def states_peak(block: dict[str, Any]) -> bool:
    """Whether the block itself gives a peak learning rate."""
    return any((block.get("params") or {}).get(key) is not None for key in _PEAK_KEYS)


def warmup_steps(block: dict[str, Any], schedule: Schedule) -> int:
    """The steps of warm-up that --optim.warmup can speak of. Only DeepSpeed's Warmup schedulers have them."""
    if (block.get("params") or {}).get("warmup_num_steps") == AUTO:
        return schedule.warmup
    default = _DEFAULT_WARMUP if str(block.get("type")).startswith("Warmup") else 0
    return _parameters(block, schedule).get("warmup_num_steps", default)


def _parameters(block: dict[str, Any], schedule: Schedule) -> dict[str, Any]:
    automatic = {
        "warmup_min_lr": 0.0,
        "warmup_min_ratio": 0.0,
        "warmup_num_steps": max(1, schedule.warmup),
        **dict.fromkeys(_PEAK_KEYS, schedule.peak),
        **dict.fromkeys(_LENGTH_KEYS, schedule.steps),
    }
    return parameters_of("scheduler", block, automatic)


def build(block: dict[str, Any], schedule: Schedule, optimizer: Optimizer) -> Any:
    """The scheduler that the block names, with each "auto" taken from `schedule`."""
    name = str(block.get("type"))
    kind = getattr(deepspeed().runtime.lr_schedules, name, getattr(torch.optim.lr_scheduler, name, None))
    if not isinstance(kind, type) or name == "ReduceLROnPlateau":
        raise UserError(f'"scheduler.type" cannot be {name}. Try WarmupCosineLR or WarmupDecayLR.')
    try:
        return kind(optimizer, **_parameters(block, schedule))
    except (TypeError, ValueError, KeyError, ArithmeticError) as error:
        raise UserError(f'The JSON\'s "scheduler" block is wrong: {first_line(error)}') from error


@contextmanager
def without_an_update() -> Iterator[None]:
    """For moving a scheduler ahead of its optimizer, which torch would warn about."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=r"Detected call of `lr_scheduler\.step\(\)` before")
        yield


def rehearse(block: dict[str, Any], schedule: Schedule, optimizer: Optimizer) -> str | None:
    """Run through the whole schedule on a spare optimizer, and refuse one that would fail.

    If it ends well before the run does, returns a message that says so.
    """
    scheduler, name = build(block, schedule, optimizer), block["type"]
    last_learning_step, highest = 0, 0.0
    with without_an_update():
        for step in range(1, schedule.steps + 1):
            rate = optimizer.param_groups[0]["lr"]
            highest = max(highest, rate)
            if rate > _NEGLIGIBLE * highest:
                last_learning_step = step
            try:
                scheduler.step()
            except (TypeError, ValueError, ArithmeticError) as error:
                raise UserError(
                    f"The JSON's scheduler, {name}, would fail at step {step:,} of {schedule.steps:,}: "
                    f'{first_line(error)}\nIf it is too short, write "{AUTO}" for its length.'
                ) from error

    parameters, enough = _parameters(block, schedule), schedule.steps - max(1, _MOST_IDLE * schedule.steps)
    short = [key for key in _LENGTH_KEYS if parameters.get(key) and parameters[key] < enough]
    advice = f'Write "{AUTO}" for "{short[0]}"' if short else "It counts in steps, not in epochs. Change it"
    advice += " to fit it to the run, or shorten the run with --steps."
    if 0 < last_learning_step < enough:
        return (
            f"The JSON's scheduler, {name}, is at a learning rate of about 0 after step {last_learning_step:,} "
            f"of {schedule.steps:,}, so the later steps learn nothing.\n{advice}"
        )
    if short:
        return f"The JSON's scheduler, {name}, ends at step {parameters[short[0]]:,} of {schedule.steps:,}.\n{advice}"
    return None
