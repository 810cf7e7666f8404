"""Image towers. They take pixels as uint8, height x width x RGB, and normalise them on the device.

A head is a new projection on top of a frozen tower, and stored features are that tower's outputs, computed beforehand.
"""

from typing import Any

import torch
import torch.nn.functional as F
from open_clip.transformer import PatchDropout, VisionTransformer
from torch import Tensor, nn

from dsclip.models.towers.blocks import BlockStack, has_plain_blocks
from dsclip.models.towers.positions import PatchGrid, patch_grid, resample_positions_to_input
from dsclip.models.towers.tower import ConstantBuffers, StoredFeatures, Tower


class ImageTower(Tower):
    """An image encoder, together with the normalisation of its pixels."""

    scale: Tensor
    shift: Tensor

    def __init__(self, visual: Any, preprocess: dict[str, Any]) -> None:
        """`visual` is open_clip's image tower, or None for a user's own. `preprocess` has the "mean" and "std"."""
        super().__init__()
        self.patch_grid = patch_grid(visual)
        """How the tower cuts an image into patches. None unless it is a plain ViT."""
        mean, std = (torch.tensor(preprocess[key], dtype=torch.float32) for key in ("mean", "std"))
        self.register_buffer("scale", 1 / (255 * std), persistent=False)
        self.register_buffer("shift", -mean / std, persistent=False)

    def allow_other_sizes(self) -> None:
        """Makes the tower accept images of any size up to the model's own. The tower must have a `patch_grid`."""

    def normalise(self, pixels: Tensor) -> Tensor:
        """Returns (pixels / 255 - mean) / std, computed in one operation and in the dtype of the weights."""
        normalised = torch.empty_like(pixels, dtype=next(self.parameters()).dtype)
        return torch.addcmul(self.shift, pixels, self.scale, out=normalised)


def _is_strided_rgb_conv(module: nn.Module) -> bool:
    """Whether a module is a strided 1 x 1 convolution of RGB, as in MobileCLIP.

    On a CPU, its backward pass crashes if the input is in channels-last order.
    """
    if not isinstance(module, nn.Conv2d):
        return False
    return module.in_channels == 3 and module.kernel_size == (1, 1) and module.stride != (1, 1)


class StockImageTower(ImageTower):
    """Any image tower, run through open_clip's unmodified forward pass."""

    def __init__(self, visual: Any, preprocess: dict[str, Any]) -> None:
        super().__init__(visual, preprocess)
        self.visual = visual
        self._constant_buffers = ConstantBuffers(visual)
        self._has_strided_rgb_conv = any(map(_is_strided_rgb_conv, visual.modules()))

    def allow_other_sizes(self) -> None:
        assert self.patch_grid
        resample_positions_to_input(self.visual, self.patch_grid)

    def set_checkpointing(self, block_fraction: float) -> None:
        """Checkpoints all blocks if the fraction is above 0, and otherwise none."""
        self.visual.set_grad_checkpointing(block_fraction > 0)

    def freeze_below_head(self, dropout: float) -> nn.Module:
        self.head_dropout = dropout
        return self.visual.trunk

    def forward(self, inputs: Tensor | StoredFeatures) -> Tensor:
        """Returns the embeddings of pixels or, after `freeze_below_head`, of stored features."""
        if isinstance(inputs, StoredFeatures):
            return self._apply_head(self.visual.head, inputs.values)
        self._constant_buffers.cast(next(self.parameters()).dtype)
        images = self.normalise(inputs).permute(0, 3, 1, 2)  # NHWC to NCHW
        if self._has_strided_rgb_conv and images.is_cpu:
            images = images.contiguous()
        if self.trains_only_head:
            return self._apply_head(self.visual.head, self.visual.trunk(images))
        output = self.visual(images)
        if isinstance(output, dict):
            return output["pooled"]
        return output[0] if isinstance(output, tuple) else output  # a tuple is (pooled, tokens)


class FastViT(ImageTower):
    """open_clip's ViT, computed with less work.

    The patches are embedded by one matrix product, and the last block computes only the class token.
    """

    patch_grid: PatchGrid

    def __init__(self, visual: Any, preprocess: dict[str, Any]) -> None:
        super().__init__(visual, preprocess)
        self.patch_weight, self.class_embedding = visual.conv1.weight, visual.class_embedding
        self.positional_embedding, self.proj = visual.positional_embedding, visual.proj
        self.ln_pre, self.ln_post = visual.ln_pre, visual.ln_post
        self.stack = BlockStack(visual.transformer, is_causal=False)
        self.patch_dropout = visual.patch_dropout.prob if isinstance(visual.patch_dropout, PatchDropout) else 0.0

    @staticmethod
    def supports(visual: Any) -> bool:
        """Whether this class computes the same as open_clip's tower `visual`."""
        is_plain = type(visual) is VisionTransformer and has_plain_blocks(visual.transformer)
        return is_plain and visual.pool_type == "tok" and visual.attn_pool is None

    def set_checkpointing(self, block_fraction: float) -> None:
        self.stack.set_checkpointing(block_fraction)

    def forward(self, pixels: Tensor) -> Tensor:
        image_count, height, width, _ = pixels.shape
        x = self._embed_patches(pixels)
        x = torch.cat([self.class_embedding.to(x.dtype).expand(image_count, 1, -1), x], dim=1)
        x = x + self.patch_grid.position_embeddings(self.positional_embedding, (height, width)).to(x.dtype)
        if self.training and self.patch_dropout:
            x = self._drop_patches(x)
        class_token_positions = torch.zeros(image_count, dtype=torch.long, device=x.device)
        class_tokens = self.stack(self.ln_pre(x), class_token_positions)[:, 0]  # the stack returns only that position
        return self.ln_post(class_tokens) @ self.proj

    def _embed_patches(self, pixels: Tensor) -> Tensor:
        """Returns the patch embeddings of uint8 pixels, images x patches x width, as open_clip's convolution would."""
        image_count, height, width, _ = pixels.shape
        patch_height, patch_width = self.patch_grid.patch_size
        grid_height, grid_width = self.patch_grid.grid_for((height, width))
        # The convolution ignores the margins that do not fill a patch.
        cropped = self.normalise(pixels[:, : grid_height * patch_height, : grid_width * patch_width])
        patches = cropped.reshape(image_count, grid_height, patch_height, grid_width, patch_width * 3).transpose(2, 3)
        # Each patch and each filter is flattened in the same order: height, width, RGB.
        kernel = self.patch_weight.permute(0, 2, 3, 1).flatten(1)
        return F.linear(patches.reshape(image_count, grid_height * grid_width, -1), kernel)

    def _drop_patches(self, x: Tensor) -> Tensor:
        """Returns the class token and a random subset of the patches of each image."""
        # open_clip draws its mask on the host, which makes the device wait at every chunk.
        image_count, patch_count = len(x), x.shape[1] - 1
        keep_count = max(1, int(patch_count * (1 - self.patch_dropout)))
        patch_indices = torch.randn(image_count, patch_count, device=x.device).topk(keep_count).indices
        token_indices = F.pad(patch_indices + 1, (1, 0))  # index 0, the class token, goes in front
        return x[torch.arange(image_count, device=x.device)[:, None], token_indices]


def image_tower(clip: Any, preprocess: dict[str, Any]) -> ImageTower:
    """Returns the fastest tower that computes this model's image embeddings."""
    if FastViT.supports(clip.visual):
        return FastViT(clip.visual, preprocess)
    return StockImageTower(clip.visual, preprocess)
