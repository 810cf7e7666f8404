"""The JSON's precision: of the weights, of autocast, and of the gradients that ranks send each other."""

from typing import Any

import torch

from dsclip.engine.json.file import AUTO, lookup
from dsclip.errors import require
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
    enabled = [key for key, value in switches.items() if value and value != AUTO]
    require(len(enabled) < 2, f"The DeepSpeed JSON enables {' and '.join(enabled)}. Enable one.")
    if not enabled and device.type == "cuda":
        # `dsclip plan` may run on a machine without a GPU, and then assumes one that has bf16.
        has_bf16 = not torch.cuda.is_available() or torch.cuda.is_bf16_supported(including_emulation=False)
        usable = ["bf16", "fp16"] if has_bf16 else ["fp16"]
        enabled = [key for key in usable if switches[key] == AUTO]
    if not enabled:
        return torch.float32, None
    if enabled[0] != "torch_autocast":
        return _16_BIT_DTYPES[enabled[0]], None
    name = str(lookup(user_json, "torch_autocast.dtype", "bf16")).removeprefix("torch.")
    require(name in _16_BIT_DTYPES, '"torch_autocast.dtype" must be "bfloat16" or "float16".')
    return torch.float32, _16_BIT_DTYPES[name]


def check_loss_scale(passed_on: dict[str, Any]) -> None:
    """Refuses, or warns of, values in an enabled "fp16" block with which a dynamic loss scale skips many steps."""
    if passed_on.get("fp16.loss_scale"):
        return
    power = passed_on.get("fp16.initial_scale_power", DEFAULT_SCALE_POWER)
    require(
        power <= _LARGEST_SCALE_POWER, f'"fp16.initial_scale_power" is an exponent of 2. Try {DEFAULT_SCALE_POWER}.'
    )
    require(
        passed_on.get("fp16.hysteresis") != 0, '"fp16.hysteresis" must be 1 or more, or the loss scale never falls.'
    )
    if power > DEFAULT_SCALE_POWER:
        notice(
            f'With "fp16.initial_scale_power" at {power}, expect the first {power - DEFAULT_SCALE_POWER} or more steps '
            f"to be skipped: each overflow halves the loss scale, and costs a whole batch. Try {DEFAULT_SCALE_POWER}."
        )


def communication_dtype(user_json: dict[str, Any], compute_dtype: torch.dtype) -> str | None:
    """Returns the JSON's "communication_data_type", or None if it is unset or would add rounding to the gradients."""
    name = lookup(user_json, "communication_data_type")
    if name is None:
        return None
    name = str(name).lower()
    require(name in DTYPE_NAMES.values(), '"communication_data_type" must be "fp32", "fp16" or "bf16".')
    precision = DTYPE_NAMES[compute_dtype]
    if name in ("fp32", precision):
        return name
    notice(f'"communication_data_type" has no effect: {name} would round the gradients of this {precision} run.')
    return None
