"""model/ and best/ of a run whose checkpoints are scrambled are scrambled too. See round_robin.py."""

from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from dsclip.errors import UserError, require
from dsclip.storage import round_robin, run_folder
from dsclip.storage.checkpoint import Checkpoint, Damaged
from dsclip.utils.comm import Comm
from dsclip.utils.console import notice
from dsclip.utils.files import drafted, with_usual_mode

Weights = dict[str, Tensor]


def in_true_order(path: Path, stored: Weights) -> Weights:
    """The tensors that were read from this file, repaired if it is a run's scrambled model."""
    if not _is_a_runs_model(path):
        return stored
    checkpoint = _scrambled_checkpoint(path.absolute().parent.parent)
    if checkpoint and checkpoint.scrambling and (repaired := _repaired(stored, checkpoint)):
        notice(checkpoint.scrambling.explain(path.parent))
        return repaired
    return stored


def repair_run(run: Path, comm: Comm) -> None:
    """Before a run resumes, rewrite its scrambled models, or refuse it on every rank if its training was ruined.

    Its next checkpoint will be in order, and nothing could then tell that an old best/ is not.
    """
    checkpoint = _scrambled_checkpoint(run)
    if not checkpoint or not checkpoint.scrambling:
        return
    require(
        not checkpoint.scrambling.ruined_training,
        f"The run in {run} is damaged by {round_robin.KEY}, so it is not resumed. Start again with another --out.\n"
        f"`dsclip export {run} --out FOLDER` gives its weights as it trained and evaluated them.",
    )
    for path in sorted(run.glob("*/*.safetensors")) if comm.rank == 0 else []:
        if _is_a_runs_model(path) and (repaired := _repaired(load_file(path), checkpoint)):
            with drafted(path) as draft, with_usual_mode(draft):
                save_file(repaired, draft)
            notice(f"{round_robin.KEY} had scrambled {path.parent} too. It is repaired; replace any copies of it.")


def _is_a_runs_model(path: Path) -> bool:
    return path.absolute().parent.name.startswith((run_folder.LAST, run_folder.BEST))


def _scrambled_checkpoint(run: Path) -> Checkpoint | None:
    """The run's newest checkpoint with a manifest, if it is scrambled."""
    try:
        for path in sorted(run.glob("checkpoints/step-*"), reverse=True):
            try:
                checkpoint = Checkpoint(path)
            except Damaged:
                continue
            return checkpoint if checkpoint.scrambling else None
        if _finished_scrambled(run):
            raise Damaged(f"it is damaged by {round_robin.KEY}, and the run kept no checkpoint to repair it by")
    except (Damaged, round_robin.Unrepairable) as cause:
        raise UserError(f"The model in {run} cannot be used: {cause}.") from None
    return None


def _finished_scrambled(run: Path) -> bool:
    try:
        record = run_folder.read_json(run / run_folder.SUMMARY)
    except (UserError, TypeError):
        return False  # some other program's run.json
    identity = record.get("identity")
    return bool(record.get("finished") and isinstance(identity, dict) and round_robin.harm(identity, run))


def _repaired(stored: Weights, checkpoint: Checkpoint) -> Weights | None:
    """The true weights of a model of this checkpoint's run. None if they are right as they are."""
    assert checkpoint.scrambling
    trained = checkpoint.manifest["trained"]
    if {name: list(tensor.shape) for name, tensor in stored.items()} != checkpoint.manifest["shapes"]:
        return None  # another model, which only lies in the run's folder
    for start in checkpoint.folder.parent.glob("start/*.safetensors"):
        if all(torch.equal(tensor, stored[name]) for name, tensor in load_file(start).items() if name in trained):
            return None  # a 16-bit run's best/ from before its first update went through the map both ways
    read = checkpoint.scrambling.repaired(lambda name, start, size: stored[name].view(-1)[start : start + size])
    repaired = {name: read(name, 0, tensor.numel()).view(tensor.shape) for name, tensor in stored.items()}
    true = checkpoint.tensors("weights")

    def distance(weights: Weights) -> float:
        return sum(float((weights[name] - true[name]).norm()) for name in trained)

    # The folder may have been repaired or written since. Weights of one run resemble each other, in the right order.
    return repaired if distance(repaired) < distance(stored) else None
