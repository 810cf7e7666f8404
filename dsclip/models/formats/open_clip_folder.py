"""Writes a folder that unmodified open_clip loads as `local-dir:`, and loads one in that way to check it.

The probe is a few fixed images and captions, whose embeddings show whether a saved model computes the same.
"""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import open_clip
import torch
from PIL import Image
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from dsclip.data.transform import Transform
from dsclip.errors import UserError, as_user_error, first_line
from dsclip.models import lora
from dsclip.models.formats import model_card, probe, text_encoder_config
from dsclip.models.model import Model
from dsclip.models.names import CONFIG_FILE
from dsclip.models.random_weights import CheapInitialisation
from dsclip.storage.run_folder import PROBE_FILE
from dsclip.utils.console import stdout_silenced
from dsclip.utils.files import atomic_write, umask_permissions

FORMAT = 1
FORMAT_KEY = "dsclip_format"
LOSS_KEY = "dsclip_loss"
WEIGHTS_FILE = "open_clip_model.safetensors"
LORA_KEY, LORA_FILE = "dsclip_lora", "dsclip_lora.safetensors"
DERIVED_TENSORS_KEY = "dsclip_computed"
"""The config's key for the checksums of the tensors that were resized or merged when the model was first loaded."""


def write_description(folder: Path, model: Model) -> None:
    """Writes all but the weights: the config as the flags changed it, and the tokenizer's files if it has any."""
    text_config = model.architecture["text_cfg"] | _write_tokenizer(folder, model.tokenizer)
    architecture = model.architecture | {"text_cfg": text_config}
    config = {FORMAT_KEY: FORMAT, "model_cfg": architecture, "preprocess_cfg": model.preprocess}
    if model.loss:
        config[LOSS_KEY] = model.loss
    if model.lora_settings:
        config[LORA_KEY] = model.lora_settings
    if model.derived_checksums:
        config[DERIVED_TENSORS_KEY] = model.derived_checksums
    (folder / CONFIG_FILE).write_text(json.dumps(config, indent=2))
    text_encoder_config.write_copy(folder, architecture, model.clip)


def _write_tokenizer(folder: Path, tokenizer: Any) -> dict[str, str]:
    """Writes the tokenizer's files, and returns the entries for `text_cfg` that point to them.

    Only a tiktoken tokenizer needs such entries.
    """
    if not hasattr(tokenizer, "save_pretrained"):
        return {}
    relative_paths = tokenizer.save_pretrained(folder) or {}
    paths = {key: folder / path for key, path in relative_paths.items()}
    # tiktoken's files are written into a subfolder. They are moved up, since a checkpoint holds only files.
    file_names = {key: f"tiktoken_{path.name}" for key, path in paths.items()}
    for key, path in paths.items():
        path.rename(folder / file_names[key])
    for subfolder in {path.parent for path in paths.values()}:
        subfolder.rmdir()
    return file_names


def names_without_adapters(model: Model) -> list[str]:
    """Returns the names of the tensors that the weights file holds, which has any LoRA adapters merged in."""
    weights = model.state_dict()
    adapters = lora.adapters_in(weights)
    return [name for name in weights if name not in adapters]


def write_tensors(path: Path, tensors: dict[str, Tensor]) -> None:
    """Writes a safetensors file into a model's folder. Raises UserError if that fails."""
    try:
        with umask_permissions(path):
            save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, path, {"format": "pt"})
    except SafetensorError as error:
        destination = path.parent.parent  # the file's own folder may be a temporary one
        raise UserError(f"The model could not be written to {destination}: {first_line(error)}") from error


def write(
    folder: Path,
    model: Model,
    weights: dict[str, Tensor],
    probe_record: dict | None = None,
    write_other_format: Callable[[Path, Model, dict[str, Tensor]], None] | None = None,
) -> None:
    """Writes the model with these weights, into which any adapters among them are merged.

    `probe_record` is saved too, so that the folder can be checked later.
    `write_other_format(folder, model, merged weights)` adds another library's files.
    """
    merged_weights = lora.merge_adapters(weights, model.lora_settings)
    with atomic_write(folder) as temporary_folder:
        temporary_folder.mkdir()
        write_description(temporary_folder, model)
        write_tensors(temporary_folder / WEIGHTS_FILE, merged_weights)
        if adapters := lora.adapters_in(weights):
            write_tensors(temporary_folder / LORA_FILE, adapters)
        model_card.write(temporary_folder, "open_clip", model.pixel_range)
        if write_other_format:
            write_other_format(temporary_folder, model, merged_weights)
        if (folder / model_card.FILE).exists():  # the user may have written in it
            (temporary_folder / model_card.FILE).unlink()
        if probe_record:
            (temporary_folder / PROBE_FILE).write_text(json.dumps(probe_record))


class StockModel:
    """A saved model, loaded as a user of open_clip would load it: in fp32 on the host, with none of dsclip's code."""

    def __init__(self, folder: Path) -> None:
        name = f"local-dir:{folder}"
        # Even a cheap initialisation draws some random numbers, which must not change the caller's random state.
        with as_user_error(f"open_clip cannot load {folder}"), stdout_silenced(), torch.random.fork_rng(devices=[]):
            with CheapInitialisation():  # the folder's weights replace the initial ones
                self._clip, self._transform = open_clip.create_model_from_pretrained(name)
            self._tokenizer = open_clip.get_tokenizer(name)
        self._clip.eval()
        self._folder = folder

    @torch.no_grad()
    def embeddings(self) -> Tensor:
        """Returns the embeddings of the probe's images and then of its captions."""
        images = probe.images()
        preprocess = json.loads((self._folder / CONFIG_FILE).read_bytes()).get("preprocess_cfg")
        if preprocess and "library" in preprocess:
            # The model came from another library, whose resizing rounds differently from open_clip's.
            images = [Image.fromarray(Transform.of(preprocess).fit(image)) for image in images]
        with as_user_error(f"open_clip cannot run the model in {self._folder}"):
            pixels = torch.stack([self._transform(image) for image in images])
            image_embeddings = self._clip.encode_image(pixels, normalize=True)
            text_embeddings = self._clip.encode_text(probe.tokens(self._tokenizer), normalize=True)
        return torch.cat([image_embeddings, text_embeddings])

    def round_weights(self, dtype: torch.dtype) -> None:
        """Rounds each weight to the precision of `dtype`, and keeps it in fp32."""
        for parameter in self._clip.parameters():
            parameter.data = parameter.data.to(dtype).float()
