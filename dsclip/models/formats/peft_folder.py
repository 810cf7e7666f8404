"""Writes LoRA's adapters as a folder that PEFT loads on top of transformers' model.

The probe is a few fixed images and captions, whose embeddings show whether a saved model computes the same.
"""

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
from dsclip.models.formats.transformers_names import names_in_transformers
from dsclip.models.model import LOGIT_PARAMETERS, Model, Weights

BASE_FOLDER, CONFIG_FILE = "base", "adapter_config.json"
RECORD_FILE = "dsclip_adapter.json"
"""The file for what PEFT has no place for: the loss, and the trained logit scale and bias."""
FORMAT = 1


def write(folder: Path, model: Model, adapters: Weights, lora_settings: dict[str, Any]) -> Tensor:
    """Writes the adapters, and returns the probe's embeddings as PEFT computes them from the folder.

    `model` has the adapters merged in already, and `lora_settings` are those of the run that trained them.
    The base model is saved in a subfolder, unless the settings' "base" names a published one.
    """
    require(adapters, "Only a run with --lora.rank has an adapter. Use --format transformers.")
    base_folder, weights = folder / BASE_FOLDER, model.state_dict()
    base_folder.mkdir(parents=True)
    base_weights = lora.merge_adapters(weights | adapters, lora_settings, sign=-1)  # takes the adapters out again
    transformers_folder.write(base_folder, model, base_weights)
    logit_parameters = {name: weights[name].item() for name in LOGIT_PARAMETERS if name in weights}
    write_adapters(folder, adapters, lora_settings, logit_parameters, model.pixel_range)
    transformers_folder.write_preprocessing(folder, model)
    record = {"format": FORMAT, "scalars": logit_parameters, "loss": model.loss}
    (folder / RECORD_FILE).write_text(json.dumps(record, indent=2))
    add_adapters = partial(import_extra("peft", "peft").PeftModel.from_pretrained, model_id=folder)
    embeddings = transformers_folder.embeddings(base_folder, transformers_folder.probe_images(model), add_adapters)
    if lora_settings["base"]:
        shutil.rmtree(base_folder)  # it was written only for computing the embeddings
    return embeddings


def write_adapters(
    folder: Path,
    adapters: Weights,
    lora_settings: dict[str, Any],
    logit_parameters: dict[str, float],
    pixel_range: PixelRange | None = None,
) -> None:
    """Writes PEFT's config, the adapters' weights and the README.

    PEFT has no place for the trained `logit_parameters`, so the README shows how to restore them.
    """
    tensors, all_module_names = {}, []
    for weight_name, (down, up) in lora.factors_by_weight(adapters).items():
        module_names = [name.removesuffix(".weight") for name in names_in_transformers(weight_name)]
        require(len(module_names) == len(down), f"transformers has no layer for the adapter of {weight_name}.")
        for module_name, module_down, module_up in zip(module_names, down, up, strict=True):
            tensors[f"base_model.model.{module_name}.lora_A.weight"] = module_down.clone()
            tensors[f"base_model.model.{module_name}.lora_B.weight"] = module_up.clone()
        all_module_names += module_names
    config = {
        "peft_type": "LORA",
        "base_model_name_or_path": lora_settings["base"],
        "r": lora_settings["rank"],
        "lora_alpha": lora_settings["alpha"],
        "lora_dropout": lora_settings["dropout"],
        "target_modules": all_module_names,
    }
    (folder / CONFIG_FILE).write_text(json.dumps(config, indent=2))
    write_tensors(folder / "adapter_model.safetensors", tensors)
    # These two are Python code for the README's example.
    base_expression = repr(lora_settings["base"]) if lora_settings["base"] else f'f"{{folder}}/{BASE_FOLDER}"'
    restoring_code = "".join(f"model.{name}.data.fill_({value:.6f})\n" for name, value in logit_parameters.items())
    model_card.write(folder, "PEFT", pixel_range, base=base_expression, restore=restoring_code)
