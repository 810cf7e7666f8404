"""What an index was made from, and whether a model and a collection of images are still the same as then.

An index's manifest is the JSON that describes it. A tower's fingerprint is a hash of all that decides its embeddings.
A source is one value of --data.train, and a data set's parts are its shards, tables and folders.
"""

import os
from pathlib import Path
from typing import Any, NamedTuple

from dsclip.config.values import as_list
from dsclip.data.find.dataset import Dataset
from dsclip.data.read.source_options import parse_source
from dsclip.migrate.models import towers_of_old_index
from dsclip.models.formats.fingerprint import fingerprints
from dsclip.models.model import Model
from dsclip.storage.index_folder import IndexFolder
from dsclip.utils.redaction import PIPE, is_remote, public_name


def matching_towers(
    model: Model, manifest: dict[str, Any], model_fingerprints: dict[str, str] | None = None
) -> set[str]:
    """Returns the sides on which the model has the same tower as the one that made the index.

    Pass `model_fingerprints` if they have been computed already.
    """
    if "fingerprints" not in manifest:
        return towers_of_old_index(model, manifest)
    model_fingerprints = model_fingerprints or fingerprints(model)
    return {side for side, fingerprint in model_fingerprints.items() if manifest["fingerprints"][side] == fingerprint}


def is_same_model(matching_sides: set[str], manifest: dict[str, Any]) -> bool:
    """Whether a model is the one that made the index, given what `matching_towers` returned for it.

    An old index has one key for both towers, so any match there is a match of the whole model.
    """
    return matching_sides == {"image", "text"} if "fingerprints" in manifest else bool(matching_sides)


def working_folder(index: IndexFolder) -> str:
    """Returns the folder from which the relative paths in the index's manifest start.

    That is the folder in which `dsclip embed` ran. If the index lay inside it and the two were moved together, it is
    that folder's new location. If the folder is gone, it is the current one.
    """
    recorded_folder = Path(index.manifest["working_folder"])
    relative_parts = index.manifest.get("within_working_folder")  # None if the index lay outside that folder
    if relative_parts is not None:
        index_parts = index.folder.resolve().parts
        depth = len(index_parts) - len(relative_parts)
        if index_parts[depth:] == tuple(relative_parts):
            moved_folder = str(Path(*index_parts[:depth]))
            sources = map(parse_source, as_list(index.manifest["data"]["train"]))
            moved_locations = (_canonical_location(name, moved_folder) for name, _ in sources)
            if not recorded_folder.is_dir() or all(map(os.path.exists, moved_locations)):
                return moved_folder
    return str(recorded_folder) if recorded_folder.is_dir() else os.getcwd()


def working_folder_entries(out: Path) -> dict[str, Any]:
    """Returns the manifest's entries from which `working_folder` later finds the current folder.

    `out` is the index's folder.
    """
    current_folder, index_folder = Path.cwd(), out.resolve()
    is_inside = index_folder.is_relative_to(current_folder)
    relative_parts = index_folder.relative_to(current_folder).parts if is_inside else None
    return {"working_folder": str(current_folder), "within_working_folder": relative_parts}


def _canonical_location(name: str, base_folder: str) -> str:
    """Returns a source's location in a form that does not depend on how it was typed, nor on its credentials."""
    if name.startswith(PIPE):
        # A command's token may be renewed, so all commands count as one. Only their samples tell them apart.
        return PIPE
    if is_remote(name):
        url_without_query, _, _ = public_name(name).partition("?")
        return url_without_query
    return os.path.realpath(os.path.join(base_folder, os.path.expanduser(name)))


class _Selection(NamedTuple):
    """A source's location, with the options that choose among its samples. No options means the whole source."""

    location: str
    options: tuple[tuple[str, str], ...] = ()


def _selections(sources: list[str], base_folder: str) -> set[_Selection]:
    """Returns what each source selects. `sources` are values of --data.train, relative to `base_folder`."""
    selections = set()
    for name, options in map(parse_source, sources):
        filters = [(option, options[option]) for option in ("split", "ignore") if options.get(option, "all") != "all"]
        selections.add(_Selection(_canonical_location(name, base_folder), tuple(filters)))
    return selections


def is_same_collection(index: IndexFolder, sources: list[str], dataset: Dataset) -> bool:
    """Whether `sources`, which gave `dataset`, name everything that the index was made from.

    They may name more than that, and some files may have been deleted since.
    """
    old_folder, new_folder = working_folder(index), os.getcwd()
    old_selections = _selections(as_list(index.manifest["data"]["train"]), old_folder)
    new_selections = _selections(sources, new_folder)
    new_locations = {selection.location for selection in new_selections}
    for location, _ in old_selections - new_selections:
        is_now_named_whole = _Selection(location) in new_selections
        if location in new_locations and not is_now_named_whole:
            return False  # another subset of the same source is named now
    if {selection.location for selection in old_selections} <= new_locations:
        return True

    # The sources are named differently, so compare their files. Some must remain, and the others must be deleted.
    old_files = {_canonical_location(name, old_folder) for name in {row["source"] for row in index.rows()}}
    new_files = {_canonical_location(part.name, new_folder) for part in dataset.parts}
    if old_files.isdisjoint(new_files):
        return False
    return not any(is_remote(name) or os.path.exists(name) for name in old_files - new_files)
