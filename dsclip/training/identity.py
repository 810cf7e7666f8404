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


def flattened(tree: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in json.loads(json.dumps(tree)).items():
        flat |= flattened(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return flat


def _differences(old: dict[str, Any], new: dict[str, Any], keys: Any) -> list[str]:
    return [f"{key}: {old.get(key)} -> {new.get(key)}" for key in sorted(keys) if old.get(key) != new.get(key)]


@dataclass(frozen=True)
class Identity:
    essential: dict[str, Any]
    """The saved state means nothing if one of these changes."""
    adjustable: dict[str, Any]

    @classmethod
    def of(cls, config: TrainConfig, essential: dict[str, Any], adjustable: dict[str, Any]) -> "Identity":
        flags = flattened(dataclasses.asdict(config), "--")
        del flags["--out"]
        fixed = ("--seed", "--queue.size", "--loss.kind", "--data.window", "--model.lock", "--model.unlocked")
        versions = {
            f"{name} version": version(name).split("+")[0] for name in ("torch", "deepspeed", "open_clip_torch")
        }
        return cls(
            flattened(essential) | {key: value for key, value in flags.items() if key.startswith(fixed)},
            flattened(adjustable) | versions | {"dsclip version": __version__} | flags,
        )

    def agree(self, comm: Comm) -> None:
        everyone = comm.exchange("identity", self.essential | self.adjustable)
        for rank, theirs in enumerate(everyone):
            if different := _differences(everyone[0], theirs, everyone[0].keys() | theirs.keys()):
                raise UserError(
                    f"Rank {rank} disagrees with rank 0. Give every node the same versions, flags and data.\n  "
                    + "\n  ".join(different[:8])
                )

    def compare_with_saved(self, saved: dict[str, Any], out: object) -> None:
        old = Identity(**saved)
        # A later release may know more; what the checkpoint did not record cannot have changed.
        keys = old.essential.keys() | {key for key in self.essential if key.startswith("model.")}
        if refused := _differences(old.essential, self.essential, keys):
            raise UserError(
                f"{out} holds a different run, which cannot be resumed with these changes:\n  "
                + "\n  ".join(refused[:8])
                + "\nUndo them, or choose another --out. `dsclip export` gives the old run's weights to start from."
            )
        keys = old.adjustable.keys() | {key for key in self.adjustable if key.startswith("ds_config.")}
        if changed := _differences(old.adjustable, self.adjustable, keys):
            notice("Resuming with changes:\n  " + "\n  ".join(changed))
