"""What a DeepSpeed JSON comes to for one run, once "auto" is filled in and its traps are mended or refused."""

import copy
from dataclasses import dataclass
from typing import Any

import torch

from dsclip.engine.json import precision
from dsclip.engine.json.batch_sizes import ACCUMULATION, BATCH, MICRO, batch_sizes, with_batch
from dsclip.engine.json.file import lookup, read_ds_config, shipped_configs
from dsclip.engine.json.keys import MONITORS
from dsclip.engine.json.screening import screen
from dsclip.errors import require
from dsclip.utils.console import notice

BUCKET_ELEMENTS = 25_000_000


@dataclass(frozen=True)
class Settings:
    """What a DeepSpeed JSON comes to on this many ranks."""

    written: dict[str, Any]
    """The user's JSON, with what --step.batch changed. DeepSpeed never sees it."""
    world: int
    batch: int
    """The global batch."""
    micro: int | None
    """None leaves it to the planner."""
    weights_dtype: torch.dtype
    autocast_dtype: torch.dtype | None
    stage: int
    offload_optimizer: bool
    offload_weights: bool
    checkpointing: bool
    clipping: float
    passed: dict[str, Any]
    """The values that DeepSpeed gets from the user, by dotted path."""

    @property
    def local_batch(self) -> int:
        """Pairs of the global batch on each rank."""
        return self.batch // self.world

    @property
    def precision(self) -> str:
        """What the towers compute in: fp32, fp16 or bf16."""
        return precision.NAMES[self.autocast_dtype or self.weights_dtype]

    @property
    def reduces_whole_gradients(self) -> bool:
        """Stage 0, and stage 1 in bf16 without offload, which has an optimizer of its own, use no ZeRO buckets."""
        return self.stage == 0 or (self.stage, self.weights_dtype, self.offload_optimizer) == (1, torch.bfloat16, False)

    @property
    def deterministic(self) -> bool:
        """Whether the JSON asks for torch's deterministic kernels."""
        return lookup(self.written, "deterministic_mode") is True

    def zero(self, key: str, default: Any) -> Any:
        """A value that the JSON passes on from its "zero_optimization" block."""
        return self.passed.get(f"zero_optimization.{key}", default)

    def bucket(self, key: str, parameters: int) -> int:
        """The elements in one of ZeRO's buckets, for a model with so many parameters."""
        # DeepSpeed's default, 5e8 elements, is three times all of ViT-B/32.
        return min(self.zero(key, BUCKET_ELEMENTS), parameters)

    def describe(self) -> str:
        """The precision, ZeRO's layout and the clipping, for the run's summary."""
        words = [f"{self.precision} autocast" if self.autocast_dtype else self.precision, f"ZeRO {self.stage}"]
        if self.stage < lookup(self.written, "zero_optimization.stage", 0):
            words[-1] += " (one rank has nothing to partition)"
        if self.offload_optimizer:
            words.append("optimizer offloaded")
        if self.offload_weights:
            words.append("weights offloaded")
        words.append(f"clipping at {self.clipping:g}" if self.clipping else "no clipping")
        return ", ".join(words)

    def for_engine(self, micro: int, parameters: int) -> dict[str, Any]:
        """The config that DeepSpeed gets. It is built anew, so it holds no key that was not named here or passed on."""
        values: dict[str, Any] = self.passed | {
            BATCH: self.batch,
            MICRO: micro,
            ACCUMULATION: self.local_batch // micro,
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
            "torch_autocast.dtype": precision.NAMES[self.autocast_dtype or torch.bfloat16],
            "data_types.grad_accum_dtype": "fp32",
            "zero_optimization.stage": self.stage,
        }
        for key in ("reduce_bucket_size", "allgather_bucket_size", "stage3_prefetch_bucket_size"):
            values[f"zero_optimization.{key}"] = self.bucket(key, parameters)
        # DeepSpeed refuses an odd size, which a small model's count of parameters may be.
        values["zero_optimization.allgather_bucket_size"] += values["zero_optimization.allgather_bucket_size"] % 2
        if self.stage < 2:
            values["zero_optimization.overlap_comm"] = False  # there is one reduction a step, with nothing to overlap

        config = _nested(values)
        offloads = {"offload_optimizer": self.offload_optimizer, "offload_param": self.offload_weights}
        for key, offloaded in offloads.items():
            options = config["zero_optimization"].pop(key, {})
            if offloaded:
                config["zero_optimization"][key] = options | {"device": "cpu"}
        return config


def _nested(values: dict[str, Any]) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for path, value in values.items():
        *blocks, key = path.split(".")
        block = tree
        for name in blocks:
            block = block.setdefault(name, {})
        block[key] = value
    return tree


def _with_current_names(written: dict[str, Any]) -> dict[str, Any]:
    """A copy in which DeepSpeed's older names for bf16 and for offload are replaced."""
    written = {key: copy.deepcopy(value) for key, value in written.items() if value is not None}
    if "bfloat16" in written:
        written["bf16"] = written.pop("bfloat16")
    zero = written.get("zero_optimization")
    for old, new in (("cpu_offload", "offload_optimizer"), ("cpu_offload_param", "offload_param")):
        if isinstance(zero, dict) and zero.pop(old, False):
            zero[new] = zero.get(new) or {"device": "cpu"}
    return written


def _offloads(written: dict[str, Any], key: str, stage: int, lowest_stage: int) -> bool:
    path = f"zero_optimization.{key}"
    place = lookup(written, f"{path}.device", "none")
    require(place in ("none", "cpu"), f'Set "{path}.device" to "cpu" or "none", not "{place}".')
    require(lookup(written, f"{path}.ratio", 1) == 1, f'Remove "{path}.ratio": offload is all or nothing.')
    require(
        place == "none" or stage >= lowest_stage,
        f'"{path}" does nothing at stage {stage}. Set "zero_optimization.stage" to {lowest_stage} or more.',
    )
    return place == "cpu"


def _is_made_for_a_gpu(written: dict[str, Any]) -> bool:
    """Whether this is one of the shipped 24 GB configs."""
    paths = [path for name, path in shipped_configs().items() if name.startswith("24gb")]
    return any(read_ds_config(str(path)) == written for path in paths)


def resolve(written: dict[str, Any], world: int, device: torch.device, batch: int | None = None) -> Settings:
    """Check a DeepSpeed JSON and decide all that it leaves open, except the micro batch. `batch` is --step.batch."""
    written = _with_current_names(written)
    passed = screen(written)
    for path in (*MONITORS, "optimizer.params", "scheduler.params"):
        is_block = isinstance(lookup(written, path, {}, keep_auto=True), dict)
        require(is_block, f'"{path}" in the DeepSpeed JSON must be a {{block}}.')
    if device.type == "cpu" and _is_made_for_a_gpu(written):
        notice("This config is made for a 24 GB GPU, but the run is on a CPU and will be slow. Try --ds_config cpu.")
    if batch:
        written = with_batch(written, world, batch)
    batch, micro = batch_sizes(written, world, device, batch)

    weights_dtype, autocast_dtype = precision.weights_and_autocast(written, device)
    if weights_dtype == torch.float16:
        precision.check_loss_scale(passed)
    if sent_as := precision.communication(written, autocast_dtype or weights_dtype):
        passed["communication_data_type"] = sent_as

    stage = lookup(written, "zero_optimization.stage", 0)
    require(stage in (0, 1, 2, 3), '"zero_optimization.stage" must be 0, 1, 2 or 3.')
    offload_optimizer = _offloads(written, "offload_optimizer", stage, lowest_stage=1)
    offload_weights = _offloads(written, "offload_param", stage, lowest_stage=3)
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

    clipping = lookup(written, "gradient_clipping", 1.0)
    require(type(clipping) in (int, float) and clipping >= 0, '"gradient_clipping" must be 0 (off) or more.')
    has_checkpointing_block = "activation_checkpointing" in written
    return Settings(
        written=written,
        world=world,
        batch=batch,
        micro=micro,
        weights_dtype=weights_dtype,
        autocast_dtype=autocast_dtype,
        stage=int(stage),
        offload_optimizer=offload_optimizer,
        offload_weights=offload_weights,
        checkpointing=has_checkpointing_block and bool(lookup(written, "activation_checkpointing.enabled", True)),
        clipping=clipping,
        passed=passed,
    )
