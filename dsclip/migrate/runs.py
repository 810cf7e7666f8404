"""Upgrades a run's identity: its recorded settings, in its checkpoints' manifests and in run.json.

An identity has the "essential" settings, which a resume must match, the "adjustable" ones, which it may change, and
under "kept" the pinned ones, which the run goes on with whatever the flags say. It is upgraded as it is read, and
stored in that form once the run goes on. Each file is replaced whole or not at all, and the tensors' files are never
rewritten.

Up to checkpoint format 3 and run.json format 1, an identity could hold the versions of the data order and of the rules
for models, and --data.picture. It could lack flags that came later. Up to checkpoint format 4 and run.json format 2, it
could hold a source's credentials.
"""

from pathlib import Path
from typing import Any

from dsclip.config import TrainConfig
from dsclip.config.values import as_list, flag_fields
from dsclip.data.find.dataset import Dataset
from dsclip.errors import require
from dsclip.migrate import repair
from dsclip.migrate.flags import rename_picture_flag
from dsclip.migrate.image_ids import LAST_FORMAT_WITH_OLD_IDS, OLD_IDS_KEY
from dsclip.migrate.models import lacks_fingerprints
from dsclip.migrate.readings import reading_differences
from dsclip.migrate.round_robin import ROUND_ROBIN_KEY
from dsclip.migrate.secrets import redacted
from dsclip.storage import checkpoint, run_folder
from dsclip.utils.console import notice

_OLD_FINGERPRINT_KEY = "data as 0.1 read it"
"""The adjustable setting under which an upgraded identity holds dsclip 0.1's fingerprint of the data."""
_LAST_FORMAT_WITH_SECRETS = 2
_PREPROCESSING_KEYS = ("mean", "std", "interpolation", "resize_mode")
_HF_TEXT_POSITIONS = 512


def repair_for_resuming(run: Path) -> None:
    """Repairs a run that "round_robin_gradients" scrambled, or raises UserError if its training was harmed too.

    Call it before reading the run, in the one process that holds the lock on the run's folder.
    """
    checkpoints = repair.readable_checkpoints(run.glob("checkpoints/step-*"))
    require(
        not any(map(repair.is_ruined, checkpoints)),
        f"The run in {run} is damaged by {ROUND_ROBIN_KEY}, so it is not resumed. Start again with another --out.\n"
        f"`dsclip export {run} --out FOLDER` gives its weights as it trained and evaluated them.",
    )
    repair.repair(run, is_locked=True)


def upgraded_identity(identity: dict[str, Any], model_folder: Path) -> dict[str, Any]:
    """Returns a recorded identity in the current format. `model_folder` is the checkpoint or model saved with it."""
    if "kept" not in identity:
        identity = _with_pinned_settings(identity, model_folder)
    if lacks_fingerprints(identity["essential"]) and identity["adjustable"].get("--model.text_tower"):
        identity = _with_pinned_padding(identity)
    return with_every_fixed_flag(identity | {"adjustable": redacted(identity["adjustable"])})


def _with_pinned_padding(identity: dict[str, Any]) -> dict[str, Any]:
    """Pins the padding token of a run's --model.text_tower to that of the encoder's config.

    Up to checkpoint format 4, runs masked that token even where the tokenizer pads with another. Their weights have
    adapted to it.
    """
    model = {"architecture": {}, "preprocess": {}} | identity["kept"].get("model", {})
    model["architecture"] = model["architecture"] | {"text_cfg.hf_model_config": None}
    return identity | {"kept": identity["kept"] | {"model": model}}


def with_every_fixed_flag(identity: dict[str, Any], flags: type = TrainConfig) -> dict[str, Any]:
    """Returns the identity with a value for each fixed flag that the run did not record, so that a resume compares it.

    A fixed flag is one that a resume may not change. It gets its "earlier" value, which is how runs behaved before the
    flag existed. Where that is not the default, it is pinned too, so that the run's old command still resumes it.
    `flags` is the dataclass that declares the flags.
    """
    essential, pinned_flags = dict(identity["essential"]), dict(identity["kept"].get("flags", {}))
    for name, flag in flag_fields(flags):
        if flag.metadata.get("fixed") and f"--{name}" not in essential:
            earlier_value = flag.metadata["earlier"]
            essential[f"--{name}"] = earlier_value
            if earlier_value != flag.default:
                pinned_flags[name] = earlier_value
    pinned = identity["kept"] | ({"flags": pinned_flags} if pinned_flags else {})
    return identity | {"essential": essential, "kept": pinned}


def _with_pinned_settings(identity: dict[str, Any], model_folder: Path) -> dict[str, Any]:
    """Upgrades an identity from before settings were pinned, and pins those whose defaults have changed since."""
    essential = dict(identity["essential"])
    adjustable = rename_picture_flag(identity["adjustable"], "--data.")
    # The recipe that the run names may choose Muon, or a queue of texts alone, in this release.
    pinned: dict[str, Any] = {"flags": {"optim.kind": "adamw"}}
    if essential["--queue.size"] and "--queue.sides" not in essential:
        essential["--queue.sides"] = pinned["flags"]["queue.sides"] = "both"

    # Version 1 of each is that of dsclip 0.1.
    data_order_version = essential.pop("data order", 1)
    model_rules_version = essential.pop("model_rules", 1)
    if data_order_version == 1:
        adjustable = {key: value for key, value in adjustable.items() if not key.startswith("source ")}
        adjustable[_OLD_FINGERPRINT_KEY] = essential.pop("data")
        essential.pop("data fractions", None)
    if model_rules_version == 1:
        _pin_old_model(essential, model_folder, pinned)
    return {"essential": essential, "adjustable": adjustable, "kept": pinned}


def check_old_reading(saved_settings: dict[str, Any], settings: dict[str, Any], dataset: Dataset) -> None:
    """Raises UserError if a run of dsclip 0.1 or 0.2 would go on with other data than it trained on.

    `saved_settings` and `settings` are the adjustable settings of the checkpoint and of the present command.
    --data.accept_changes lets the run go on.
    """
    if _OLD_FINGERPRINT_KEY not in saved_settings:
        is_after_0_2 = "source 1 reading" in saved_settings  # later releases record how they read each source
        old_sources = [] if is_after_0_2 else dataset.sources
        differences = [sentence for source in old_sources for sentence in reading_differences(source)]
        require(
            not differences or settings["--data.accept_changes"],
            "dsclip 0.2 read this run's data wrongly:\n  " + "\n  ".join(differences) + "\nTo go on with the right "
            "reading, add --data.accept_changes. Or start again in another --out.",
        )
        return
    # 0.1 found other samples in some sources, so its fingerprint can differ although the data is the same. Data with
    # the same name as before therefore passes too.
    has_same_fingerprint = saved_settings[_OLD_FINGERPRINT_KEY] == dataset.fingerprint()
    is_same = has_same_fingerprint or as_list(saved_settings["--data.train"]) == as_list(settings["--data.train"])
    require(
        is_same or settings["--data.accept_changes"],
        f"The data has changed since this run was saved: {dataset.describe()}.\n"
        "Restore it, or choose another --out. To go on with the new data, add --data.accept_changes.",
    )
    notice(
        "dsclip 0.1 began this run. It keeps its weights, optimizer, queue and step. "
        "From here on its data is read, ordered and scored as a new run's is."
    )


def upgrade_checkpoints(run: Path) -> None:
    """Rewrites the manifests of a run's old checkpoints in the current format.

    Call it only once the run is sure to go on, which also rewrites run.json. A refused command then changes nothing.
    """
    for saved in repair.readable_checkpoints(run.glob(repair.CHECKPOINT_GLOB)):
        # A checkpoint that is still scrambled was too damaged to repair. It keeps its old format, so that it is
        # recognised as scrambled if its files are restored.
        if saved.format < checkpoint.FORMAT and not repair.harm_to_checkpoint(saved):
            identity = upgraded_identity(saved.manifest["identity"], saved.folder)
            has_old_ids = saved.format <= LAST_FORMAT_WITH_OLD_IDS and saved.has("queue")
            marks = {OLD_IDS_KEY: True} if has_old_ids else {}
            checkpoint.write_manifest(saved.folder, saved.manifest | {"identity": identity} | marks)


def upgrade_bad_samples(run: Path) -> None:
    """Removes the credentials from an older run's bad_samples.jsonl. Call it before run.json is rewritten."""
    path = run / run_folder.BAD_SAMPLES
    if not path.is_file():
        return
    run_format = run_folder.read_json(run / run_folder.SUMMARY).get("format", 1)
    if run_format <= _LAST_FORMAT_WITH_SECRETS:
        run_folder.write_rows(path, map(redacted, run_folder.stream_rows(path)))


def _pin_old_model(essential: dict[str, Any], model_folder: Path, pinned: dict[str, Any]) -> None:
    """Adds to `pinned` the model settings that dsclip 0.1 trained with.

    0.1 ignored a pretrained tag's activation and some of its preprocessing, and the weights have since adapted to that.
    """
    saved_preprocess = run_folder.read_json(model_folder / "open_clip_config.json").get("preprocess_cfg", {})
    architecture = {"quick_gelu": essential.get("model.quick_gelu")}
    # 0.1 also allowed a context beyond the positions that Hugging Face's text encoders have.
    context_length = essential.get("model.text_cfg.context_length", 0)
    if essential.get("model.text_cfg.hf_model_name") and context_length > _HF_TEXT_POSITIONS:
        architecture["text_cfg.context_length"] = context_length
        pinned["flags"]["model.context_length"] = None  # as a flag, that length would now be refused
    preprocess = {key: saved_preprocess[key] for key in _PREPROCESSING_KEYS if key in saved_preprocess}
    pinned["model"] = {"architecture": architecture, "preprocess": preprocess}
