"""The two towers as the one module that DeepSpeed trains. It shares open_clip's parameters."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from dsclip.models.towers.blocks import Block
from dsclip.models.towers.image import image_tower
from dsclip.models.towers.text import text_tower

SIDES = ("image", "text")


def _trains(module: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in module.parameters())


class Towers(nn.Module):
    def __init__(self, clip: Any, preprocess: dict[str, Any]) -> None:
        super().__init__()
        self.image = image_tower(clip, preprocess)
        self.text = text_tower(clip)
        self.trained_sides = [side for side in SIDES if _trains(getattr(self, side))]
        norms = [module for module in self.modules() if isinstance(module, _BatchNorm)]
        self._moving_norms = [norm for norm in norms if _trains(norm)]
        # What is locked must not drift through its statistics, nor vary through dropout.
        self._always_evaluating: list[nn.Module] = [norm for norm in norms if not _trains(norm)]
        self._always_evaluating += [getattr(self, side) for side in SIDES if side not in self.trained_sides]
        self.train()

    def forward(self, side: str, inputs: Tensor) -> Tensor:
        """Unit-length embeddings in fp32."""
        return F.normalize(getattr(self, side)(inputs).float(), dim=-1)

    def train(self, mode: bool = True) -> "Towers":
        super().train(mode)
        for module in self._always_evaluating:
            module.eval()
        return self

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Within the block there is no dropout, and BatchNorm uses its running statistics."""
        was_training = self.training
        self.eval()
        try:
            yield
        finally:
            self.train(was_training)

    def hold_in_evaluation(self) -> None:
        self._always_evaluating += [self.image, self.text]
        self.train()

    def lend_norms_fp32_weights(self) -> None:
        """For 16-bit weights: BatchNorm's statistics stay in fp32, and it takes only weights like them.

        Call it after the engine has added its hooks, which at ZeRO 3 gather the weights.
        """

        def lend(norm: nn.Module, _: object) -> None:
            vars(norm).update({name: weights.float() for name, weights in norm.named_parameters(recurse=False)})

        def take_back(norm: nn.Module, *_: object) -> None:
            for name in norm._parameters:
                vars(norm).pop(name, None)

        for module in self.modules():
            if isinstance(module, _BatchNorm):
                module.register_forward_pre_hook(lend)
                module.register_forward_hook(take_back, always_call=True)

    def statistics(self) -> list[Tensor]:
        """The BatchNorm buffers that a forward pass moves in training."""
        return [buffer for norm in self._moving_norms for buffer in norm.buffers(recurse=False)]

    def checkpoint(self, image_share: float, text_share: float) -> None:
        """Recompute this share of each tower's blocks in the backward pass. Stock towers take all or none."""
        self.image.checkpoint(image_share)
        self.text.checkpoint(text_share)

    def compile_blocks(self, **options: Any) -> None:
        # With or without a graph, causal or not, last or not: each is one program, for any length.
        torch._dynamo.config.recompile_limit = 64
        for module in self.modules():
            if isinstance(module, Block):
                module.compile(dynamic=True, **options)
