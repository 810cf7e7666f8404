"""Reads a weights file in the forms that trainers save, and explains why one does not fit a model."""

import re
import zipfile
from pathlib import Path
from typing import Any

import torch
from open_clip.convert import convert_state_dict
from open_clip.model import convert_to_custom_text_state_dict
from open_clip.naflex_convert import convert_naflex_state_dict
from safetensors.torch import load_file
from torch import Tensor

from dsclip.errors import as_user_error, require
from dsclip.migrate.repair import repair_before_reading
from dsclip.models.formats.transformers_names import to_open_clip
from dsclip.models.model import LOGIT_PARAMETERS, Weights

# What torch.compile, FSDP and activation checkpointing put into parameters' names.
_WRAPPER_NAMES = re.compile(r"\b(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
# Where open_clip's and Lightning's, DeepSpeed's and most other training checkpoints keep the model.
_MODEL_KEYS = ("state_dict", "module", "model", "model_state_dict")
_UNUSED_BUFFER = "text.transformer.embeddings.position_ids"  # saved by transformers before 4.31


def _require_weights_file(path: Path) -> None:
    """Raises UserError for an empty file, a Git LFS pointer or a TorchScript program."""
    with path.open("rb") as file:
        header = file.read(64)
    require(header, f"{path} is empty. Download or copy it again.")
    require(
        not header.startswith(b"version https://git-lfs"),
        f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull` in its repository.",
    )
    if zipfile.is_zipfile(path):
        with as_user_error(f"{path} is damaged"), zipfile.ZipFile(path) as archive:
            members = archive.namelist()
        require(
            not any(member.endswith("/constants.pkl") for member in members),
            f"{path} is a TorchScript program, which dsclip does not run. For OpenAI's own files, give the tag openai.",
        )


def read_weights(path: Path) -> Weights:
    """Returns the tensors of a safetensors or PyTorch file, without the prefixes that training wrappers add.

    No code in the file is run.
    """
    _require_weights_file(path)
    repair_before_reading(path.parent)  # an old run may have saved weights under the wrong names
    with as_user_error(f"{path} is cut off, damaged, or holds more than tensors"):
        if path.suffix.lower() == ".safetensors":
            content: Any = load_file(path)
        else:
            content = torch.load(path, map_location="cpu", weights_only=True)
    require(isinstance(content, dict), f"{path} holds no named tensors.")
    nested_state_dicts = [content[key] for key in _MODEL_KEYS if isinstance(content.get(key), dict)]
    state_dict = nested_state_dicts[0] if nested_state_dicts else content
    tensors = {str(name): value for name, value in state_dict.items() if isinstance(value, Tensor)}
    weights = {_WRAPPER_NAMES.sub("", name): tensor for name, tensor in tensors.items()}
    require(weights, f"{path} holds no named tensors.")
    # Every CLIP has `logit_scale` at its top level, so any prefix of that name was added by DDP or a training module.
    scale_names = [name for name in weights if name.rpartition(".")[2] == "logit_scale"]
    prefix = min(scale_names, key=len, default="").removesuffix("logit_scale")
    return {name.removeprefix(prefix): tensor for name, tensor in weights.items()}


def to_model_layout(clip: Any, weights: Weights) -> Weights:
    """Returns the weights under `clip`'s names and shapes.

    It converts those of transformers, and whatever open_clip converts from its older releases and other projects.
    """
    if any(name.startswith("vision_model.") for name in weights):
        weights = to_open_clip(weights, clip.state_dict())
    with as_user_error("The weights could not be converted to open_clip's layout"):
        weights = convert_naflex_state_dict(clip, convert_state_dict(clip, weights))
        if "positional_embedding" in weights and not hasattr(clip, "positional_embedding"):
            weights = convert_to_custom_text_state_dict(weights)
    model_weights = clip.state_dict()
    for name in LOGIT_PARAMETERS:
        if name in weights and name in model_weights and weights[name].numel() == 1:
            weights[name] = weights[name].reshape(model_weights[name].shape)
    if _UNUSED_BUFFER not in model_weights:
        weights.pop(_UNUSED_BUFFER, None)
    return weights


def require_matching_tensors(
    weights: Weights, model_weights: Weights, path: Path | str, model_name: str, flag: str
) -> None:
    """Raises UserError unless `weights` has exactly the names and shapes of `model_weights`.

    The message gives an example of each kind of difference, and says to name the right architecture with `flag`.
    """
    reshaped = [
        f"{name} is {list(weights[name].shape)}, not {list(tensor.shape)}"
        for name, tensor in model_weights.items()
        if name in weights and weights[name].shape != tensor.shape
    ]
    differences = {
        "of another shape": reshaped,
        "missing": [name for name in model_weights if name not in weights and not name.endswith("num_batches_tracked")],
        "unexpected": [name for name in weights if name not in model_weights],
    }
    summaries = [f"{len(examples)} {kind} ({examples[0]})" for kind, examples in differences.items() if examples]
    require(
        not summaries,
        f"The weights in {path} are of another architecture than {model_name}. Tensors: {'; '.join(summaries)}. "
        f"Give their own architecture as {flag}.",
    )
