"""The files that make sentence-transformers use a transformers folder as the model was trained."""

import json
from pathlib import Path

MODULES_FILE, SETTINGS_FILE = "modules.json", "sentence_bert_config.json"
_PACKAGE = "sentence_transformers.sentence_transformer.modules"
"""This package offers both modules from version 5.4 on, though the files that define them have moved since."""


def write(folder: Path, context_length: int, attends_to_padding: bool) -> None:
    """Writes the list of modules and the tokenizer's options into `folder`.

    By default sentence-transformers pads to a batch's longest caption and masks the padding. A model that
    `attends_to_padding`, as SigLIP does, needs the full length and no mask.
    """
    text_options: dict[str, object] = {"max_length": context_length, "truncation": True}
    if attends_to_padding:
        text_options |= {"padding": "max_length", "return_attention_mask": False}
    settings = {
        "transformer_task": "feature-extraction",
        "modality_config": {
            side: {"method": f"get_{side}_features", "method_output_name": "pooler_output"}
            for side in ("text", "image")
        },
        "module_output_name": "sentence_embedding",
        "processing_kwargs": {"text": text_options},
    }
    modules = [
        {"idx": 0, "name": "0", "path": "", "type": f"{_PACKAGE}.Transformer"},
        {"idx": 1, "name": "1", "path": "1_Normalize", "type": f"{_PACKAGE}.Normalize"},
    ]
    (folder / SETTINGS_FILE).write_text(json.dumps(settings, indent=2))
    (folder / MODULES_FILE).write_text(json.dumps(modules, indent=2))
