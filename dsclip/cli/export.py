"""`dsclip export`: writes a run's weights as a model folder, and checks that it loads and embeds the same."""

import json
import shutil
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from safetensors.torch import load_file
from torch import Tensor

from dsclip.cli.options import ExportConfig
from dsclip.config import ModelConfig
from dsclip.errors import UserError, require
from dsclip.migrate.repair import repair_before_reading
from dsclip.models import lora
from dsclip.models.formats import (
    onnx_folder,
    open_clip_folder,
    peft_folder,
    probe,
    text_encoder_config,
    transformers_folder,
)
from dsclip.models.loading.load import load_model, load_trained_model
from dsclip.models.loading.weights import read_weights
from dsclip.models.model import LossKind, Model, Weights
from dsclip.models.names import CONFIG_FILE, is_for_transformers, refuse_custom_towers
from dsclip.run.resumption import newest_healthy
from dsclip.storage.checkpoint import MANIFEST, START_WEIGHTS, Checkpoint, DamagedCheckpoint
from dsclip.utils.console import say
from dsclip.utils.files import atomic_write

TOLERANCE = 1e-5
"""The largest error in any element of an embedding that an export may have."""


@dataclass
class _Export:
    """A model that is ready to be written."""

    origin: str
    """The folder or the name that it was loaded from."""
    model: Model
    step: int | None = None
    """The number of the checkpoint's training step, or None for a model's folder."""
    adapters: Weights = field(default_factory=dict)
    """The LoRA adapters, which are already merged into the model's weights."""
    lora_settings: dict[str, Any] = field(default_factory=dict)


def _is_model_folder(folder: Path) -> bool:
    return (folder / open_clip_folder.WEIGHTS_FILE).is_file()


def _find_weights(run: Path, needs_checkpoint: bool) -> Checkpoint | Path:
    """Returns the checkpoint or the model's folder that `run` names.

    For a run's folder, it returns the newest weights that are finite and from before any divergence. With
    `needs_checkpoint`, a checkpoint is preferred even to a later model's folder.
    """
    repair_before_reading(run)
    if _is_model_folder(run):
        return run
    if not (run / MANIFEST).is_file():
        run_folder = run.parent if run.name == "checkpoints" else run
        newest = newest_healthy(run_folder, needs_checkpoint)
        if newest is None:
            raise UserError(f"{run} holds no checkpoint. Name a run's folder, its best/, or one in its checkpoints/.")
        return newest
    try:
        checkpoint = Checkpoint(run)
        checkpoint.verify()
    except DamagedCheckpoint as error:
        raise UserError(f"The checkpoint {run} cannot be used: {error}.") from None
    return checkpoint


def _load_weights(
    source: Checkpoint | Path, config: ExportConfig, lora_settings: dict[str, Any]
) -> tuple[Weights, Weights]:
    """Returns the weights to export, and the LoRA adapters that are merged into them.

    The weights are the trained ones or their EMA. With --blend, they are mixed with those that the run started from.
    """
    if isinstance(source, Path):
        require(not config.momentum, f"Only a checkpoint has EMA encoders, and {source} is a model.")
        weights = read_weights(source / open_clip_folder.WEIGHTS_FILE)
        adapters = load_file(source / open_clip_folder.LORA_FILE) if lora_settings else {}
        checkpoints_folder = source.absolute().parent / "checkpoints"
    else:
        if config.momentum:
            require(source.has("momentum"), "This run has no EMA encoders: no trained tower fed a queue.")
        stored_weights = source.tensors("momentum" if config.momentum else "weights")
        weights = lora.merge_adapters(stored_weights, lora_settings)
        adapters = lora.adapters_in(stored_weights)
        checkpoints_folder = source.folder.parent
    if config.blend == 1:
        return weights, adapters
    start_file = checkpoints_folder / START_WEIGHTS
    require(start_file.is_file(), f"--blend needs {start_file}, which only a run from pretrained weights has.")
    start_weights = read_weights(start_file)
    weights = {
        name: start_weights[name].lerp(tensor, config.blend) if tensor.is_floating_point() else tensor
        for name, tensor in weights.items()
    }
    # An adapter adds up @ down to a weight, so scaling `up` alone blends it.
    adapters = {name: tensor * config.blend if name.endswith(".up") else tensor for name, tensor in adapters.items()}
    return weights, adapters


def _build_model(source: Path, weights: dict[str, Tensor], scratch_folder: Path) -> Model:
    """Returns the model that the config and tokenizer in the folder `source` describe, with these weights."""
    for path in source.iterdir():
        if path.is_file() and path.name != MANIFEST and path.suffix != ".safetensors":
            shutil.copy(path, scratch_folder)
    folder_config = json.loads((source / CONFIG_FILE).read_bytes())
    text_encoder_config.use_copy_if_needed(source, folder_config["model_cfg"])  # the copy that outlasts this command
    (scratch_folder / CONFIG_FILE).write_text(json.dumps(folder_config))
    open_clip_folder.write_tensors(scratch_folder / open_clip_folder.WEIGHTS_FILE, weights)
    model = load_model(ModelConfig(name=f"local-dir:{scratch_folder}"))
    model.load_state_dict(weights)  # so that the comparison does not rest on a written file
    return model


def _recorded_loss(source: Checkpoint | Path) -> LossKind | None:
    """Returns the kind of loss that the run trained with, or None if that was not recorded."""
    if isinstance(source, Path):
        return json.loads((source / CONFIG_FILE).read_bytes()).get(open_clip_folder.LOSS_KEY)
    fixed_settings = source.manifest["identity"]["essential"]  # those that a resumed run cannot change
    return fixed_settings["--loss.kind"]


def _write_and_compare(folder: Path, export: _Export, library: str) -> float:
    """Writes the model for `library`, loads it with that library, and returns the largest error in an embedding."""
    model = export.model
    if library == "onnx":
        return onnx_folder.write(folder, model)
    # Both models embed the same few fixed images and captions.
    expected = probe.embeddings(model, model.towers().eval())
    if library == "peft":
        actual = peft_folder.write(folder, model, export.adapters, export.lora_settings)
    elif library == "transformers":
        transformers_folder.write(folder, model, model.state_dict())
        actual = transformers_folder.embeddings(folder, transformers_folder.probe_images(model))
    else:
        open_clip_folder.write(folder, model, model.state_dict())
        actual = open_clip_folder.StockModel(folder).embeddings()
    if library != "open_clip":
        transformers_folder.require_same_tokens(folder, model)
    return float((actual - expected).abs().max())


def _load_from_run(config: ExportConfig, scratch_folder: Path) -> _Export:
    """Loads the model of a dsclip run, a checkpoint or a saved model. Temporary files go into `scratch_folder`."""
    source = _find_weights(Path(str(config.run)), needs_checkpoint=config.momentum)
    source_folder = source if isinstance(source, Path) else source.folder
    step = None if isinstance(source, Path) else source.manifest["step"]
    lora_settings = json.loads((source_folder / CONFIG_FILE).read_bytes()).get(open_clip_folder.LORA_KEY, {})
    weights, adapters = _load_weights(source, config, lora_settings)
    with tempfile.TemporaryDirectory(dir=scratch_folder) as folder:
        model = _build_model(source_folder, weights, Path(folder))
    model.loss = _recorded_loss(source)
    return _Export(str(source_folder), model, step, adapters, lora_settings)


def _load_from_other_library(config: ExportConfig) -> _Export:
    """Loads a model from the Hugging Face Hub, or from a folder of transformers."""
    require(not config.momentum and config.blend == 1, "--momentum and --blend need a run of dsclip.")
    return _Export(str(config.run), load_trained_model(ModelConfig(name=config.run)))


def run(config: ExportConfig) -> dict[str, Any]:
    """Exports the model, and returns the folder, the step and the largest error in an embedding."""
    out, name = Path(str(config.out)), str(config.run)
    refuse_custom_towers(name)
    require(not out.is_file() and not any(out.glob("*")), f"{out} is not empty. Choose another --out.")
    if config.format == "onnx":
        onnx_folder.require_libraries()
    with atomic_write(out.absolute()) as temporary_folder:
        is_from_other_library = name.startswith("hf-hub:") or is_for_transformers(name)
        if is_from_other_library:
            export = _load_from_other_library(config)
        else:
            export = _load_from_run(config, scratch_folder=temporary_folder.parent)
        model = export.model
        can_use_original_format = model.library == "open_clip" or not transformers_folder.unsupported_reason(model)
        library = config.format or (model.library if can_use_original_format else "open_clip")
        max_error = _write_and_compare(temporary_folder, export, library)
        tolerance = onnx_folder.TOLERANCE if library == "onnx" else TOLERANCE
        require(max_error <= tolerance, f"The export's embeddings are off by {max_error:.1e}, so it was not kept.")
    say(f"Wrote {export.origin} to {out} for {library}. Loaded again, its embeddings differ by {max_error:.1e}.")
    return {"out": out, "step": export.step, "embedding_error": max_error}
