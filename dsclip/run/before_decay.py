"""Backs up best/ before the decay of a warmup-stable-decay (wsd) schedule, and restores it.

best/ holds the model with the best scores so far. A run that is made longer goes back to the last step before its
decay, and best/ has to go back with it.
"""

import shutil
from pathlib import Path

from dsclip.models.formats.open_clip_folder import PROBE_FILE
from dsclip.storage.run_folder import BEST, EXAMPLES, RunFolder, read_json
from dsclip.utils.console import notice
from dsclip.utils.files import atomic_write, remove

BEST_BEFORE_DECAY = "checkpoints/best-before-decay"


def _scored_step(model_folder: Path) -> int | None:
    """Returns the step at which a saved model was scored, or None if the folder has no scores."""
    return read_json(model_folder / PROBE_FILE).get("scores", {}).get("step")


def back_up_best(run_path: Path) -> None:
    """Copies the files of best/ that change from step to step, and examples.json, to the backup folder."""
    remove(run_path / BEST_BEFORE_DECAY)
    best_folder = run_path / BEST
    with atomic_write(run_path / BEST_BEFORE_DECAY) as temporary_folder:
        temporary_folder.mkdir()
        for path in [*best_folder.glob("*.safetensors"), *best_folder.glob(PROBE_FILE), *run_path.glob(EXAMPLES)]:
            shutil.copy(path, temporary_folder)


def restore_best(folder: RunFolder, last_step_before_decay: int) -> None:
    """Moves a best/ that was written during the decay to best-decayed/, and restores the backup in its place.

    Only the first rank may call it.
    """
    best_folder, backup_folder = folder.path / BEST, folder.path / BEST_BEFORE_DECAY
    examples_file = folder.path / EXAMPLES
    if (_scored_step(best_folder) or 0) <= last_step_before_decay:
        return
    decayed_best_folder = folder.set_aside(BEST, "decayed")
    notice(f"best/ was of the decay, and is now {decayed_best_folder}.")
    remove(examples_file)
    backup_step = _scored_step(backup_folder)
    if backup_step is not None and backup_step <= last_step_before_decay:
        with atomic_write(best_folder) as temporary_folder:
            # The backup lacks the files that no step changes, so those come from the decayed model.
            shutil.copytree(decayed_best_folder, temporary_folder, symlinks=True)
            shutil.copytree(backup_folder, temporary_folder, dirs_exist_ok=True)
            if (temporary_folder / EXAMPLES).exists():
                (temporary_folder / EXAMPLES).rename(examples_file)
    remove(backup_folder)
