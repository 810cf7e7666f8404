"""A ViT on smaller images than its own. It keeps its full grid of positions, which is resampled at each use."""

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


@dataclass(frozen=True)
class PatchGrid:
    """How a ViT cuts an image of its own size."""

    patch: Size
    grid: Size
    other_tokens: int
    """Class and register tokens."""

    def at(self, size: Size) -> Size:
        """The patches down and across an image of this height and width."""
        return size[0] // self.patch[0], size[1] // self.patch[1]

    def images_in_place_of_one(self, size: Size) -> int:
        """How many images of this size have no more tokens than a full one."""
        return max(1, (self.other_tokens + math.prod(self.grid)) // (self.other_tokens + math.prod(self.at(size))))

    def positions(self, full: Tensor, size: Size) -> Tensor:
        """The position embeddings for an image of this size. Those of the patches come last in `full`."""
        if self.at(size) == self.grid:
            return full
        patches = math.prod(self.grid)
        # As a matrix, since the backward pass of an interpolation adds up in no fixed order on a GPU.
        each_alone = torch.eye(patches, device=full.device).view(1, patches, *self.grid)
        resampling = F.interpolate(each_alone, self.at(size), mode="bicubic", antialias=True).view(patches, -1).T
        resampled = resampling.to(full.dtype) @ full[..., -patches:, :]
        return torch.cat([full[..., :-patches, :], resampled.to(full.dtype)], dim=-2)


def patch_grid(visual: Any) -> PatchGrid | None:
    """The grid of open_clip's or timm's plain ViT. None for a tower that is neither."""
    if type(visual) is VisionTransformer:
        return PatchGrid(tuple(visual.patch_size), tuple(visual.grid_size), other_tokens=1)
    trunk: Any = getattr(visual, "trunk", None)
    is_plain = type(trunk) is TimmViT and type(trunk.patch_embed) is PatchEmbed and trunk.pos_embed is not None
    if not is_plain:
        return None
    patches = trunk.patch_embed
    return PatchGrid(tuple(patches.patch_size), tuple(patches.grid_size), trunk.num_prefix_tokens)


def follow_image_size(visual: Any, grid: PatchGrid) -> None:
    """Have a library's own forward pass find positions that fit each input."""
    if type(visual) is VisionTransformer:
        owner, name, first_layer = visual, "positional_embedding", visual.conv1
    elif visual.trunk.dynamic_img_size:
        return
    else:
        owner, name, first_layer = visual.trunk, "pos_embed", visual.trunk.patch_embed
        first_layer.strict_img_size = False

    # On the first layer, by when ZeRO 3 has gathered the positions. An attribute hides the parameter of its name.
    def lend(_: nn.Module, inputs: tuple[Tensor]) -> None:
        vars(owner)[name] = grid.positions(owner._parameters[name], (inputs[0].shape[2], inputs[0].shape[3]))

    def take_back(*_: object) -> None:
        vars(owner).pop(name, None)

    first_layer.register_forward_pre_hook(lend)
    owner.register_forward_hook(take_back, always_call=True)
