"""The two towers as the one module that DeepSpeed trains. It shares open_clip's parameters."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from dsclip.errors import UserError, first_line
from dsclip.models.towers.blocks import Block
from dsclip.models.towers.image import image_tower
from dsclip.models.towers.own import OwnClip, OwnImageTower, OwnTextTower
from dsclip.models.towers.packing import Ragged
from dsclip.models.towers.text import text_tower
from dsclip.utils.console import notice

SIDES = ("image", "text")


class CannotCompile(UserError):
    """torch.compile has failed, most often for lack of a C++ compiler."""

    def __init__(self, cause: str) -> None:
        super().__init__(
            f"--step.compile failed: {cause}\nIt needs a C++ compiler. Install one, or leave the flag out."
        )
        self.cause = cause

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return type(self), (self.cause,)


def _trains(module: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in module.parameters())


def _draw_masks_as_eager_code_does() -> None:
    """The first pass and the replay are two compiled programs, and each would draw dropout masks its own way."""
    from torch._inductor import config

    config.fallback_random = True


class Towers(nn.Module):
    """The image and the text encoder. `towers(side, inputs)` embeds a chunk."""

    def __init__(
        self,
        clip: Any,
        preprocess: dict[str, Any],
        heads: dict[str, float] | None = None,
        normalises: bool = True,
        moving_norms: Sequence[nn.Module] = (),
    ) -> None:
        """`heads` has the sides of which only a new projection trains, each with the dropout before that.

        Of the BatchNorms, only `moving_norms` take a chunk's statistics in training.
        """
        super().__init__()
        self._normalises = normalises
        is_own = isinstance(clip, OwnClip)
        self.image = OwnImageTower(clip.visual, preprocess) if is_own else image_tower(clip, preprocess)
        self.text = OwnTextTower(clip.text) if is_own else text_tower(clip)
        self.trained_sides = [side for side in SIDES if _trains(getattr(self, side))]
        norms = [module for module in self.modules() if isinstance(module, _BatchNorm)]
        self._moving_norms = [norm for norm in norms if norm in moving_norms]
        self._always_evaluating: list[nn.Module] = [norm for norm in norms if norm not in moving_norms]
        # What is locked must not vary through dropout.
        self._always_evaluating += [getattr(self, side) for side in SIDES if side not in self.trained_sides]
        for side, dropout in (heads or {}).items():
            self._always_evaluating.append(getattr(self, side).freeze_below_head(dropout))
        self.train()

    def forward(self, side: str, inputs: Tensor | Ragged) -> Tensor:
        """Unit-length embeddings in fp32, from pixels, tokens, or the stored features that a head takes."""
        try:
            output = getattr(self, side)(inputs).float()
        except torch._dynamo.exc.BackendCompilerFailed as error:
            raise CannotCompile(first_line(error.inner_exception)) from None
        return F.normalize(output, dim=-1) if self._normalises else output

    def train(self, mode: bool = True) -> "Towers":
        """As `nn.Module.train`, but what is locked stays in evaluation mode."""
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
        """Switch dropout and batch statistics off for good, whatever `train` is told."""
        self._always_evaluating += [self.image, self.text]
        self.train()

    @torch.no_grad()
    def has_dropout(self, side: str, inputs: Tensor) -> bool:
        """Whether equal inputs may get other embeddings in training. Libraries draw in too many ways to list."""
        if any(module in self._moving_norms for module in getattr(self, side).modules()):
            return True
        with torch.random.fork_rng(devices=[]):
            before = torch.get_rng_state()
            self(side, inputs)
            return not torch.equal(before, torch.get_rng_state())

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

    def checkpoint(self, image_fraction: float, text_fraction: float) -> None:
        """Recompute this fraction of each tower's blocks in the backward pass. Stock towers take all or none."""
        self.image.checkpoint(image_fraction)
        self.text.checkpoint(text_fraction)

    def compile_blocks(self, **options: Any) -> None:
        """Compile each tower's repeated blocks with torch.compile, and name a tower that has none."""
        # With or without a graph, causal or not, last or not, packed or not: each is one program, for any length.
        torch._dynamo.config.recompile_limit = 64
        # A checkpointed block must be recomputed by the program that first ran it. By default, a program that was
        # compiled in between, for another chunk, would be tried first.
        torch._C._dynamo.eval_frame._set_lru_cache(False)  # type: ignore[attr-defined]
        for side in SIDES:
            blocks = getattr(self, side).blocks()
            if not blocks:
                notice(f"--step.compile found no repeated blocks in the {side} tower, so that runs uncompiled.")
            is_stock = not all(isinstance(block, Block) for block in blocks)
            # An image's size never varies, and solving for it as a symbol makes a Swin very slow to compile.
            dynamic = None if is_stock and side == "image" else True
            for block in blocks:
                block.compile(dynamic=dynamic, **options)
            if is_stock or any(block.has_dropout for block in blocks):
                _draw_masks_as_eager_code_does()
