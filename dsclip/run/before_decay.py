"""Backs up best/ before the decay of a warmup-stable-decay (wsd) schedule, and restores it.

A run that is made longer goes back to the last step before its decay, and best/ has to go back with it.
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


def back_up_best(run: Path) -> None:
    """Copies the files of best/ that change from step to step, and examples.json, to the backup folder."""
    remove(run / BEST_BEFORE_DECAY)
    with atomic_write(run / BEST_BEFORE_DECAY) as draft:
        draft.mkdir()
        for path in [*(run / BEST).glob("*.safetensors"), *(run / BEST).glob(PROBE_FILE), *run.glob(EXAMPLES)]:
            shutil.copy(path, draft)


def restore_best(folder: RunFolder, last_step_before_decay: int) -> None:
    """Moves a best/ that was written during the decay to best-decayed/, and restores the backup in its place.

    Only the first rank may call it.
    """
    best, backup, examples = folder.path / BEST, folder.path / BEST_BEFORE_DECAY, folder.path / EXAMPLES
    if (_scored_step(best) or 0) <= last_step_before_decay:
        return
    decayed_best = folder.set_aside(BEST, "decayed")
    notice(f"best/ was of the decay, and is now {decayed_best}.")
    remove(examples)
    backup_step = _scored_step(backup)
    if backup_step is not None and backup_step <= last_step_before_decay:
        with atomic_write(best) as draft:
            shutil.copytree(decayed_best, draft, symlinks=True)  # for the files that no step changes
            shutil.copytree(backup, draft, dirs_exist_ok=True)
            if (draft / EXAMPLES).exists():
                (draft / EXAMPLES).rename(examples)
    remove(backup)
