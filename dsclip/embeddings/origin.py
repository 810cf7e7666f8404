"""What an index was made from, and whether a model and a collection are still those."""

import os
from pathlib import Path
from typing import Any

from dsclip.config.values import listed
from dsclip.data.find.dataset import Dataset
from dsclip.data.read.reading import split_options
from dsclip.migrate.models import towers_of_old_index
from dsclip.models.formats.fingerprint import fingerprints
from dsclip.models.model import Model
from dsclip.storage.index_folder import IndexFolder
from dsclip.utils.redaction import PIPE, is_remote, public_name


def same_towers(model: Model, manifest: dict[str, Any], own: dict[str, str] | None = None) -> set[str]:
    """Those of the model's towers, image and text, that made the index. `own` are its fingerprints, if known."""
    if "fingerprints" not in manifest:
        return towers_of_old_index(model, manifest)
    return {side for side, key in (own or fingerprints(model)).items() if manifest["fingerprints"][side] == key}


def is_same_model(towers: set[str], manifest: dict[str, Any]) -> bool:
    """Whether a model with these `same_towers` is the index's own."""
    return towers == {"image", "text"} if "fingerprints" in manifest else bool(towers)


def working_folder(index: IndexFolder) -> str:
    """Where the recorded flags' relative paths start. It goes along with an index that lies inside it."""
    then, now = Path(index.manifest["working_folder"]), index.folder.resolve()
    inside = index.manifest.get("within_working_folder")
    if inside is not None and now.parts[len(now.parts) - len(inside) :] == tuple(inside):
        moved = Path(*now.parts[: len(now.parts) - len(inside)])
        sources = (_place(split_options(value)[0], str(moved)) for value in listed(index.manifest["data"]["train"]))
        if not then.is_dir() or all(map(os.path.exists, sources)):
            return str(moved)
    return str(then) if then.is_dir() else os.getcwd()


def places(out: Path) -> dict[str, Any]:
    """The manifest's entries from which `working_folder` is found."""
    here, index = Path.cwd(), out.resolve()
    inside = index.relative_to(here).parts if index.is_relative_to(here) else None
    return {"working_folder": str(here), "within_working_folder": inside}


def _place(name: str, start: str) -> str:
    if name.startswith(PIPE):
        return PIPE  # its token may be renewed, so only what it gives can tell one command from another
    if is_remote(name):
        return public_name(name).partition("?")[0]
    return os.path.realpath(os.path.join(start, os.path.expanduser(name)))


def _selections(values: list[str], start: str) -> set[tuple[str, tuple[tuple[str, str], ...]]]:
    """Each source's place, with the options that choose among its samples."""
    found = set()
    for name, options in map(split_options, values):
        choosing = [(option, options[option]) for option in ("split", "ignore") if options.get(option, "all") != "all"]
        found.add((_place(name, start), tuple(choosing)))
    return found


def is_same_collection(index: IndexFolder, values: list[str], dataset: Dataset) -> bool:
    """Whether all that the index was made from is named again. There may be more, and some files may be gone."""
    then, now = working_folder(index), os.getcwd()
    named_then, named_now = _selections(listed(index.manifest["data"]["train"]), then), _selections(values, now)
    places_now = {place for place, _ in named_now}
    if any(place in places_now for place, _ in named_then - named_now if (place, ()) not in named_now):
        return False  # another part of the same source
    if {place for place, _ in named_then} <= places_now:
        return True
    read_then = {_place(name, then) for name in {row["source"] for row in index.rows()}}
    unread = read_then - {_place(part.name, now) for part in dataset.parts}
    return unread != read_then and not any(is_remote(name) or os.path.exists(name) for name in unread)
