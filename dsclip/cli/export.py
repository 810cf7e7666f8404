"""`dsclip export`: a run's weights as a model folder, kept only if it loads again and embeds the same."""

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
from dsclip.migrate.repair import upgrade_saved
from dsclip.models import lora
from dsclip.models.formats import onnx_folder, open_clip_folder, peft_folder, probe, transformers_folder
from dsclip.models.loading.load import load_model, load_trained_model
from dsclip.models.loading.weights import read_weights
from dsclip.models.model import LossKind, Model, Weights
from dsclip.models.names import CONFIG_FILE, is_for_transformers, refuse_own_towers
from dsclip.run.resumption import newest_healthy
from dsclip.storage.checkpoint import MANIFEST, START_WEIGHTS, Checkpoint, Damaged
from dsclip.utils.console import say
from dsclip.utils.files import drafted

TOLERANCE = 1e-5


@dataclass
class _Exported:
    origin: str
    model: Model
    step: int | None = None
    adapters: Weights = field(default_factory=dict)
    """Those that are merged into the model."""
    lora: dict[str, Any] = field(default_factory=dict)


def _is_model(folder: Path) -> bool:
    return (folder / open_clip_folder.WEIGHTS_FILE).is_file()


def _find(run: Path, needs_checkpoint: bool) -> Checkpoint | Path:
    """A checkpoint, or a model's folder."""
    upgrade_saved(run)
    if _is_model(run):
        return run
    if not (run / MANIFEST).is_file():
        newest = newest_healthy(run.parent if run.name == "checkpoints" else run, needs_checkpoint)
        if newest is None:
            raise UserError(f"{run} holds no checkpoint. Name a run's folder, its best/, or one in its checkpoints/.")
        return newest
    try:
        checkpoint = Checkpoint(run)
        checkpoint.verify()
    except Damaged as error:
        raise UserError(f"The checkpoint {run} cannot be used: {error}.") from None
    return checkpoint


def _weights(source: Checkpoint | Path, config: ExportConfig, settings: dict[str, Any]) -> tuple[Weights, Weights]:
    """The trained weights or their EMA, blended if the flags say so, and any adapters that are merged into them."""
    if isinstance(source, Path):
        require(not config.momentum, f"Only a checkpoint has EMA encoders, and {source} is a model.")
        weights = read_weights(source / open_clip_folder.WEIGHTS_FILE)
        adapters = load_file(source / open_clip_folder.LORA_FILE) if settings else {}
        checkpoints = source.absolute().parent / "checkpoints"
    else:
        require(
            not config.momentum or source.has("momentum"), "This run has no EMA encoders: no trained tower fed a queue."
        )
        weights, checkpoints = source.tensors("momentum" if config.momentum else "weights"), source.folder.parent
        weights, adapters = lora.merged(weights, settings), lora.adapters_in(weights)
    if config.blend == 1:
        return weights, adapters
    start = checkpoints / START_WEIGHTS
    require(start.is_file(), f"--blend needs {start}, which only a run from pretrained weights has.")
    first = read_weights(start)
    weights = {name: first[name].lerp(t, config.blend) if t.is_floating_point() else t for name, t in weights.items()}
    return weights, {name: t * config.blend if name.endswith(".up") else t for name, t in adapters.items()}


def _model(source: Path, weights: dict[str, Tensor], scratch: Path) -> Model:
    """The model that the config and tokenizer in `source` describe, with these weights."""
    for path in source.iterdir():
        if path.is_file() and path.name != MANIFEST and path.suffix != ".safetensors":
            shutil.copy(path, scratch)
    open_clip_folder.write_tensors(scratch / open_clip_folder.WEIGHTS_FILE, weights)
    model = load_model(ModelConfig(name=f"local-dir:{scratch}"))
    model.load_state_dict(weights)  # so that the comparison does not rest on a written file
    return model


def _recorded_loss(source: Checkpoint | Path) -> LossKind | None:
    """The loss that the run trained with, where that is on record."""
    if isinstance(source, Path):
        return json.loads((source / CONFIG_FILE).read_bytes()).get(open_clip_folder.LOSS_KEY)
    return source.manifest["identity"]["essential"]["--loss.kind"]


def _write(folder: Path, exported: _Exported, library: str) -> float:
    """Write the model for this library, and return the largest error in an embedding as the library computes it."""
    model = exported.model
    if library == "onnx":
        return onnx_folder.write(folder, model)
    expected = probe.embeddings(model, model.towers().eval())
    if library == "peft":
        found = peft_folder.write(folder, model, exported.adapters, exported.lora)
    elif library == "transformers":
        transformers_folder.write(folder, model, model.state_dict())
        found = transformers_folder.embeddings(folder, transformers_folder.probe_images(model))
    else:
        open_clip_folder.write(folder, model, model.state_dict())
        found = open_clip_folder.StockModel(folder).embeddings()
    if library != "open_clip":
        transformers_folder.require_same_tokens(folder, model)
    return float((found - expected).abs().max())


def _of_a_run(config: ExportConfig, scratch: Path) -> _Exported:
    source = _find(Path(str(config.run)), config.momentum)
    origin, step = (source, None) if isinstance(source, Path) else (source.folder, source.manifest["step"])
    settings = json.loads((origin / CONFIG_FILE).read_bytes()).get(open_clip_folder.LORA_KEY, {})
    weights, adapters = _weights(source, config, settings)
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        model = _model(origin, weights, Path(folder))
    model.loss = _recorded_loss(source)
    return _Exported(str(origin), model, step, adapters, settings)


def _of_another_library(config: ExportConfig) -> _Exported:
    require(not config.momentum and config.blend == 1, "--momentum and --blend need a run of dsclip.")
    return _Exported(str(config.run), load_trained_model(ModelConfig(name=config.run)))


def run(config: ExportConfig) -> dict[str, Any]:
    """Export, and return the folder, the step and the largest error in an embedding."""
    out, name = Path(str(config.out)), str(config.run)
    refuse_own_towers(name)
    require(not out.is_file() and not any(out.glob("*")), f"{out} is not empty. Choose another --out.")
    if config.format == "onnx":
        onnx_folder.require_libraries()
    with drafted(out.absolute()) as draft:
        is_foreign = name.startswith("hf-hub:") or is_for_transformers(name)
        exported = _of_another_library(config) if is_foreign else _of_a_run(config, draft.parent)
        model = exported.model
        fits_its_library = model.library == "open_clip" or not transformers_folder.obstacle(model)
        library = config.format or (model.library if fits_its_library else "open_clip")
        error = _write(draft, exported, library)
        tolerance = onnx_folder.TOLERANCE if library == "onnx" else TOLERANCE
        require(error <= tolerance, f"The export's embeddings are off by {error:.1e}, so it was not kept.")
    say(f"Wrote {exported.origin} to {out} for {library}. Loaded again, its embeddings differ by {error:.1e}.")
    return {"out": out, "step": exported.step, "embedding_error": error}
