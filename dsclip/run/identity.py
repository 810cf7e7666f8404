"""What makes a run the same run: compared between ranks at the start, and with the checkpoint on resuming."""

import dataclasses
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any

from dsclip.config import QueueConfig, TrainConfig
from dsclip.config.values import flag_fields, flattened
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


def _differences(old: dict[str, Any], new: dict[str, Any], keys: Iterable[str]) -> list[str]:
    return [f"{key}: {old.get(key)} -> {new.get(key)}" for key in sorted(keys) if old.get(key) != new.get(key)]


def _contents(dataset: Dataset) -> dict[str, str]:
    """What each source holds. It may change only with --data.accept_changes, or where the source has moved."""
    record: dict[str, str] = {}
    for number, source in enumerate(dataset.sources, 1):
        record |= {f"source {number} files": source.files(), f"source {number} content": source.content()}
        record[f"source {number} reading"] = source.meaning()
        if modified := max(part.surveyed.modified for part in source.parts):
            record[f"source {number} modified"] = time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(modified))
    return record


@dataclass(frozen=True)
class Identity:
    """A `RunSpec` as checkpoints and run.json record it."""

    essential: dict[str, Any] = field(default_factory=dict)
    """The saved state means nothing if one of these changes."""
    adjustable: dict[str, Any] = field(default_factory=dict)
    """A change in one of these is only pointed out."""
    kept: dict[str, Any] = field(default_factory=dict)
    """The `flags`, and the settings of the `model`, that it goes on with whatever is typed.

    overlap_record.py keeps here what the run held out and scored on.
    """

    @classmethod
    def of(
        cls, config: TrainConfig, settings: Settings, model: Model, dataset: Dataset, rule: UpdateRule
    ) -> "Identity":
        flags = public_flags(flattened(dataclasses.asdict(config), "--"))
        del flags["--out"]
        if not config.queue.size:
            flags["--queue.sides"] = QueueConfig.sides  # without a queue it means nothing, so it may change
        fixed_flags = {name for name, flag in flag_fields(config, "--") if flag.metadata.get("fixed")}
        essential = {
            "model": starting_fingerprints(model),
            "data": dataset.layout(),
            "data fractions": [str(fraction) for fraction in dataset.fractions(as_first_counted=True)],
            "batch": settings.batch,
            "optimizer": rule.kind.__name__,
            **{name: value for name, value in flags.items() if name in fixed_flags},
        }
        adjustable = {
            "ds_config": settings.written,
            "schedule": dataclasses.asdict(rule.schedule),
            "ranks": settings.world,
            **_contents(dataset),
            **{f"{name} version": version(name).split("+")[0] for name in _LIBRARIES},
            "dsclip version": __version__,
        }
        return cls(flattened(essential), flattened(adjustable) | flags)

    def schedule(self) -> Schedule:
        recorded = {key: value for key, value in self.adjustable.items() if key.startswith("schedule.")}
        return Schedule(**{key.removeprefix("schedule."): value for key, value in recorded.items()})

    def agree(self, comm: Comm) -> None:
        """Refuse to start unless all ranks have the same identity."""
        everyone = comm.exchange("identity", self.essential | self.adjustable)
        for rank, theirs in enumerate(everyone):
            if different := _differences(everyone[0], theirs, everyone[0].keys() | theirs.keys()):
                raise UserError(
                    f"Rank {rank} disagrees with rank 0. Give every node the same versions, flags and data.\n  "
                    + "\n  ".join(different[:8])
                )

    def compare_with_saved(self, saved: "Identity", dataset: Dataset, out: Path) -> None:
        """Refuse to resume the run in `out` if it differs in something essential, and name the other changes."""
        keys = saved.essential.keys() | {key for key in self.essential if key.startswith("model.")}
        if refused := _differences(saved.essential, self.essential, keys):
            if saved.essential.get("data") not in (None, self.essential["data"]):
                refused += [f"the data is now read as {source.spelled()}" for source in dataset.sources[:2]]
            raise UserError(
                f"{out} holds a different run, which cannot be resumed with these changes:\n  "
                + "\n  ".join(refused[:8])
                + "\nUndo them, or choose another --out. `dsclip export` gives the old run's weights to start from."
            )
        check_old_reading(saved.adjustable, self.adjustable, dataset)
        for number, source in enumerate(dataset.sources, 1):
            files, content = (saved.adjustable.get(f"source {number} {name}") for name in ("files", "content"))
            require(
                self.adjustable["--data.accept_changes"] or not source.differs_from(files, content),
                f"The data has changed since this run was saved: {source.describe()}.\n"
                "Restore it, or choose another --out. To go on with the new data, add --data.accept_changes.",
            )
            reading = saved.adjustable.get(f"source {number} reading", source.meaning())
            require(
                self.adjustable["--data.accept_changes"] or reading == source.meaning(),
                f"{source.location} would be read otherwise than when this run was saved.\n"
                f"  then: {reading}\n  now:  {source.meaning()}\n"
                "Undo the change, or choose another --out. To go on with the new reading, add --data.accept_changes.",
            )
        if changed := _differences(saved.adjustable, self.adjustable, self.adjusted_since(saved)):
            notice("Resuming with changes:\n  " + "\n  ".join(changed))

    def adjusted_since(self, saved: "Identity") -> list[str]:
        """The adjustable settings that differ. A flag that was not recorded has not changed."""
        keys = saved.adjustable.keys() | {key for key in self.adjustable if key.startswith("ds_config.")}
        keys -= {"schedule.rewarms_after", "schedule.rewarms_from"}  # which follow from the others
        return [key for key in keys if saved.adjustable.get(key) != self.adjustable.get(key)]
