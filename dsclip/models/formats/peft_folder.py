"""LoRA's adapters as a folder that PEFT loads on top of transformers' model."""

import json
import shutil
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from dsclip.data.pixel_range import PixelRange
from dsclip.errors import import_extra, require
from dsclip.models import lora
from dsclip.models.formats import model_card, transformers_folder
from dsclip.models.formats.open_clip_folder import write_tensors
from dsclip.models.formats.transformers_names import their_names
from dsclip.models.model import SCALARS, Model, Weights

BASE, CONFIG, RECORD = "base", "adapter_config.json", "dsclip_adapter.json"
FORMAT = 1


def write(folder: Path, model: Model, adapters: Weights, settings: dict[str, Any]) -> Tensor:
    """Write the adapters that are merged into `model`, and return the probe's embeddings as PEFT computes them.

    The model that they belong on is kept with them, unless it is published. `settings` are those in its config.
    """
    require(adapters, "Only a run with --lora.rank has an adapter. Use --format transformers.")
    base, weights = folder / BASE, model.state_dict()
    base.mkdir(parents=True)
    transformers_folder.write(base, model, lora.merged(weights | adapters, settings, times=-1))
    scalars = {name: weights[name].item() for name in SCALARS if name in weights}
    write_adapters(folder, adapters, settings, scalars, model.pixel_range)
    transformers_folder.write_preprocessing(folder, model)
    (folder / RECORD).write_text(json.dumps({"format": FORMAT, "scalars": scalars, "loss": model.loss}, indent=2))
    with_adapters = partial(import_extra("peft", "peft").PeftModel.from_pretrained, model_id=folder)
    embeddings = transformers_folder.embeddings(base, transformers_folder.probe_images(model), with_adapters)
    if settings["base"]:
        shutil.rmtree(base)
    return embeddings


def write_adapters(
    folder: Path,
    adapters: Weights,
    settings: dict[str, Any],
    scalars: dict[str, float],
    levels: PixelRange | None = None,
) -> None:
    """`scalars` were trained too, and PEFT has no place for them."""
    tensors, modules = {}, []
    for weight, (down, up) in lora.by_weight(adapters).items():
        targets = [name.removesuffix(".weight") for name in their_names(weight)]
        require(len(targets) == len(down), f"transformers has no layer for the adapter of {weight}.")
        for module, own_down, own_up in zip(targets, down, up, strict=True):
            tensors[f"base_model.model.{module}.lora_A.weight"] = own_down.clone()
            tensors[f"base_model.model.{module}.lora_B.weight"] = own_up.clone()
        modules += targets
    config = {
        "peft_type": "LORA",
        "base_model_name_or_path": settings["base"],
        "r": settings["rank"],
        "lora_alpha": settings["alpha"],
        "lora_dropout": settings["dropout"],
        "target_modules": modules,
    }
    (folder / CONFIG).write_text(json.dumps(config, indent=2))
    write_tensors(folder / "adapter_model.safetensors", tensors)
    base = repr(settings["base"]) if settings["base"] else f'f"{{folder}}/{BASE}"'
    restore = "".join(f"model.{name}.data.fill_({value:.6f})\n" for name, value in scalars.items())
    model_card.write(folder, "PEFT", levels, base=base, restore=restore)
