"""What a tower is known by, in a run, a store, an index and an export: its architecture, preprocessing and weights.

A fingerprint is the same in any folder and on any machine, and says nothing of the other tower.
"""

import os
from collections.abc import Sequence
from typing import Any

from dsclip.data import pixel_range
from dsclip.data.transform import Transform
from dsclip.models import checksums, lora
from dsclip.models.formats import probe
from dsclip.models.model import Model, Weights
from dsclip.models.towers.pair import SIDES
from dsclip.utils.keys import stored_key

_SHARED = {"image": ("embed_dim", "quick_gelu"), "text": ("embed_dim", "quick_gelu", "custom_text")}
"""The settings at the top of a model's config that shape each tower."""
_TOKENIZER_FILES = ("hf_tokenizer_name", "tiktoken_")
"""The settings that say where a tokenizer's files lie. The tokens that it gives stand for them."""


def fingerprints(model: Model, sides: Sequence[str] = SIDES) -> dict[str, str]:
    """For each of these towers, a key that changes with anything that changes its embeddings."""
    weights = model.state_dict()
    parts = {side: _parts(model, side, weights) for side in sides}
    for side in filter(model.code_signature, sides):
        parts[side]["code"] = model.code_signature(side)
    return {side: stored_key(parts[side]) for side in sides}


def model_record(model: Model, sides: Sequence[str] = SIDES) -> dict[str, Any]:
    """What a store, an index and an ONNX export say of their model: the `fingerprints`, and one `model_key` of all."""
    towers = fingerprints(model, sides)
    return {"fingerprints": towers, "model_key": stored_key(towers)}


def starting_fingerprints(model: Model) -> dict[str, dict[str, Any]]:
    """Each tower's fingerprint as a run records it: spelled out, so that a refused resume can name the difference.

    Random weights are left out, since the seed stands for them. So is the pixel range, which the run's data decides.
    """
    weights = model.identifying_weights()
    adapters = lora.adapters_in(weights)
    pretrained = {name: tensor for name, tensor in weights.items() if name not in adapters}
    towers = {side: _parts(model, side, pretrained) for side in SIDES}
    towers["image"]["preprocessing"].pop(pixel_range.KEY, None)
    return towers | {"logits": {"has_bias": model.logit_bias is not None}}


def _parts(model: Model, side: str, weights: Weights) -> dict[str, Any]:
    own = {name: tensor for name, tensor in weights.items() if model.side_of(name) == side}
    return {
        "architecture": _architecture(model.architecture, side),
        "preprocessing": _image_preprocessing(model) if side == "image" else _text_preprocessing(model),
        "weights": stored_key(checksums.as_read(own, model.computed)) if own else None,
    }


def _architecture(config: dict[str, Any], side: str) -> dict[str, Any]:
    tower = config["vision_cfg" if side == "image" else "text_cfg"]
    settings = {name: value for name, value in tower.items() if not name.startswith(_TOKENIZER_FILES)}
    if options := settings.pop("tokenizer_kwargs", None):
        settings["tokenizer_kwargs"] = {name: value for name, value in options.items() if name != "bpe_path"}
    if settings.get("hf_model_name"):
        settings["hf_model_name"] = os.path.basename(settings["hf_model_name"])  # its folder may move
    return settings | {name: config[name] for name in _SHARED[side] if config.get(name)}


def _image_preprocessing(model: Model) -> dict[str, Any]:
    normalisation = {name: list(map(float, model.preprocess[name])) for name in ("mean", "std")}
    levels = model.pixel_range.record() if model.pixel_range else {}
    return Transform.of(model.preprocess).resizing() | normalisation | levels


def _text_preprocessing(model: Model) -> dict[str, Any]:
    return {"tokens": stored_key(probe.tokens(model.tokenizer).tolist())}
