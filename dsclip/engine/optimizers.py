"""The JSON's optimizer and scheduler blocks, built from torch so that nothing needs a compiler."""

import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from timm.optim import Lion
from torch.optim import Optimizer

from dsclip.config import OptimConfig
from dsclip.engine.schedule import WARMUP_STEPS, Schedule
from dsclip.engine.settings import AUTO, Settings
from dsclip.engine.startup import deepspeed
from dsclip.errors import UserError, first_line, require
from dsclip.utils.console import notice

CLIP_BETAS, CLIP_EPS = (0.9, 0.98), 1e-6

# ZeRO flattens all layers into one vector, so only rules that treat each element alone stay right.
_NAMES = ("Adam", "AdamW", "SGD", "RMSprop", "Adagrad", "Adamax", "RAdam")
_KINDS: dict[str, Any] = {name.lower(): getattr(torch.optim, name) for name in _NAMES} | {"lion": Lion}


def _fill_auto(block: str, params: dict[str, Any], values: dict[str, Any]) -> dict[str, Any]:
    for key, value in params.items():
        require(value != AUTO or key in values, f'"{block}.params.{key}" cannot be "auto". Give a value.')
    return {key: values[key] if value == AUTO else value for key, value in params.items()}


@dataclass(frozen=True)
class UpdateRule:
    """One optimizer and one schedule, for the towers and the temperature alike."""

    kind: Any
    options: dict[str, Any]
    schedule: Schedule
    scheduler_block: dict[str, Any] | None

    @classmethod
    def read(cls, settings: Settings, schedule: Schedule, flags: OptimConfig) -> "UpdateRule":
        defaults = {"lr": schedule.peak, "betas": CLIP_BETAS, "eps": CLIP_EPS}
        defaults["weight_decay"] = schedule.weight_decay
        block = settings.written.get("optimizer") or {"type": "AdamW", "params": defaults}
        name = str(block.get("type")).lower()
        require(name in _KINDS, f'"optimizer.type" must be one of {", ".join(_NAMES)} or Lion.')
        options = {"lr": schedule.peak} | _fill_auto("optimizer", block.get("params", {}), defaults)
        # DeepSpeed's Adam decouples its decay unless told otherwise, and has none by default.
        if options.pop("adam_w_mode", True) and name == "adam":
            name = "adamw"
        if not options.pop("torch_adam", False):
            options.setdefault("weight_decay", flags.weight_decay or 0.0)
        require(options.pop("bias_correction", True), 'Remove "optimizer.params.bias_correction".')
        # A fused step unscales inside its kernel, after dsclip has clipped.
        if name in ("adam", "adamw") and settings.autocast_dtype != torch.float16:
            options.setdefault("fused", not options.get("foreach"))

        schedule = dataclasses.replace(schedule, peak=options["lr"])
        rule = cls(_KINDS[name], options, schedule, settings.written.get("scheduler") or None)
        rule.scheduler(rule.optimizer([torch.zeros(1)]))  # refuse a wrong block before anything slow
        rule._explain(flags)
        return rule

    def _explain(self, flags: OptimConfig) -> None:
        scheduled = (self.scheduler_block or {}).get("params", {})
        overruled = {
            "lr": flags.lr != self.options["lr"] or scheduled.get("warmup_max_lr", AUTO) not in (AUTO, flags.lr),
            "weight_decay": flags.weight_decay != self.options.get("weight_decay"),
            "warmup": self.scheduler_block and scheduled.get("warmup_num_steps") not in (AUTO, flags.warmup),
        }
        for flag, differs in overruled.items():
            if differs and getattr(flags, flag) is not None:
                notice(f'The DeepSpeed JSON overrules --optim.{flag}. Write "auto" there to use the flag.')
        if self.scheduler_block and scheduled.get("warmup_num_steps") != AUTO:
            return
        if flags.warmup is None and self.schedule.warmup < WARMUP_STEPS:
            notice(f"The run is short, so warm-up takes {self.schedule.warmup:,} steps, not {WARMUP_STEPS:,}.")
        elif self.schedule.warmup > self.schedule.steps:
            notice("The run ends before its warm-up does, so it never reaches the peak rate.")

    def describe(self) -> str:
        shape = f"{self.schedule.warmup:,} steps of warm-up, cosine decay"
        shape = self.scheduler_block["type"] if self.scheduler_block else shape
        return f"{self.kind.__name__}, rate {self.schedule.peak:.3g}, {shape}"

    def averages(self) -> int:
        """How many values the optimizer keeps for each parameter."""
        probe = torch.zeros(2)
        probe.grad = torch.zeros(2)
        optimizer = self.optimizer([probe])
        optimizer.step()
        return sum(torch.is_tensor(value) and value.shape == probe.shape for value in optimizer.state[probe].values())

    def optimizer(self, groups: Iterable[Any]) -> Optimizer:
        try:
            return self.kind(groups, **self.options)
        except (TypeError, ValueError) as error:
            raise UserError(f'The JSON\'s "optimizer" block is wrong: {first_line(error)}') from error

    def scheduler(self, optimizer: Optimizer) -> Any:
        if self.scheduler_block is None:
            return torch.optim.lr_scheduler.LambdaLR(optimizer, self.schedule.share_of_peak)
        name = str(self.scheduler_block.get("type"))
        kind = getattr(deepspeed().runtime.lr_schedules, name, getattr(torch.optim.lr_scheduler, name, None))
        if not isinstance(kind, type) or name == "ReduceLROnPlateau":
            raise UserError(f'"scheduler.type" cannot be {name}. Try WarmupCosineLR or WarmupDecayLR.')
        values = {
            "warmup_min_lr": 0.0,
            "warmup_min_ratio": 0.0,
            "warmup_max_lr": self.schedule.peak,
            "warmup_num_steps": max(1, self.schedule.warmup),
            "total_num_steps": self.schedule.steps,
        }
        try:
            return kind(optimizer, **_fill_auto("scheduler", self.scheduler_block.get("params", {}), values))
        except (TypeError, ValueError) as error:
            raise UserError(f'The JSON\'s "scheduler" block is wrong: {first_line(error)}') from error
