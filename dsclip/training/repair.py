"""model/ and best/ of a run whose checkpoints are scrambled are scrambled too. See storage/round_robin.py."""

from pathlib import Path

from safetensors.torch import load_file, save_file
from torch import Tensor

from dsclip.errors import UserError
from dsclip.models.formats.open_clip_folder import WEIGHTS_FILE
from dsclip.storage import round_robin, run_folder
from dsclip.storage.checkpoint import Checkpoint, Damaged
from dsclip.utils.console import notice
from dsclip.utils.files import drafted


def _scrambled_checkpoint(run: Path) -> Checkpoint | None:
    """The run's newest checkpoint with a manifest, if it is scrambled."""
    for path in sorted(run.glob("checkpoints/step-*"), reverse=True):
        try:
            checkpoint = Checkpoint(path)
        except Damaged:
            continue
        return checkpoint if checkpoint.scrambling else None
    try:
        record = run_folder.read_json(run / run_folder.SUMMARY)
    except UserError:
        return None  # the model lies beside some other program's run.json
    if record.get("finished") and round_robin.is_scrambled(record.get("identity", {}), run):
        raise Damaged(f"it is damaged by {round_robin.KEY}, and the run kept no checkpoint to repair it by")
    return None


def repaired_weights(model: Path) -> dict[str, Tensor] | None:
    """The true weights of a run's model/ or best/, if they are scrambled. None if they are right as they are."""
    try:
        checkpoint = _scrambled_checkpoint(model.absolute().parent)
    except (Damaged, round_robin.Unrepairable) as cause:
        raise UserError(f"The model {model} cannot be used: {cause}.") from None
    if checkpoint is None or checkpoint.scrambling is None:
        return None
    stored, true = load_file(model / WEIGHTS_FILE), checkpoint.tensors("weights")
    if {name: t.shape for name, t in stored.items()} != {name: t.shape for name, t in true.items()}:
        return None  # another model, which only lies in the run's folder
    read = checkpoint.scrambling.repaired(lambda name, start, size: stored[name].view(-1)[start : start + size])
    repaired = {name: read(name, 0, tensor.numel()).view(tensor.shape) for name, tensor in stored.items()}

    def distance(weights: dict[str, Tensor]) -> float:
        return sum(float((weights[name] - true[name]).norm()) for name in checkpoint.manifest["trained"])

    # The folder may have been repaired or written since. Weights of one run resemble each other, in the right order.
    return repaired if distance(repaired) < distance(stored) else None


def repair_models(run: Path) -> None:
    """Put the weights in a run's model/ and best/ in the right order, where they are not. Call it on one rank."""
    for path in sorted(run.glob(f"*/{WEIGHTS_FILE}")):
        if path.parent.name.startswith((run_folder.LAST, run_folder.BEST)) and (true := repaired_weights(path.parent)):
            with drafted(path) as draft:
                save_file(true, draft)
            notice(f"{round_robin.KEY} had scrambled {path.parent} too. It is repaired; replace any copies of it.")
