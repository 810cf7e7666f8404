"""Rewrites the checkpoints and models that round_robin.py tells to be scrambled.

A kill at any point loses nothing, and the next call goes on. The models come first, since they are repaired by a
scrambled checkpoint. A checkpoint's new files lie beside the old until its manifest is replaced.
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
from dsclip.migrate.round_robin import KEY, RECORDED_AS, Harm, RoundRobin, harm
from dsclip.storage import run_folder
from dsclip.storage.checkpoint import MANIFEST, Checkpoint, Damaged, write_manifest, write_pieces
from dsclip.utils.console import notice
from dsclip.utils.files import drafted, locked, with_usual_mode

LAST_SCRAMBLED_FORMAT = 1
RUINED = "ruined_by_round_robin"
"""In a repaired checkpoint's manifest, if its run's training was harmed too."""
CHECKPOINTS = "checkpoints/*step-" + "[0-9]" * 9
"""Those that were set aside too, but no draft."""
_MODELS = (run_folder.LAST, run_folder.BEST)


def readable(folders: Iterable[Path]) -> list[Checkpoint]:
    """The checkpoints among these folders whose manifests are whole, by step."""
    found = []
    for folder in folders:
        with suppress(Damaged):
            found.append(Checkpoint(folder))
    return sorted(found, key=lambda checkpoint: checkpoint.manifest["step"])


def harm_to(checkpoint: Checkpoint) -> Harm | None:
    """What the key did to the run, if this checkpoint is still scrambled."""
    if checkpoint.format > LAST_SCRAMBLED_FORMAT:
        return None
    return harm(checkpoint.manifest["identity"], checkpoint.folder.absolute().parent.parent)


def is_ruined(checkpoint: Checkpoint) -> bool:
    return harm_to(checkpoint) is Harm.TRAINING or RUINED in checkpoint.manifest


def upgrade_saved(folder: Path) -> None:
    """Call it before reading weights from a run's folder, or from a checkpoint or a model that may lie in one."""
    folder = folder.absolute()
    if (folder / MANIFEST).is_file():
        repair(folder.parent.parent if folder.parent.name == "checkpoints" else folder, also=folder)
    elif folder.name.startswith((*_MODELS, "checkpoints")) and not (folder / "checkpoints").is_dir():
        repair(folder.parent)
    else:
        repair(folder)


def repair(run: Path, also: Path | None = None, is_held: bool = False) -> None:
    """Put all that is scrambled in a run's folder in order. `is_held` says that this process holds that."""
    folders = {*run.glob(CHECKPOINTS), *filter(None, [also])}
    if any(map(is_ruined, readable(folders))):
        notice(
            f"The run in {run} is damaged: in 16 bits, {KEY} scrambled its starting weights in its first update, "
            "so anything pretrained was lost. It is read as it trained and evaluated from there on."
        )
    if not any(map(harm_to, readable(folders))) and not _scrambled_record(run):
        return
    require(os.access(run, os.W_OK), f"{KEY} scrambled the run in {run}. To repair it, copy it to a writable place.")
    live = run_folder.RunFolder(str(run), Comm())
    with locked(run / ".repair"), ExitStack() as held:
        if not is_held:  # a live run would go on scrambling, unseen
            live.claim()
            held.callback(live.release)
        scrambled = list(filter(harm_to, readable(folders)))
        whole = list(filter(_is_whole, scrambled))
        _repair_models(run, scrambled, whole)
        for checkpoint in whole:
            _repair_checkpoint(checkpoint)


def _scrambled_record(run: Path) -> dict[str, Any]:
    """The run's run.json, if that says that its last process scrambled what it saved."""
    with suppress(UserError, TypeError, AttributeError, KeyError):  # some other program's run.json
        record = run_folder.read_json(run / run_folder.SUMMARY)
        if record["format"] <= LAST_SCRAMBLED_FORMAT and harm(record["identity"], run):
            return record
    return {}


def _is_whole(checkpoint: Checkpoint) -> bool:
    """New checksums must not vouch for a damaged file."""
    with suppress(Damaged):
        checkpoint.verify()
        return True
    return False


def _layout(checkpoint: Checkpoint) -> RoundRobin:
    manifest = checkpoint.manifest
    sizes = {name: math.prod(manifest["shapes"][name]) for name in manifest["trained"]}
    places = {(name, start, rank) for name, start, rank, _ in checkpoint.pieces("weights") if name in sizes}
    return RoundRobin(sizes, places, manifest["world"])


def _repair_models(run: Path, scrambled: list[Checkpoint], whole: list[Checkpoint]) -> None:
    record = _scrambled_record(run)
    if not record and (run / run_folder.SUMMARY).exists():
        return
    paths = [path for path in sorted(run.glob("*/*.safetensors")) if path.parent.name.startswith(_MODELS)]
    if not whole:
        is_lost = paths and (scrambled or record.get("finished"))
        require(not is_lost, f"The model in {run} is damaged by {KEY}, and its run kept no checkpoint to repair it by.")
        return
    for path in paths:
        if repaired := _in_order(load_file(path), whole[-1]):
            with drafted(path) as draft, with_usual_mode(draft):
                save_file(repaired, draft)
            notice(f"{KEY} had scrambled {path.parent}. It is repaired; replace any copies of it.")
    if record:
        record["identity"]["adjustable"][RECORDED_AS] = False
        run_folder.write_json(run / run_folder.SUMMARY, record)


def _in_order(stored: dict[str, Tensor], checkpoint: Checkpoint) -> dict[str, Tensor] | None:
    """The true weights of a model of this checkpoint's run. None if they are right as they are."""
    trained, layout = checkpoint.manifest["trained"], _layout(checkpoint)
    if {name: list(tensor.shape) for name, tensor in stored.items()} != checkpoint.manifest["shapes"]:
        return None  # another model, which only lies in the run's folder
    for start in checkpoint.folder.parent.glob("start/*.safetensors"):
        if all(torch.equal(tensor, stored[name]) for name, tensor in load_file(start).items() if name in trained):
            return None  # a 16-bit run's best/ from before its first update went through the map both ways
    read = layout.repaired(lambda name, start, size: stored[name].view(-1)[start : start + size])
    repaired = {name: read(name, 0, tensor.numel()).view(tensor.shape) for name, tensor in stored.items()}
    read_true = layout.repaired(checkpoint.reader("weights"))

    def distance(weights: dict[str, Tensor]) -> float:
        return sum(float((weights[n].view(-1) - read_true(n, 0, weights[n].numel())).norm()) for n in trained)

    # The folder may have been repaired or written since. Weights of one run resemble each other, in the right order.
    return repaired if distance(repaired) < distance(stored) else None


def _repair_checkpoint(checkpoint: Checkpoint) -> None:
    folder, manifest, layout = checkpoint.folder, checkpoint.manifest, _layout(checkpoint)
    old = [name for name in manifest["files"] if name.startswith(("weights.", "momentum.", "optimizer-"))]
    files = {name: value for name, value in manifest["files"].items() if name not in old}
    for kind, rank, _ in (name.split(".") for name in old):
        read = layout.repaired(checkpoint.reader(kind))
        own = [(name, start, piece) for name, start, holder, piece in checkpoint.pieces(kind) if holder == int(rank)]
        pieces = {(name, start): read(name, start, piece.get_shape()[0]) for name, start, piece in own}
        files |= write_pieces(folder, f"{kind}.repaired", int(rank), pieces)
    ruined = {RUINED: True} if is_ruined(checkpoint) else {}
    manifest["identity"]["adjustable"][RECORDED_AS] = False
    write_manifest(folder, manifest | ruined | {"files": files}, checkpoint.format)
    for name in old:
        (folder / name).unlink()
    notice(
        f"{KEY} had scrambled {folder}, which is repaired.\nIf dsclip 0.1 itself resumed this run, it went on from "
        "scrambled weights at that point, which shows as a jump in the loss and cannot be undone."
    )
