"""Builds a model without drawing the weights that stored ones will replace."""

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

_DRAWS = (torch.ops.aten.uniform_.default, torch.ops.aten.normal_.default)


class WithoutRandomWeights(TorchDispatchMode):
    """Within the block, a new tensor is filled with one random number. That saves ViT-B/32 a second.

    The number is really drawn, since `trunc_normal_` draws again until its values are in range.
    """

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in _DRAWS:
            return func(*args, **(kwargs or {}))
        tensor, *settings = args
        return tensor.fill_(func(tensor.new_empty(()), *settings, **(kwargs or {})))
