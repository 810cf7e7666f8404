"""Reads a weights file as trainers really save it, and says why one does not fit."""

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

from dsclip.errors import library_call, require
from dsclip.migrate.repair import upgrade_saved
from dsclip.models.formats.transformers_names import to_open_clip
from dsclip.models.model import SCALARS, Weights

# What torch.compile, FSDP and activation checkpointing put into parameters' names.
_WRAPPERS = re.compile(r"\b(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
# Where open_clip's and Lightning's, DeepSpeed's and most other training checkpoints keep the model.
_MODEL_KEYS = ("state_dict", "module", "model", "model_state_dict")
_UNUSED_BUFFER = "text.transformer.embeddings.position_ids"  # saved by transformers before 4.31


def _refuse_what_is_not_weights(path: Path) -> None:
    with path.open("rb") as file:
        start = file.read(64)
    require(start, f"{path} is empty. Download or copy it again.")
    require(
        not start.startswith(b"version https://git-lfs"),
        f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull` in its repository.",
    )
    if zipfile.is_zipfile(path):
        with library_call(f"{path} is damaged"), zipfile.ZipFile(path) as archive:
            members = archive.namelist()
        require(
            not any(member.endswith("/constants.pkl") for member in members),
            f"{path} is a TorchScript program, which dsclip does not run. For OpenAI's own files, give the tag openai.",
        )


def read_weights(path: Path) -> Weights:
    """The tensors in a safetensors or PyTorch file, under the model's own names. No code in the file is run."""
    _refuse_what_is_not_weights(path)
    upgrade_saved(path.parent)
    with library_call(f"{path} is cut off, damaged, or holds more than tensors"):
        if path.suffix.lower() == ".safetensors":
            saved: Any = load_file(path)
        else:
            saved = torch.load(path, map_location="cpu", weights_only=True)
    require(isinstance(saved, dict), f"{path} holds no named tensors.")
    saved = next((saved[key] for key in _MODEL_KEYS if isinstance(saved.get(key), dict)), saved)
    weights = {_WRAPPERS.sub("", str(name)): value for name, value in saved.items() if isinstance(value, Tensor)}
    require(weights, f"{path} holds no named tensors.")
    # Every CLIP has a logit scale at its top, so what stands before that name was added by DDP or a training module.
    scales = [name for name in weights if name.rpartition(".")[2] == "logit_scale"]
    prefix = min(scales, key=len, default="").removesuffix("logit_scale")
    return {name.removeprefix(prefix): tensor for name, tensor in weights.items()}


def in_layout_of(clip: Any, weights: Weights) -> Weights:
    """Weights from older open_clip releases and other projects, converted as open_clip converts them."""
    if any(name.startswith("vision_model.") for name in weights):
        weights = to_open_clip(weights, clip.state_dict())
    with library_call("The weights could not be converted to open_clip's layout"):
        weights = convert_naflex_state_dict(clip, convert_state_dict(clip, weights))
        if "positional_embedding" in weights and not hasattr(clip, "positional_embedding"):
            weights = convert_to_custom_text_state_dict(weights)
    own = clip.state_dict()
    for name in SCALARS:
        if name in weights and name in own and weights[name].numel() == 1:
            weights[name] = weights[name].reshape(own[name].shape)
    if _UNUSED_BUFFER not in own:
        weights.pop(_UNUSED_BUFFER, None)
    return weights


def require_fit(weights: Weights, own: Weights, path: Path | str, model_name: str, flag: str) -> None:
    """Refuse weights that are not exactly the tensors of `own`, with an example of each kind of difference."""
    reshaped = [
        f"{name} is {list(weights[name].shape)}, not {list(tensor.shape)}"
        for name, tensor in own.items()
        if name in weights and weights[name].shape != tensor.shape
    ]
    differences = {
        "of another shape": reshaped,
        "missing": [name for name in own if name not in weights and not name.endswith("num_batches_tracked")],
        "unexpected": [name for name in weights if name not in own],
    }
    found = [f"{len(names)} {kind} ({names[0]})" for kind, names in differences.items() if names]
    require(
        not found,
        f"The weights in {path} are of another architecture than {model_name}. Tensors: {'; '.join(found)}. "
        f"Give their own architecture as {flag}.",
    )
