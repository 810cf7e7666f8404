"""Adds each chunk's 16-bit gradients to their fp32 sums, without the fp32 copy that DeepSpeed would make of each."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from dsclip.engine.json.settings import Settings

# A CPU widens one operand before it adds. So many elements at a time keep that copy in its cache.
_CPU_PIECE = 2**17


@torch.no_grad()
def _add(total: Tensor, gradient: Tensor) -> None:
    piece = _CPU_PIECE if total.is_cpu else total.numel()
    for sums, values in zip(total.view(-1).split(piece), gradient.reshape(-1).split(piece), strict=True):
        sums.add_(values)


def _accumulate_in_zero_1(parameter: Any) -> None:
    if parameter.grad is None:
        return
    if parameter.grad_accum is None:
        parameter.grad_accum = parameter.grad.float().contiguous()
    else:
        _add(parameter.grad_accum, parameter.grad)
    parameter.grad = None


def _accumulate_in_bf16_optimizer(optimizer: Any, parameter: Any, group: int, index: int) -> None:
    if parameter.grad is None:
        return
    parameter._hp_grad = optimizer.fp32_groups_gradients[group][index]
    _add(parameter._hp_grad, parameter.grad)
    optimizer.fp32_groups_has_gradients[group][index] = True
    parameter.grad = None


def accumulate_without_copies(optimizer: Any, settings: Settings) -> None:
    """Replace that step in DeepSpeed's optimizer. Only stage 1 adds up whole gradients in another type."""
    if settings.stage == 1 and settings.reduces_whole_gradients:
        optimizer.accumulate_hp_grads_and_remove_lp = partial(_accumulate_in_bf16_optimizer, optimizer)
    elif settings.stage == 1:
        optimizer._fill_param_grad_accum_attribute = _accumulate_in_zero_1
