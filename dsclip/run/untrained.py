"""The images on which a trained model may be scored: those that its run, as far as that is known, did not train on."""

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
from dsclip.run.overlap_record import OverlapRecord
from dsclip.storage.run_folder import METRICS, SUMMARY, read_json
from dsclip.utils.console import notice
from dsclip.utils.redaction import is_remote

_READING_FLAGS = ("caption", "image", "encoding", "quotes", "caption_lines", "label", "val_fraction")
_PATH_FLAGS = ("image_root", "class_names")


def untrained_sides(model: Model, name: str, data: DataConfig, scoring: EvalConfig, comm: Comm) -> Sides:
    """The data to score on, without what --data.train or else the model's own run has. Every rank must call it.

    `name` is the value of --model.name.
    """
    sides = find_sides(data, scoring, comm, pixel_range=model.pixel_range)
    folder = Path(name.removeprefix("local-dir:")).expanduser().resolve()
    record = read_json(folder.parent / SUMMARY) if (folder.parent / METRICS).exists() else {}
    if "identity" not in record:
        return after_training(sides, OverlapRecord().history, data, comm)

    identity = upgraded_identity(record["identity"], folder)
    history = OverlapRecord.read(folder.parent, identity["kept"], sides, data, comm).history
    if sides.training or not identity["adjustable"].get("--data.train"):
        return after_training(sides, history, data, comm)

    sides = after_training(sides, history, data, comm)
    if not (unknown := unprotected(sides, history, data, comm)):
        return sides
    try:
        recorded = _recorded_flags(identity["adjustable"], record.get("working_folder", ""), data)
        training = find_sides(recorded, EvalConfig(), comm, pixel_range=model.pixel_range).training
        assert training
        is_shared = any(is_read_from(source, training) for source in unknown.values())
        require(is_shared or len(training) <= QUICKLY_SEARCHED, f"it has {len(training):,} samples.")
    except UserError as obstacle:
        _require_other_sources(list(unknown.values()), listed(identity["adjustable"]["--data.train"]))
        notice(
            f"The run's training data was not searched for these images: {first_line(obstacle)}\n"
            "If it may hold any of them, give it as --data.train."
        )
        return sides
    return after_training(dataclasses.replace(sides, training=training), history, data, comm)


def _require_other_sources(scored: list[SourceSpec], trained: list[str]) -> None:
    """Refuse a source that has the name of one that the run trained on, and no split of its own."""
    locations = {split_options(value)[0] for value in trained}
    for source in scored:
        require(
            source.location not in locations or source.options.get("split") in ("val", "test"),
            f"The run was trained on {source.location}.\n"
            "Give its --data.train and any --data.val_fraction too, so that only its other images are scored.",
        )


def _recorded_flags(flags: dict[str, Any], working_folder: str, data: DataConfig) -> DataConfig:
    """Those that open a run's training data. A folder may be a stranger's, so nothing that it names is fetched."""

    def located(path: str) -> str:
        return os.path.join(working_folder, os.path.expanduser(path))

    sources = listed(flags["--data.train"])
    require(not any(map(is_remote, sources)), "it is remote.")
    recorded = {name: flags[f"--data.{name}"] for name in _READING_FLAGS if f"--data.{name}" in flags}
    for name in _PATH_FLAGS:
        value = flags.get(f"--data.{name}")
        recorded[name] = located(value) if value and os.path.exists(located(value)) else value
    return DataConfig(list(map(located, sources)), workers=data.workers, cache_dir=data.cache_dir, **recorded)
