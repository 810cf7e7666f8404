"""`dsclip plan`: the fastest DeepSpeed JSON that fits, the command that uses it, and the run's length."""

import dataclasses
import hashlib
import json
import math
import re
import shlex
from pathlib import Path
from typing import Any

import torch

from dsclip.cli.options import PlanConfig
from dsclip.config import TrainConfig, sizing
from dsclip.config.model import DEFAULT_MODEL
from dsclip.config.values import flattened
from dsclip.data.find.dataset import Dataset
from dsclip.data.find.sides import open_for_training
from dsclip.data.load.learnable import why_nothing_is_learnt
from dsclip.dist.comm import Comm
from dsclip.dist.machine import local_device
from dsclip.engine.json.batch_sizes import MICRO, leaves_batch_open
from dsclip.engine.json.file import read_ds_config
from dsclip.engine.json.settings import Settings, resolve
from dsclip.engine.optim.optimizers import UpdateRule
from dsclip.errors import UserError, require
from dsclip.memory.budget import free_budget, refuse_auto_if_it_matters
from dsclip.memory.cost import run_cost, show_costs
from dsclip.memory.estimate import Estimator
from dsclip.memory.forecast import estimate, measure
from dsclip.memory.layouts import Plan, layouts, ranked_plans
from dsclip.models.loading.starting_model import default_schedule, starting_model
from dsclip.models.model import Model, Origin
from dsclip.step.workload import Workload
from dsclip.utils.console import notice, say
from dsclip.utils.files import require_replaceable
from dsclip.utils.redaction import is_redacted, public_flags
from dsclip.utils.units import GIB, counted, format_size, parse_size

DEFAULT_BATCH = 32768
DEFAULT_MEMORY = "23.5GiB"
"""What a GPU that is sold as 24 GB offers."""
LONG_RUN_STEPS = 100_000
"""For the schedule, where the length is not known."""
# Rules of thumb. What a model learns follows the number of updates, however many pairs each one has.
FEWEST_STEPS = {"scratch": 2000, "towers": 200, "pretrained": 50}


def _budget(config: PlanConfig, here: torch.device) -> str:
    """--memory, or what this machine's GPU has free, as a flag's value."""
    if here.type != "cuda" and not config.measure:
        return DEFAULT_MEMORY if config.memory in (None, "auto") else str(config.memory)
    free = free_budget(here)
    rounded_down = f"{math.floor(100 * free / GIB) / 100:g}GiB"
    if config.memory in (None, "auto"):
        return rounded_down
    if parse_size(str(config.memory), "--memory") <= free:
        return str(config.memory)
    notice(f"--memory is {config.memory}, and this machine has {format_size(free)} free for it.")
    return rounded_down if config.measure else str(config.memory)


def _choices(config: PlanConfig, device: torch.device, here: torch.device, sized: int | None) -> list[Settings]:
    """The JSON that was given, or else every layout. `sized` is the batch that training would choose."""
    batch = config.batch or config.step.batch
    if config.ds_config:
        written = read_ds_config(config.ds_config)
        batch = batch or (sized if leaves_batch_open(written) else None)
        return [resolve(written, config.ranks, device, batch)]
    batch = batch or sized or DEFAULT_BATCH
    require(batch % config.ranks == 0, f"A batch of {batch:,} does not divide among {config.ranks} ranks.")
    lacks_bf16 = here.type == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False)
    best_precision = "fp32" if device.type == "cpu" else "fp16" if lacks_bf16 else "bf16"
    return list(layouts(device, batch, config.ranks, config.precision or best_precision))


def _name(model: Model, batch: int, content: object) -> str:
    """A file's name that differs wherever the content does."""
    stem = re.sub(r"[^A-Za-z0-9.-]", "_", Path(model.name).stem)
    checksum = hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
    return f"{stem}-batch{batch}-{checksum[:8]}"


def _require_own_file(config: PlanConfig, path: Path) -> None:
    require_replaceable(path, f'"{MICRO}"', "a DeepSpeed JSON")
    is_input = path.resolve() == Path(config.ds_config or "").resolve()
    require(not is_input, f"{path} is also --ds_config. Choose another --out.")


def _data(config: PlanConfig, model: Model) -> Dataset | None:
    """The training data, where it can be read. A plan may be for a machine whose data is not here."""
    if not config.data.train and not config.measure:
        return None
    try:
        training = open_for_training(config.data, config.eval, Comm(), model.pixel_range).training
    except (UserError, OSError) as error:
        if config.measure:
            raise
        notice(f"The samples are not counted, since the data cannot be read here. {error}")
        return None
    assert training
    if cause := why_nothing_is_learnt(training, model.tokenizer, needs_negatives=not config.distill.teacher):
        notice(f"Training would stop. {cause}")
    return training


def _launcher(config: PlanConfig) -> list[str]:
    """Never deepspeed's --num_gpus, which overrules CUDA_VISIBLE_DEVICES."""
    if config.nodes > 1:
        return ["deepspeed", "--hostfile", "hostfile", "--module"]
    if config.ranks == max(1, torch.cuda.device_count()):
        return ["deepspeed", "--module"]
    return ["torchrun", "--standalone", "--nproc_per_node", str(config.ranks), "--module"]


def _training_flags(config: PlanConfig, changes: dict[str, Any]) -> dict[str, Any]:
    """The flags that the plan was asked about, with these changes, where they differ from training's defaults."""
    defaults = flattened(dataclasses.asdict(TrainConfig()))
    given = public_flags(flattened(dataclasses.asdict(config)))
    given |= {"out": None, "model.name": config.model.name or DEFAULT_MODEL} | changes
    return {flag: value for flag, value in given.items() if flag in defaults and value != defaults[flag]}


def _command(config: PlanConfig, flags: dict[str, Any]) -> list[str]:
    words = [*_launcher(config), "dsclip.train"]
    for flag, value in flags.items():
        values = value if isinstance(value, list) else [value]
        words += [f"--{flag}", *(json.dumps(each) if isinstance(each, bool) else str(each) for each in values)]
    return words


def _show(plan: Plan, memory: int) -> None:
    say(f"{plan.settings.describe()}; {plan.chunking.describe()}\n")
    say(f"Device: {format_size(plan.device.peak)} of {format_size(memory)}, in the {plan.device.phase} phase (traced)")
    for name, size in (plan.device.parts | {"margin": plan.device.margin}).items():
        say(f"  {name:32}{format_size(size):>12}")
    say(f"Host: {format_size(plan.host_bytes)} a node")
    for name, size in plan.host.items():
        say(f"  {name:32}{format_size(size):>12}")
    if loading := plan.loading.describe_loading():
        say(f"Loader: {loading}")


def _warn_if_too_short(steps: int, global_batch: int, origin: Origin) -> None:
    """Say so if a run has too few updates to learn, with the batch that would give it enough."""
    fewest = FEWEST_STEPS[origin]
    if steps >= fewest:
        return
    kind = "training from scratch" if origin == "scratch" else "a run from pretrained weights"
    smaller_batch = steps * global_batch // fewest
    advice = "Train for longer"
    if smaller_batch >= 32:
        advice += f", or with a batch of {1 << (smaller_batch.bit_length() - 1):,}"
    notice(f"This run has {counted(steps, 'step')}, and {kind} seldom learns much in under {fewest:,}. {advice}.")


def run(config: PlanConfig) -> dict[str, Any]:
    """Plan, write the JSON, and return what --json prints."""
    try:
        here = local_device()
    except UserError as error:
        if config.measure:
            raise
        notice(str(error))  # a plan needs no GPU
        here = torch.device("cpu")
    budget = _budget(config, here)
    memory = parse_size(budget, "--memory")
    device = here if config.measure else torch.device("cuda")
    if config.out:
        _require_own_file(config, Path(config.out))

    model = starting_model(config, weights=False)
    data = _data(config, model)
    samples = len(data) if data and config.data.train else 0
    is_sized_by_data = samples and model.is_pretrained
    sized = sizing.batch_for(samples, config.ranks, config.model.trains_only_heads) if is_sized_by_data else None
    choices = _choices(config, device, here, sized)
    batch = choices[0].batch
    steps = config.length(samples, batch, model.is_pretrained) if samples else config.steps
    epochs = steps * batch / samples if steps and samples else config.epochs
    schedule = default_schedule(config.optim, model, batch, steps or LONG_RUN_STEPS)
    rule = UpdateRule.read(choices[0], schedule, config.optim)
    workload = Workload.of(config, model, schedule.steps, epochs or 1)
    if not choices[0].micro:
        refuse_auto_if_it_matters(workload)

    estimator = Estimator(config, model, workload, device, rule.averages())
    host_limit = parse_size(config.host_memory, "--host_memory") if config.host_memory else None
    plans = ranked_plans(estimator, choices, memory, host_limit, config.nodes)
    measured = measure(estimator, plans, data, config.ranks // config.nodes) if data and config.measure else None
    plan = measured.plan if measured else plans[0]
    cost = run_cost(estimator, plan.settings, plan.chunking)
    forecast = measured or estimate(estimator, plan, cost)

    # Both names follow from what they hold, so a later plan changes neither, and the same command resumes.
    path = Path(config.out or f"runs/plans/{_name(model, batch, plan.ds_config())}.json")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(plan.ds_config(), indent=2) + "\n")
    compiles = measured.compiled if measured else config.step.compile
    changes = {"ds_config": str(path), "memory": budget, "step.batch": None, "step.compile": compiles}
    flags = _training_flags(config, changes)
    words = _command(config, flags | {"out": f"runs/{_name(model, batch, [flags, plan.ds_config()])}"})
    command = shlex.join(words)

    _show(plan, memory)
    say(f"Optimizer: {rule.describe()}{'' if steps else f', in a run of {LONG_RUN_STEPS:,} steps'}")
    if steps:
        say(f"Length: {steps:,} steps of {batch:,} pairs")
        if config.steps or config.epochs or batch != sized:
            _warn_if_too_short(steps, batch, model.origin)
    costs = show_costs(estimator, cost, epochs)
    say(forecast.describe(steps, samples))
    say(f"\nWrote {path}. Train with{'' if config.data.train else ' this and your --data.train'}:\n  {command}")
    if any(map(is_redacted, words)):
        say("Where a source shows <hidden>, give it in full.")
    return {
        "peak_memory_bytes": plan.device.peak,
        "tensor_bytes": plan.device.tensors,
        "margin_bytes": plan.device.margin,
        "device_parts": plan.device.parts,
        "host_memory_bytes": plan.host_bytes,
        "host_parts": plan.host,
        "decodes_per_image": plan.loading.decodes_per_image,
        "chunking": dataclasses.asdict(plan.chunking),
        "ds_config": plan.ds_config(),
        "ds_config_path": path,
        "command": command,
        **costs,
        **({"steps": steps} if steps else {}),
        "learning_rate": rule.schedule.peak,
        **forecast.figures(steps, samples),
    }
