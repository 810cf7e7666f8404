"""A run's checkpoints/ folder. A checkpoint gets its name only once every rank's part is on disk."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from dsclip.errors import UserError, first_line, require
from dsclip.storage.checkpoint import Checkpoint, Damaged, Pieces, checksum, write_manifest, write_pieces
from dsclip.utils.comm import Comm
from dsclip.utils.console import notice
from dsclip.utils.files import PARTIAL, publish, remove


class CheckpointFolder:
    def __init__(self, out: Path, comm: Comm) -> None:
        self.path, self._comm = out / "checkpoints", comm

    def _complete(self) -> list[Path]:
        return sorted(self.path.glob("step-" + "[0-9]" * 9))

    def newest(self, set_aside: bool = True) -> Checkpoint | None:
        """The newest checkpoint that is whole. Damaged ones are named, and with `set_aside` renamed."""
        names = self._comm.exchange("resume", [folder.name for folder in self._complete()])[0]
        damaged: list[Path] = []
        for name in reversed(names):
            cause = None
            try:
                checkpoint = Checkpoint(self.path / name)
                checkpoint.verify(self._comm.rank, self._comm.world)
            except Damaged as error:
                cause = str(error)
            cause = next(filter(None, self._comm.exchange("resume", cause)), None)
            if cause is None:
                for folder in damaged if set_aside and self._comm.rank == 0 else []:
                    publish(folder, folder.with_name(f"damaged-{folder.name}"))
                return checkpoint
            notice(f"The checkpoint {self.path / name} cannot be used: {cause}.")
            damaged.append(self.path / name)
        require(not damaged, f"No checkpoint in {self.path} is whole. Restore one, or remove them to start again.")
        return None

    def save(
        self,
        step: int,
        tensors: dict[str, Pieces],
        manifest: dict[str, Any],
        describe: Callable[[Path], None],
        keep: int,
    ) -> None:
        """Every rank calls it. It uses no collective, so it is safe while another thread is in one."""
        target = self.path / f"step-{step:09d}"
        draft, first = self.path / f".{target.name}{PARTIAL}", self._comm.rank == 0

        def write() -> dict[str, int]:
            draft.mkdir(parents=True, exist_ok=True)
            files: dict[str, int] = {}
            for kind, pieces in tensors.items():
                files |= write_pieces(draft, kind, self._comm.rank, pieces)
            return files

        def commit() -> None:
            describe(draft)
            files.update({path.name: checksum(path) for path in draft.iterdir() if path.name not in files})
            write_manifest(draft, manifest | {"step": step, "world": self._comm.world, "files": files})
            publish(draft, target)
            for old in self._complete()[:-keep]:
                # Renamed first, so that a kill in mid-removal leaves nothing that looks like a checkpoint.
                remove(old.rename(old.with_name(f".{old.name}{PARTIAL}")))

        files = {name: value for written in self._together(write, draft) for name, value in written.items()}
        self._together(commit if first else dict, draft)

    def _together(self, action: Callable[[], Any], draft: Path) -> list[Any]:
        """Every rank's result, or on every rank the first failure."""
        try:
            outcome = {"result": action()}
        except (OSError, SafetensorError) as error:
            outcome = {"failure": first_line(error)}
        outcomes = self._comm.exchange("save", outcome)
        for failure in (outcome["failure"] for outcome in outcomes if "failure" in outcome):
            remove(draft)
            raise UserError(
                f"A checkpoint could not be written to {self.path}: {failure}\n"
                "Earlier checkpoints are whole. Free some space, and the same command resumes."
            )
        return [outcome["result"] for outcome in outcomes]
