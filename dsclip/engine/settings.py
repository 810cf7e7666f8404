"""Reads the DeepSpeed JSON, fills in "auto", and mends or refuses what would train wrongly in silence."""

import copy
import difflib
from dataclasses import dataclass
from typing import Any

import torch

from dsclip.engine.batch_sizes import ACCUMULATION, BATCH, MICRO, with_batch
from dsclip.engine.batch_sizes import batch_sizes as _batch_sizes
from dsclip.engine.json_file import AUTO, lookup, read_json
from dsclip.errors import UserError, require
from dsclip.utils.console import notice

__all__ = ["ACCUMULATION", "AUTO", "BATCH", "MICRO", "MONITORS", "Settings", "read_json", "resolve"]

MONITORS = ("tensorboard", "csv_monitor", "wandb", "comet")
BUCKET_ELEMENTS = 25_000_000
PERSISTENT_ELEMENTS = 100_000

# dsclip applies these blocks itself, so the engine never sees them.
_OWN_BLOCKS = ("optimizer", "scheduler", "activation_checkpointing", *MONITORS)
_BLOCKS = (*_OWN_BLOCKS, "fp16", "bf16", "torch_autocast", "zero_optimization", "data_types")
_KNOWN_KEYS = (*_BLOCKS, BATCH, MICRO, ACCUMULATION, "gradient_clipping", "steps_per_print")
_INEXACT = "changes the gradient"
_UNSUPPORTED = {
    "amp.enabled": "needs Apex; use the fp16 or bf16 block",
    "fp16.fp16_master_weights_and_grads": _INEXACT,
    "bf16.bf16_master_weights_and_grads": _INEXACT,
    "bf16.bf16_optimizer_states": "rounds the optimizer's state",
    "zero_optimization.zero_quantized_weights": _INEXACT,
    "zero_optimization.zero_quantized_gradients": _INEXACT,
    "zero_optimization.zenflow": _INEXACT,
    "zero_optimization.reflow": "cannot take a gradient cache",
    "compile.deepcompile": "cannot take a gradient cache; use --step.compile true",
    "tensor_parallel.autotp_size": "splits layers, which dsclip does not",
    "elasticity.enabled": "changes the batch; dsclip resumes on any number of ranks without it",
}


def _without_auto(block: dict[str, Any]) -> dict[str, Any]:
    return {k: _without_auto(v) if isinstance(v, dict) else v for k, v in block.items() if v != AUTO}


@dataclass(frozen=True)
class Settings:
    """What a DeepSpeed JSON comes to on this many ranks."""

    written: dict[str, Any]
    world: int
    batch: int
    micro: int | None
    """None leaves it to the planner."""
    weights_dtype: torch.dtype
    autocast_dtype: torch.dtype | None
    stage: int
    offload_optimizer: bool
    offload_weights: bool
    checkpointing: bool
    clipping: float

    @property
    def local_batch(self) -> int:
        """Pairs of the global batch on each rank."""
        return self.batch // self.world

    share = local_batch

    @property
    def precision(self) -> str:
        names = {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16"}
        return names[self.autocast_dtype or self.weights_dtype]

    @property
    def reduces_whole_gradients(self) -> bool:
        """Stage 0, and stage 1 in bf16 without offload, which has an optimizer of its own, use no ZeRO buckets."""
        return self.stage == 0 or (self.stage, self.weights_dtype, self.offload_optimizer) == (1, torch.bfloat16, False)

    def zero(self, key: str, default: Any) -> Any:
        return lookup(self.written, f"zero_optimization.{key}", default)

    def bucket(self, key: str, parameters: int) -> int:
        # DeepSpeed's default, 5e8 elements, is three times all of ViT-B/32.
        return min(int(self.zero(key, BUCKET_ELEMENTS)), parameters)

    def describe(self) -> str:
        words = [self.precision + (" autocast" if self.autocast_dtype else ""), f"ZeRO {self.stage}"]
        words += ["optimizer offloaded"] * self.offload_optimizer + ["weights offloaded"] * self.offload_weights
        return ", ".join([*words, f"clipping at {self.clipping:g}" if self.clipping else "no clipping"])

    def for_engine(self, micro: int, parameters: int) -> dict[str, Any]:
        config = _without_auto({k: v for k, v in self.written.items() if k not in _OWN_BLOCKS})
        config |= {
            BATCH: self.batch,
            MICRO: micro,
            ACCUMULATION: self.local_batch // micro,
            "managed_gradient_accumulation": False,
            # dsclip clips, so that the temperature joins the norm.
            "gradient_clipping": 0.0,
            "zero_allow_untested_optimizer": True,
            "zero_force_ds_cpu_optimizer": False,
            # The throughput timer synchronises the device at every chunk.
            "timers": {"throughput": {"enabled": False}},
        }
        config.setdefault("fp16", {})["enabled"] = self.weights_dtype == torch.float16
        config.setdefault("bf16", {})["enabled"] = self.weights_dtype == torch.bfloat16
        # Otherwise each chunk of one tower would add both towers' gradients to the fp32 sums.
        config["bf16"] |= {"check_grad_overflow": True, "immediate_grad_update": True}
        config["fp16"]["auto_cast"] = False
        config["torch_autocast"] = config.get("torch_autocast", {}) | {
            "enabled": self.autocast_dtype is not None,
            "dtype": str(self.autocast_dtype or torch.bfloat16).removeprefix("torch."),
        }
        config.setdefault("data_types", {})["grad_accum_dtype"] = "fp32"
        zero = config.setdefault("zero_optimization", {})
        zero |= {"stage": self.stage, "compute_grad_norm": True}
        for key in ("reduce_bucket_size", "allgather_bucket_size", "stage3_prefetch_bucket_size"):
            zero[key] = self.bucket(key, parameters)
        if self.stage < 2:
            zero["overlap_comm"] = False  # there is one reduction a step, with nothing to overlap
        return config


def _check_keys(written: dict[str, Any]) -> None:
    for key in written.keys() - set(_KNOWN_KEYS):
        for meant in difflib.get_close_matches(key.lower(), _KNOWN_KEYS, n=1, cutoff=0.8):
            raise UserError(f'DeepSpeed would ignore "{key}" in its JSON. Did you mean "{meant}"?')
    for key in _BLOCKS:
        require(isinstance(written.get(key, {}), dict), f'"{key}" in the DeepSpeed JSON must be a {{block}}.')
    for path, reason in _UNSUPPORTED.items():
        require(not lookup(written, path), f'Remove "{path}" from the DeepSpeed JSON: it {reason}.')
    require(
        lookup(written, "data_types.grad_accum_dtype", "fp32") == "fp32",
        'Gradients summed in 16 bits drift over many chunks. Set "data_types.grad_accum_dtype" to "fp32".',
    )


def _precision(written: dict[str, Any], device: torch.device) -> tuple[torch.dtype, torch.dtype | None]:
    switches = {key: written.get(key, {}).get("enabled", False) for key in ("fp16", "bf16", "torch_autocast")}
    for key, value in switches.items():
        require(value in (True, False, AUTO), f'"{key}.enabled" must be true, false or "auto".')
    on = [key for key, value in switches.items() if value and value != AUTO]
    require(len(on) < 2, f"The DeepSpeed JSON enables {' and '.join(on)}. Enable one.")
    if not on and device.type == "cuda":
        # A plan is for a GPU that may not be here.
        has_bf16 = not torch.cuda.is_available() or torch.cuda.is_bf16_supported(including_emulation=False)
        usable = ["bf16", "fp16"] if has_bf16 else ["fp16"]
        on = [key for key in usable if switches[key] == AUTO][:1]
    dtypes = {"fp16": torch.float16, "float16": torch.float16, "bf16": torch.bfloat16, "bfloat16": torch.bfloat16}
    if on == ["torch_autocast"]:
        name = str(lookup(written, "torch_autocast.dtype", "bf16")).removeprefix("torch.")
        require(name in dtypes, '"torch_autocast.dtype" must be "bfloat16" or "float16".')
        return torch.float32, dtypes[name]
    return dtypes[on[0]] if on else torch.float32, None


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


def resolve(written: dict[str, Any], world: int, device: torch.device, batch: int | None = None) -> Settings:
    written = {key: copy.deepcopy(value) for key, value in written.items() if value is not None}
    if "bfloat16" in written:  # DeepSpeed's older name
        written["bf16"] = written.pop("bfloat16")
    _check_keys(written)
    zero = written.get("zero_optimization", {})
    for old, new in (("cpu_offload", "offload_optimizer"), ("cpu_offload_param", "offload_param")):
        if zero.pop(old, False):
            zero.setdefault(new, {"device": "cpu"})

    if batch:
        written = with_batch(written, world, batch)
    batch, micro = _batch_sizes(written, world, device, batch)
    weights, autocast = _precision(written, device)
    stage = lookup(written, "zero_optimization.stage", 0)
    require(stage in (0, 1, 2, 3), '"zero_optimization.stage" must be 0, 1, 2 or 3.')
    offload_optimizer = _offloads(written, "offload_optimizer", stage, 1)
    offload_weights = _offloads(written, "offload_param", stage, 3)
    if stage == 0 and weights != torch.float32:
        notice("At ZeRO 0, DeepSpeed mis-scales fp16 updates and sums bf16 gradients in bf16. Using ZeRO 1.")
        stage = 1
    require(
        stage == 0 or autocast != torch.float16,
        'With ZeRO, "torch_autocast" in fp16 never lowers its loss scale, so it skips every step. '
        'Use the "fp16" block instead, or set "torch_autocast.dtype" to "bfloat16".',
    )
    clipping = lookup(written, "gradient_clipping", 1.0)
    require(type(clipping) in (int, float) and clipping >= 0, '"gradient_clipping" must be 0 (off) or more.')
    checkpointing = "activation_checkpointing" in written
    checkpointing &= bool(lookup(written, "activation_checkpointing.enabled", True))
    if lookup(written, "activation_checkpointing.cpu_checkpointing"):
        notice('"cpu_checkpointing" has no effect: only one chunk of activations is ever on the device.')
    return Settings(
        written, world, batch, micro, weights, autocast, stage,
        offload_optimizer, offload_weights, checkpointing, clipping,
    )  # fmt: skip
