"""Rewrites the checkpoints and saved models that "round_robin_gradients" scrambled. round_robin.py explains how.

A kill at any point loses nothing, and the next call continues. The models are repaired first, since that needs a
checkpoint that is still scrambled. A checkpoint's new files lie beside the old ones until its manifest is replaced.

A piece is the slice of one tensor that one rank wrote. A run's identity is its recorded settings.
"""

import math
import os
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from dsclip.dist.comm import Comm
from dsclip.errors import UserError, require
from dsclip.migrate.round_robin import ROUND_ROBIN_KEY, SETTING_NAME, Harm, RoundRobin, harm_to_run
from dsclip.storage import run_folder
from dsclip.storage.checkpoint import MANIFEST, Checkpoint, DamagedCheckpoint, write_manifest, write_pieces
from dsclip.utils.console import notice
from dsclip.utils.files import atomic_write, file_lock, umask_permissions

LAST_SCRAMBLED_FORMAT = 1
RUINED_KEY = "ruined_by_round_robin"
"""The key that marks a repaired checkpoint's manifest if the run's training was harmed too."""
CHECKPOINT_GLOB = "checkpoints/*step-" + "[0-9]" * 9
"""Matches a run's checkpoints, including those that were set aside, but not those that are still being written."""
_MODEL_FOLDERS = (run_folder.FINAL_MODEL, run_folder.BEST)


def readable_checkpoints(folders: Iterable[Path]) -> list[Checkpoint]:
    """Returns the checkpoints among these folders whose manifests can be read, in the order of their steps."""
    checkpoints = []
    for folder in folders:
        with suppress(DamagedCheckpoint):
            checkpoints.append(Checkpoint(folder))
    return sorted(checkpoints, key=lambda checkpoint: checkpoint.manifest["step"])


def harm_to_checkpoint(checkpoint: Checkpoint) -> Harm | None:
    """Returns what was scrambled in the checkpoint's run, or None if the checkpoint is sound or repaired."""
    if checkpoint.format > LAST_SCRAMBLED_FORMAT:
        return None
    return harm_to_run(checkpoint.manifest["identity"], checkpoint.folder.absolute().parent.parent)


def is_ruined(checkpoint: Checkpoint) -> bool:
    """Whether the run's training itself was scrambled, which no repair can undo."""
    return harm_to_checkpoint(checkpoint) is Harm.TRAINING or RUINED_KEY in checkpoint.manifest


def repair_before_reading(folder: Path) -> None:
    """Repairs the run that `folder` belongs to, if it was scrambled. Call it before reading weights from `folder`.

    `folder` is a run's folder, or a checkpoint or a saved model that may lie in one.
    """
    folder = folder.absolute()
    is_named_like_subfolder = folder.name.startswith((*_MODEL_FOLDERS, "checkpoints"))
    if (folder / MANIFEST).is_file():
        is_in_run = folder.parent.name == "checkpoints"
        repair(folder.parent.parent if is_in_run else folder, extra_checkpoint=folder)
    elif is_named_like_subfolder and not (folder / "checkpoints").is_dir():  # a run may have such a name too
        repair(folder.parent)
    else:
        repair(folder)


def repair(run: Path, extra_checkpoint: Path | None = None, is_locked: bool = False) -> None:
    """Repairs all the scrambled checkpoints and models in a run's folder, and `extra_checkpoint` too.

    `is_locked` says that this process holds the lock on the run's folder already.
    """
    folders = set(run.glob(CHECKPOINT_GLOB))
    if extra_checkpoint:
        folders.add(extra_checkpoint)
    if any(map(is_ruined, readable_checkpoints(folders))):
        notice(
            f"The run in {run} is damaged: in 16 bits, {ROUND_ROBIN_KEY} scrambled its starting weights in its "
            "first update, so anything pretrained was lost. It is read as it trained and evaluated from there on."
        )
    has_scrambled_checkpoint = any(map(harm_to_checkpoint, readable_checkpoints(folders)))
    if not (has_scrambled_checkpoint or _summary_if_scrambled(run)):
        return
    require(
        os.access(run, os.W_OK),
        f"{ROUND_ROBIN_KEY} scrambled the run in {run}. To repair it, copy it to a writable place.",
    )
    run_lock = run_folder.RunFolder(str(run), Comm())
    with file_lock(run / ".repair"), ExitStack() as cleanup:
        if not is_locked:  # a run that is still training would go on scrambling unnoticed
            run_lock.claim()
            cleanup.callback(run_lock.release)
        scrambled = list(filter(harm_to_checkpoint, readable_checkpoints(folders)))
        intact = list(filter(_is_intact, scrambled))
        _repair_models(run, scrambled, intact)
        for checkpoint in intact:
            _repair_checkpoint(checkpoint)


def _summary_if_scrambled(run: Path) -> dict[str, Any]:
    """Returns the content of run.json if it shows that the run's last process scrambled what it saved, else {}."""
    with suppress(UserError, TypeError, AttributeError, KeyError):  # some other program's run.json
        summary = run_folder.read_json(run / run_folder.SUMMARY)
        if summary["format"] <= LAST_SCRAMBLED_FORMAT and harm_to_run(summary["identity"], run):
            return summary
    return {}


def _is_intact(checkpoint: Checkpoint) -> bool:
    """Whether the checkpoint's files match their checksums. A repair must not give a damaged file a valid checksum."""
    with suppress(DamagedCheckpoint):
        checkpoint.verify()
        return True
    return False


def _layout(checkpoint: Checkpoint) -> RoundRobin:
    """Returns where each parameter's values really lie in this scrambled checkpoint."""
    manifest = checkpoint.manifest
    sizes = {name: math.prod(manifest["shapes"][name]) for name in manifest["trained"]}
    pieces = {(name, start, rank) for name, start, rank, _ in checkpoint.pieces("weights") if name in sizes}
    return RoundRobin(sizes, pieces, manifest["world"])


def _repair_models(run: Path, scrambled: list[Checkpoint], intact: list[Checkpoint]) -> None:
    """Repairs the run's saved models, with the layout of the newest checkpoint in `intact`.

    `intact` holds those of the `scrambled` checkpoints whose files match their checksums.

    Raises UserError if a model is scrambled and no checkpoint is intact.
    """
    summary = _summary_if_scrambled(run)
    if not summary and (run / run_folder.SUMMARY).exists():
        return  # run.json shows that the models are sound
    tensor_files = sorted(run.glob("*/*.safetensors"))
    weights_files = [path for path in tensor_files if path.parent.name.startswith(_MODEL_FOLDERS)]
    if not intact:
        is_lost = weights_files and (scrambled or summary.get("finished"))
        require(
            not is_lost,
            f"The model in {run} is damaged by {ROUND_ROBIN_KEY}, and its run kept no checkpoint to repair it by.",
        )
        return
    for path in weights_files:
        if repaired := _unscrambled_weights(load_file(path), intact[-1]):
            with atomic_write(path) as temporary_file, umask_permissions(temporary_file):
                save_file(repaired, temporary_file)
            notice(f"{ROUND_ROBIN_KEY} had scrambled {path.parent}. It is repaired; replace any copies of it.")
    if summary:
        summary["identity"]["adjustable"][SETTING_NAME] = False
        run_folder.write_json(run / run_folder.SUMMARY, summary)


def _unscrambled_weights(saved_weights: dict[str, Tensor], checkpoint: Checkpoint) -> dict[str, Tensor] | None:
    """Returns the true weights of a model saved by this checkpoint's run, or None if it needs no repair."""
    trained_names, layout = checkpoint.manifest["trained"], _layout(checkpoint)
    if {name: list(tensor.shape) for name, tensor in saved_weights.items()} != checkpoint.manifest["shapes"]:
        return None  # this is another model that happens to lie in the run's folder
    for start_file in checkpoint.folder.parent.glob("start/*.safetensors"):
        start_weights = {name: tensor for name, tensor in load_file(start_file).items() if name in trained_names}
        if all(torch.equal(tensor, saved_weights[name]) for name, tensor in start_weights.items()):
            # A 16-bit run's best/ from before the first update is sound: it was scrambled on the way into DeepSpeed,
            # and unscrambled on the way out.
            return None

    def read_stored(name: str, start: int, size: int) -> Tensor:
        return saved_weights[name].view(-1)[start : start + size]

    read_model = layout.repaired(read_stored)
    repaired = {name: read_model(name, 0, tensor.numel()).view(tensor.shape) for name, tensor in saved_weights.items()}
    read_checkpoint = layout.repaired(checkpoint.reader("weights"))

    def distance_to_checkpoint(weights: dict[str, Tensor]) -> float:
        flat_weights = {name: weights[name].view(-1) for name in trained_names}
        differences = (flat - read_checkpoint(name, 0, len(flat)) for name, flat in flat_weights.items())
        return sum(float(difference.norm()) for difference in differences)

    # The model may have been repaired or rewritten since. A run's weights resemble each other from step to step, so the
    # right order is the one that is closer to the checkpoint.
    return repaired if distance_to_checkpoint(repaired) < distance_to_checkpoint(saved_weights) else None


def _repair_checkpoint(checkpoint: Checkpoint) -> None:
    """Rewrites the checkpoint's tensors in the right order, points its manifest at them, and deletes the old files."""
    folder, manifest, layout = checkpoint.folder, checkpoint.manifest, _layout(checkpoint)
    scrambled_files = [name for name in manifest["files"] if name.startswith(("weights.", "momentum.", "optimizer-"))]
    file_entries = {name: entry for name, entry in manifest["files"].items() if name not in scrambled_files}
    for file_name in scrambled_files:
        kind, rank, _ = file_name.split(".")  # the kind is the weights, or one of the optimizer's states
        read = layout.repaired(checkpoint.reader(kind))
        pieces = {
            (name, start): read(name, start, piece.get_shape()[0])
            for name, start, piece_rank, piece in checkpoint.pieces(kind)
            if piece_rank == int(rank)
        }
        file_entries |= write_pieces(folder, f"{kind}.repaired", int(rank), pieces)
    ruined_mark = {RUINED_KEY: True} if is_ruined(checkpoint) else {}
    manifest["identity"]["adjustable"][SETTING_NAME] = False
    write_manifest(folder, manifest | ruined_mark | {"files": file_entries}, checkpoint.format)
    for name in scrambled_files:
        (folder / name).unlink()
    notice(
        f"{ROUND_ROBIN_KEY} had scrambled {folder}, which is repaired.\n"
        "If dsclip 0.1 itself resumed this run, it went on from "
        "scrambled weights at that point, which shows as a jump in the loss and cannot be undone."
    )
