import shutil
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import open_clip
import torch
from PIL import Image
from safetensors.torch import load_file
from torch import Tensor

from dsclip.commands.options import ExportConfig
from dsclip.config import ModelConfig
from dsclip.data.images import Transform
from dsclip.data.sources.synthetic import Synthetic
from dsclip.errors import UserError, require
from dsclip.models.formats import open_clip_folder, transformers_folder
from dsclip.models.load import load_model
from dsclip.storage import run_folder
from dsclip.storage.checkpoint import MANIFEST, Checkpoint, Damaged
from dsclip.storage.checkpoints import CheckpointFolder
from dsclip.training.repair import repaired_weights
from dsclip.utils.comm import Comm
from dsclip.utils.console import say
from dsclip.utils.files import drafted

TOLERANCE = 1e-5


def _is_model(folder: Path) -> bool:
    return (folder / open_clip_folder.WEIGHTS_FILE).is_file()


def _find(run: Path) -> Checkpoint | Path:
    """A checkpoint, or a model's folder."""
    if _is_model(run):
        return run
    if not (run / MANIFEST).is_file():
        newest = CheckpointFolder(run.parent if run.name == "checkpoints" else run, Comm()).newest(set_aside=False)
        require(
            newest or _is_model(run / run_folder.LAST),
            f"{run} holds no checkpoint. Name a run's folder, its best/, or one in its checkpoints/.",
        )
        return newest or run / run_folder.LAST
    try:
        checkpoint = Checkpoint(run)
        checkpoint.verify()
    except Damaged as error:
        raise UserError(f"The checkpoint {run} cannot be used: {error}.") from None
    return checkpoint


def _weights(source: Checkpoint | Path, config: ExportConfig) -> dict[str, Tensor]:
    if isinstance(source, Path):
        require(not config.momentum, f"Only a checkpoint has EMA encoders, and {source} is a model.")
        weights = repaired_weights(source) or load_file(source / open_clip_folder.WEIGHTS_FILE)
        checkpoints = source.absolute().parent / "checkpoints"
    else:
        require(not config.momentum or source.has("momentum"), "This run has no EMA encoders: it had no queue.")
        weights, checkpoints = source.tensors("momentum" if config.momentum else "weights"), source.folder.parent
    if config.blend == 1:
        return weights
    start = checkpoints / "start" / open_clip_folder.WEIGHTS_FILE
    require(start.is_file(), f"--blend needs {start}, which only a run from pretrained weights has.")
    first = load_file(start)
    return {name: first[name].lerp(t, config.blend) if t.is_floating_point() else t for name, t in weights.items()}


def _copy_description(source: Path, folder: Path) -> None:
    folder.mkdir()
    for path in source.iterdir():
        if path.is_file() and path.name != MANIFEST and path.suffix != ".safetensors":
            shutil.copy(path, folder)


@torch.no_grad()
def _stock_embeddings(folder: Path, pixels: Tensor, captions: list[str]) -> tuple[Tensor, Tensor]:
    clip, transform = open_clip.create_model_from_pretrained(f"local-dir:{folder}")
    images = torch.stack([transform(Image.fromarray(image.numpy())) for image in pixels])
    tokens = open_clip.get_tokenizer(f"local-dir:{folder}")(captions)
    return clip.eval().encode_image(images, normalize=True), clip.encode_text(tokens, normalize=True)


def run(config: ExportConfig) -> dict[str, Any]:
    out, source = Path(str(config.out)), _find(Path(str(config.run)))
    require(not out.is_file() and not any(out.glob("*")), f"{out} is not empty. Choose another --out.")
    weights = _weights(source, config)
    origin, step = (source, None) if isinstance(source, Path) else (source.folder, source.manifest["step"])
    with drafted(out.absolute()) as draft, tempfile.TemporaryDirectory(dir=draft.parent) as scratch:
        folder = draft if config.format == "open_clip" else Path(scratch, "open_clip")
        _copy_description(origin, folder)
        open_clip_folder.write_weights(folder, weights)
        model = load_model(ModelConfig(name=f"local-dir:{folder}"))
        model.load_state_dict(weights)  # so that the comparison does not rest on the written file
        if config.format == "transformers":
            transformers_folder.write(draft, model)

        samples = [Synthetic(validation=True).read(index) for index in range(4)]
        pixels = torch.from_numpy(np.stack([Transform.of(model.preprocess)(sample.image) for sample in samples]))
        captions = [sample.captions[0] for sample in samples[1:]] + ["Two dogs, running!"]
        towers = model.towers().eval()
        with torch.no_grad():
            expected = towers("image", pixels), towers("text", model.tokenizer(captions))
        found = (_stock_embeddings if config.format == "open_clip" else transformers_folder.embed)(
            draft, pixels, captions
        )
        error = float((torch.cat(found) - torch.cat(expected)).abs().max())
        require(error <= TOLERANCE, f"The export's embeddings are off by {error:.1e}, so it was not kept.")
    say(f"Wrote {origin} to {out} for {config.format}. Loaded again, its embeddings differ by {error:.1e}.")
    return {"out": out, "step": step, "embedding_error": error}
