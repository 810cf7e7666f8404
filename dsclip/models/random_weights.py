"""Makes random initialisation cheap, for building a model whose weights are then overwritten by loaded ones."""

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

_RANDOM_FILLS = (torch.ops.aten.uniform_.default, torch.ops.aten.normal_.default)


class CheapInitialisation(TorchDispatchMode):
    """Within this context, random initialisation draws one number and fills the whole tensor with it.

    That saves ViT-B/32 a second. A constant would not do, since `trunc_normal_` draws until its values are in range.
    """

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in _RANDOM_FILLS:
            return func(*args, **(kwargs or {}))
        tensor, *distribution = args
        one_sample = func(tensor.new_empty(()), *distribution, **(kwargs or {}))
        return tensor.fill_(one_sample)
