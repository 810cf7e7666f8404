"""The folders and keys under which earlier releases kept a run's stored embeddings. Both were hashes of `repr()`."""

from collections import namedtuple
from contextlib import suppress
from pathlib import Path
from typing import Any

from dsclip.data.find.classes import Classes
from dsclip.data.find.dataset import Dataset
from dsclip.data.read import reading
from dsclip.migrate.models import old_model_key
from dsclip.migrate.readings import read_otherwise
from dsclip.storage import embedding_store
from dsclip.utils.seeds import derive_seed

Choices = namedtuple(
    "Choices", "image caption encoding quotes caption_lines labelled captions_optional label prefers_list held_out"
)
"""The choices of reading, under the names that went into a key of format 2."""


def upgrade_store(folder: Path, keys: dict[str, Any], model: Any, dataset: Dataset, sides: Any, autocast: Any) -> None:
    """Move a store that an earlier release made of the same model and data to `folder`, and give it today's `keys`.

    Where the data has been moved or touched since, its old `key` stays, so the store is compared with the data.
    """
    if "fingerprints" in embedding_store.read_manifest(folder):
        return
    model_key, others = old_model_key(model, sides), (list(sides), autocast)
    contents = [
        (source.meaning(), [(part.count, part.surveyed.content) for part in source.parts]) for source in dataset.sources
    ]
    names = [f"{derive_seed(model_key, contents, *others):016x}"]
    old_keys = [f"{derive_seed(model_key, _as_in_format(2, dataset.version()), *others):016x}"]
    if not any(map(read_otherwise, dataset.sources)):
        version = derive_seed(_as_in_format(1, dataset.version()))
        old_keys.append(f"{derive_seed(model_key, version, *others, False):016x}")  # False: it is no index
        names.append(old_keys[-1])
    for old_folder in map(folder.with_name, names):
        if not folder.exists():
            with suppress(FileNotFoundError):
                old_folder.rename(folder)
    if manifest := embedding_store.read_manifest(folder):
        key = keys["key"] if manifest["key"] in old_keys else manifest["key"]
        embedding_store.write_manifest(folder, manifest | keys | {"key": key})


def _as_in_format(number: int, version: Any) -> Any:
    if isinstance(version, reading.Choices):
        old = Choices(*(getattr(version, name) for name in Choices._fields))
        return old if number == 2 else (*old[:6], False, old.captions_optional)  # False: not to read as 0.1 did
    if isinstance(version, Classes) and number == 1:
        return version.given and version.names, version.templates
    if type(version) in (list, tuple):
        return type(version)(_as_in_format(number, part) for part in version)
    return version
