"""Opens the data on which to evaluate a trained model, without the images that its run is known to have trained on."""

import dataclasses
import os
from pathlib import Path
from typing import Any

from dsclip.config import DataConfig, EvalConfig
from dsclip.config.values import as_list
from dsclip.data.find.dataset import SourceSpec
from dsclip.data.find.overlap import shares_files_with
from dsclip.data.find.train_eval import (
    MAX_QUICK_SEARCH_SAMPLES,
    TrainEvalData,
    exclude_trained_images,
    find_train_eval_data,
    unprotected_sources,
)
from dsclip.data.read.source_options import parse_source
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


def unseen_evaluation_data(
    model: Model, model_name: str, data: DataConfig, eval_config: EvalConfig, comm: Comm
) -> TrainEvalData:
    """Returns the evaluation data without the images that the model has been trained on.

    Those are the images of --data.train or, without that flag, of the run in whose folder the model lies.
    `model_name` is the value of --model.name. Every rank must call it.
    """
    datasets = find_train_eval_data(data, eval_config, comm, pixel_range=model.pixel_range)
    model_folder = Path(model_name.removeprefix("local-dir:")).expanduser().resolve()
    record = read_json(model_folder.parent / SUMMARY) if (model_folder.parent / METRICS).exists() else {}
    empty_history = OverlapRecord().history
    if "identity" not in record:  # The model does not lie in a run's folder.
        return exclude_trained_images(datasets, empty_history, data, comm)

    identity = Identity.from_record(upgraded_identity(record["identity"], model_folder))
    training_config = DataConfig(identity.adjustable.get("--data.train"))
    trained_on_sentences = identity.adjustable.get("--data.source_text") or training_config.has_sentences
    if trained_on_sentences:  # The run has seen no image.
        return exclude_trained_images(datasets, empty_history, data, comm)
    history = OverlapRecord.read(model_folder.parent, identity.pinned_settings, datasets, data, comm).history
    if datasets.training or not identity.adjustable.get("--data.train"):
        return exclude_trained_images(datasets, history, data, comm)

    datasets = exclude_trained_images(datasets, history, data, comm)
    if not (unchecked_sources := unprotected_sources(datasets, history, data, comm)):
        return datasets
    # The run did not skip copies of these sources as it trained, so its training data is searched for them now.
    try:
        recorded_config = _recorded_data_config(identity.adjustable, record.get("working_folder", ""), data)
        training = find_train_eval_data(recorded_config, EvalConfig(), comm, pixel_range=model.pixel_range).training
        assert training
        shares_a_source = any(shares_files_with(source, training) for source in unchecked_sources.values())
        require(shares_a_source or len(training) <= MAX_QUICK_SEARCH_SAMPLES, f"it has {len(training):,} samples.")
    except UserError as error:
        _require_not_trained_on(list(unchecked_sources.values()), as_list(identity.adjustable["--data.train"]))
        notice(
            f"The run's training data was not searched for these images: {first_line(error)}\n"
            "If it may hold any of them, give it as --data.train."
        )
        return datasets
    return exclude_trained_images(dataclasses.replace(datasets, training=training), history, data, comm)


def _require_not_trained_on(scored_sources: list[SourceSpec], training_values: list[str]) -> None:
    """Raises if a source to score on is one that the run trained on, unless its val or test split is chosen."""
    training_locations = {location for location, _ in map(parse_source, training_values)}
    for source in scored_sources:
        require(
            source.location not in training_locations or source.options.get("split") in ("val", "test"),
            f"The run was trained on {source.location}.\n"
            "Give its --data.train and any --data.val_fraction too, so that only its other images are scored.",
        )


def _recorded_data_config(flags: dict[str, Any], working_folder: str, data: DataConfig) -> DataConfig:
    """Returns the config that opens a run's training data, from the flags that the run recorded.

    Raises if that data is remote: the run's folder may come from a stranger, so nothing that it names is fetched.
    """

    def in_working_folder(path: str) -> str:
        return os.path.join(working_folder, os.path.expanduser(path))

    sources = as_list(flags["--data.train"])
    require(not any(map(is_remote, sources)), "it is remote.")
    options = {name: flags[f"--data.{name}"] for name in _READING_FLAGS if f"--data.{name}" in flags}
    for name in _PATH_FLAGS:
        value = flags.get(f"--data.{name}")
        options[name] = in_working_folder(value) if value and os.path.exists(in_working_folder(value)) else value
    return DataConfig(list(map(in_working_folder, sources)), workers=data.workers, cache_dir=data.cache_dir, **options)
