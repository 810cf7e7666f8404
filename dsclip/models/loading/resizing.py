"""Adapts a model to another image size or context length than its weights were trained with."""

from typing import Any

import torch
from open_clip.model import _build_vision_tower, resize_pos_embed
from open_clip.utils import to_2tuple

from dsclip.errors import as_user_error
from dsclip.models.model import Weights

_IMAGE_POSITIONS = ("visual.positional_embedding", "visual.attnpool.positional_embedding")


def _differs_in_rows(name: str, weights: Weights, model_weights: Weights) -> bool:
    """Whether both state dicts have this tensor, and its shapes differ only in the first dimension."""
    if name not in weights or name not in model_weights:
        return False
    return weights[name].shape != model_weights[name].shape and weights[name].shape[1:] == model_weights[name].shape[1:]


def fit_image_positions(clip: Any, weights: Weights) -> list[str]:
    """Interpolates the image position embeddings in `weights` to the model's grid, for open_clip's own towers.

    Returns a sentence that describes the change, in a list that is empty if nothing changed.
    """
    model_weights = clip.state_dict()
    for name in _IMAGE_POSITIONS:
        if _differs_in_rows(name, weights, model_weights):
            patches_before, patches = len(weights[name]) - 1, len(model_weights[name]) - 1
            with as_user_error("The image positions could not be interpolated"):
                resize_pos_embed(weights, clip)
            return [f"the image positions are interpolated from {patches_before} patches to {patches}"]
    return []


def fit_text_positions(clip: Any, weights: Weights, interpolates: bool = False) -> list[str]:
    """Resizes the text position embeddings in `weights` to the model's context length.

    Where padding is masked, each position keeps its embedding, so that a caption which fitted before embeds as before.
    If `interpolates` is set, such a tower's positions are stretched over a longer context instead.

    Returns a sentence that describes the change, in a list that is empty if nothing changed.
    """
    name = "positional_embedding" if hasattr(clip, "positional_embedding") else "text.positional_embedding"
    model_weights = clip.state_dict()
    if not _differs_in_rows(name, weights, model_weights):
        return []
    trained_positions, length = weights[name], len(model_weights[name])
    text_tower = getattr(clip, "text", clip)
    pooling = getattr(text_tower, "pool_type", None) or getattr(text_tower, "text_pool_type", None)
    pools_last_position = pooling == "last" or getattr(text_tower, "cls_emb", None) is not None
    ignores_padding = getattr(text_tower, "attn_mask", None) is not None or getattr(text_tower, "use_pad_mask", False)
    if pools_last_position or not ignores_padding:
        weights[name] = trained_positions[_stretched_positions(len(trained_positions), length)]
        return ["the text tower attends to its padding, so another context length changes every caption's embedding"]
    if interpolates and length > len(trained_positions):
        unchanged = len(trained_positions) // 4  # short queries lie there; Long-CLIP keeps 20 of 77
        rest = _interpolated_rows(trained_positions[unchanged:], length - unchanged)
        weights[name] = torch.cat([trained_positions[:unchanged], rest])
        return [
            f"text positions after the first {unchanged} are interpolated from {len(trained_positions)} to {length}"
        ]
    weights[name] = trained_positions[torch.arange(length).clamp(max=len(trained_positions) - 1)]
    if length > len(trained_positions):
        return [f"text positions after the first {len(trained_positions)} start as copies of the last"]
    return [f"text positions after the first {length} are dropped"]


def _interpolated_rows(rows: torch.Tensor, count: int) -> torch.Tensor:
    """Returns `count` rows that run evenly from the first of `rows` to the last."""
    columns = torch.nn.functional.interpolate(rows.float().T[None], count, mode="linear", align_corners=True)
    return columns[0].T.to(rows.dtype)


def _stretched_positions(trained_length: int, length: int) -> torch.Tensor:
    """Returns, for each of `length` new positions, the index of the trained position that it copies.

    It is for a tower that attends to its padding, as SigLIP's does. The first half stays, since captions lie there. So
    does the last position, which is pooled and must occur only once. The positions between are repeated or left out
    evenly, which keeps the mix of padding that each token sees.
    """
    first_half = min(trained_length, length) // 2
    middle = torch.linspace(first_half, trained_length - 2, length - first_half - 1).round().long()
    return torch.cat([torch.arange(first_half), middle, torch.tensor([trained_length - 1])])


def max_context_length(clip: Any) -> int | None:
    """Returns how many tokens a Hugging Face text tower has learned positions for, or None if it has no such limit."""
    encoder = getattr(getattr(clip, "text", None), "transformer", None)
    positions = getattr(getattr(encoder, "embeddings", None), "position_embeddings", None)
    if not isinstance(positions, torch.nn.Embedding):
        return None
    # RoBERTa counts positions from the one after its padding token's.
    reserved = 0 if positions.padding_idx is None else positions.padding_idx + 1
    return positions.num_embeddings - reserved


def resize_timm_tower(clip: Any, architecture: dict[str, Any], size: int | list[int]) -> None:
    """Makes a timm tower take images of this size, and records the size in `architecture`.

    open_clip passes no size on to timm, so a tower that is only resized in place could not be built again from its
    config. The tower is therefore replaced by the one that its new config builds.
    """
    vision_config, trunk = architecture["vision_cfg"], clip.visual.trunk
    vision_config["image_size"] = size
    clip.visual.image_size = tuple(to_2tuple(size))
    built_size = getattr(getattr(trunk, "patch_embed", None), "img_size", None)
    if built_size is None or tuple(built_size) == clip.visual.image_size or not hasattr(trunk, "set_input_size"):
        return  # the tower has this size already, takes any size, or cannot be resized
    with as_user_error(f"The image tower {vision_config['timm_model_name']} cannot be resized to {size} px"):
        trunk.set_input_size(to_2tuple(size))
        timm_kwargs = (vision_config.get("timm_model_kwargs") or {}) | {"img_size": size} | _swin_window_kwargs(trunk)
        vision_config["timm_model_kwargs"] = timm_kwargs
        rebuilt = _build_vision_tower(architecture["embed_dim"], vision_config | {"timm_model_pretrained": False})
        rebuilt.load_state_dict(clip.visual.state_dict())
    clip.visual = rebuilt


def _swin_window_kwargs(trunk: Any) -> dict[str, Any]:
    """Returns timm's keyword argument for a Swin's present attention windows, or {} for another tower.

    The windows grow and shrink with the image.
    """
    stages = getattr(trunk, "layers", None) or getattr(trunk, "stages", ())
    blocks = [stage.blocks[0] for stage in stages if hasattr(stage, "blocks")]
    windows = [list(block.window_size) for block in blocks if hasattr(block, "window_size")]
    return {"window_size": windows} if windows else {}


def fit_timm_tower_to_weights(
    clip: Any, architecture: dict[str, Any], weights: Weights, requested_size: int | None
) -> None:
    """Resizes a timm tower to the image size that `weights` were saved at.

    After open_clip's --force-image-size, the weights are of a size that the config does not pass on to timm. The
    config's size is tried first, and then `requested_size`.
    """

    def shapes_match() -> bool:
        model_weights = clip.state_dict()
        common_names = [name for name in model_weights if name.startswith("visual.") and name in weights]
        return all(weights[name].shape == model_weights[name].shape for name in common_names)

    patch_embedding = getattr(clip.visual.trunk, "patch_embed", None)
    takes_only_one_size = getattr(patch_embedding, "strict_img_size", False)
    if takes_only_one_size or not shapes_match():
        resize_timm_tower(clip, architecture, architecture["vision_cfg"]["image_size"])
    if requested_size and not shapes_match():
        resize_timm_tower(clip, architecture, requested_size)
