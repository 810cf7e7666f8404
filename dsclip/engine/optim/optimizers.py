"""The JSON's optimizer and scheduler blocks, built from torch so that nothing needs a compiler."""

import dataclasses
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from timm.optim import Lion
from torch.optim import Optimizer

from dsclip.config import OptimConfig
from dsclip.engine.json.file import AUTO
from dsclip.engine.json.screening import read_params
from dsclip.engine.json.settings import Settings
from dsclip.engine.optim import json_schedulers
from dsclip.engine.optim.muon import Muon
from dsclip.engine.optim.schedule import Schedule
from dsclip.errors import UserError, first_line, require
from dsclip.utils.console import notice
from dsclip.utils.units import pluralize

CLIP_BETAS, CLIP_EPS = (0.9, 0.98), 1e-6

# ZeRO flattens all layers into one vector, so only element-wise optimizers stay correct.
_TORCH_OPTIMIZER_NAMES = ("Adam", "AdamW", "SGD", "RMSprop", "Adagrad", "Adamax", "RAdam")
_OPTIMIZER_CLASSES: dict[str, Any] = {name.lower(): getattr(torch.optim, name) for name in _TORCH_OPTIMIZER_NAMES}
_OPTIMIZER_CLASSES["lion"] = Lion


def _class_and_options(settings: Settings, schedule: Schedule, flags: OptimConfig) -> tuple[Any, dict[str, Any]]:
    """Returns the torch optimizer class that does what DeepSpeed would for the JSON's block, and its arguments."""
    defaults = {"lr": schedule.peak, "betas": CLIP_BETAS, "eps": CLIP_EPS, "weight_decay": schedule.weight_decay}
    block = settings.user_json.get("optimizer") or {"type": "AdamW", "params": dict.fromkeys(defaults, AUTO)}
    name = str(block.get("type")).lower()
    require(name != "muon", 'For Muon, remove the JSON\'s "optimizer" block, and add --optim.kind muon.')
    require(name in _OPTIMIZER_CLASSES, f'"optimizer.type" must be one of {", ".join(_TORCH_OPTIMIZER_NAMES)} or Lion.')
    options = {"lr": schedule.peak} | read_params("optimizer", block, defaults)

    # DeepSpeed's Adam decouples its weight decay unless told otherwise, and has none by default.
    if options.pop("adam_w_mode", True) and name == "adam":
        name = "adamw"
    if not options.pop("torch_adam", False):
        options.setdefault("weight_decay", flags.weight_decay or 0.0)
    require(options.pop("bias_correction", True), 'Remove "optimizer.params.bias_correction".')
    if flags.kind == "muon":
        if name != "adamw":
            raise UserError('Muon shares its settings with AdamW. Make that the JSON\'s "optimizer", or remove it.')
        return Muon, {key: value for key, value in options.items() if key not in ("fused", "foreach")}
    if settings.autocast_dtype == torch.float16:
        options.pop("fused", None)  # a fused step unscales inside its kernel, after dsclip has clipped
    elif name in ("adam", "adamw"):
        options.setdefault("fused", not options.get("foreach"))
    return _OPTIMIZER_CLASSES[name], options


@dataclass(frozen=True)
class UpdateRule:
    """Describes a run's optimizer and learning rate schedule, and builds them for the towers and the temperature."""

    optimizer_class: Any
    """The optimizer's class."""
    options: dict[str, Any]
    """The keyword arguments of that class."""
    schedule: Schedule
    scheduler_block: dict[str, Any] | None
    """The JSON's "scheduler", which replaces the curve of `schedule` if it is given."""
    only_tower_lrs: bool = False
    """Whether the run's learning rate is 0, so that only towers with a rate of their own train.

    The schedule then peaks at the highest of those rates.
    """

    @classmethod
    def read(
        cls,
        settings: Settings,
        schedule: Schedule,
        flags: OptimConfig,
        recorded_settings: Mapping[str, Any] | None = None,
    ) -> "UpdateRule":
        """Combines the JSON's optimizer and scheduler blocks with the --optim flags and their defaults.

        A wrong block raises a `UserError` here, before training starts. For a resumed run, `recorded_settings`
        holds the settings that it was saved with, by flag. If the run began with a problem, that gives only a
        notice.
        """
        recorded_settings = recorded_settings or {}
        optimizer_class, options = _class_and_options(settings, schedule, flags)
        scheduler_block = settings.user_json.get("scheduler") or None
        require(
            not scheduler_block or flags.schedule == "cosine",
            'For --optim.schedule wsd, remove the JSON\'s "scheduler" block.',
        )
        scheduler_peak_lr = json_schedulers.overriding_peak(scheduler_block, schedule) if scheduler_block else None
        peak = options["lr"] if scheduler_peak_lr is None else scheduler_peak_lr
        if scheduler_block and peak != options["lr"]:
            _report_scheduler_peak(scheduler_block, peak, options["lr"], is_resumed=bool(recorded_settings))

        highest_tower_lr = max(flags.image_lr or 0, flags.text_lr or 0)
        only_tower_lrs = peak == 0 and highest_tower_lr > 0
        if only_tower_lrs:
            require(scheduler_peak_lr is None, "The JSON's scheduler has a peak learning rate of 0, so nothing trains.")
            peak = options["lr"] = highest_tower_lr

        rule = cls(optimizer_class, options, dataclasses.replace(schedule, peak=peak), scheduler_block, only_tower_lrs)
        throwaway_optimizer = rule.optimizer([torch.zeros(1)])
        if scheduler_block:
            problem = json_schedulers.dry_run(scheduler_block, rule.schedule, throwaway_optimizer)
            has_same_length = recorded_settings.get("schedule.steps") == schedule.steps
            _refuse_or_notice(problem, run_began_with_it=has_same_length)
        warmup = json_schedulers.warmup_steps(scheduler_block, schedule) if scheduler_block else schedule.warmup
        effective_values = {
            "lr": 0 if only_tower_lrs else peak,
            "weight_decay": options.get("weight_decay", 0),
            "warmup": warmup,
        }
        _check_flags_take_effect(flags, effective_values, recorded_settings)
        if warmup > schedule.steps:
            notice("The run ends before its warm-up does, so it never reaches the peak learning rate.")
        return rule

    def lr_factor(self, tower_lr: float | None, fraction: float = 1.0) -> float:
        """Returns the ratio of a parameter group's learning rate to the schedule's.

        The group peaks at `tower_lr` if that is given, and otherwise at `fraction` times the run's learning rate.
        """
        if tower_lr is not None and self.schedule.peak:
            return tower_lr / self.schedule.peak
        return 0.0 if self.only_tower_lrs else fraction

    def describe(self) -> str:
        """Returns the optimizer and its schedule in one line, for the run's summary."""
        curve_text = f"{pluralize(self.schedule.warmup, 'step')} of warm-up, {self.schedule.describe_decay()}"
        if self.scheduler_block:
            curve_text = self.scheduler_block["type"]
        scope_text = " (0 outside the towers that have their own)" if self.only_tower_lrs else ""
        return f"{self.optimizer_class.__name__}, learning rate {self.schedule.peak:.3g}{scope_text}, {curve_text}"

    def states_per_weight(self) -> int:
        """Returns how many state values the optimizer keeps for each weight, such as 2 for Adam's two moments."""
        probe = torch.zeros(2)
        probe.grad = torch.zeros(2)
        optimizer = self.optimizer([probe])
        optimizer.step()
        state = optimizer.state[probe]
        # A state for each weight has the parameter's shape, unlike the count of steps.
        return sum(torch.is_tensor(value) and value.shape == probe.shape for value in state.values())

    def optimizer(self, groups: Iterable[Any]) -> Optimizer:
        """Returns a new optimizer over these parameters or parameter groups."""
        try:
            return self.optimizer_class(groups, **self.options)
        except (TypeError, ValueError, IndexError) as error:
            raise UserError(f'The JSON\'s "optimizer" block is wrong: {first_line(error)}') from error

    def scheduler(self, optimizer: Optimizer) -> Any:
        """Returns a new scheduler that drives this optimizer's learning rate."""
        if self.scheduler_block:
            return json_schedulers.build(self.scheduler_block, self.schedule, optimizer)
        return torch.optim.lr_scheduler.LambdaLR(optimizer, self.schedule.fraction_of_peak)


def _refuse_or_notice(problem: str | None, run_began_with_it: bool) -> None:
    """Raises the problem, if there is one. A resumed run that began with it gets only a notice, so it can finish."""
    if problem and run_began_with_it:
        notice(f"This run goes on as it began, by the DeepSpeed JSON. {problem}")
    elif problem:
        raise UserError(problem)


def _check_flags_take_effect(
    flags: OptimConfig, effective_values: dict[str, float], recorded_settings: Mapping[str, Any]
) -> None:
    """Refuses an --optim flag that was given, if the JSON makes the run use another value."""
    for name, json_value in effective_values.items():
        flag_value = getattr(flags, name)
        if flag_value not in (None, json_value):
            problem = (
                f"--optim.{name} is {flag_value:g}, and the DeepSpeed JSON makes it {json_value:g}.\n"
                f'For the flag\'s value, write "{AUTO}" in the JSON, or remove that block. '
                f"For the JSON's, leave the flag out, or give --optim.{name} null where a recipe sets it."
            )
            _refuse_or_notice(problem, run_began_with_it=recorded_settings.get(f"--optim.{name}") == flag_value)


def _report_scheduler_peak(block: dict[str, Any], peak: float, optimizer_lr: float, is_resumed: bool) -> None:
    """Reports that the scheduler overrides the optimizer's rate. Refuses if it does so only by its own default."""
    statement = f"The JSON's scheduler, {block.get('type')}, sets the peak learning rate to {peak:g}"
    if json_schedulers.gives_peak(block):
        notice(f"{statement}.")
    else:
        advice = f'Add "warmup_max_lr": "{AUTO}" to its "params", or the rate that you mean.'
        problem = f"{statement} by a default of its own, in place of {optimizer_lr:g}. {advice}"
        _refuse_or_notice(problem, run_began_with_it=is_resumed)
