"""The settings that identify a run.

They are compared between ranks at the start, and with the checkpoint on resuming.
"""

import dataclasses
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any

from dsclip.config import QueueConfig, TrainConfig
from dsclip.config.values import flag_fields, flatten_dict
from dsclip.data.find.dataset import Dataset
from dsclip.dist.comm import Comm
from dsclip.engine.json.settings import Settings
from dsclip.engine.optim.optimizers import UpdateRule
from dsclip.engine.optim.schedule import Schedule
from dsclip.errors import UserError, require
from dsclip.migrate.runs import check_old_reading
from dsclip.models.formats.fingerprint import starting_fingerprints
from dsclip.models.model import Model
from dsclip.utils.console import notice
from dsclip.utils.redaction import public_flags
from dsclip.version import __version__

_LIBRARIES = ("torch", "deepspeed", "open_clip_torch")
MAX_LISTED_DIFFERENCES = 8


def describe_differences(old: dict[str, Any], new: dict[str, Any], keys: Iterable[str]) -> list[str]:
    """Returns a line "key: old -> new" for each of `keys` whose value differs."""
    return [f"{key}: {old.get(key)} -> {new.get(key)}" for key in sorted(keys) if old.get(key) != new.get(key)]


def _source_records(dataset: Dataset) -> dict[str, str]:
    """Returns settings that describe each source's files, their content and how they are read.

    These may change only with --data.accept_changes, or because the source has moved.
    """
    record: dict[str, str] = {}
    for number, source in enumerate(dataset.sources, 1):
        record |= {f"source {number} files": source.files_digest(), f"source {number} content": source.content_digest()}
        record[f"source {number} reading"] = source.read_options()
        # A source's parts are its files or shards. Those without a modification time give 0.
        if modified_time := max(part.survey_result.modified for part in source.parts):
            record[f"source {number} modified"] = time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(modified_time))
    return record


@dataclass(frozen=True)
class Identity:
    """The settings of a `RunSpec`, as checkpoints and run.json record them."""

    essential: dict[str, Any] = field(default_factory=dict)
    """The settings that must match for a run to resume, since its saved state depends on them."""
    adjustable: dict[str, Any] = field(default_factory=dict)
    """The settings that may change on resuming. The user is told of each change."""
    pinned_settings: dict[str, Any] = field(default_factory=dict)
    """What a resumed run goes on with, whatever its flags say now. It is stored under the key "kept".

    "flags" and "model" hold the settings with which an older release began the run. overlap_record.py adds the images
    that the run held out and scored on, and custom_parts.py the signatures of a user's towers and loss.
    """

    @classmethod
    def of(
        cls, config: TrainConfig, settings: Settings, model: Model, dataset: Dataset, rule: UpdateRule
    ) -> "Identity":
        """Returns the identity of a run with these settings. It has no pinned settings yet."""
        flags = public_flags(flatten_dict(dataclasses.asdict(config), "--"))
        del flags["--out"]
        if not config.queue.size:
            flags["--queue.sides"] = QueueConfig.sides  # This flag has no effect without a queue, so it may change.
        fixed_flags = {name for name, flag in flag_fields(config, "--") if flag.metadata.get("fixed")}
        essential = {
            "model": starting_fingerprints(model),
            "data": dataset.layout(),
            "data fractions": [str(fraction) for fraction in dataset.fractions(use_initial_counts=True)],
            "batch": settings.batch,
            "optimizer": rule.optimizer_class.__name__,
            **{name: value for name, value in flags.items() if name in fixed_flags},
        }
        adjustable = {
            "ds_config": settings.user_json,
            "schedule": dataclasses.asdict(rule.schedule),
            "ranks": settings.world,
            **_source_records(dataset),
            **{f"{name} version": version(name).split("+")[0] for name in _LIBRARIES},
            "dsclip version": __version__,
        }
        return cls(essential=flatten_dict(essential), adjustable=flatten_dict(adjustable) | flags)

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> "Identity":
        """Reads what `as_record` wrote. An empty record gives an empty identity."""
        return cls(record.get("essential", {}), record.get("adjustable", {}), record.get("kept", {}))

    def as_record(self) -> dict[str, Any]:
        """Returns the identity as run.json and a checkpoint's manifest store it."""
        record = dataclasses.asdict(self)
        record["kept"] = record.pop("pinned_settings")
        return record

    @property
    def is_empty(self) -> bool:
        """Whether no run was recorded, as in a new folder."""
        return not self.essential

    def schedule(self) -> Schedule:
        """Returns the recorded learning-rate schedule."""
        schedule_settings = {key: value for key, value in self.adjustable.items() if key.startswith("schedule.")}
        return Schedule(**{key.removeprefix("schedule."): value for key, value in schedule_settings.items()})

    def require_same_on_all_ranks(self, comm: Comm) -> None:
        """Raises if any rank's settings differ from the first rank's."""
        settings_by_rank = comm.exchange("identity", self.essential | self.adjustable)
        first_settings = settings_by_rank[0]
        for rank, settings in enumerate(settings_by_rank):
            if differences := describe_differences(first_settings, settings, first_settings.keys() | settings.keys()):
                raise UserError(
                    f"Rank {rank} disagrees with rank 0. Give every node the same versions, flags and data.\n  "
                    + "\n  ".join(differences[:MAX_LISTED_DIFFERENCES])
                )

    def compare_with_saved(self, saved: "Identity", dataset: Dataset, out: Path) -> None:
        """Raises if the run saved in `out` differs in an essential setting or in its data. Reports any other change."""
        keys = saved.essential.keys() | {key for key in self.essential if key.startswith("model.")}
        if conflicts := describe_differences(saved.essential, self.essential, keys):
            saved_data_layout = saved.essential.get("data")
            if saved_data_layout is not None and saved_data_layout != self.essential["data"]:
                conflicts += [f"the data is now read as {source.as_flag_value()}" for source in dataset.sources[:2]]
            raise UserError(
                f"{out} holds a different run, which cannot be resumed with these changes:\n  "
                + "\n  ".join(conflicts[:MAX_LISTED_DIFFERENCES])
                + "\nUndo them, or choose another --out. `dsclip export` gives the old run's weights to start from."
            )
        check_old_reading(saved.adjustable, self.adjustable, dataset)
        accepts_changes = self.adjustable["--data.accept_changes"]
        for number, source in enumerate(dataset.sources, 1):
            files_digest = saved.adjustable.get(f"source {number} files")
            content_digest = saved.adjustable.get(f"source {number} content")
            require(
                accepts_changes or not source.differs_from(files_digest, content_digest),
                f"The data has changed since this run was saved: {source.describe()}.\n"
                "Restore it, or choose another --out. To go on with the new data, add --data.accept_changes.",
            )
            saved_read_options = saved.adjustable.get(f"source {number} reading", source.read_options())
            require(
                accepts_changes or saved_read_options == source.read_options(),
                f"{source.location} would be read otherwise than when this run was saved.\n"
                f"  then: {saved_read_options}\n  now:  {source.read_options()}\n"
                "Undo the change, or choose another --out. To go on with the new reading, add --data.accept_changes.",
            )
        if changes := describe_differences(saved.adjustable, self.adjustable, self.adjusted_since(saved)):
            notice("Resuming with changes:\n  " + "\n  ".join(changes))

    def adjusted_since(self, saved: "Identity") -> list[str]:
        """Returns the names of the adjustable settings that differ from `saved`.

        A flag that `saved` did not record counts as unchanged, since it is newer than the run. A key that was added to
        the DeepSpeed JSON is a change.
        """
        keys = saved.adjustable.keys() | {key for key in self.adjustable if key.startswith("ds_config.")}
        # These two describe the warm-up after a resume, which follows from the other settings.
        keys -= {"schedule.rewarms_after", "schedule.rewarms_from"}
        return [key for key in keys if saved.adjustable.get(key) != self.adjustable.get(key)]
