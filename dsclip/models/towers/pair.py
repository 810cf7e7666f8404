"""The two towers as the one module that DeepSpeed trains. It shares open_clip's parameters.

A side is "image" or "text". A chunk is the part of a batch that goes through a tower at once. A head is a new
projection on top of a frozen tower. The engine is DeepSpeed's.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from dsclip.errors import UserError, first_line
from dsclip.models.towers.blocks import Block
from dsclip.models.towers.custom import CustomClip, CustomImageTower, CustomTextTower
from dsclip.models.towers.image import image_tower
from dsclip.models.towers.packing import ChunkToPack
from dsclip.models.towers.text import text_tower
from dsclip.models.towers.tower import StoredFeatures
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


def _has_trainable_parameters(module: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in module.parameters())


def _use_eager_random_numbers() -> None:
    """Makes compiled code draw its random numbers as eager code does.

    The gradient cache runs each chunk twice, first without gradients and then with them. Those are two compiled
    programs, which would otherwise draw different dropout masks.
    """
    from torch._inductor import config

    config.fallback_random = True


class Towers(nn.Module):
    """The image and the text encoder. `towers(side, inputs)` embeds a chunk."""

    def __init__(
        self,
        clip: Any,
        preprocess: dict[str, Any],
        head_dropouts: dict[str, float] | None = None,
        normalises_outputs: bool = True,
        updating_batch_norms: Sequence[nn.Module] = (),
    ) -> None:
        """Wraps the towers of `clip`, which is open_clip's module or a `CustomClip`.

        `head_dropouts` has an entry for each side of which only a new projection trains: the dropout before it.
        `normalises_outputs` says whether outputs are scaled to unit length.

        Only the `updating_batch_norms` use a chunk's statistics in training. The others use running statistics.
        """
        super().__init__()
        self._normalises_outputs = normalises_outputs
        is_custom = isinstance(clip, CustomClip)
        self.image = CustomImageTower(clip.visual, preprocess) if is_custom else image_tower(clip, preprocess)
        self.text = CustomTextTower(clip.text) if is_custom else text_tower(clip)
        self.trained_sides = [side for side in SIDES if _has_trainable_parameters(getattr(self, side))]
        norms = [module for module in self.modules() if isinstance(module, _BatchNorm)]
        self._updating_batch_norms = [norm for norm in norms if norm in updating_batch_norms]
        self._always_in_eval_mode: list[nn.Module] = [norm for norm in norms if norm not in updating_batch_norms]
        # A locked tower must not vary through dropout.
        self._always_in_eval_mode += [getattr(self, side) for side in SIDES if side not in self.trained_sides]
        for side, dropout in (head_dropouts or {}).items():
            self._always_in_eval_mode.append(getattr(self, side).freeze_below_head(dropout))
        self.train()

    def forward(self, side: str, inputs: Tensor | ChunkToPack | StoredFeatures) -> Tensor:
        """Returns unit-length fp32 embeddings of pixels, of tokens, or of the stored features that a head takes."""
        try:
            output = getattr(self, side)(inputs).float()
        except torch._dynamo.exc.BackendCompilerFailed as error:
            raise CannotCompile(first_line(error.inner_exception)) from None
        return F.normalize(output, dim=-1) if self._normalises_outputs else output

    def train(self, mode: bool = True) -> "Towers":
        """Sets the training mode like `nn.Module.train`, but leaves the locked modules in evaluation mode."""
        super().train(mode)
        for module in self._always_in_eval_mode:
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

    def stay_in_eval_mode(self) -> None:
        """Switches dropout and batch statistics off for good, even if `train()` is called later."""
        self._always_in_eval_mode += [self.image, self.text]
        self.train()

    @torch.no_grad()
    def has_dropout(self, side: str, inputs: Tensor) -> bool:
        """Whether the same inputs may get different embeddings in training, through randomness or batch statistics.

        It runs the tower and looks whether the random state moved, since libraries have too many kinds of dropout to
        list.
        """
        uses_batch_statistics = any(module in self._updating_batch_norms for module in getattr(self, side).modules())
        if uses_batch_statistics:
            return True
        with torch.random.fork_rng(devices=[]):
            state_before = torch.get_rng_state()
            self(side, inputs)
            return not torch.equal(state_before, torch.get_rng_state())

    def run_batch_norms_in_fp32(self) -> None:
        """Adds hooks that give each BatchNorm fp32 copies of its 16-bit weights for the length of a forward pass.

        BatchNorm's statistics stay in fp32, and it needs weights of the same dtype. Call this after the engine has
        added its hooks, which at ZeRO 3 gather the weights.
        """

        # An instance attribute hides the parameter of the same name.
        def shadow_with_fp32(norm: nn.Module, _: object) -> None:
            vars(norm).update({name: weights.float() for name, weights in norm.named_parameters(recurse=False)})

        def remove_shadows(norm: nn.Module, *_: object) -> None:
            for name in norm._parameters:
                vars(norm).pop(name, None)

        for module in self.modules():
            if isinstance(module, _BatchNorm):
                module.register_forward_pre_hook(shadow_with_fp32)
                module.register_forward_hook(remove_shadows, always_call=True)

    def batch_norm_buffers(self) -> list[Tensor]:
        """Returns the BatchNorm buffers that a forward pass updates in training."""
        return [buffer for norm in self._updating_batch_norms for buffer in norm.buffers(recurse=False)]

    def set_checkpointing(self, image_fraction: float, text_fraction: float) -> None:
        """Sets the fraction of each tower's blocks whose activations are recomputed in the backward pass.

        A tower that runs its library's own forward pass checkpoints all of its blocks or none.
        """
        self.image.set_checkpointing(image_fraction)
        self.text.set_checkpointing(text_fraction)

    def compile_blocks(self, **options: Any) -> None:
        """Compiles each tower's repeated blocks with torch.compile, and prints a notice for a tower that has none."""
        # A block is compiled anew if it takes gradients, is causal, is its tower's last, or gets captions without
        # their padding. Each of those programs serves any length.
        torch._dynamo.config.recompile_limit = 64
        # A checkpointed block must be recomputed by the program that first ran it. By default, a program that was
        # compiled in between, for another chunk, would be tried first.
        torch._C._dynamo.eval_frame._set_lru_cache(False)  # type: ignore[attr-defined]
        for side in SIDES:
            blocks = getattr(self, side).blocks()
            if not blocks:
                notice(f"--step.compile found no repeated blocks in the {side} tower, so that runs uncompiled.")
            has_other_librarys_blocks = not all(isinstance(block, Block) for block in blocks)
            # An image's size never varies, and solving for it as a symbol makes a Swin very slow to compile.
            # With None, torch makes a size symbolic only once it has changed. With True, all are from the start.
            dynamic = None if has_other_librarys_blocks and side == "image" else True
            for block in blocks:
                block.compile(dynamic=dynamic, **options)
            if has_other_librarys_blocks or any(block.has_dropout for block in blocks):
                _use_eager_random_numbers()
