"""How a model was known before its towers had fingerprints: by one key, and in a run by its config and start/.

Each function takes a loaded `Model`, since only that can say whether an old record is its own.
"""

import copy
import os
import random
import zlib
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from dsclip.config.values import flattened
from dsclip.errors import library_call
from dsclip.utils.seeds import derive_seed, seeded

_CAPTIONS = ["Two dogs, running!", "a red boat drifts past the old harbour wall " * 120]
_ADDED_BY_LOADING = ("model.vision_cfg.timm_model_kwargs.img_size", "model.vision_cfg.timm_model_kwargs.window_size")
_TEXT_TOWER, _CONTEXT = "model.text_cfg.hf_model_name", "model.text_cfg.context_length"
_IMAGE_SIZE = "model.vision_cfg.image_size"


class _OldTransform:
    """Has the repr that went into the key."""

    def __init__(self, model: Any) -> None:
        self._model = model

    def __repr__(self) -> str:
        (height, width), preprocess = self._model.image_size, self._model.preprocess
        resample = "BILINEAR: 2" if preprocess["interpolation"] == "bilinear" else "BICUBIC: 3"
        return (
            f"Transform(height={height}, width={width}, resample=<Resampling.{resample}>, "
            f"resize_mode={preprocess['resize_mode']!r}, fill={preprocess['fill_color']!r}, "
            f"library={self._model.library!r}, crop_scale=0.9, flip=False, color_jitter=0.0)"
        )


def old_model_key(model: Any, sides: Any = ("image", "text"), tokenizer: Any = None) -> str:
    """The `model_key` that c94e544 and 7e8674d gave these towers."""
    weights = [
        zlib.crc32(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
        for name, tensor in model.state_dict().items()
        if model.side_of(name) in sides
    ]
    architecture = model.architecture | {"text_cfg": model.architecture["text_cfg"] | {"hf_tokenizer_name": None}}
    inputs = _OldTransform(model), list(model.preprocess["mean"]), list(model.preprocess["std"])
    return f"{derive_seed(weights, architecture, inputs, _tokens(tokenizer or model.tokenizer)):016x}"


def _tokens(tokenizer: Any) -> list[list[int]]:
    state = random.getstate()
    random.seed(0)
    try:
        with seeded(0, torch.device("cpu")):
            return tokenizer(_CAPTIONS).tolist()
    finally:
        random.setstate(state)


def towers_of_old_index(model: Any, manifest: dict[str, Any]) -> set[str]:
    """The model's towers that made an index which has no fingerprints. Its one key speaks for both or for neither."""
    key = manifest["model_key"]
    if key == old_model_key(model):
        return {"image", "text"}
    # In format 1, SigLIP 2's tokenizer kept capitals, so its captions must be embedded again.
    if manifest["format"] == 1 and type(getattr(model.tokenizer, "tokenizer", None)).__name__ == "Siglip2Tokenizer":
        cased = copy.copy(model.tokenizer)
        cased.tokenizer = import_module("transformers").GemmaTokenizer.from_pretrained(cased.tokenizer.name_or_path)
        cased.tokenizer.padding_side = "right"
        if key == old_model_key(model, tokenizer=cased):
            return {"image"}
    return set()


def upgrade_teacher(manifest: dict[str, Any], teacher: Any, key: str) -> None:
    """If a checkpoint's manifest knows this teacher by its old key, give it `key` instead. No file changes."""
    if manifest.get("teacher", key) != key and manifest["teacher"] == old_model_key(teacher):
        manifest["teacher"] = key


def lacks_fingerprints(essential: dict[str, Any]) -> bool:
    """Whether a run's essential settings hold the model's config, as its flags gave it."""
    return "model.embed_dim" in essential


def old_config_now(essential: dict[str, Any], model: Any) -> dict[str, Any]:
    """The model's config as such a run would have recorded it: without what loading has changed in it."""
    now = flattened(model.architecture, "model.")
    unchanged = list(_ADDED_BY_LOADING)
    if _IMAGE_SIZE not in essential and now.get(_IMAGE_SIZE) == 224:
        unchanged.append(_IMAGE_SIZE)
    if now.get(_TEXT_TOWER):
        if os.path.basename(now[_TEXT_TOWER]) == os.path.basename(os.path.abspath(essential.get(_TEXT_TOWER) or "")):
            unchanged.append(_TEXT_TOWER)
        positions = getattr(model.clip.text.config, "max_position_embeddings", None)
        is_cut_to_positions = positions and now.get(_CONTEXT, 77) >= positions - 2  # RoBERTa reserves two
        if is_cut_to_positions and essential.get(_CONTEXT, 77) >= now.get(_CONTEXT, 77):
            unchanged.append(_CONTEXT)
    return now | {key: essential.get(key) for key in unchanged}


def began_from(model: Any, start: Path, is_named_as_before: bool) -> bool:
    """Whether such a run began from this model's weights. `start` is its copy of them, which it may not have kept."""
    if not start.is_file():
        return not model.is_pretrained or is_named_as_before
    with library_call(f"{start} is damaged"), safe_open(start, "pt") as stored:
        own = model.parameters()
        names = (name for name in stored.keys() if name in own and model.was_trained(name))  # noqa: SIM118
        # Resized weights may round otherwise on another machine.
        return model.is_pretrained and all(
            torch.allclose(own[name], stored.get_tensor(name), rtol=1e-5, atol=1e-6) for name in names
        )
