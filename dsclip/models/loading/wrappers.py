"""Finds the transformers model inside what sentence-transformers or PEFT saved, in a folder or a Hub repository.

An `address` is a local folder or the name of a repository. `name` is the model's name as the user gave it.
"""

import json
import os
import warnings
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import hf_hub_download, snapshot_download
from huggingface_hub.errors import EntryNotFoundError

from dsclip.errors import as_user_error, import_extra, require
from dsclip.models.checksums import checksum
from dsclip.models.formats import peft_folder
from dsclip.models.formats.sentence_transformers_files import MODULES_FILE, SETTINGS_FILE
from dsclip.models.model import Weights

_SMALL_FILE_PATTERNS = ["*.json", "*.txt", "*.model"]
"""Patterns for a model's config, processor and tokenizer files, which is all but its weights."""


def _find_file(address: str, file_name: str) -> Path | None:
    """Returns the local path of a file in a folder or a repository, or None if there is no such file."""
    if os.path.isdir(address):
        return Path(address, file_name) if Path(address, file_name).is_file() else None
    with as_user_error(f"{address} could not be fetched from the Hugging Face Hub"):
        try:
            return Path(hf_hub_download(address, file_name))
        except EntryNotFoundError:
            return None


def _read_json(address: str, file_name: str) -> Any:
    """Returns the content of a JSON file in a folder or a repository, or {} if there is no such file."""
    path = _find_file(address, file_name)
    with as_user_error(f"{file_name} in {address} could not be read"):
        return json.loads(path.read_bytes()) if path else {}


@dataclass
class ModelLocation:
    """Where a model and any PEFT adapter on it are, with what their wrappers say about them."""

    model: str
    """The address of the transformers model."""
    adapter: str | None = None
    """The address of the PEFT adapter."""
    dsclip_record: dict[str, Any] = field(default_factory=dict)
    """The loss and the logit scale and bias, which dsclip saves beside an adapter that it exports."""
    text_options: dict[str, Any] | None = None
    """The options that sentence-transformers passes to the tokenizer. None unless that library saved the model."""
    unmerged_checksums: dict[str, list[int]] = field(default_factory=dict)
    """For each adapted weight: the checksums of its layer's tensors before merging, and the adapter's scale.

    `merge_peft_adapter` fills it.
    """
    repository_and_revision: tuple[str, str] | None = None
    """Where the weights are, if the adapter names a revision. `model` is then a folder with the other files."""

    def folder_with(self, *names: str) -> str:
        """Returns the adapter's folder if it has one of these files, and otherwise the model's address."""
        adapter = self.adapter
        if not adapter or not any(_find_file(adapter, name) for name in names):
            return self.model
        return adapter if os.path.isdir(adapter) else _download(adapter, _SMALL_FILE_PATTERNS)


def unwrap(name: str, address: str) -> ModelLocation:
    """Returns where the transformers model and any adapter are. Only JSON is read, and no wrapper's code is run."""
    text_options = None
    if modules := _read_json(address, MODULES_FILE):
        address = _transformer_address(name, address, modules)
        with as_user_error(f"{SETTINGS_FILE} in {name} could not be read"):
            text_options = _tokenizer_options(address)
    adapter_config = _read_json(address, peft_folder.CONFIG_FILE)
    if not adapter_config:
        return ModelLocation(model=address, text_options=text_options)

    record = _read_json(address, peft_folder.RECORD_FILE)
    require(record.get("format", 1) <= peft_folder.FORMAT, f"{name} is from a newer dsclip. Upgrade dsclip.")
    base = _base_model_address(name, address, adapter_config.get("base_model_name_or_path"))
    location = ModelLocation(model=base, adapter=address, dsclip_record=record, text_options=text_options)
    if (revision := adapter_config.get("revision")) and not os.path.isdir(base):
        location.model = _download(base, _SMALL_FILE_PATTERNS, revision)
        location.repository_and_revision = (base, revision)
    return location


def _tokenizer_options(address: str) -> dict[str, Any]:
    """Returns the keyword arguments with which sentence-transformers calls the tokenizer."""
    settings = _read_json(address, SETTINGS_FILE)
    length = settings.get("max_seq_length") or _read_json(address, "tokenizer_config.json").get("model_max_length")
    options = settings.get("processing_kwargs", {})
    length_option = {"max_length": length} if length else {}
    return length_option | options.get("common", {}) | options.get("text", {})


def _transformer_address(name: str, address: str, modules: Any) -> str:
    """Returns the address of a sentence-transformers model's first module. `modules` is its modules.json.

    Raises UserError if the other modules or the settings would change the embeddings.
    """
    with as_user_error(f"{MODULES_FILE} in {name} could not be read"):
        module_types, subfolder = [module["type"].rpartition(".")[2] for module in modules], modules[0]["path"]
    require(
        "Pooling" not in module_types,
        f"{name} encodes only text. It can be one tower: see --model.text_tower and --model.image_tower.",
    )
    require(
        module_types[0] in ("Transformer", "CLIPModel") and set(module_types[1:]) <= {"Normalize"},
        f"{name} has the modules {', '.join(module_types)}. dsclip takes a CLIP or a SigLIP, and at most a Normalize.",
    )
    settings = _read_json(address, "config_sentence_transformers.json")
    has_prompt = (settings.get("prompts") or {}).get(settings.get("default_prompt_name"))
    require(
        not has_prompt and not settings.get("truncate_dim"),
        f"{name} has a default prompt or a truncate_dim, so dsclip would not give its embeddings. Save it without.",
    )
    return _subfolder(address, subfolder) if subfolder else address


def _download(repository: str, patterns: list[str], revision: str | None = None) -> str:
    """Downloads the repository's files that match one of the patterns, and returns their folder."""
    name_in_errors = f"The revision {revision} of {repository}" if revision else repository
    with as_user_error(f"{name_in_errors} could not be fetched from the Hugging Face Hub"):
        return snapshot_download(repository, revision=revision, allow_patterns=patterns)


def _subfolder(address: str, subfolder: str) -> str:
    """Returns the local path of a subfolder, which is downloaded first if `address` is a repository."""
    return os.path.join(address if os.path.isdir(address) else _download(address, [f"{subfolder}/*"]), subfolder)


def _base_model_address(name: str, address: str, recorded_base: str | None) -> str:
    """Returns the address of the model that the adapter at `address` belongs on.

    That is the copy which dsclip saved with the adapter or else `recorded_base`, the name in the adapter's config.
    """
    if _find_file(address, f"{peft_folder.BASE_FOLDER}/config.json"):
        return _subfolder(address, peft_folder.BASE_FOLDER)
    require(recorded_base, f"The adapter {name} does not name its model. Set base_model_name_or_path in its config.")
    # PEFT records a relative path as it was typed, most often from one of the adapter's parent folders.
    parents = Path(address).absolute().parents if os.path.isdir(address) else []
    candidates = (os.path.realpath(start / str(recorded_base)) for start in [*parents, Path()])
    folders = [folder for folder in dict.fromkeys(candidates) if os.path.isdir(folder)]
    require(
        len(folders) < 2,
        f"The adapter {name} belongs on {recorded_base!r}, which could be {' or '.join(folders)}. "
        f"Give the whole path as base_model_name_or_path in its {peft_folder.CONFIG_FILE}.",
    )
    return folders[0] if folders else str(recorded_base)


def merge_peft_adapter(name: str, base_model: Any, location: ModelLocation) -> Weights:
    """Returns the state dict of `base_model` with the adapter merged in, and fills `location.unmerged_checksums`."""
    peft = import_extra("peft", "peft")
    with as_user_error(f"PEFT could not put the adapter {name} on {location.model}"), warnings.catch_warnings():
        # PEFT only warns of keys that do not fit, and loads the rest. They are an error below.
        warnings.filterwarnings("ignore", ".*adapter keys")
        peft_model = peft.PeftModel(base_model, peft.PeftConfig.from_pretrained(location.adapter))
        loading_info = peft_model.load_adapter(location.adapter, "default", torch_device="cpu")
        mismatched_keys = [*loading_info.unexpected_keys, *loading_info.missing_keys]
        require(
            not mismatched_keys,
            f"The adapter {name} does not fit {location.model}, as {''.join(mismatched_keys[:1])} shows.",
        )
        for layer_name, layer in peft_model.get_base_model().named_modules():
            if isinstance(layer, peft.tuners.tuners_utils.BaseTunerLayer):
                tensors = layer.state_dict()
                checksums = [checksum(tensors[key]) for key in sorted(tensors)]
                scale = getattr(layer, "scaling", {}).get("default", 1)  # "default" is the adapter's name
                scale_in_millionths = round(1e6 * scale)
                location.unmerged_checksums[f"{layer_name}.weight"] = [*checksums, scale_in_millionths]
        weights = peft_model.merge_and_unload().state_dict()
    logit_parameters = location.dsclip_record.get("scalars", {})
    return weights | {key: torch.tensor(value) for key, value in logit_parameters.items()}
