"""Stored embeddings of format 1.

A store's key took in one more choice of reading. An index recorded --data.picture, and had no ids for its images.
"""

from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from dsclip.data.find.classes import Classes
from dsclip.data.find.dataset import Dataset
from dsclip.data.read.reading import Choices
from dsclip.data.sample import BadSample, Sample
from dsclip.migrate.flags import with_image_flag
from dsclip.migrate.readings import read_otherwise
from dsclip.storage import embedding_store, index_folder
from dsclip.utils.files import drafted, remove
from dsclip.utils.redaction import public_flags, public_name
from dsclip.utils.seeds import derive_seed, digest


def upgraded_manifest(manifest: dict[str, Any]) -> dict[str, Any]:
    """For a reader, which may have no right to write."""
    if "data" not in manifest:
        return manifest
    columns = {"columns": [] if manifest["format"] == 1 else None}  # it stored none, and later all
    return columns | manifest | public_flags({"data": with_image_flag(manifest["data"])})


def upgrade_index(folder: Path, dataset: Dataset) -> None:
    """Give an index the ids of those of its images that the collection still has under their names."""
    remove(folder / "pieces")  # of an unfinished one, which starts again
    if not index_folder.read_manifest(folder).get("finished") or (folder / index_folder.IMAGE_IDS).exists():
        return
    index = index_folder.IndexFolder(folder)
    stored = {
        (Path(public_name(row["source"])).name, row["key"]): (number, row["captions"])
        for number, row in enumerate(index.rows())
        if "captions" in row
    }
    ids = np.zeros(len(index), np.int64)
    for number in range(len(dataset)):
        name = dataset.name(number)
        if found := stored.get((Path(name["source"]).name, name["key"])):
            row, captions = found
            with suppress(BadSample):
                image = dataset.read(number).image
                if Sample(image, captions).checksum() == index.checksums[row]:
                    ids[row] = digest(image)
    with drafted(folder / index_folder.IMAGE_IDS) as draft, draft.open("wb") as file:
        np.save(file, ids)


def upgrade_store(folder: Path, key: str, made_from: tuple[Any, ...], dataset: Dataset) -> None:
    """Take over the embeddings that were stored in `folder`, or beside it under their old key, instead of `key`."""
    if any(map(read_otherwise, dataset.sources)):
        return
    model_key, parts, *others = made_from
    old_key = f"{derive_seed(model_key, derive_seed(_with_old_choices(parts)), *others, False):016x}"  # False: no index
    old_folder = folder if folder.exists() else folder.with_name(old_key)
    manifest = embedding_store.read_manifest(old_folder)
    if manifest.get("key") == old_key:
        embedding_store.write_manifest(old_folder, manifest | {"key": key})
    if manifest and old_folder != folder:
        with suppress(FileNotFoundError):  # another run has just done it
            old_folder.rename(folder)


def _with_old_choices(version: Any) -> Any:
    if isinstance(version, Choices):
        return (*version[:6], False, version.captions_optional)  # False: not to read as 0.1 did
    if isinstance(version, Classes):
        return version.given and version.names, version.templates
    return type(version)(map(_with_old_choices, version)) if type(version) in (list, tuple) else version
