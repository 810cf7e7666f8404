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

FIRST_TEMPERATURE = 0.07


class OwnClip(nn.Module):
    """Holds a user's towers and the loss's scalars, under the names that open_clip gives those."""

    def __init__(self, image: nn.Module, text: nn.Module) -> None:
        super().__init__()
        self.visual, self.text = image, text
        self.logit_scale = nn.Parameter(torch.tensor(-math.log(FIRST_TEMPERATURE)))
        self.logit_bias: nn.Parameter | None = None

    def lock_image_tower(self, unlocked_layers: int) -> None:
        self.visual.requires_grad_(False)

    def lock_text_tower(self, unlocked_layers: int) -> None:
        self.text.requires_grad_(False)

    def no_weight_decay(self) -> set[str]:
        """The parameters that a module inside exempts, as timm's do for their position embeddings."""
        modules: Iterator[tuple[str, Any]] = self.named_modules()
        exempting = ((path, module) for path, module in modules if path and hasattr(module, "no_weight_decay"))
        return {f"{path}.{name}" for path, module in exempting for name in module.no_weight_decay()}


def _set_checkpointing(module: Any, enable: bool) -> None:
    """Through the switch of each timm or transformers model inside. Other modules have none, and stay as they are."""
    if hasattr(module, "set_grad_checkpointing"):
        if enable or getattr(module, "grad_checkpointing", True):
            module.set_grad_checkpointing(enable)
    elif getattr(module, "supports_gradient_checkpointing", False):
        if enable != module.is_gradient_checkpointing:
            with warnings.catch_warnings(action="ignore", category=FutureWarning):  # later versions rename these
                module.gradient_checkpointing_enable() if enable else module.gradient_checkpointing_disable()
            module.disable_input_require_grads()  # or layers that do not train would build a graph
    else:
        for child in module.children():
            _set_checkpointing(child, enable)


def _forward(module: nn.Module, constants: ConstantBuffers, inputs: Tensor) -> Tensor:
    """With 16-bit weights it runs under autocast too, since a user's code may make fp32 tensors, such as masks."""
    dtype = next(module.parameters()).dtype
    constants.cast(dtype)
    if dtype == torch.float32:
        return module(inputs)
    with torch.autocast(inputs.device.type, dtype):
        return module(inputs)


class OwnImageTower(ImageTower):
    def __init__(self, module: nn.Module, preprocess: dict[str, Any]) -> None:
        super().__init__(None, preprocess)
        self.module, self._constants = module, ConstantBuffers(module)

    def checkpoint(self, fraction: float) -> None:
        _set_checkpointing(self.module, fraction > 0)

    def forward(self, pixels: Tensor) -> Tensor:
        images = self.normalise(pixels).permute(0, 3, 1, 2).contiguous()  # so that the module may call `view`
        return _forward(self.module, self._constants, images)


class OwnTextTower(TextTower):
    """It gets every caption at full length, since its padding may count."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module, self._constants = module, ConstantBuffers(module)

    def checkpoint(self, fraction: float) -> None:
        _set_checkpointing(self.module, fraction > 0)

    def forward(self, tokens: Tensor) -> Tensor:
        return _forward(self.module, self._constants, tokens)
