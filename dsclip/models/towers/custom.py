"""A user's own modules as towers. dsclip knows nothing of what is inside them."""

import math
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from dsclip.models.towers.image import ImageTower
from dsclip.models.towers.text import TextTower
from dsclip.models.towers.tower import ConstantBuffers

START_TEMPERATURE = 0.07


class CustomClip(nn.Module):
    """Holds a user's towers with the logit scale and bias, under the attribute names that open_clip uses."""

    def __init__(self, image: nn.Module, text: nn.Module) -> None:
        super().__init__()
        self.visual, self.text = image, text
        self.logit_scale = nn.Parameter(torch.tensor(-math.log(START_TEMPERATURE)))
        self.logit_bias: nn.Parameter | None = None

    def lock_image_tower(self, unlocked_layers: int) -> None:
        """Freezes the whole tower. `unlocked_layers` is only there to match open_clip's signature."""
        self.visual.requires_grad_(False)

    def lock_text_tower(self, unlocked_layers: int) -> None:
        """Freezes the whole tower. `unlocked_layers` is only there to match open_clip's signature."""
        self.text.requires_grad_(False)

    def no_weight_decay(self) -> set[str]:
        """Returns the parameter names that any submodule exempts from weight decay, as timm's do for positions."""
        modules: Iterator[tuple[str, Any]] = self.named_modules()
        exempt_names: set[str] = set()
        for path, module in modules:
            if module is not self and hasattr(module, "no_weight_decay"):
                exempt_names.update(f"{path}.{name}" for name in module.no_weight_decay())
        return exempt_names


def _set_checkpointing(module: Any, enable: bool) -> None:
    """Switches activation checkpointing on or off in each timm or transformers model inside `module`.

    Other modules have no such switch, and stay as they are.
    """
    if hasattr(module, "set_grad_checkpointing"):  # timm's switch
        if enable or getattr(module, "grad_checkpointing", True):
            module.set_grad_checkpointing(enable)
    elif getattr(module, "supports_gradient_checkpointing", False):  # transformers' switch
        if enable != module.is_gradient_checkpointing:
            with warnings.catch_warnings(action="ignore", category=FutureWarning):  # later versions rename these
                if enable:
                    module.gradient_checkpointing_enable()
                else:
                    module.gradient_checkpointing_disable()
            module.disable_input_require_grads()  # otherwise frozen layers would build a graph
    else:
        for child in module.children():
            _set_checkpointing(child, enable)


def _run_in_weights_dtype(module: nn.Module, constant_buffers: ConstantBuffers, inputs: Tensor) -> Tensor:
    """Runs a user's module in the dtype of its weights.

    With 16-bit weights it runs under autocast too, since a user's code may make fp32 tensors, such as masks.
    """
    dtype = next(module.parameters()).dtype
    constant_buffers.cast(dtype)
    if dtype == torch.float32:
        return module(inputs)
    with torch.autocast(inputs.device.type, dtype):
        return module(inputs)


class CustomImageTower(ImageTower):
    """A user's image module. It gets normalised pixels, N x 3 x H x W."""

    def __init__(self, module: nn.Module, preprocess: dict[str, Any]) -> None:
        super().__init__(visual=None, preprocess=preprocess)
        self.module, self._constant_buffers = module, ConstantBuffers(module)

    def set_checkpointing(self, block_fraction: float) -> None:
        """Checkpoints all blocks if the fraction is above 0, and otherwise none."""
        _set_checkpointing(self.module, block_fraction > 0)

    def forward(self, pixels: Tensor) -> Tensor:
        images = self.normalise(pixels).permute(0, 3, 1, 2).contiguous()  # so that the module may call `view`
        return _run_in_weights_dtype(self.module, self._constant_buffers, images)


class CustomTextTower(TextTower):
    """A user's text module. It gets every caption at full length, since the padding may affect its output."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module, self._constant_buffers = module, ConstantBuffers(module)

    def set_checkpointing(self, block_fraction: float) -> None:
        """Checkpoints all blocks if the fraction is above 0, and otherwise none."""
        _set_checkpointing(self.module, block_fraction > 0)

    def forward(self, tokens: Tensor) -> Tensor:
        return _run_in_weights_dtype(self.module, self._constant_buffers, tokens)
