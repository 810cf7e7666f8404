"""A folder that stock open_clip loads as `local-dir:`."""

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
from dsclip.errors import UserError, first_line, library_call
from dsclip.models import lora
from dsclip.models.formats import model_card, probe
from dsclip.models.model import Model
from dsclip.models.names import CONFIG_FILE
from dsclip.models.random_weights import WithoutRandomWeights
from dsclip.storage.run_folder import PROBE_FILE
from dsclip.utils.console import silenced
from dsclip.utils.files import drafted, with_usual_mode

FORMAT = 1
EXPORT_MARK = "dsclip_format"
LOSS_KEY = "dsclip_loss"
WEIGHTS_FILE = "open_clip_model.safetensors"
LORA_KEY, LORA_FILE = "dsclip_lora", "dsclip_lora.safetensors"
COMPUTED_KEY = "dsclip_computed"


def describe(folder: Path, model: Model) -> None:
    """Write all but the weights: the config with every override, and the tokenizer's files if it has any."""
    text = model.architecture["text_cfg"] | _write_tokenizer(folder, model.tokenizer)
    architecture = model.architecture | {"text_cfg": text}
    config = {EXPORT_MARK: FORMAT, "model_cfg": architecture, "preprocess_cfg": model.preprocess}
    if model.loss:
        config[LOSS_KEY] = model.loss
    if model.lora:
        config[LORA_KEY] = model.lora
    if model.computed:
        config[COMPUTED_KEY] = model.computed
    (folder / CONFIG_FILE).write_text(json.dumps(config, indent=2))


def _write_tokenizer(folder: Path, tokenizer: Any) -> dict[str, str]:
    """Returns the keys by which the text config must point to the files. Only tiktoken needs any."""
    if not hasattr(tokenizer, "save_pretrained"):
        return {}
    written = {key: folder / path for key, path in (tokenizer.save_pretrained(folder) or {}).items()}
    # They come in a folder of their own, and a checkpoint holds only files.
    names = {key: f"tiktoken_{path.name}" for key, path in written.items()}
    for key, path in written.items():
        path.rename(folder / names[key])
    for subfolder in {path.parent for path in written.values()}:
        subfolder.rmdir()
    return names


def merged_names(model: Model) -> list[str]:
    """The names of the tensors that the weights file holds."""
    weights = model.state_dict()
    adapters = lora.adapters_in(weights)
    return [name for name in weights if name not in adapters]


def write_tensors(path: Path, tensors: dict[str, Tensor]) -> None:
    """Add a safetensors file to a model's folder."""
    try:
        with with_usual_mode(path):
            save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, path, {"format": "pt"})
    except SafetensorError as error:
        raise UserError(f"The model could not be written to {path.parent.parent}: {first_line(error)}") from error


def write(
    folder: Path,
    model: Model,
    weights: dict[str, Tensor],
    probe_record: dict | None = None,
    add_format: Callable[[Path, Model, dict[str, Tensor]], None] | None = None,
) -> None:
    """Write the model with these weights, and any adapters among them merged.

    `probe_record` is kept with it, for whoever checks the folder later. `add_format` writes another library's files.
    """
    merged = lora.merged(weights, model.lora)
    with drafted(folder) as draft:
        draft.mkdir()
        describe(draft, model)
        write_tensors(draft / WEIGHTS_FILE, merged)
        if adapters := lora.adapters_in(weights):
            write_tensors(draft / LORA_FILE, adapters)
        model_card.write(draft, "open_clip", model.pixel_range)
        if add_format:
            add_format(draft, model, merged)
        if (folder / model_card.FILE).exists():  # the user may have written in it
            (draft / model_card.FILE).unlink()
        if probe_record:
            (draft / PROBE_FILE).write_text(json.dumps(probe_record))


class StockModel:
    """A folder as a user of open_clip loads it, in fp32 on the host, with none of dsclip's code."""

    def __init__(self, folder: Path) -> None:
        name = f"local-dir:{folder}"
        # Building a model may draw random numbers, and the caller's random state is not ours to move.
        with library_call(f"open_clip cannot load {folder}"), silenced(), torch.random.fork_rng(devices=[]):
            with WithoutRandomWeights():
                self._clip, self._transform = open_clip.create_model_from_pretrained(name)
            self._tokenizer = open_clip.get_tokenizer(name)
        self._clip.eval()
        self._folder = folder

    @torch.no_grad()
    def embeddings(self) -> Tensor:
        """The embeddings of the probe's images and then of its captions."""
        images, preprocess = probe.images(), json.loads((self._folder / CONFIG_FILE).read_bytes()).get("preprocess_cfg")
        if preprocess and "library" in preprocess:  # open_clip would resize them with its own rounding
            images = [Image.fromarray(Transform.of(preprocess).fit(image)) for image in images]
        with library_call(f"open_clip cannot run the model in {self._folder}"):
            pixels = torch.stack([self._transform(image) for image in images])
            image_embeddings = self._clip.encode_image(pixels, normalize=True)
            text_embeddings = self._clip.encode_text(probe.tokens(self._tokenizer), normalize=True)
        return torch.cat([image_embeddings, text_embeddings])

    def round_weights(self, dtype: torch.dtype) -> None:
        """Keep only as many bits of each weight as this type has."""
        for parameter in self._clip.parameters():
            parameter.data = parameter.data.to(dtype).float()
