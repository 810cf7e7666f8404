"""Adds each chunk's 16-bit gradients to their fp32 sums, without the fp32 copy that DeepSpeed would make of each."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from dsclip.engine.json.settings import Settings

# A CPU copies the 16-bit operand to fp32 before it adds. With slices of this size, that copy stays in its cache.
_CPU_SLICE_ELEMENTS = 2**17


@torch.no_grad()
def _add_into(total: Tensor, gradient: Tensor) -> None:
    slice_size = _CPU_SLICE_ELEMENTS if total.is_cpu else total.numel()
    total_slices, gradient_slices = total.view(-1).split(slice_size), gradient.reshape(-1).split(slice_size)
    for total_slice, gradient_slice in zip(total_slices, gradient_slices, strict=True):
        total_slice.add_(gradient_slice)


def _accumulate_in_zero_1(parameter: Any) -> None:
    """Moves a parameter's new gradient into the fp32 sum that ZeRO 1 keeps for it."""
    if parameter.grad is None:
        return
    if parameter.grad_accum is None:
        parameter.grad_accum = parameter.grad.float().contiguous()
    else:
        _add_into(parameter.grad_accum, parameter.grad)
    parameter.grad = None


def _accumulate_in_bf16_optimizer(optimizer: Any, parameter: Any, group_index: int, parameter_index: int) -> None:
    """Moves a parameter's new gradient into the fp32 sum that DeepSpeed's BF16_Optimizer keeps for it."""
    if parameter.grad is None:
        return
    # `_hp_grad` is DeepSpeed's name for a parameter's fp32 ("high precision") gradient.
    parameter._hp_grad = optimizer.fp32_groups_gradients[group_index][parameter_index]
    _add_into(parameter._hp_grad, parameter.grad)
    optimizer.fp32_groups_has_gradients[group_index][parameter_index] = True
    parameter.grad = None


def accumulate_without_copies(optimizer: Any, settings: Settings) -> None:
    """Patches DeepSpeed's optimizer with the functions above. Only stage 1 sums whole gradients in a wider type."""
    if settings.stage == 1 and settings.reduces_whole_gradients:
        optimizer.accumulate_hp_grads_and_remove_lp = partial(_accumulate_in_bf16_optimizer, optimizer)
    elif settings.stage == 1:
        optimizer._fill_param_grad_accum_attribute = _accumulate_in_zero_1
