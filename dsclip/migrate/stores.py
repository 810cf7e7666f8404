"""Upgrades the embedding stores of earlier releases, whose folder names and keys were hashes of `repr()`.

A store's key is the hash of its model and of its data's version. A data set's parts are its shards, tables and folders.
"""

from collections import namedtuple
from contextlib import suppress
from pathlib import Path
from typing import Any

from dsclip.data.find.classes import Classes
from dsclip.data.find.dataset import Dataset
from dsclip.data.read import settings
from dsclip.migrate.models import old_model_key
from dsclip.migrate.readings import reading_differences
from dsclip.storage import embedding_store
from dsclip.utils.seeds import derive_seed

Choices = namedtuple(
    "Choices", "image caption encoding quotes caption_lines labelled captions_optional label prefers_list held_out"
)
"""How a source was read, as format 2 hashed it. The class's name and its fields' names are part of that hash."""


def upgrade_store(
    folder: Path, manifest_entries: dict[str, Any], model: Any, dataset: Dataset, sides: Any, autocast: Any
) -> None:
    """Moves a store that an earlier release made of the same model and data to `folder`, and adds `manifest_entries`.

    If the data has been moved or touched since, the store keeps its old "key", so that it is compared with the data.
    """
    if "fingerprints" in embedding_store.read_manifest(folder):  # only the current format has them
        return
    model_key = old_model_key(model, sides)

    def old_hash(data_identity: Any, *extra_fields: Any) -> str:
        return f"{derive_seed(model_key, data_identity, list(sides), autocast, *extra_fields):016x}"

    content_digests = [
        (source.read_options(), [(part.count, part.survey_result.content) for part in source.parts])
        for source in dataset.sources
    ]
    old_folder_names = [old_hash(content_digests)]
    old_keys = [old_hash(_version_in_format(2, dataset.version()))]
    if not any(map(reading_differences, dataset.sources)):
        is_index = False  # format 1 hashed this too
        format_1_key = old_hash(derive_seed(_version_in_format(1, dataset.version())), is_index)
        old_keys.append(format_1_key)
        old_folder_names.append(format_1_key)  # format 1 named the folder by its key
    for old_folder in map(folder.with_name, old_folder_names):
        if not folder.exists():
            with suppress(FileNotFoundError):
                old_folder.rename(folder)
    if manifest := embedding_store.read_manifest(folder):
        is_data_untouched = manifest["key"] in old_keys
        key = manifest_entries["key"] if is_data_untouched else manifest["key"]
        embedding_store.write_manifest(folder, manifest | manifest_entries | {"key": key})


def _version_in_format(store_format: int, version: Any) -> Any:
    """Returns `Dataset.version()`, or a part of it, in the form that a store of format 1 or 2 hashed."""
    if isinstance(version, settings.Choices):
        choices = Choices(*(getattr(version, name) for name in Choices._fields))
        if store_format == 2:
            return choices
        reads_as_version_0_1 = False
        fields_up_to_labelled = choices[: Choices._fields.index("labelled") + 1]
        return (*fields_up_to_labelled, reads_as_version_0_1, choices.captions_optional)
    if isinstance(version, Classes) and store_format == 1:
        names_if_given = version.given and version.names
        return names_if_given, version.templates
    if type(version) in (list, tuple):
        return type(version)(_version_in_format(store_format, part) for part in version)
    return version
