"""LoRA's adapters as a folder that PEFT loads on top of transformers' model."""

import json
from pathlib import Path
from typing import Any

from dsclip.errors import require
from dsclip.models import lora
from dsclip.models.formats import model_card
from dsclip.models.formats.open_clip_folder import write_tensors
from dsclip.models.formats.transformers_names import Weights, their_names

BASE = "base"


def write(folder: Path, adapters: Weights, settings: dict[str, Any], scalars: dict[str, float]) -> None:
    """`settings` are those in the model's config. `scalars` were trained too, and PEFT has no place for them."""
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
    (folder / "adapter_config.json").write_text(json.dumps(config, indent=2))
    write_tensors(folder / "adapter_model.safetensors", tensors)
    base = repr(settings["base"]) if settings["base"] else f'f"{{folder}}/{BASE}"'
    restore = "".join(f"model.{name}.data.fill_({value:.6f})\n" for name, value in scalars.items())
    model_card.write(folder, "PEFT", base=base, restore=restore)
