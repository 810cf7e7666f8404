"""Lets a ViT take smaller images than it was built for. Its full grid of positions is resampled at each use."""

import math
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from open_clip.transformer import VisionTransformer
from timm.layers import PatchEmbed
from timm.models.vision_transformer import VisionTransformer as TimmViT
from torch import Tensor, nn

Size = tuple[int, int]
"""A height and a width."""


@dataclass(frozen=True)
class PatchGrid:
    """How a ViT cuts a full-size image into patches."""

    patch_size: Size
    """The size of a patch, in pixels."""
    full_grid: Size
    """The number of patches down and across a full-size image."""
    prefix_token_count: int
    """The number of class and register tokens."""

    def grid_for(self, size: Size) -> Size:
        """Returns the number of patches down and across an image of this size."""
        return size[0] // self.patch_size[0], size[1] // self.patch_size[1]

    def images_per_full_image(self, size: Size) -> int:
        """Returns how many images of this size together have no more tokens than one full-size image."""
        full_token_count = self.prefix_token_count + math.prod(self.full_grid)
        token_count = self.prefix_token_count + math.prod(self.grid_for(size))
        return max(1, full_token_count // token_count)

    def position_embeddings(self, full_positions: Tensor, size: Size) -> Tensor:
        """Returns the position embeddings for an image of this size.

        `full_positions` are those of a full-size image, with the prefix tokens' first and the patches' last.
        """
        grid = self.grid_for(size)
        if grid == self.full_grid:
            return full_positions
        patch_count, dtype = math.prod(self.full_grid), full_positions.dtype
        prefix_positions, patch_positions = full_positions[..., :-patch_count, :], full_positions[..., -patch_count:, :]
        # Interpolating one-hot images gives the interpolation as a matrix. A matrix product has a deterministic
        # backward pass on a GPU, and F.interpolate does not.
        one_hot = torch.eye(patch_count, device=full_positions.device).view(1, patch_count, *self.full_grid)
        resampling = F.interpolate(one_hot, grid, mode="bicubic", antialias=True).view(patch_count, -1).T
        resampled = resampling.to(dtype) @ patch_positions
        return torch.cat([prefix_positions, resampled.to(dtype)], dim=-2)


def patch_grid(visual: Any) -> PatchGrid | None:
    """Returns the grid of open_clip's or timm's plain ViT, or None for any other tower."""
    if type(visual) is VisionTransformer:
        return PatchGrid(tuple(visual.patch_size), tuple(visual.grid_size), prefix_token_count=1)
    trunk: Any = getattr(visual, "trunk", None)
    is_plain = type(trunk) is TimmViT and type(trunk.patch_embed) is PatchEmbed and trunk.pos_embed is not None
    if not is_plain:
        return None
    patch_embedding = trunk.patch_embed
    return PatchGrid(tuple(patch_embedding.patch_size), tuple(patch_embedding.grid_size), trunk.num_prefix_tokens)


def resample_positions_to_input(visual: Any, grid: PatchGrid) -> None:
    """Adds hooks that give the library's own forward pass position embeddings that fit each input's size."""
    if type(visual) is VisionTransformer:
        vit, parameter_name, first_layer = visual, "positional_embedding", visual.conv1
    elif visual.trunk.dynamic_img_size:  # timm then resamples them itself
        return
    else:
        vit, parameter_name, first_layer = visual.trunk, "pos_embed", visual.trunk.patch_embed
        first_layer.strict_img_size = False

    # The hook is on the first layer, since by then ZeRO 3 has gathered the positions. An instance attribute hides the
    # parameter of the same name.
    def shadow_positions(layer: nn.Module, inputs: tuple[Tensor]) -> None:
        _, _, height, width = inputs[0].shape
        vars(vit)[parameter_name] = grid.position_embeddings(vit._parameters[parameter_name], (height, width))

    def remove_shadow(*_: object) -> None:
        vars(vit).pop(parameter_name, None)

    first_layer.register_forward_pre_hook(shadow_positions)
    vit.register_forward_hook(remove_shadow, always_call=True)
