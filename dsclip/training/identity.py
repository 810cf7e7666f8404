"""What makes a run the same run: compared between ranks at the start, and with the checkpoint on resuming."""

import dataclasses
import json
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

from dsclip.config import TrainConfig
from dsclip.errors import UserError
from dsclip.utils.comm import Comm
from dsclip.utils.console import notice
from dsclip.version import __version__

QUEUE_SIDES = "--queue.sides"
FIXED_FLAGS = (
    *("--seed", "--queue.size", QUEUE_SIDES, "--loss.kind", "--model.lock", "--model.unlocked"),
    *("--data.window", "--data.val_fraction", "--lora.rank", "--lora.alpha"),
)
"""A flag that starts with one of these cannot change when a run resumes."""


def flattened(tree: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested dictionaries as one, with dotted keys and JSON's values."""
    flat: dict[str, Any] = {}
    for key, value in json.loads(json.dumps(tree)).items():
        flat |= flattened(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return flat


def _differences(old: dict[str, Any], new: dict[str, Any], keys: Any) -> list[str]:
    return [f"{key}: {old.get(key)} -> {new.get(key)}" for key in sorted(keys) if old.get(key) != new.get(key)]


def _had_no_choice_of_sides(began_as: dict[str, Any] | None) -> bool:
    return began_as is not None and QUEUE_SIDES not in began_as["essential"]


def with_its_own_queue(config: TrainConfig, began_as: dict[str, Any] | None) -> TrainConfig:
    """A run that recorded no --queue.sides has queued both, and goes on so whatever its recipe says by now."""
    if not _had_no_choice_of_sides(began_as):
        return config
    return dataclasses.replace(config, queue=dataclasses.replace(config.queue, sides="both"))


@dataclass(frozen=True)
class Identity:
    """A run's settings. Checkpoints and run.json store them."""

    essential: dict[str, Any]
    """The saved state means nothing if one of these changes."""
    adjustable: dict[str, Any]
    """A change in one of these is only pointed out."""

    @classmethod
    def of(
        cls, config: TrainConfig, essential: dict[str, Any], adjustable: dict[str, Any], began_as: dict[str, Any] | None
    ) -> "Identity":
        """Add the flags and the libraries' versions to what the caller has found out."""
        flags = flattened(dataclasses.asdict(config), "--")
        del flags["--out"]
        if not config.queue.size or _had_no_choice_of_sides(began_as):
            del flags[QUEUE_SIDES]
        versions = {
            f"{name} version": version(name).split("+")[0] for name in ("torch", "deepspeed", "open_clip_torch")
        }
        return cls(
            flattened(essential) | {key: value for key, value in flags.items() if key.startswith(FIXED_FLAGS)},
            flattened(adjustable) | versions | {"dsclip version": __version__} | flags,
        )

    def agree(self, comm: Comm) -> None:
        """Refuse to start unless all ranks have the same identity."""
        everyone = comm.exchange("identity", self.essential | self.adjustable)
        for rank, theirs in enumerate(everyone):
            if different := _differences(everyone[0], theirs, everyone[0].keys() | theirs.keys()):
                raise UserError(
                    f"Rank {rank} disagrees with rank 0. Give every node the same versions, flags and data.\n  "
                    + "\n  ".join(different[:8])
                )

    def compare_with_saved(self, saved: dict[str, Any], out: object) -> None:
        """Refuse to resume the run in `out` if it differs in something essential, and name the other changes."""
        old = Identity(**saved)
        # A later release may know more; what the checkpoint did not record cannot have changed.
        keys = old.essential.keys() | {key for key in self.essential if key.startswith("model.")}
        keys |= {"--lora.rank"} if self.essential.get("--lora.rank") else set()
        if refused := _differences(old.essential, self.essential, keys):
            raise UserError(
                f"{out} holds a different run, which cannot be resumed with these changes:\n  "
                + "\n  ".join(refused[:8])
                + "\nUndo them, or choose another --out. `dsclip export` gives the old run's weights to start from."
            )
        if changed := _differences(old.adjustable, self.adjustable, self.adjusted_since(old.adjustable)):
            notice("Resuming with changes:\n  " + "\n  ".join(changed))

    def adjusted_since(self, old: dict[str, Any]) -> list[str]:
        """The adjustable settings that differ from these. A flag that they did not record has not changed."""
        keys = old.keys() | {key for key in self.adjustable if key.startswith("ds_config.")}
        return [key for key in keys if old.get(key) != self.adjustable.get(key)]
