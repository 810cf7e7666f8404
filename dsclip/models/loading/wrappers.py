"""What sentence-transformers and PEFT save around one of transformers' models, in a folder or a Hub repository."""

import json
import os
import warnings
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import hf_hub_download, snapshot_download
from huggingface_hub.errors import EntryNotFoundError

from dsclip.errors import import_extra, library_call, require
from dsclip.models.checksums import checksum
from dsclip.models.formats import peft_folder
from dsclip.models.formats.sentence_transformers_files import MODULES, SETTINGS
from dsclip.models.model import Weights

_SMALL_FILES = ["*.json", "*.txt", "*.model"]
"""A model's config, processor and tokenizer."""


def find_file(address: str, name: str) -> Path | None:
    """A file in a folder or a repository, if it has one of that name."""
    if os.path.isdir(address):
        return Path(address, name) if Path(address, name).is_file() else None
    with library_call(f"{address} could not be fetched from the Hugging Face Hub"):
        try:
            return Path(hf_hub_download(address, name))
        except EntryNotFoundError:
            return None


def _read_json(address: str, name: str) -> Any:
    path = find_file(address, name)
    with library_call(f"{name} in {address} could not be read"):
        return json.loads(path.read_bytes()) if path else {}


@dataclass
class Parts:
    """Where the parts of a model lie."""

    model: str
    adapter: str | None = None
    record: dict[str, Any] = field(default_factory=dict)
    """What dsclip keeps beside an adapter of its own."""
    text_options: dict[str, Any] | None = None
    """In a folder of sentence-transformers: what that gives the tokenizer."""
    merged_from: dict[str, list[int]] = field(default_factory=dict)
    """Filled by `merged_weights`: for each adapted weight, the checksums of its layer's tensors before merging."""
    revision: tuple[str, str] | None = None
    """The repository and the revision that an adapter belongs on. `model` then has all its files but the weights."""

    def with_file(self, *names: str) -> str:
        """The adapter's folder if it has one of these files, else the model's address."""
        adapter = self.adapter
        if not adapter or not any(find_file(adapter, name) for name in names):
            return self.model
        return adapter if os.path.isdir(adapter) else _downloaded(adapter, _SMALL_FILES)


def unwrap(name: str, address: str) -> Parts:
    """Neither wrapper's own code is run."""
    text_options = None
    if modules := _read_json(address, MODULES):
        address = _first_module(name, address, modules)
        with library_call(f"{SETTINGS} in {name} could not be read"):
            text_options = _text_options(address)
    if adapter := _read_json(address, peft_folder.CONFIG):
        record = _read_json(address, peft_folder.RECORD)
        require(record.get("format", 1) <= peft_folder.FORMAT, f"{name} is from a newer dsclip. Upgrade dsclip.")
        base = _base_of(name, address, adapter.get("base_model_name_or_path"))
        if not adapter.get("revision") or os.path.isdir(base):
            return Parts(base, address, record, text_options)
        small_files = _downloaded(base, _SMALL_FILES, adapter["revision"])
        return Parts(small_files, address, record, text_options, revision=(base, adapter["revision"]))
    return Parts(address, text_options=text_options)


def _text_options(address: str) -> dict[str, Any]:
    settings = _read_json(address, SETTINGS)
    length = settings.get("max_seq_length") or _read_json(address, "tokenizer_config.json").get("model_max_length")
    options = settings.get("processing_kwargs", {})
    return ({"max_length": length} if length else {}) | options.get("common", {}) | options.get("text", {})


def _first_module(name: str, address: str, modules: Any) -> str:
    with library_call(f"{MODULES} in {name} could not be read"):
        kinds, inside = [module["type"].rpartition(".")[2] for module in modules], modules[0]["path"]
    require(
        "Pooling" not in kinds,
        f"{name} encodes only text. It can be one tower: see --model.text_tower and --model.image_tower.",
    )
    require(
        kinds[0] in ("Transformer", "CLIPModel") and set(kinds[1:]) <= {"Normalize"},
        f"{name} has the modules {', '.join(kinds)}. dsclip takes a CLIP or a SigLIP, and at most a Normalize.",
    )
    settings = _read_json(address, "config_sentence_transformers.json")
    has_prompt = (settings.get("prompts") or {}).get(settings.get("default_prompt_name"))
    require(
        not has_prompt and not settings.get("truncate_dim"),
        f"{name} has a default prompt or a truncate_dim, so dsclip would not give its embeddings. Save it without.",
    )
    return _subfolder(address, inside) if inside else address


def _downloaded(repository: str, patterns: list[str], revision: str | None = None) -> str:
    """A folder with those of a repository's files that match a pattern."""
    which = f"The revision {revision} of {repository}" if revision else repository
    with library_call(f"{which} could not be fetched from the Hugging Face Hub"):
        return snapshot_download(repository, revision=revision, allow_patterns=patterns)


def _subfolder(address: str, name: str) -> str:
    return os.path.join(address if os.path.isdir(address) else _downloaded(address, [f"{name}/*"]), name)


def _base_of(name: str, address: str, recorded: str | None) -> str:
    if find_file(address, f"{peft_folder.BASE}/config.json"):
        return _subfolder(address, peft_folder.BASE)
    require(recorded, f"The adapter {name} does not name its model. Set base_model_name_or_path in its config.")
    # A path is recorded as it was typed, most often in one of the folders above.
    above = Path(address).absolute().parents if os.path.isdir(address) else []
    places = (os.path.realpath(start / str(recorded)) for start in [*above, Path()])
    found = list(dict.fromkeys(filter(os.path.isdir, places)))
    require(
        len(found) < 2,
        f"The adapter {name} belongs on {recorded!r}, which could be {' or '.join(found)}. "
        f"Give the whole path as base_model_name_or_path in its {peft_folder.CONFIG}.",
    )
    return found[0] if found else str(recorded)


def merged_weights(name: str, loaded: Any, parts: Parts) -> Weights:
    """The weights of transformers' model with the adapter in them."""
    peft = import_extra("peft", "peft")
    with library_call(f"PEFT could not put the adapter {name} on {parts.model}"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*adapter keys")  # of which PEFT only warns, and goes on with what fits
        adapted = peft.PeftModel(loaded, peft.PeftConfig.from_pretrained(parts.adapter))
        report = adapted.load_adapter(parts.adapter, "default", torch_device="cpu")
        strays = [*report.unexpected_keys, *report.missing_keys]
        require(not strays, f"The adapter {name} does not fit {parts.model}, as {''.join(strays[:1])} shows.")
        for layer_name, layer in adapted.get_base_model().named_modules():
            if isinstance(layer, peft.tuners.tuners_utils.BaseTunerLayer):
                tensors = layer.state_dict()
                scaling = round(1e6 * getattr(layer, "scaling", {}).get("default", 1))
                parts.merged_from[f"{layer_name}.weight"] = [
                    *(checksum(tensors[key]) for key in sorted(tensors)),
                    scaling,
                ]
        weights = adapted.merge_and_unload().state_dict()
    return weights | {key: torch.tensor(value) for key, value in parts.record.get("scalars", {}).items()}
