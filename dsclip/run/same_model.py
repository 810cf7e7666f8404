"""Checks that a run resumes with the model that it began from.

An `Identity` records that model by fingerprints, which are hashes of its weights. Older releases recorded only the
model's config.
"""

import dataclasses
from pathlib import Path

from dsclip.errors import require
from dsclip.migrate import models as old_records
from dsclip.models.model import Model
from dsclip.models.towers.pair import SIDES
from dsclip.run.identity import MAX_LISTED_DIFFERENCES, Identity, describe_differences
from dsclip.storage.checkpoint import START_WEIGHTS

_WEIGHT_KEYS = [f"model.{side}.weights" for side in SIDES]
_MODEL_NAME_FLAGS = {"--model.name", "--model.image_tower", "--model.text_tower"}


def require_same_model(saved: Identity, current: Identity, model: Model, out: Path) -> Identity:
    """Raises if the model has the saved run's architecture, but not the weights that the run began from.

    Returns `saved`, with an older release's record of the model replaced by the current one. The caller passes that
    to `Identity.compare_with_saved`, which reports any other difference.
    """
    start_weights_file = out / "checkpoints" / START_WEIGHTS
    saved_settings, current_settings = _model_settings(saved), _model_settings(current)
    if old_records.lacks_fingerprints(saved_settings):
        _require_same_config(saved_settings, old_records.config_in_old_format(saved_settings, model), out)
        has_same_name = _MODEL_NAME_FLAGS.isdisjoint(current.adjusted_since(saved))
        has_same_weights = old_records.began_from(model, start_weights_file, has_same_name)
        other_settings = {key: value for key, value in saved.essential.items() if key not in saved_settings}
        saved = dataclasses.replace(saved, essential=other_settings | current_settings)
        only_weights_differ = not has_same_weights
    else:
        changed_keys = {key for key, value in current_settings.items() if saved_settings.get(key) != value}
        only_weights_differ = bool(changed_keys) and changed_keys.issubset(_WEIGHT_KEYS)
    has_copy = start_weights_file.is_file() and model.origin != "towers"
    copy_note = f" {start_weights_file.parent} is a copy of that model." if has_copy else ""
    require(
        not only_weights_differ,
        f"{out} holds a run that began from other weights than {model.name} has.\n"
        f"Name the model that it began from, or choose another --out.{copy_note}",
    )
    return saved


def _model_settings(identity: Identity) -> dict[str, object]:
    return {key: value for key, value in identity.essential.items() if key.startswith("model.")}


def _require_same_config(saved: dict[str, object], current: dict[str, object], out: Path) -> None:
    """Raises if the saved run's model has another architecture or preprocessing than the current one."""
    differences = describe_differences(saved, current, saved.keys() | current.keys())
    require(
        not differences,
        f"{out} holds a run of another model:\n  "
        + "\n  ".join(differences[:MAX_LISTED_DIFFERENCES])
        + "\nName the model that it began from, or choose another --out.",
    )
