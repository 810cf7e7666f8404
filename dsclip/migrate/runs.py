"""A run's identity, in its checkpoints' manifests and in run.json. It is upgraded as it is read, and stored so
once the run goes on. Each file is replaced whole, or not at all.

Up to checkpoint 3 and run.json 1, an identity could hold the versions of the data order and of the rules for models,
and --data.picture. It could lack flags that came later. Up to checkpoint 4 and run.json 2, it could hold a
source's credentials. The tensors' files are never rewritten.
"""

from pathlib import Path
from typing import Any

from dsclip.config import TrainConfig
from dsclip.config.values import flag_fields, listed
from dsclip.data.find.dataset import Dataset
from dsclip.errors import require
from dsclip.migrate import repair
from dsclip.migrate.flags import with_image_flag
from dsclip.migrate.image_ids import HAS_OLD_IDS, LAST_FORMAT_WITH_OLD_IDS
from dsclip.migrate.readings import read_otherwise
from dsclip.migrate.round_robin import KEY
from dsclip.migrate.secrets import redacted
from dsclip.storage import checkpoint, run_folder
from dsclip.utils.console import notice

_FIRST_DATA = "data as 0.1 read it"
_LAST_RECORD_WITH_SECRETS = 2
_PREPROCESSING = ("mean", "std", "interpolation", "resize_mode")


def repair_for_resuming(run: Path) -> None:
    """Call it first, in the one process that holds the run's folder."""
    require(
        not any(map(repair.is_ruined, repair.readable(run.glob("checkpoints/step-*")))),
        f"The run in {run} is damaged by {KEY}, so it is not resumed. Start again with another --out.\n"
        f"`dsclip export {run} --out FOLDER` gives its weights as it trained and evaluated them.",
    )
    repair.repair(run, is_held=True)


def upgraded_identity(identity: dict[str, Any], model_folder: Path) -> dict[str, Any]:
    """A recorded identity in today's format. `model_folder` is the checkpoint or the model that goes with it."""
    if "kept" not in identity:
        identity = _with_kept_settings(identity, model_folder)
    return with_every_fixed_flag(identity | {"adjustable": redacted(identity["adjustable"])})


def with_every_fixed_flag(identity: dict[str, Any], flags: type = TrainConfig) -> dict[str, Any]:
    """Give each fixed flag that a run did not record the value that it behaved as, so that a resume compares it.

    Where that is no longer the default, the run keeps it, so that its old command still resumes it.
    """
    essential, pinned = dict(identity["essential"]), dict(identity["kept"].get("flags", {}))
    for name, flag in flag_fields(flags):
        if flag.metadata.get("fixed") and f"--{name}" not in essential:
            essential[f"--{name}"] = flag.metadata["earlier"]
            if flag.metadata["earlier"] != flag.default:
                pinned[name] = flag.metadata["earlier"]
    return identity | {"essential": essential, "kept": identity["kept"] | ({"flags": pinned} if pinned else {})}


def _with_kept_settings(identity: dict[str, Any], model_folder: Path) -> dict[str, Any]:
    essential = dict(identity["essential"])
    adjustable = with_image_flag(identity["adjustable"], "--data.")
    kept: dict[str, Any] = {"flags": {"optim.kind": "adamw"}}  # its recipe may take Muon by now
    if essential["--queue.size"] and "--queue.sides" not in essential:
        # Its recipe may say `sides: text` by now.
        essential["--queue.sides"] = kept["flags"]["queue.sides"] = "both"
    if essential.pop("data order", 1) == 1:
        adjustable = {key: value for key, value in adjustable.items() if not key.startswith("source ")}
        adjustable[_FIRST_DATA] = essential.pop("data")
        essential.pop("data fractions", None)
    if essential.pop("model_rules", 1) == 1:
        _keep_model(essential, model_folder, kept)
    return {"essential": essential, "adjustable": adjustable, "kept": kept}


def check_old_reading(saved: dict[str, Any], now: dict[str, Any], dataset: Dataset) -> None:
    """Refuse data that an old run did not train on. The first two are adjustable settings, then and now."""
    if _FIRST_DATA not in saved:
        is_recorded = "source 1 reading" in saved
        changes = [] if is_recorded else [change for source in dataset.sources for change in read_otherwise(source)]
        require(
            not changes or now["--data.accept_changes"],
            "dsclip 0.2 read this run's data wrongly:\n  " + "\n  ".join(changes) + "\nTo go on with the right "
            "reading, add --data.accept_changes. Or start again in another --out.",
        )
        return
    # 0.1 found other samples in some sources, so its digest can only speak for data that is named otherwise now.
    is_same = saved[_FIRST_DATA] == dataset.fingerprint() or listed(saved["--data.train"]) == listed(
        now["--data.train"]
    )
    require(
        is_same or now["--data.accept_changes"],
        f"The data has changed since this run was saved: {dataset.describe()}.\n"
        "Restore it, or choose another --out. To go on with the new data, add --data.accept_changes.",
    )
    notice(
        "dsclip 0.1 began this run. It keeps its weights, optimizer, queue and step. "
        "From here on its data is read, ordered and scored as a new run's is."
    )


def upgrade_checkpoints(run: Path) -> None:
    """Call it once the run is sure to go on, which also writes run.json anew. So a refused command changes nothing."""
    for saved in repair.readable(run.glob(repair.CHECKPOINTS)):
        # One that is too damaged to repair must still be known as scrambled if its files are restored.
        if saved.format < checkpoint.FORMAT and not repair.harm_to(saved):
            identity = upgraded_identity(saved.manifest["identity"], saved.folder)
            marks = {HAS_OLD_IDS: True} if saved.format <= LAST_FORMAT_WITH_OLD_IDS and saved.has("queue") else {}
            checkpoint.write_manifest(saved.folder, saved.manifest | {"identity": identity} | marks)


def upgrade_bad_samples(run: Path) -> None:
    """Take the credentials out of an older run's bad_samples.jsonl. Call it before run.json is written anew."""
    path = run / run_folder.BAD_SAMPLES
    if path.is_file() and run_folder.read_json(run / run_folder.SUMMARY).get("format", 1) <= _LAST_RECORD_WITH_SECRETS:
        run_folder.write_rows(path, map(redacted, run_folder.stream_rows(path)))


def _keep_model(essential: dict[str, Any], model_folder: Path, kept: dict[str, Any]) -> None:
    """0.1 ignored a tag's activation and some preprocessing, and the weights have since learnt without them."""
    written = run_folder.read_json(model_folder / "open_clip_config.json").get("preprocess_cfg", {})
    architecture = {"quick_gelu": essential.get("model.quick_gelu")}
    # It also took a context beyond the 512 positions that Hugging Face's text encoders have.
    if essential.get("model.text_cfg.hf_model_name") and essential.get("model.text_cfg.context_length", 0) > 512:
        architecture["text_cfg.context_length"] = essential.get("model.text_cfg.context_length")
        kept["flags"]["model.context_length"] = None
    preprocess = {key: written[key] for key in _PREPROCESSING if key in written}
    kept["model"] = {"architecture": architecture, "preprocess": preprocess}
