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
from dsclip.engine.json.screening import parameters_of
from dsclip.engine.json.settings import Settings
from dsclip.engine.optim import json_schedulers
from dsclip.engine.optim.muon import Muon
from dsclip.engine.optim.schedule import Schedule
from dsclip.errors import UserError, first_line, require
from dsclip.utils.console import notice
from dsclip.utils.units import counted

CLIP_BETAS, CLIP_EPS = (0.9, 0.98), 1e-6

# ZeRO flattens all layers into one vector, so only rules that treat each element alone stay right.
_NAMES = ("Adam", "AdamW", "SGD", "RMSprop", "Adagrad", "Adamax", "RAdam")
_KINDS: dict[str, Any] = {name.lower(): getattr(torch.optim, name) for name in _NAMES} | {"lion": Lion}


def _kind_and_options(settings: Settings, schedule: Schedule, flags: OptimConfig) -> tuple[Any, dict[str, Any]]:
    """The torch optimizer that does what DeepSpeed would do for the JSON's block, and its arguments."""
    defaults = {"lr": schedule.peak, "betas": CLIP_BETAS, "eps": CLIP_EPS, "weight_decay": schedule.weight_decay}
    block = settings.written.get("optimizer") or {"type": "AdamW", "params": dict.fromkeys(defaults, AUTO)}
    name = str(block.get("type")).lower()
    require(name != "muon", 'For Muon, remove the JSON\'s "optimizer" block, and add --optim.kind muon.')
    require(name in _KINDS, f'"optimizer.type" must be one of {", ".join(_NAMES)} or Lion.')
    options = {"lr": schedule.peak} | parameters_of("optimizer", block, defaults)

    # DeepSpeed's Adam decouples its weight decay unless told otherwise, and has none by default.
    if options.pop("adam_w_mode", True) and name == "adam":
        name = "adamw"
    if not options.pop("torch_adam", False):
        options.setdefault("weight_decay", flags.weight_decay or 0.0)
    require(options.pop("bias_correction", True), 'Remove "optimizer.params.bias_correction".')
    if flags.kind == "muon":
        require(
            name == "adamw", 'Muon shares its settings with AdamW. Make that the JSON\'s "optimizer", or remove it.'
        )
        return Muon, {key: value for key, value in options.items() if key not in ("fused", "foreach")}
    if settings.autocast_dtype == torch.float16:
        options.pop("fused", None)  # a fused step unscales inside its kernel, after dsclip has clipped
    elif name in ("adam", "adamw"):
        options.setdefault("fused", not options.get("foreach"))
    return _KINDS[name], options


@dataclass(frozen=True)
class UpdateRule:
    """One optimizer and one schedule, for the towers and the temperature alike."""

    kind: Any
    options: dict[str, Any]
    schedule: Schedule
    scheduler_block: dict[str, Any] | None
    only_own_rates: bool = False
    """The run's learning rate is 0, and a tower has its own. The schedule then follows the fastest tower."""

    @classmethod
    def read(
        cls, settings: Settings, schedule: Schedule, flags: OptimConfig, recorded: Mapping[str, Any] | None = None
    ) -> "UpdateRule":
        """Combine the JSON's blocks with the flags and their defaults. A wrong block is refused here, at the start.

        `recorded` has the adjustable settings of a run that resumes. What it began with gets a notice, and no refusal.
        """
        recorded = recorded or {}
        kind, options = _kind_and_options(settings, schedule, flags)
        block = settings.written.get("scheduler") or None
        require(
            not block or flags.schedule == "cosine", 'For --optim.schedule wsd, remove the JSON\'s "scheduler" block.'
        )
        scheduler_peak = json_schedulers.own_peak(block, schedule) if block else None
        peak = options["lr"] if scheduler_peak is None else scheduler_peak
        if block and peak != options["lr"]:
            _explain_schedulers_peak(block, peak, options["lr"], is_resumed=bool(recorded))

        fastest_tower = max(flags.image_lr or 0, flags.text_lr or 0)
        only_own_rates = peak == 0 and fastest_tower > 0
        if only_own_rates:
            require(scheduler_peak is None, "The JSON's scheduler has a peak learning rate of 0, so nothing trains.")
            peak = options["lr"] = fastest_tower

        rule = cls(kind, options, dataclasses.replace(schedule, peak=peak), block, only_own_rates)
        spare = rule.optimizer([torch.zeros(1)])
        if block:
            fault = json_schedulers.rehearse(block, rule.schedule, spare)
            _refuse(fault, is_under_way=recorded.get("schedule.steps") == schedule.steps)
        warmup = json_schedulers.warmup_steps(block, schedule) if block else schedule.warmup
        in_effect = {
            "lr": 0 if only_own_rates else peak,
            "weight_decay": options.get("weight_decay", 0),
            "warmup": warmup,
        }
        for name, value in in_effect.items():
            given = getattr(flags, name)
            if given not in (None, value):
                _refuse(_contradiction(name, given, value), is_under_way=recorded.get(f"--optim.{name}") == given)
        if warmup > schedule.steps:
            notice("The run ends before its warm-up does, so it never reaches the peak learning rate.")
        return rule

    def lr_factor(self, own_lr: float | None, fraction: float = 1.0) -> float:
        """A group's learning rate over the schedule's. It peaks at `own_lr`, or else at this fraction of the run's."""
        if own_lr is not None and self.schedule.peak:
            return own_lr / self.schedule.peak
        return 0.0 if self.only_own_rates else fraction

    def describe(self) -> str:
        """The optimizer and its schedule, for the run's summary."""
        shape = f"{counted(self.schedule.warmup, 'step')} of warm-up, {self.schedule.describe_decay()}"
        if self.scheduler_block:
            shape = self.scheduler_block["type"]
        scope = " (0 outside the towers that have their own)" if self.only_own_rates else ""
        return f"{self.kind.__name__}, learning rate {self.schedule.peak:.3g}{scope}, {shape}"

    def averages(self) -> int:
        """How many values the optimizer keeps for each parameter."""
        probe = torch.zeros(2)
        probe.grad = torch.zeros(2)
        optimizer = self.optimizer([probe])
        optimizer.step()
        return sum(torch.is_tensor(value) and value.shape == probe.shape for value in optimizer.state[probe].values())

    def optimizer(self, groups: Iterable[Any]) -> Optimizer:
        """A new optimizer over these parameters or parameter groups."""
        try:
            return self.kind(groups, **self.options)
        except (TypeError, ValueError, IndexError) as error:
            raise UserError(f'The JSON\'s "optimizer" block is wrong: {first_line(error)}') from error

    def scheduler(self, optimizer: Optimizer) -> Any:
        """A new scheduler that drives this optimizer's learning rate."""
        if self.scheduler_block:
            return json_schedulers.build(self.scheduler_block, self.schedule, optimizer)
        return torch.optim.lr_scheduler.LambdaLR(optimizer, self.schedule.fraction_of_peak)


def _refuse(fault: str | None, is_under_way: bool) -> None:
    """A run that began in this way goes on in it."""
    if fault and is_under_way:
        notice(f"This run goes on as it began, by the DeepSpeed JSON. {fault}")
    elif fault:
        raise UserError(fault)


def _contradiction(flag: str, given: float, in_json: float) -> str:
    return (
        f"--optim.{flag} is {given:g}, and the DeepSpeed JSON makes it {in_json:g}.\n"
        f'For the flag\'s value, write "{AUTO}" in the JSON, or remove that block. '
        f"For the JSON's, leave the flag out, or give --optim.{flag} null where a recipe sets it."
    )


def _explain_schedulers_peak(block: dict[str, Any], peak: float, optimizers_rate: float, is_resumed: bool) -> None:
    said = f"The JSON's scheduler, {block.get('type')}, sets the peak learning rate to {peak:g}"
    if json_schedulers.states_peak(block):
        notice(f"{said}.")
    else:
        advice = f'Add "warmup_max_lr": "{AUTO}" to its "params", or the rate that you mean.'
        _refuse(f"{said} by a default of its own, in place of {optimizers_rate:g}. {advice}", is_resumed)
