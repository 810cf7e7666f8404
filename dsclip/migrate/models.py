"""Recognises a model in records from before towers had fingerprints.

A fingerprint is a hash of all that decides a tower's embeddings. Before those, an index or a store recorded one hash,
the key, for the whole model. A run recorded the model's config among its essential settings, which are those that a
resume must match, and kept a copy of its weights in checkpoints/start/.

The functions take a loaded `Model`, and compute what its old record would be.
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

from dsclip.config.values import flatten_dict
from dsclip.errors import as_user_error
from dsclip.utils.seeds import derive_seed, seeded

_PROBE_CAPTIONS = ["Two dogs, running!", "a red boat drifts past the old harbour wall " * 120]
_KEYS_ADDED_BY_LOADING = (
    "model.vision_cfg.timm_model_kwargs.img_size",
    "model.vision_cfg.timm_model_kwargs.window_size",
)
_TEXT_TOWER_KEY, _CONTEXT_KEY = "model.text_cfg.hf_model_name", "model.text_cfg.context_length"
_IMAGE_SIZE_KEY = "model.vision_cfg.image_size"
_DEFAULT_IMAGE_SIZE, _DEFAULT_CONTEXT = 224, 77


class _OldTransform:
    """Stands in for the old releases' `Transform`, whose repr went into the key."""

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
    """Returns the "model_key" that the releases c94e544 and 7e8674d gave these towers.

    `tokenizer` replaces the model's own, if it is given.
    """
    weight_checksums = [
        zlib.crc32(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
        for name, tensor in model.state_dict().items()
        if model.side_of(name) in sides
    ]
    architecture = model.architecture | {"text_cfg": model.architecture["text_cfg"] | {"hf_tokenizer_name": None}}
    preprocessing = _OldTransform(model), list(model.preprocess["mean"]), list(model.preprocess["std"])
    tokens = _probe_tokens(tokenizer or model.tokenizer)
    hash_of_reprs = derive_seed(weight_checksums, architecture, preprocessing, tokens)
    return f"{hash_of_reprs:016x}"


def _probe_tokens(tokenizer: Any) -> list[list[int]]:
    """Returns the tokens that went into the key. The seed is fixed, since some tokenizers cut a caption at random."""
    state = random.getstate()
    random.seed(0)
    try:
        with seeded(0, torch.device("cpu")):
            return tokenizer(_PROBE_CAPTIONS).tolist()
    finally:
        random.setstate(state)


def towers_of_old_index(model: Any, manifest: dict[str, Any]) -> set[str]:
    """Returns the sides on which the model has the same tower as the one that made an index without fingerprints.

    Such an index has one key for both towers, so usually both match or neither.
    """
    key = manifest["model_key"]
    if key == old_model_key(model):
        return {"image", "text"}
    # In format 1, SigLIP 2's tokenizer kept capitals, so its captions must be embedded again.
    hf_tokenizer = getattr(model.tokenizer, "tokenizer", None)
    if manifest["format"] == 1 and type(hf_tokenizer).__name__ == "Siglip2Tokenizer":
        cased_tokenizer = copy.copy(model.tokenizer)
        tokenizer_address = model.tokenizer.tokenizer.name_or_path
        cased_tokenizer.tokenizer = import_module("transformers").GemmaTokenizer.from_pretrained(tokenizer_address)
        cased_tokenizer.tokenizer.padding_side = "right"
        if key == old_model_key(model, tokenizer=cased_tokenizer):
            return {"image"}
    return set()


def upgrade_teacher(manifest: dict[str, Any], teacher: Any, new_key: str) -> None:
    """Replaces the teacher's old key in a checkpoint's manifest by `new_key`, if the old key is this teacher's.

    It changes only the dict, and no file.
    """
    has_other_key = "teacher" in manifest and manifest["teacher"] != new_key
    if has_other_key and manifest["teacher"] == old_model_key(teacher):
        manifest["teacher"] = new_key


def lacks_fingerprints(essential: dict[str, Any]) -> bool:
    """Whether a run's essential settings record the model by its config, as they did before fingerprints."""
    return "model.embed_dim" in essential


def config_in_old_format(essential: dict[str, Any], model: Any) -> dict[str, Any]:
    """Returns the model's config as a run without fingerprints would have recorded it, to compare with `essential`.

    Such a run recorded the config before loading changed it. So where loading explains a difference, the result has
    the value from `essential`, the run's recorded settings.
    """
    config = flatten_dict(model.architecture, "model.")
    explained_keys = list(_KEYS_ADDED_BY_LOADING)
    if _IMAGE_SIZE_KEY not in essential and config.get(_IMAGE_SIZE_KEY) == _DEFAULT_IMAGE_SIZE:
        explained_keys.append(_IMAGE_SIZE_KEY)
    if text_tower := config.get(_TEXT_TOWER_KEY):
        recorded_text_tower = os.path.abspath(essential.get(_TEXT_TOWER_KEY) or "")
        if os.path.basename(text_tower) == os.path.basename(recorded_text_tower):
            explained_keys.append(_TEXT_TOWER_KEY)  # loading makes its path absolute
        context_length = config.get(_CONTEXT_KEY, _DEFAULT_CONTEXT)
        position_count = getattr(model.clip.text.config, "max_position_embeddings", None)
        is_cut_to_positions = position_count and context_length >= position_count - 2  # RoBERTa reserves two
        if is_cut_to_positions and essential.get(_CONTEXT_KEY, _DEFAULT_CONTEXT) >= context_length:
            explained_keys.append(_CONTEXT_KEY)
    return config | {key: essential.get(key) for key in explained_keys}


def began_from(model: Any, start_file: Path, is_named_as_before: bool) -> bool:
    """Whether a run without fingerprints began from this model's weights.

    `start_file` is the run's copy of its starting weights. If the run kept none, a pretrained model passes only if the
    flags name it as they did before.
    """
    if not start_file.is_file():
        return not model.is_pretrained or is_named_as_before
    with as_user_error(f"{start_file} is damaged"), safe_open(start_file, "pt") as stored:
        parameters = model.parameters()
        names = (name for name in stored.keys() if name in parameters and model.is_pretrained_weight(name))  # noqa: SIM118
        # The comparison has a tolerance, since resized weights may round differently on another machine.
        are_close = (torch.allclose(parameters[name], stored.get_tensor(name), rtol=1e-5, atol=1e-6) for name in names)
        return model.is_pretrained and all(are_close)
