"""Resolves a DeepSpeed JSON for one run: fills in "auto", and corrects or refuses what DeepSpeed would get wrong."""

import copy
from dataclasses import dataclass
from typing import Any

import torch

from dsclip.engine.json import precision
from dsclip.engine.json.batch_sizes import ACCUMULATION_KEY, BATCH_KEY, MICRO_BATCH_KEY, batch_sizes, with_batch
from dsclip.engine.json.file import lookup, read_ds_config, shipped_configs
from dsclip.engine.json.keys import MONITORS
from dsclip.engine.json.screening import screen_keys
from dsclip.errors import require
from dsclip.utils.console import notice

DEFAULT_BUCKET_ELEMENTS = 25_000_000


@dataclass(frozen=True)
class Settings:
    """A DeepSpeed JSON as resolved for one run, with its checks passed and each "auto" decided."""

    user_json: dict[str, Any]
    """The user's JSON, with what --step.batch changed. DeepSpeed never sees it."""
    world: int
    """The number of ranks."""
    batch: int
    """The global batch."""
    micro_batch: int | None
    """The micro batch, or None if dsclip is to choose one that fits in memory."""
    weights_dtype: torch.dtype
    autocast_dtype: torch.dtype | None
    stage: int
    """The ZeRO stage in effect, which may differ from the JSON's."""
    offload_optimizer: bool
    offload_weights: bool
    checkpointing: bool
    """Whether the JSON asks for activation checkpointing."""
    clipping: float
    """The largest gradient norm, or 0 for no clipping."""
    passed_on: dict[str, Any]
    """The user's values that are passed on to DeepSpeed, by dotted path."""

    @property
    def local_batch(self) -> int:
        """The number of pairs that each rank takes in a step."""
        return self.batch // self.world

    @property
    def precision(self) -> str:
        """What the towers compute in: fp32, fp16 or bf16."""
        return precision.DTYPE_NAMES[self.autocast_dtype or self.weights_dtype]

    @property
    def reduces_whole_gradients(self) -> bool:
        """Whether DeepSpeed all-reduces whole gradients instead of using ZeRO's buckets.

        It does at stage 0, and at stage 1 in bf16 without offload, where it uses its separate BF16_Optimizer.
        """
        uses_bf16_optimizer = self.stage == 1 and self.weights_dtype == torch.bfloat16 and not self.offload_optimizer
        return self.stage == 0 or uses_bf16_optimizer

    @property
    def deterministic(self) -> bool:
        """Whether the JSON asks for torch's deterministic kernels."""
        return lookup(self.user_json, "deterministic_mode") is True

    def zero_option(self, key: str, default: Any) -> Any:
        """Returns a passed-on value from the JSON's "zero_optimization" block, or `default`."""
        return self.passed_on.get(f"zero_optimization.{key}", default)

    def bucket_elements(self, key: str, parameter_count: int) -> int:
        """Returns the size of the ZeRO bucket that `key` configures, capped at the model's number of parameters."""
        # DeepSpeed's default, 5e8 elements, is three times all of ViT-B/32.
        return min(self.zero_option(key, DEFAULT_BUCKET_ELEMENTS), parameter_count)

    def describe(self) -> str:
        """Returns the precision, ZeRO's layout and the clipping in one line, for the run's summary."""
        words = [f"{self.precision} autocast" if self.autocast_dtype else self.precision, f"ZeRO {self.stage}"]
        if self.stage < lookup(self.user_json, "zero_optimization.stage", 0):
            words[-1] += " (one rank has nothing to partition)"
        if self.offload_optimizer:
            words.append("optimizer offloaded")
        if self.offload_weights:
            words.append("weights offloaded")
        words.append(f"clipping at {self.clipping:g}" if self.clipping else "no clipping")
        return ", ".join(words)

    def for_engine(self, micro_batch: int, parameter_count: int) -> dict[str, Any]:
        """Returns the config that DeepSpeed gets. It is built anew, from the passed-on keys and those set here."""
        values: dict[str, Any] = self.passed_on | {
            BATCH_KEY: self.batch,
            MICRO_BATCH_KEY: micro_batch,
            ACCUMULATION_KEY: self.local_batch // micro_batch,
            "managed_gradient_accumulation": False,
            # dsclip clips, so that the temperature's gradient counts in the norm.
            "gradient_clipping": 0.0,
            "zero_allow_untested_optimizer": True,
            "zero_force_ds_cpu_optimizer": False,
            # The throughput timer synchronises the device at every chunk.
            "timers.throughput.enabled": False,
            "fp16.enabled": self.weights_dtype == torch.float16,
            "bf16.enabled": self.weights_dtype == torch.bfloat16,
            "bf16.check_grad_overflow": True,
            # Otherwise each chunk of one tower would add both towers' gradients to the fp32 sums.
            "bf16.immediate_grad_update": True,
            "torch_autocast.enabled": self.autocast_dtype is not None,
            "torch_autocast.dtype": precision.DTYPE_NAMES[self.autocast_dtype or torch.bfloat16],
            "data_types.grad_accum_dtype": "fp32",
            "zero_optimization.stage": self.stage,
        }
        for key in ("reduce_bucket_size", "allgather_bucket_size", "stage3_prefetch_bucket_size"):
            values[f"zero_optimization.{key}"] = self.bucket_elements(key, parameter_count)
        # DeepSpeed refuses an odd size, which a small model's count of parameters may be.
        if values["zero_optimization.allgather_bucket_size"] % 2:
            values["zero_optimization.allgather_bucket_size"] += 1
        if self.stage < 2:
            values["zero_optimization.overlap_comm"] = False  # there is one reduction a step, with nothing to overlap

        config = _unflatten(values)
        offloads = {"offload_optimizer": self.offload_optimizer, "offload_param": self.offload_weights}
        for key, offloaded in offloads.items():  # an offload block is passed on only if it is in use
            options = config["zero_optimization"].pop(key, {})
            if offloaded:
                config["zero_optimization"][key] = options | {"device": "cpu"}
        return config


def _unflatten(values: dict[str, Any]) -> dict[str, Any]:
    """Turns a dict with dotted paths as keys into nested dicts."""
    tree: dict[str, Any] = {}
    for path, value in values.items():
        *blocks, key = path.split(".")
        block = tree
        for name in blocks:
            block = block.setdefault(name, {})
        block[key] = value
    return tree


def _with_current_names(user_json: dict[str, Any]) -> dict[str, Any]:
    """Returns a copy without top-level nulls, in which DeepSpeed's older names for bf16 and offload are replaced."""
    user_json = {key: copy.deepcopy(value) for key, value in user_json.items() if value is not None}
    if "bfloat16" in user_json:
        user_json["bf16"] = user_json.pop("bfloat16")
    zero_block = user_json.get("zero_optimization")
    for old_key, new_key in (("cpu_offload", "offload_optimizer"), ("cpu_offload_param", "offload_param")):
        if isinstance(zero_block, dict) and zero_block.pop(old_key, False):
            zero_block[new_key] = zero_block.get(new_key) or {"device": "cpu"}
    return user_json


def _is_offloaded(user_json: dict[str, Any], key: str, stage: int, lowest_stage: int) -> bool:
    """Returns whether the offload block `key` asks for the CPU. Raises a `UserError` for what it cannot honour."""
    path = f"zero_optimization.{key}"
    offload_device = lookup(user_json, f"{path}.device", "none")
    require(offload_device in ("none", "cpu"), f'Set "{path}.device" to "cpu" or "none", not "{offload_device}".')
    require(lookup(user_json, f"{path}.ratio", 1) == 1, f'Remove "{path}.ratio": offload is all or nothing.')
    require(
        offload_device == "none" or stage >= lowest_stage,
        f'"{path}" does nothing at stage {stage}. Set "zero_optimization.stage" to {lowest_stage} or more.',
    )
    return offload_device == "cpu"


def _is_shipped_gpu_config(user_json: dict[str, Any]) -> bool:
    """Returns whether this is one of the shipped 24 GB configs."""
    paths = [path for name, path in shipped_configs().items() if name.startswith("24gb")]
    return any(read_ds_config(str(path)) == user_json for path in paths)


def resolve_settings(user_json: dict[str, Any], world: int, device: torch.device, batch: int | None = None) -> Settings:
    """Checks a DeepSpeed JSON, and decides all that it leaves open except the micro batch.

    `batch` is --step.batch, which overrules the JSON's batch.
    """
    user_json = _with_current_names(user_json)
    passed_on = screen_keys(user_json)
    for path in (*MONITORS, "optimizer.params", "scheduler.params"):
        is_block = isinstance(lookup(user_json, path, {}, keep_auto=True), dict)
        require(is_block, f'"{path}" in the DeepSpeed JSON must be a {{block}}.')
    if device.type == "cpu" and _is_shipped_gpu_config(user_json):
        notice("This config is made for a 24 GB GPU, but the run is on a CPU and will be slow. Try --ds_config cpu.")
    if batch:
        user_json = with_batch(user_json, world, batch)
    batch, micro_batch = batch_sizes(user_json, world, device, batch)

    weights_dtype, autocast_dtype = precision.weights_and_autocast_dtypes(user_json, device)
    if weights_dtype == torch.float16:
        precision.check_loss_scale(passed_on)
    if communication_dtype := precision.communication_dtype(user_json, autocast_dtype or weights_dtype):
        passed_on["communication_data_type"] = communication_dtype

    stage = lookup(user_json, "zero_optimization.stage", 0)
    require(stage in (0, 1, 2, 3), '"zero_optimization.stage" must be 0, 1, 2 or 3.')
    offload_optimizer = _is_offloaded(user_json, "offload_optimizer", stage, lowest_stage=1)
    offload_weights = _is_offloaded(user_json, "offload_param", stage, lowest_stage=3)
    if stage == 0 and weights_dtype != torch.float32:
        notice("At ZeRO 0, DeepSpeed mis-scales fp16 updates and sums bf16 gradients in bf16. Using ZeRO 1.")
        stage = 1
    require(
        stage == 0 or autocast_dtype != torch.float16,
        'With ZeRO, "torch_autocast" in fp16 never lowers its loss scale, so it skips every step. '
        'Use the "fp16" block instead, or set "torch_autocast.dtype" to "bfloat16".',
    )
    if stage == 1 and world == 1 and weights_dtype == torch.float32 and not offload_optimizer:
        stage = 0  # with nothing to partition, stage 1 would only copy the weights and every gradient

    clipping = lookup(user_json, "gradient_clipping", 1.0)
    require(type(clipping) in (int, float) and clipping >= 0, '"gradient_clipping" must be 0 (off) or more.')
    has_checkpointing_block = "activation_checkpointing" in user_json
    return Settings(
        user_json=user_json,
        world=world,
        batch=batch,
        micro_batch=micro_batch,
        weights_dtype=weights_dtype,
        autocast_dtype=autocast_dtype,
        stage=int(stage),
        offload_optimizer=offload_optimizer,
        offload_weights=offload_weights,
        checkpointing=has_checkpointing_block and bool(lookup(user_json, "activation_checkpointing.enabled", True)),
        clipping=clipping,
        passed_on=passed_on,
    )
