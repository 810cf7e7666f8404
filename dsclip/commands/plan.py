import dataclasses
import json
import re
import shlex
from pathlib import Path
from typing import Any

import torch

from dsclip.commands.options import PlanConfig
from dsclip.config import TrainConfig
from dsclip.engine.settings import MICRO, read_json, resolve
from dsclip.errors import require
from dsclip.planner.estimate import ALLOCATOR_SLACK, CUDA_CONTEXT_BYTES, Estimator
from dsclip.planner.layouts import Plan, fastest_plan, layouts
from dsclip.planner.training import refuse_auto_if_it_matters
from dsclip.training.identity import flattened
from dsclip.utils.console import format_size, parse_size, say
from dsclip.utils.files import require_replaceable

DEFAULT_BATCH, DEFAULT_MEMORY = 32768, "24GiB"


def _command(config: PlanConfig, path: Path, memory: str) -> str:
    """The training command, with the flags that the plan was asked about."""
    words = ["deepspeed", *(["--hostfile", "hostfile"] if config.nodes > 1 else [])]
    words += ["--num_gpus", str(config.ranks // config.nodes), "--module", "dsclip.train"]
    words += ["--ds_config", str(path), "--memory", memory]
    given, defaults = flattened(dataclasses.asdict(config)), flattened(dataclasses.asdict(TrainConfig()))
    given["model.name"] = config.model.name or "ViT-B-32"
    for flag in sorted(defaults.keys() - {"ds_config", "out", "memory", "host_memory"}):
        if (value := given[flag]) != defaults[flag]:
            words += [
                f"--{flag}",
                *(value if isinstance(value, list) else [json.dumps(value) if isinstance(value, bool) else str(value)]),
            ]
    return shlex.join(words)


def _show(plan: Plan, memory: int) -> None:
    say(f"{plan.settings.describe()}; {plan.chunking.describe()}\n")
    say(f"Device: {format_size(plan.device.peak)} of {format_size(memory)}, in the {plan.device.phase} phase (traced)")
    margin = f"margin ({ALLOCATOR_SLACK:.0%} + {format_size(CUDA_CONTEXT_BYTES)})"
    for name, size in (plan.device.parts | {margin: plan.device.margin}).items():
        say(f"  {name:32}{format_size(size):>12}")
    say(f"Host: {format_size(sum(plan.host.values()))} a node")
    for name, size in plan.host.items():
        say(f"  {name:32}{format_size(size):>12}")


def run(config: PlanConfig) -> dict[str, Any]:
    gpu, budget = torch.device("cuda"), config.memory or DEFAULT_MEMORY
    memory = parse_size(budget, "--memory")
    estimator, batch = Estimator(config, gpu), config.batch or config.step.batch
    if config.ds_config:
        choices = [resolve(read_json(config.ds_config), config.ranks, gpu, batch)]
    else:
        batch = batch or DEFAULT_BATCH
        require(batch % config.ranks == 0, f"A batch of {batch:,} does not divide among {config.ranks} ranks.")
        choices = list(layouts(estimator, batch, config.ranks, config.precision))
    if not choices[0].micro:
        refuse_auto_if_it_matters(config, estimator.model)
    host_limit = parse_size(config.host_memory, "--host_memory") if config.host_memory else None
    plan = fastest_plan(estimator, choices, memory, host_limit, config.nodes)

    name = (
        f"{Path(estimator.model.name).stem}-batch{plan.settings.batch}-queue{config.queue.size}-{config.ranks}x{budget}"
    )
    path = Path(config.out or f"runs/plans/{re.sub(r'[^A-Za-z0-9.-]', '_', name)}.json")
    require_replaceable(path, f'"{MICRO}"', "a DeepSpeed JSON")
    require(
        path.resolve() != Path(config.ds_config or "").resolve(), f"{path} is also --ds_config. Choose another --out."
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(plan.ds_config(), indent=2) + "\n")
    command = _command(config, path, budget)
    _show(plan, memory)
    say(f"\nWrote {path}. Train with{'' if config.data.train else ' this and your --data.train'}:\n  {command}")
    return {
        "peak_memory_bytes": plan.device.peak,
        "tensor_bytes": plan.device.tensors,
        "margin_bytes": plan.device.margin,
        "device_parts": plan.device.parts,
        "host_memory_bytes": sum(plan.host.values()),
        "host_parts": plan.host,
        "chunking": dataclasses.asdict(plan.chunking),
        "ds_config": plan.ds_config(),
        "ds_config_path": path,
        "command": command,
    }
