"""Indexes of earlier formats.

Format 1 recorded --data.picture, and had no ids for its images and no columns. Up to format 2, a source was recorded
with its credentials.
"""

from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from dsclip.data.find.dataset import Dataset
from dsclip.data.sample import BadSample, Sample
from dsclip.migrate.flags import with_image_flag
from dsclip.storage import index_folder
from dsclip.utils.files import drafted, remove
from dsclip.utils.redaction import public_flags, public_name
from dsclip.utils.seeds import digest


def upgraded_manifest(manifest: dict[str, Any]) -> dict[str, Any]:
    """For a reader, which may have no right to write."""
    if "data" not in manifest:
        return manifest
    columns: dict[str, Any] = {"columns": [] if manifest["format"] == 1 else None}  # it stored none, and later all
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
