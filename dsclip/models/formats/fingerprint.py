"""Fingerprints of towers: hashes of the architecture, the preprocessing and the weights.

Runs, embedding stores, indexes and exports record them to recognise their model. A tower's fingerprint is the same in
any folder and on any machine, and does not depend on the other tower.
"""

from collections.abc import Sequence
from typing import Any

from dsclip.data import pixel_range
from dsclip.data.transform import Transform
from dsclip.models import checksums, lora
from dsclip.models.formats import probe
from dsclip.models.formats.text_encoder_config import encoder_name
from dsclip.models.model import Model, Weights
from dsclip.models.towers.pair import SIDES
from dsclip.utils.keys import stable_hash

_TOP_LEVEL_SETTINGS = {"image": ("embed_dim", "quick_gelu"), "text": ("embed_dim", "quick_gelu", "custom_text")}
"""By side, the settings at the top level of a model's config that affect that tower."""
_TOKENIZER_FILE_SETTINGS = ("hf_tokenizer_name", "tiktoken_")
"""Prefixes of the settings that locate a tokenizer's files. A fingerprint has the tokenizer's output instead."""


def fingerprints(model: Model, sides: Sequence[str] = SIDES) -> dict[str, str]:
    """Returns a hash for each of these towers, which changes with anything that changes the tower's embeddings."""
    weights = model.state_dict()
    descriptions = {side: _tower_description(model, side, weights) for side in sides}
    for side in sides:
        if signature := model.code_signature(side):
            descriptions[side]["code"] = signature
    return {side: stable_hash(descriptions[side]) for side in sides}


def fingerprint_record(model: Model, sides: Sequence[str] = SIDES) -> dict[str, Any]:
    """Returns what a store, an index or an ONNX export records about its model.

    That is the towers' "fingerprints", and one hash of them all as "model_key".
    """
    by_side = fingerprints(model, sides)
    return {"fingerprints": by_side, "model_key": stable_hash(by_side)}


def starting_fingerprints(model: Model) -> dict[str, dict[str, Any]]:
    """Returns what a run records about its starting model: each tower's description, and whether there is a logit bias.

    The descriptions are not hashed, so that a refused resume can name the difference. Random weights are left out,
    since the seed determines them. So is the pixel range, which the run's data decides.
    """
    weights = model.identifying_weights()
    adapters = lora.adapters_in(weights)
    pretrained = {name: tensor for name, tensor in weights.items() if name not in adapters}
    descriptions = {side: _tower_description(model, side, pretrained) for side in SIDES}
    descriptions["image"]["preprocessing"].pop(pixel_range.KEY, None)
    return descriptions | {"logits": {"has_bias": model.logit_bias is not None}}


def _tower_description(model: Model, side: str, weights: Weights) -> dict[str, Any]:
    """Returns what a tower's fingerprint covers: its architecture, its preprocessing, and a hash of its weights."""
    tower_weights = {name: tensor for name, tensor in weights.items() if model.side_of(name) == side}
    weight_checksums = checksums.checksums_as_read(tower_weights, model.derived_checksums)
    return {
        "architecture": _architecture(model.architecture, side),
        "preprocessing": _image_preprocessing(model) if side == "image" else _text_preprocessing(model),
        "weights": stable_hash(weight_checksums) if tower_weights else None,
    }


def _architecture(config: dict[str, Any], side: str) -> dict[str, Any]:
    """Returns the settings in a model's config that affect one tower, without any that depend on where files lie."""
    tower_config = config["vision_cfg" if side == "image" else "text_cfg"]
    settings = {name: value for name, value in tower_config.items() if not name.startswith(_TOKENIZER_FILE_SETTINGS)}
    if options := settings.pop("tokenizer_kwargs", None):
        settings["tokenizer_kwargs"] = {name: value for name, value in options.items() if name != "bpe_path"}
    if settings.get("hf_model_name"):
        settings["hf_model_name"] = encoder_name(settings["hf_model_name"])  # its folder may move
    return settings | {name: config[name] for name in _TOP_LEVEL_SETTINGS[side] if config.get(name)}


def _image_preprocessing(model: Model) -> dict[str, Any]:
    """Returns the settings for resizing and normalising an image, and any pixel range."""
    normalisation = {name: list(map(float, model.preprocess[name])) for name in ("mean", "std")}
    range_record = model.pixel_range.record() if model.pixel_range else {}
    return Transform.of(model.preprocess).resize_settings() | normalisation | range_record


def _text_preprocessing(model: Model) -> dict[str, Any]:
    """Returns a hash of the tokens that the model's tokenizer gives for two fixed captions."""
    return {"tokens": stable_hash(probe.tokens(model.tokenizer).tolist())}
