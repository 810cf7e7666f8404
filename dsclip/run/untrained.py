"""Opens the data on which to evaluate a trained model, without the images that its run is known to have trained on."""

import dataclasses
import os
from pathlib import Path
from typing import Any

from dsclip.config import DataConfig, EvalConfig
from dsclip.config.values import listed
from dsclip.data.find.dataset import SourceSpec
from dsclip.data.find.overlap import is_read_from
from dsclip.data.find.sides import QUICKLY_SEARCHED, Sides, after_training, find_sides, unprotected
from dsclip.data.read.reading import split_options
from dsclip.dist.comm import Comm
from dsclip.errors import UserError, first_line, require
from dsclip.migrate.runs import upgraded_identity
from dsclip.models.model import Model
from dsclip.run.identity import Identity
from dsclip.run.overlap_record import OverlapRecord
from dsclip.storage.run_folder import METRICS, SUMMARY, read_json
from dsclip.utils.console import notice
from dsclip.utils.redaction import is_remote

_READING_FLAGS = ("caption", "image", "encoding", "quotes", "caption_lines", "label", "val_fraction")
_PATH_FLAGS = ("image_root", "class_names")


def untrained_sides(model: Model, model_name: str, data: DataConfig, eval_config: EvalConfig, comm: Comm) -> Sides:
    """Returns the evaluation data, without the images in --data.train or else in the training data of the model's run.

    `model_name` is the value of --model.name. Every rank must call it.
    """
    sides = find_sides(data, eval_config, comm, pixel_range=model.pixel_range)
    model_folder = Path(model_name.removeprefix("local-dir:")).expanduser().resolve()
    record = read_json(model_folder.parent / SUMMARY) if (model_folder.parent / METRICS).exists() else {}
    if "identity" not in record:
        return after_training(sides, OverlapRecord().history, data, comm)

    identity = Identity.from_record(upgraded_identity(record["identity"], model_folder))
    history = OverlapRecord.read(model_folder.parent, identity.pinned_settings, sides, data, comm).history
    if sides.training or not identity.adjustable.get("--data.train"):
        return after_training(sides, history, data, comm)

    sides = after_training(sides, history, data, comm)
    if not (unchecked_sources := unprotected(sides, history, data, comm)):
        return sides
    # The run did not skip copies of these sources as it trained, so its training data is searched for them now.
    try:
        recorded_config = _recorded_data_config(identity.adjustable, record.get("working_folder", ""), data)
        training = find_sides(recorded_config, EvalConfig(), comm, pixel_range=model.pixel_range).training
        assert training
        shares_a_source = any(is_read_from(source, training) for source in unchecked_sources.values())
        require(shares_a_source or len(training) <= QUICKLY_SEARCHED, f"it has {len(training):,} samples.")
    except UserError as error:
        _require_not_trained_on(list(unchecked_sources.values()), listed(identity.adjustable["--data.train"]))
        notice(
            f"The run's training data was not searched for these images: {first_line(error)}\n"
            "If it may hold any of them, give it as --data.train."
        )
        return sides
    return after_training(dataclasses.replace(sides, training=training), history, data, comm)


def _require_not_trained_on(scored_sources: list[SourceSpec], training_values: list[str]) -> None:
    """Raises if a source to score on is one that the run trained on, unless its val or test split is chosen."""
    locations = {split_options(value)[0] for value in training_values}
    for source in scored_sources:
        require(
            source.location not in locations or source.options.get("split") in ("val", "test"),
            f"The run was trained on {source.location}.\n"
            "Give its --data.train and any --data.val_fraction too, so that only its other images are scored.",
        )


def _recorded_data_config(flags: dict[str, Any], working_folder: str, data: DataConfig) -> DataConfig:
    """Returns the config that opens a run's training data, from the flags that the run recorded.

    Raises if that data is remote: the run's folder may come from a stranger, so nothing that it names is fetched.
    """

    def resolved(path: str) -> str:
        return os.path.join(working_folder, os.path.expanduser(path))

    sources = listed(flags["--data.train"])
    require(not any(map(is_remote, sources)), "it is remote.")
    options = {name: flags[f"--data.{name}"] for name in _READING_FLAGS if f"--data.{name}" in flags}
    for name in _PATH_FLAGS:
        value = flags.get(f"--data.{name}")
        options[name] = resolved(value) if value and os.path.exists(resolved(value)) else value
    return DataConfig(list(map(resolved, sources)), workers=data.workers, cache_dir=data.cache_dir, **options)
