"""Keeps best/ as it was before a wsd run's decay, since a run that is made longer discards the decay."""

import shutil
from pathlib import Path

from dsclip.models.formats.open_clip_folder import PROBE_FILE
from dsclip.storage.run_folder import BEST, EXAMPLES, RunFolder, read_json
from dsclip.utils.console import notice
from dsclip.utils.files import drafted, remove

BEST_BEFORE_DECAY = "checkpoints/best-before-decay"


def _step_of(model: Path) -> int | None:
    return read_json(model / PROBE_FILE).get("scores", {}).get("step")


def keep_best(run: Path) -> None:
    """Copy the files that differ between two steps' best/, and the examples that go with them."""
    remove(run / BEST_BEFORE_DECAY)
    with drafted(run / BEST_BEFORE_DECAY) as draft:
        draft.mkdir()
        for path in [*(run / BEST).glob("*.safetensors"), *(run / BEST).glob(PROBE_FILE), *run.glob(EXAMPLES)]:
            shutil.copy(path, draft)


def restore_best(folder: RunFolder, last_held_step: int) -> None:
    """If best/ is of the decay, move it to best-decayed/, and put back the one before it. The first rank calls it."""
    best, kept, examples = folder.path / BEST, folder.path / BEST_BEFORE_DECAY, folder.path / EXAMPLES
    if (_step_of(best) or 0) <= last_held_step:
        return
    decayed = folder.set_aside(BEST, "decayed")
    notice(f"best/ was of the decay, and is now {decayed}.")
    remove(examples)
    if (kept_step := _step_of(kept)) is not None and kept_step <= last_held_step:
        with drafted(best) as draft:
            shutil.copytree(decayed, draft, symlinks=True)
            shutil.copytree(kept, draft, dirs_exist_ok=True)
            if (draft / EXAMPLES).exists():
                (draft / EXAMPLES).rename(examples)
    remove(kept)
