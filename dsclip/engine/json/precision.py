"""The JSON's precision: of the weights, of autocast, and of the gradients that ranks send each other."""

from typing import Any

import torch

from dsclip.engine.json.file import AUTO, lookup
from dsclip.errors import UserError, require
from dsclip.utils.console import notice

DTYPE_NAMES = {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16"}
DEFAULT_SCALE_POWER = 16
_LARGEST_SCALE_POWER = 127  # the scale multiplies an fp32 loss
_16_BIT_DTYPES = {"fp16": torch.float16, "float16": torch.float16, "bf16": torch.bfloat16, "bfloat16": torch.bfloat16}


def weights_and_autocast_dtypes(
    user_json: dict[str, Any], device: torch.device
) -> tuple[torch.dtype, torch.dtype | None]:
    """Returns the dtype of the towers' weights, and the autocast dtype or None if autocast is off.

    On a GPU, "enabled": "auto" chooses bf16 if the GPU supports it, and otherwise fp16.
    """
    switches = {key: user_json.get(key, {}).get("enabled", False) for key in ("fp16", "bf16", "torch_autocast")}
    for key, value in switches.items():
        require(value in (True, False, None, AUTO), f'"{key}.enabled" must be true, false or "auto".')
    enabled_blocks = [key for key, value in switches.items() if value and value != AUTO]
    require(len(enabled_blocks) < 2, f"The DeepSpeed JSON enables {' and '.join(enabled_blocks)}. Enable one.")
    if not enabled_blocks and device.type == "cuda":
        # `dsclip plan` may run on a machine without a GPU, and then assumes one that has bf16.
        has_bf16 = not torch.cuda.is_available() or torch.cuda.is_bf16_supported(including_emulation=False)
        usable_blocks = ["bf16", "fp16"] if has_bf16 else ["fp16"]
        enabled_blocks = [key for key in usable_blocks if switches[key] == AUTO]
    if not enabled_blocks:
        return torch.float32, None
    chosen_block = enabled_blocks[0]  # if both are "auto", bf16 comes first
    if chosen_block != "torch_autocast":
        return _16_BIT_DTYPES[chosen_block], None
    dtype_name = str(lookup(user_json, "torch_autocast.dtype", "bf16")).removeprefix("torch.")
    require(dtype_name in _16_BIT_DTYPES, '"torch_autocast.dtype" must be "bfloat16" or "float16".')
    return torch.float32, _16_BIT_DTYPES[dtype_name]


def check_loss_scale(passed_on: dict[str, Any]) -> None:
    """Refuses, or warns of, values in an enabled "fp16" block with which a dynamic loss scale skips many steps.

    `passed_on` holds the values that DeepSpeed will get, by dotted path.
    """
    has_fixed_scale = bool(passed_on.get("fp16.loss_scale"))  # 0 asks for a dynamic scale
    if has_fixed_scale:
        return
    power = passed_on.get("fp16.initial_scale_power", DEFAULT_SCALE_POWER)
    if power > _LARGEST_SCALE_POWER:
        raise UserError(f'"fp16.initial_scale_power" is an exponent of 2. Try {DEFAULT_SCALE_POWER}.')
    if passed_on.get("fp16.hysteresis") == 0:
        raise UserError('"fp16.hysteresis" must be 1 or more, or the loss scale never falls.')
    if power > DEFAULT_SCALE_POWER:
        notice(
            f'With "fp16.initial_scale_power" at {power}, expect the first {power - DEFAULT_SCALE_POWER} or more steps '
            f"to be skipped: each overflow halves the loss scale, and costs a whole batch. Try {DEFAULT_SCALE_POWER}."
        )


def communication_dtype(user_json: dict[str, Any], compute_dtype: torch.dtype) -> str | None:
    """Returns the JSON's "communication_data_type", or None if it is unset or would add rounding to the gradients."""
    dtype_name = lookup(user_json, "communication_data_type")
    if dtype_name is None:
        return None
    dtype_name = str(dtype_name).lower()
    require(dtype_name in DTYPE_NAMES.values(), '"communication_data_type" must be "fp32", "fp16" or "bf16".')
    precision = DTYPE_NAMES[compute_dtype]
    if dtype_name in ("fp32", precision):
        return dtype_name
    notice(f'"communication_data_type" has no effect: {dtype_name} would round the gradients of this {precision} run.')
    return None
