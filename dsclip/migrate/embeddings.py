"""Upgrades indexes of earlier formats.

Format 1 recorded --data.picture, and had no ids for its images and no columns. Up to format 2, a source was recorded
with its credentials.
"""

from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from dsclip.data.find.dataset import Dataset
from dsclip.data.sample import BadSample, Sample
from dsclip.migrate.flags import rename_picture_flag
from dsclip.storage import index_folder
from dsclip.utils.files import atomic_write, remove
from dsclip.utils.redaction import public_flags, public_name
from dsclip.utils.seeds import digest


def upgraded_manifest(manifest: dict[str, Any]) -> dict[str, Any]:
    """Returns an index's manifest in the current format. Nothing is written, since the folder may be read-only."""
    if "data" not in manifest:
        return manifest
    # Where the manifest does not list its columns, format 1 stored none ([]), and later formats stored all (None).
    defaults: dict[str, Any] = {"columns": [] if manifest["format"] == 1 else None}
    flags_without_credentials = public_flags({"data": rename_picture_flag(manifest["data"])})
    return defaults | manifest | flags_without_credentials


def upgrade_index(folder: Path, dataset: Dataset) -> None:
    """Adds the file of image ids to an index of format 1, so that an update can reuse its embeddings.

    An image's id is the digest of its bytes. It gets that id if `dataset` still has it, unchanged and under the same
    name. The other images get 0.
    """
    remove(folder / "pieces")  # left by an unfinished index, which starts again
    is_finished = index_folder.read_manifest(folder).get("finished")
    if not is_finished or (folder / index_folder.IMAGE_IDS).exists():
        return
    index = index_folder.IndexFolder(folder)
    # Each indexed image's row number and captions, by (its source's file name, its key in that source).
    rows_by_name = {
        (Path(public_name(row["source"])).name, row["key"]): (row_number, row["captions"])
        for row_number, row in enumerate(index.rows())
        if "captions" in row  # a bad sample's row has none
    }
    image_ids = np.zeros(len(index), np.int64)
    for sample_id in range(len(dataset)):
        source_and_key = dataset.source_and_key(sample_id)
        if match := rows_by_name.get((Path(source_and_key["source"]).name, source_and_key["key"])):
            row_number, captions = match
            with suppress(BadSample):
                image = dataset.read(sample_id).image
                if Sample(image, captions).checksum() == index.checksums[row_number]:
                    image_ids[row_number] = digest(image)
    with atomic_write(folder / index_folder.IMAGE_IDS) as temporary_file, temporary_file.open("wb") as file:
        np.save(file, image_ids)
