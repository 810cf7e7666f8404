"""Image towers. They take pixels as uint8, height x width x RGB, and normalise them on the device."""

from typing import Any

import torch
import torch.nn.functional as F
from open_clip.transformer import PatchDropout, VisionTransformer
from torch import Tensor, nn

from dsclip.models.towers.blocks import Stack, has_plain_blocks


class ImageTower(nn.Module):
    scale: Tensor
    shift: Tensor

    def __init__(self, preprocess: dict[str, Any]) -> None:
        super().__init__()
        mean, std = (torch.tensor(preprocess[key], dtype=torch.float32) for key in ("mean", "std"))
        self.register_buffer("scale", 1 / (255 * std), persistent=False)
        self.register_buffer("shift", -mean / std, persistent=False)

    def normalise(self, pixels: Tensor) -> Tensor:
        normalised = torch.empty_like(pixels, dtype=next(self.parameters()).dtype)
        return torch.addcmul(self.shift, pixels, self.scale, out=normalised)

    def checkpoint(self, share: float) -> None:
        raise NotImplementedError


class StockImageTower(ImageTower):
    """Any image tower, through open_clip's own forward."""

    def __init__(self, visual: Any, preprocess: dict[str, Any]) -> None:
        super().__init__(preprocess)
        self.visual = visual

    def checkpoint(self, share: float) -> None:
        self.visual.set_grad_checkpointing(share > 0)

    def forward(self, pixels: Tensor) -> Tensor:
        output = self.visual(self.normalise(pixels).permute(0, 3, 1, 2))
        if isinstance(output, dict):
            return output["pooled"]
        return output[0] if isinstance(output, tuple) else output


class FastViT(ImageTower):
    """open_clip's ViT, with patches as one matrix product and the last block on the class token alone."""

    def __init__(self, visual: Any, preprocess: dict[str, Any]) -> None:
        super().__init__(preprocess)
        self.patch, self.grid = visual.patch_size, visual.grid_size
        self.patch_weight, self.class_embedding = visual.conv1.weight, visual.class_embedding
        self.positional_embedding, self.proj = visual.positional_embedding, visual.proj
        self.ln_pre, self.ln_post = visual.ln_pre, visual.ln_post
        self.stack = Stack(visual.transformer, causal=False)
        self.dropout = visual.patch_dropout.prob if isinstance(visual.patch_dropout, PatchDropout) else 0.0

    @staticmethod
    def fits(visual: Any) -> bool:
        plain = type(visual) is VisionTransformer and has_plain_blocks(visual.transformer)
        return plain and visual.pool_type == "tok" and visual.attn_pool is None

    def checkpoint(self, share: float) -> None:
        self.stack.checkpoint(share)

    def forward(self, pixels: Tensor) -> Tensor:
        count, (height, width), (down, across) = len(pixels), self.patch, self.grid
        patches = self.normalise(pixels[:, : down * height, : across * width])
        patches = patches.reshape(count, down, height, across, width * 3).transpose(2, 3)
        x = F.linear(patches.reshape(count, down * across, -1), self.patch_weight.permute(0, 2, 3, 1).flatten(1))
        del patches
        x = torch.cat([self.class_embedding.to(x.dtype).expand(count, 1, -1), x], dim=1)
        x = x + self.positional_embedding.to(x.dtype)
        if self.training and self.dropout:
            x = self._drop_patches(x)
        class_token = torch.zeros(count, dtype=torch.long, device=x.device)
        return self.ln_post(self.stack(self.ln_pre(x), class_token)[:, 0]) @ self.proj

    def _drop_patches(self, x: Tensor) -> Tensor:
        # open_clip draws its mask on the host, which makes the device wait at every chunk.
        count, patches = len(x), x.shape[1] - 1
        kept = torch.randn(count, patches, device=x.device).topk(max(1, int(patches * (1 - self.dropout))))
        return x[torch.arange(count, device=x.device)[:, None], F.pad(kept.indices + 1, (1, 0))]


def image_tower(clip: Any, preprocess: dict[str, Any]) -> ImageTower:
    return (FastViT if FastViT.fits(clip.visual) else StockImageTower)(clip.visual, preprocess)
