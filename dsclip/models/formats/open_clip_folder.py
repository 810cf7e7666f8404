"""A folder that stock open_clip loads as `local-dir:`."""

import json
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from dsclip.errors import UserError, first_line
from dsclip.models.load import CONFIG_FILE, EXPORT_MARK
from dsclip.models.model import Model
from dsclip.utils.files import drafted

FORMAT = 1
WEIGHTS_FILE = "open_clip_model.safetensors"


def describe(folder: Path, model: Model) -> None:
    """Write all but the weights: the config with every override, and a Hugging Face tokenizer's files."""
    config = {EXPORT_MARK: FORMAT, "model_cfg": model.architecture, "preprocess_cfg": model.preprocess}
    (folder / CONFIG_FILE).write_text(json.dumps(config, indent=2))
    if hasattr(model.tokenizer, "save_pretrained"):
        model.tokenizer.save_pretrained(folder)


def write_weights(folder: Path, weights: dict[str, Tensor]) -> None:
    try:
        save_file({name: tensor.contiguous() for name, tensor in weights.items()}, folder / WEIGHTS_FILE)
    except SafetensorError as error:
        raise UserError(f"The model could not be written to {folder.parent}: {first_line(error)}") from error
    # safetensors makes its file private, whatever the user's umask.
    (folder / WEIGHTS_FILE).chmod((folder / CONFIG_FILE).stat().st_mode)


def write(folder: Path, model: Model, weights: dict[str, Tensor]) -> None:
    with drafted(folder) as draft:
        draft.mkdir()
        describe(draft, model)
        write_weights(draft, weights)
