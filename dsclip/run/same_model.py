"""Checks that a run resumes with the model that it began from."""

import dataclasses
from pathlib import Path

from dsclip.errors import require
from dsclip.migrate import models as old_records
from dsclip.models.model import Model
from dsclip.models.towers.pair import SIDES
from dsclip.run.identity import Identity
from dsclip.storage.checkpoint import START_WEIGHTS

_WEIGHTS = [f"model.{side}.weights" for side in SIDES]
_NAMING_FLAGS = {"--model.name", "--model.image_tower", "--model.text_tower"}


def require_same_model(saved: Identity, now: Identity, model: Model, out: Path) -> Identity:
    """Refuse a model that has the run's shape, but not the weights that the run began from.

    Returns `saved` in a form that `Identity.compare_with_saved` can compare, which names any other difference.
    """
    start, then = out / "checkpoints" / START_WEIGHTS, _of_the_model(saved.essential)
    if old_records.lacks_fingerprints(then):
        config = old_records.old_config_now(then, model)
        _require_same_config(then, config, out)
        has_same_weights = old_records.began_from(model, start, _NAMING_FLAGS.isdisjoint(now.adjusted_since(saved)))
        others = {key: value for key, value in saved.essential.items() if key not in then}
        saved = dataclasses.replace(saved, essential=others | _of_the_model(now.essential))
    else:
        changed = {key for key, value in _of_the_model(now.essential).items() if then.get(key) != value}
        has_same_weights = not changed or not changed.issubset(_WEIGHTS)
    has_copy = start.is_file() and model.origin != "towers"
    require(
        has_same_weights,
        f"{out} holds a run that began from other weights than {model.name} has.\n"
        "Name the model that it began from, or choose another --out."
        + (f" {start.parent} is a copy of that model." if has_copy else ""),
    )
    return saved


def _of_the_model(essential: dict[str, object]) -> dict[str, object]:
    return {key: value for key, value in essential.items() if key.startswith("model.")}


def _require_same_config(then: dict[str, object], now: dict[str, object], out: Path) -> None:
    changed = [key for key in sorted(then.keys() | now.keys()) if then.get(key) != now.get(key)]
    require(
        not changed,
        f"{out} holds a run of another model:\n  "
        + "\n  ".join(f"{key}: {then.get(key)} -> {now.get(key)}" for key in changed[:8])
        + "\nName the model that it began from, or choose another --out.",
    )
