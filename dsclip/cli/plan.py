"""`dsclip plan`: finds the fastest DeepSpeed JSON that fits, and prints the command to train and a forecast."""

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
from dsclip.config.values import flatten_dict, with_flags
from dsclip.data.find.dataset import Dataset
from dsclip.data.find.train_eval import open_for_training
from dsclip.data.load.caption_sample import sample_captions
from dsclip.data.load.learnable import describe_unlearnable_data
from dsclip.data.truncation import Truncation, tokenize
from dsclip.dist.comm import Comm
from dsclip.dist.machine import local_device
from dsclip.embeddings.source_sentences import SourceSentences
from dsclip.engine.json.batch_sizes import MICRO_BATCH_KEY, leaves_batch_open
from dsclip.engine.json.file import read_ds_config
from dsclip.engine.json.settings import Settings, resolve_settings
from dsclip.engine.optim.optimizers import UpdateRule
from dsclip.errors import UserError, require
from dsclip.memory.budget import check_auto_micro_batch, free_bytes_per_rank
from dsclip.memory.cost import run_cost, show_costs
from dsclip.memory.estimate import Estimator
from dsclip.memory.forecast import estimated_forecast, measured_forecast
from dsclip.memory.layouts import Plan, layouts, ranked_plans
from dsclip.models.loading.blueprint import Blueprint
from dsclip.models.loading.context_length import resolve_context_length
from dsclip.models.loading.load import describe_model, load_model
from dsclip.models.loading.starting_model import default_schedule, starting_model
from dsclip.models.model import Model, Origin
from dsclip.step.workload import Workload
from dsclip.utils.console import notice, say
from dsclip.utils.files import require_replaceable
from dsclip.utils.redaction import is_redacted, public_flags
from dsclip.utils.units import GIB, format_size, parse_size, pluralize

DEFAULT_BATCH = 32768
DEFAULT_MEMORY = "23.5GiB"
"""What a GPU that is sold as 24 GB offers."""
LONG_RUN_STEPS = 100_000
"""The length that the learning-rate schedule assumes where the run's length is not known."""
MIN_USEFUL_STEPS = {"scratch": 2000, "towers": 200, "pretrained": 50}
"""Rules of thumb, by the model's origin. What a model learns follows the number of updates, whatever their batch."""
MIN_SUGGESTED_BATCH = 32


def _this_device(config: PlanConfig) -> torch.device:
    """Returns this machine's device. Without --measure a plan needs no GPU, so an unusable one gives the CPU."""
    try:
        return local_device()
    except UserError as error:
        if config.measure:
            raise
        notice(str(error))
        return torch.device("cpu")


def _memory_flag(config: PlanConfig, this_device: torch.device) -> str:
    """Returns the GPU memory to plan for, written as a value of --memory, such as "23.5GiB"."""
    if this_device.type != "cuda" and not config.measure:
        return DEFAULT_MEMORY if config.memory in (None, "auto") else str(config.memory)
    free_bytes = free_bytes_per_rank(this_device)
    all_free = f"{math.floor(100 * free_bytes / GIB) / 100:g}GiB"
    if config.memory in (None, "auto"):
        return all_free
    if parse_size(str(config.memory), "--memory") <= free_bytes:
        return str(config.memory)
    notice(f"--memory is {config.memory}, and this machine has {format_size(free_bytes)} free for it.")
    return all_free if config.measure else str(config.memory)


def _candidate_settings(
    config: PlanConfig, target_device: torch.device, this_device: torch.device, data_sized_batch: int | None
) -> list[Settings]:
    """Returns the DeepSpeed settings to choose among: those of --ds_config, or else every layout.

    `data_sized_batch` is the batch that training would derive from the data's size, if it would derive one.
    """
    batch = config.batch or config.step.batch
    if config.ds_config:
        ds_config = read_ds_config(config.ds_config)
        batch = batch or (data_sized_batch if leaves_batch_open(ds_config) else None)
        return [resolve_settings(ds_config, config.ranks, target_device, batch)]
    batch = batch or data_sized_batch or DEFAULT_BATCH
    require(batch % config.ranks == 0, f"A batch of {batch:,} does not divide among {config.ranks} ranks.")
    lacks_bf16 = this_device.type == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False)
    gpu_precision = "fp16" if lacks_bf16 else "bf16"
    best_precision = "fp32" if target_device.type == "cpu" else gpu_precision
    return list(layouts(target_device, batch, config.ranks, config.precision or best_precision))


def _hashed_name(model: Model, batch: int, content: object) -> str:
    """Returns a name for a file or folder, made of the model's name, the batch and a hash of `content`."""
    stem = re.sub(r"[^A-Za-z0-9.-]", "_", Path(model.name).stem)
    checksum = hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
    return f"{stem}-batch{batch}-{checksum[:8]}"


def _require_safe_to_overwrite(config: PlanConfig, path: Path) -> None:
    """Refuses an --out that holds anything but a DeepSpeed JSON, or that is the --ds_config being read."""
    require_replaceable(path, f'"{MICRO_BATCH_KEY}"', "a DeepSpeed JSON")
    is_input = path.resolve() == Path(config.ds_config or "").resolve()
    require(not is_input, f"{path} is also --ds_config. Choose another --out.")


def _open_training_data(config: PlanConfig, blueprint: Blueprint) -> Dataset | None:
    """Returns the training data, or None if it cannot be read here. A plan may be for another machine."""
    if not config.data.train and not config.measure:
        return None
    try:
        return open_for_training(config.data, config.eval, Comm(), blueprint.pixel_range).training
    except (UserError, OSError) as error:
        if config.measure:
            raise
        notice(f"The samples are not counted, since the data cannot be read here. {error}")
        return None


def _report_data_problems(config: PlanConfig, model: Model, training: Dataset) -> None:
    """Says if training would stop because nothing can be learnt, or would cut captions."""
    if cause := describe_unlearnable_data(training, model.tokenizer, needs_negatives=not config.distill.teacher):
        notice(f"Training would stop. {cause}")
    captions = sample_captions(training)
    _, cut_count = tokenize(model.tokenizer, captions)
    Truncation(cut_count, len(captions), "sampled captions, as training will", model.context_length).notify()
    if not training.has_images:
        original_model = load_model(config.model.original_clip(), with_weights=False)
        source_sentences = SourceSentences([training], config.data, Comm())
        if cause := source_sentences.describe_unusable(original_model):
            notice(f"Training would stop. {cause}")
        sentences = sample_captions(Dataset([source_sentences]))
        _, cut_count = tokenize(original_model.tokenizer, sentences)
        description = "sampled source sentences, as training will"
        Truncation(cut_count, len(sentences), description, original_model.context_length).notify()


def _launcher(config: PlanConfig) -> list[str]:
    """Returns the start of the command that launches the planned number of ranks.

    It never uses deepspeed's --num_gpus, which overrules CUDA_VISIBLE_DEVICES.
    """
    if config.nodes > 1:
        return ["deepspeed", "--hostfile", "hostfile", "--module"]
    if config.ranks == max(1, torch.cuda.device_count()):
        return ["deepspeed", "--module"]
    return ["torchrun", "--standalone", "--nproc_per_node", str(config.ranks), "--module"]


def _training_flags(config: PlanConfig, changes: dict[str, Any]) -> dict[str, Any]:
    """Returns the training command's flags: the plan's own with `changes` applied, less those at their default."""
    defaults = flatten_dict(dataclasses.asdict(TrainConfig()))
    flags = public_flags(flatten_dict(dataclasses.asdict(config)))
    flags |= {"out": None, "model.name": config.model.name or DEFAULT_MODEL} | changes
    return {flag: value for flag, value in flags.items() if flag in defaults and value != defaults[flag]}


def _training_command(config: PlanConfig, flags: dict[str, Any]) -> list[str]:
    """Returns the arguments of the command that trains with these flags."""
    args = [*_launcher(config), "dsclip.train"]
    for flag, value in flags.items():
        values = value if isinstance(value, list) else [value]
        args += [f"--{flag}", *(json.dumps(item) if isinstance(item, bool) else str(item) for item in values)]
    return args


def _print_plan(plan: Plan, memory_bytes: int) -> None:
    """Prints the plan's settings, and what takes up memory on the GPU and on the host."""
    say(f"{plan.settings.describe()}; {plan.chunking.describe()}\n")
    say(
        f"Device: {format_size(plan.device_memory.peak_bytes)} of {format_size(memory_bytes)}, "
        f"in the {plan.device_memory.phase} phase (traced)"
    )
    for name, size in (plan.device_memory.parts | {"margin": plan.device_memory.margin_bytes}).items():
        say(f"  {name:32}{format_size(size):>12}")
    say(f"Host: {format_size(plan.host_bytes)} a node")
    for name, size in plan.host_parts.items():
        say(f"  {name:32}{format_size(size):>12}")
    if loading := plan.host_plan.describe_loading():
        say(f"Loader: {loading}")


def _warn_if_too_short(steps: int, global_batch: int, origin: Origin) -> None:
    """Warns if a run has too few updates to learn, and suggests a batch that would give it enough."""
    min_steps = MIN_USEFUL_STEPS[origin]
    if steps >= min_steps:
        return
    kind = "training from scratch" if origin == "scratch" else "a run from pretrained weights"
    smaller_batch = steps * global_batch // min_steps
    advice = "Train for longer"
    if smaller_batch >= MIN_SUGGESTED_BATCH:
        power_of_two = 1 << (smaller_batch.bit_length() - 1)
        advice += f", or with a batch of {power_of_two:,}"
    notice(f"This run has {pluralize(steps, 'step')}, and {kind} seldom learns much in under {min_steps:,}. {advice}.")


def run(config: PlanConfig) -> dict[str, Any]:
    """Chooses a plan, writes its DeepSpeed JSON, prints the training command, and returns what --json prints."""
    this_device = _this_device(config)
    memory_flag = _memory_flag(config, this_device)
    memory_bytes = parse_size(memory_flag, "--memory")
    target_device = this_device if config.measure else torch.device("cuda")
    if config.out:
        _require_safe_to_overwrite(config, Path(config.out))

    blueprint = describe_model(config.model)
    data = _open_training_data(config, blueprint)
    if data:
        config = with_flags(config, {"model.context_length": resolve_context_length(config.model, data, blueprint)})
    require(
        config.model.context_length != "auto",
        "The memory depends on the context, and auto takes that from the captions.\n"
        "Give --data.train, or a number for --model.context_length.",
    )
    model = starting_model(config, with_weights=False, blueprint=blueprint)
    if data:
        _report_data_problems(config, model, data)
    samples = len(data) if data and config.data.train else 0
    data_sized_batch = None
    if samples and model.is_pretrained:
        data_sized_batch = sizing.default_batch(samples, config.ranks, config.model.trains_only_heads)
    candidates = _candidate_settings(config, target_device, this_device, data_sized_batch)
    batch = candidates[0].batch
    steps = config.length(samples, batch, model.is_pretrained) if samples else config.steps
    epochs = steps * batch / samples if steps and samples else config.epochs
    schedule = default_schedule(config.optim, model, batch, steps or LONG_RUN_STEPS)
    update_rule = UpdateRule.read(candidates[0], schedule, config.optim)
    workload = Workload.of(config, model, schedule.steps, epochs or 1)
    if not candidates[0].micro_batch:
        check_auto_micro_batch(workload)

    estimator = Estimator(config, model, workload, target_device, update_rule.states_per_weight())
    host_limit = parse_size(config.host_memory, "--host_memory") if config.host_memory else None
    plans = ranked_plans(estimator, candidates, memory_bytes, host_limit, config.nodes)
    measurement = (
        measured_forecast(estimator, plans, data, config.ranks // config.nodes) if data and config.measure else None
    )
    plan = measurement.plan if measurement else plans[0]
    cost = run_cost(estimator, plan.settings, plan.chunking)
    forecast = measurement or estimated_forecast(estimator, plan, cost)

    # The JSON and the run's folder are named by hashes of their settings. So another plan overwrites neither, and
    # the same plan prints the same command, which resumes the run.
    json_path = Path(config.out or f"runs/plans/{_hashed_name(model, batch, plan.ds_config())}.json")
    json_path.parent.mkdir(parents=True, exist_ok=True)
    json_path.write_text(json.dumps(plan.ds_config(), indent=2) + "\n")
    compiles = measurement.compiled if measurement else config.step.compile
    changes = {"ds_config": str(json_path), "memory": memory_flag, "step.batch": None, "step.compile": compiles}
    flags = _training_flags(config, changes)
    run_name = _hashed_name(model, batch, [flags, plan.ds_config()])
    command_args = _training_command(config, flags | {"out": f"runs/{run_name}"})
    command = shlex.join(command_args)

    _print_plan(plan, memory_bytes)
    say(f"Optimizer: {update_rule.describe()}{'' if steps else f', in a run of {LONG_RUN_STEPS:,} steps'}")
    if steps:
        say(f"Length: {steps:,} steps of {batch:,} pairs")
        user_chose_length_or_batch = config.steps or config.epochs or batch != data_sized_batch
        if user_chose_length_or_batch:
            _warn_if_too_short(steps, batch, model.origin)
    costs = show_costs(estimator, cost, epochs)
    say(forecast.describe(steps, samples))
    say(f"\nWrote {json_path}. Train with{'' if config.data.train else ' this and your --data.train'}:\n  {command}")
    if any(map(is_redacted, command_args)):
        say("Where a source shows <hidden>, give it in full.")
    return {
        "peak_memory_bytes": plan.device_memory.peak_bytes,
        "tensor_bytes": plan.device_memory.tensor_bytes,
        "margin_bytes": plan.device_memory.margin_bytes,
        "device_parts": plan.device_memory.parts,
        "host_memory_bytes": plan.host_bytes,
        "host_parts": plan.host_parts,
        "decodes_per_image": plan.host_plan.decodes_per_image,
        "chunking": dataclasses.asdict(plan.chunking),
        "ds_config": plan.ds_config(),
        "ds_config_path": json_path,
        "command": command,
        **costs,
        **({"steps": steps} if steps else {}),
        "learning_rate": update_rule.schedule.peak,
        **forecast.figures(steps, samples),
    }
