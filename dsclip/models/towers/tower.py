"""The base class of the image and text towers, with helpers for modules that come from other libraries."""

import re
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

# Rotary and Fourier positions are computed in fp32 on purpose, and their users cast the result.
_FP32_BUFFER_NAME = re.compile(r"rotary|rope|fourier|freq", re.IGNORECASE)


@dataclass(frozen=True)
class StoredFeatures:
    """A frozen tower's stored outputs. Given these in place of pixels or tokens, a tower runs only its head."""

    values: Tensor

    @property
    def device(self) -> torch.device:
        return self.values.device


class Tower(nn.Module):
    """One encoder. Its parameters are those of the model that it was made from."""

    head_dropout: float | None = None
    """The dropout before the head, a new projection on top of a frozen tower. None until `freeze_below_head`."""

    @property
    def trains_only_head(self) -> bool:
        """Whether `freeze_below_head` has been called."""
        return self.head_dropout is not None

    def set_checkpointing(self, block_fraction: float) -> None:
        """Sets the fraction of the blocks whose activations are recomputed in the backward pass. 0 means none."""
        raise NotImplementedError

    def freeze_below_head(self, dropout: float) -> nn.Module:
        """Makes `forward` run the head on its own, after `dropout`, and accept `StoredFeatures` as inputs too.

        Returns the frozen module that computes those features.
        """
        raise NotImplementedError

    def _apply_head(self, head: nn.Module, features: Tensor) -> Tensor:
        features = features.to(next(head.parameters()).dtype)
        return head(F.dropout(features, self.head_dropout or 0, self.training))

    def blocks(self) -> list[nn.Module]:
        """Returns the repeated layers, in order from the input to the output."""
        return _repeated_blocks(self)


def _repeated_blocks(module: nn.Module) -> list[nn.Module]:
    """Returns the members of the outermost module lists whose layers are all of one class.

    That is how libraries build their stacks of blocks.
    """
    children = list(module.children())
    is_list = isinstance(module, nn.ModuleList | nn.Sequential)
    are_of_one_class = len(set(map(type, children))) == 1
    if is_list and are_of_one_class and _is_block(children[0]):
        return children
    return [block for child in children for block in _repeated_blocks(child)]


def _is_block(module: nn.Module) -> bool:
    """Whether a module can be one block: it has layers inside it, and is not itself a group of blocks."""
    # timm calls a group of blocks a stage, and keeps them in a list or under `blocks`.
    is_stage = isinstance(module, nn.Sequential) or hasattr(module, "blocks")
    has_layers = bool(list(module.children()))
    return has_layers and not is_stage


class ConstantBuffers:
    """A tower's floating-point buffers, such as masks and tables.

    DeepSpeed casts only parameters, so with 16-bit weights these must be cast separately.
    """

    def __init__(self, tower: nn.Module) -> None:
        self._buffer_locations = [
            (module, name)
            for module in tower.modules()
            if not isinstance(module, _NormBase)  # running statistics stay in fp32
            for name, buffer in module.named_buffers(recurse=False)
            if buffer.is_floating_point() and not _FP32_BUFFER_NAME.search(f"{type(module).__name__}.{name}")
        ]

    def cast(self, dtype: torch.dtype) -> None:
        """Replaces each buffer by a copy in `dtype`. The original tensors are not modified."""
        for module, name in self._buffer_locations:
            buffer = getattr(module, name)
            if buffer is not None and buffer.dtype != dtype:
                setattr(module, name, buffer.to(dtype))
