"""`dsclip embed`: makes the index of a collection's images and captions, or brings it up to date.

An index is a folder of embeddings with a row for each sample. Its manifest is the JSON file that records the model, the
flags and the counts. An image's id is a digest of its bytes, and `NO_IMAGE` stands in for that of a bad sample.
"""

import dataclasses
import math
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from dsclip.cli.options import EmbedConfig, column_names
from dsclip.config.values import as_list
from dsclip.data.find.dataset import Dataset
from dsclip.data.find.probing import probe_samples
from dsclip.data.find.resolver import Purpose, Resolver
from dsclip.data.load.bad_samples import too_many_bad
from dsclip.data.sample import describe_fault
from dsclip.data.tools.packing import require_few_bad
from dsclip.data.truncation import Truncation
from dsclip.dist.comm import Comm
from dsclip.dist.supervisor import supervised
from dsclip.embeddings import indexing, provenance
from dsclip.embeddings.embedder import Embedder
from dsclip.embeddings.precision import autocast_dtype
from dsclip.errors import UserError, did_you_mean, require
from dsclip.migrate.embeddings import upgrade_index, upgraded_manifest
from dsclip.migrate.secrets import redacted_row
from dsclip.models.formats.fingerprint import fingerprint_record
from dsclip.models.loading.load import describe_model, load_trained_model
from dsclip.models.model import Model
from dsclip.models.towers.pair import SIDES
from dsclip.storage import index_folder
from dsclip.storage.embedding_store import UNREADABLE, require_disk_space, write_manifest
from dsclip.storage.index_folder import SAMPLES, IndexFolder
from dsclip.storage.index_writer import NO_IMAGE, IndexWriter
from dsclip.utils.console import notice, say
from dsclip.utils.files import LockHeld, file_lock
from dsclip.utils.redaction import public_flags, public_name
from dsclip.utils.units import pluralize

LOCK_WAIT_SECONDS = 3
"""How long to wait for the folder's lock, since a killed process's workers hold it a moment longer."""
COLUMN_PROBE_SAMPLES = 1000
"""How many samples of each source are read to learn the names of its columns."""
FP32_BYTES = 4
_ACCEPT_CHANGES_ADVICE = "The index is unchanged. If that is what you mean, add --data.accept_changes."


def _lock_folder(out: Path, manifest: dict[str, Any], exit_stack: ExitStack) -> None:
    """Locks `out` until `exit_stack` closes, and marks a new folder as an unfinished index."""
    is_index = bool(index_folder.read_manifest(out))
    has_visible_files = any(out.glob("[!.]*"))
    require(is_index or not has_visible_files, f"{out} is not empty. Choose another folder.")
    out.mkdir(parents=True, exist_ok=True)
    try:
        exit_stack.enter_context(file_lock(out / ".lock", LOCK_WAIT_SECONDS))
    except LockHeld:
        raise UserError(f"Another `dsclip embed` is writing to {out}. Wait for it.") from None
    index_folder.install_next_state(out)  # finishes an update that was killed while it moved its files into place
    if not index_folder.read_manifest(out):
        write_manifest(out, manifest | {"finished": False})


def _require_same_model(out: Path, model: Model, manifest: dict[str, Any]) -> set[str]:
    """Refuses a folder of another model's embeddings, and returns the towers whose stored embeddings can be reused.

    If the text tower is among them, `manifest` takes over the stored model key.
    """
    stored_manifest = index_folder.read_manifest(out)
    reusable_towers: set[str] = set()
    if "model" in stored_manifest:
        reusable_towers = provenance.matching_towers(model, stored_manifest, manifest["fingerprints"])
    advice = "Delete it, or choose another folder."
    if "image" in reusable_towers:
        advice = "It has this image tower, so `search --model` can use it. Update it with the model that made it."
    require(
        provenance.is_same_model(reusable_towers, stored_manifest),
        f"{out} holds the embeddings of another model. {advice}",
    )
    if "text" in reusable_towers:
        manifest["model_key"] = stored_manifest["model_key"]  # ONNX exports made back then are checked by it
    return reusable_towers


def _existing_index(config: EmbedConfig, out: Path, dataset: Dataset) -> IndexFolder | None:
    """Returns the finished index in `out`, or None. Raises `UserError` if it is the index of another collection."""
    stored_manifest = index_folder.read_manifest(out)
    if not stored_manifest["finished"]:
        return None
    index = IndexFolder(out)
    sources = list(map(public_name, as_list(config.data.train)))  # as they are stored, with credentials hidden
    stored_sources = as_list(upgraded_manifest(stored_manifest)["data"]["train"])
    require(
        config.data.accept_changes or provenance.is_same_collection(index, sources, dataset),
        f"{out} is the index of {' '.join(stored_sources[:3])} in {provenance.working_folder(index)}, "
        f"and {' '.join(sources[:3])} is another source.\n{_ACCEPT_CHANGES_ADVICE}",
    )
    return index


def _columns_to_store(config: EmbedConfig, stored_manifest: dict[str, Any], dataset: Dataset) -> list[str] | None:
    """Returns the names of the columns to store, in lower case, or None for all of them.

    Without --columns, an update stores the same columns as before.
    """
    requested = column_names(config.columns)
    if not requested:
        return upgraded_manifest(stored_manifest)["columns"] if "data" in stored_manifest else None
    if requested == ["all"]:
        return None
    if requested == ["none"]:
        return []
    samples = (sample for source in dataset.sources for sample in probe_samples(source.parts, COLUMN_PROBE_SAMPLES))
    available = {name.casefold(): name for sample in samples for cells in sample.columns for name in cells}
    for name in requested:
        advice = did_you_mean(name, available.values())
        require(name.casefold() in available, f"The data has no column {name!r}.{advice}")
    return [name.casefold() for name in requested]


def _count_lost_images(writer: IndexWriter, old_index: IndexFolder, old_image_ids: np.ndarray) -> int:
    """Returns how many of the old index's images are lost. One that was only renamed or edited is not lost."""
    (missing_positions,) = np.isin(old_image_ids, writer.image_ids(), invert=True).nonzero()
    # `old_image_ids` has an entry for each readable row of the old index.
    readable_row_numbers = np.flatnonzero(old_index.checksums != UNREADABLE)
    missing_rows = (redacted_row(old_index.row(number)) for number in readable_row_numbers[missing_positions])
    lost_names = Counter((row["source"], row["key"]) for row in missing_rows)
    if lost_names:
        for row in writer.rows():
            if "cause" not in row:  # a readable image has this name now
                lost_names.pop((row["source"], row["key"]), None)
    return lost_names.total()


def _commit_update(
    config: EmbedConfig,
    writer: IndexWriter,
    old_index: IndexFolder | None,
    old_image_ids: np.ndarray,
    manifest: dict[str, Any],
) -> None:
    """Replaces the stored index with the new one, unless too many images are lost, as when a disk is not mounted."""
    image_count = int((writer.image_ids() != NO_IMAGE).sum())
    max_bad_share = config.data.max_bad_share
    bad_count, fault = manifest["samples"] - image_count, writer.first_fault()
    example = f" {describe_fault(fault)}" if fault else ""
    require(image_count, f"No image can be read.{example}")
    if old_index and not config.data.accept_changes:
        lost_count, old_count = _count_lost_images(writer, old_index, old_image_ids), len(old_image_ids)
        loses_half = 2 * lost_count >= old_count  # this protects a small index, too
        loses_too_many = too_many_bad(lost_count, old_count, max_bad_share) or loses_half
        require(
            not loses_too_many,
            f"The index would lose {lost_count:,} of its {pluralize(old_count, 'image')}.{example}\n"
            f"{_ACCEPT_CHANGES_ADVICE}",
        )
    if not (old_index and config.data.accept_changes):
        old_bad_count = old_index.manifest["bad_samples"] if old_index else 0
        require_few_bad(bad_count - old_bad_count, manifest["samples"], max_bad_share, example)
    writer.finish(manifest)
    if fault:
        notice(f"Left out {pluralize(bad_count, 'bad sample')}, which {SAMPLES} lists with a cause.{example}")


def _report_counts(out: Path, old_image_ids: np.ndarray, encoded_counts: dict[str, int]) -> dict[str, int]:
    """Prints and returns how many images and captions the index holds, and how many were encoded or dropped."""
    index = IndexFolder(out)
    bad_count, caption_count = index.manifest["bad_samples"], index.manifest["captions"]
    image_count = len(index) - bad_count
    new_image_ids = index.array(index_folder.IMAGE_IDS)
    is_dropped = np.isin(old_image_ids, new_image_ids[new_image_ids != NO_IMAGE], invert=True)
    dropped_count = int(is_dropped.sum())
    say(
        f"Stored {pluralize(image_count, 'image')} and {pluralize(caption_count, 'caption')} in {out}. "
        f"Encoded {pluralize(encoded_counts['images'], 'image')} "
        f"and {pluralize(encoded_counts['captions'], 'caption')}, "
        f"and dropped {pluralize(dropped_count, 'image')}."
    )
    captions_per_sample = np.diff(index.array("caption_starts.npy"))
    uncaptioned_count = image_count - int(np.count_nonzero(captions_per_sample))
    if caption_count and uncaptioned_count:
        say(f"{uncaptioned_count:,} of the images have no caption that can be read.")
    return {
        "images": image_count,
        "captions": caption_count,
        "bad_samples": bad_count,
        "dropped_images": dropped_count,
        "encoded_images": encoded_counts["images"],
        "encoded_captions": encoded_counts["captions"],
    }


def update(config: EmbedConfig, comm: Comm) -> dict[str, Any]:
    """Embeds what the index in --out lacks, drops what has left the collection, and returns the counts."""
    out = Path(str(config.out)).expanduser()
    require(not out.is_file(), f"{out} is a file. Give --out the name of a folder.")
    with ExitStack() as exit_stack:
        model_description = describe_model(config.model)
        resolver = Resolver(config.data, Purpose.INDEX, comm, pixel_range=model_description.pixel_range)
        dataset = resolver.dataset(config.data.train)
        index_exists = bool(index_folder.read_manifest(out))
        model = load_trained_model(config.model, model_description, is_recorded=index_exists)
        sizes = {"samples": len(dataset), "width": model.embed_dim, "sides": list(SIDES)}
        # The flags are recorded so that `dsclip search` can load the model and read the images in the same way.
        flags = public_flags({"model": dataclasses.asdict(config.model), "data": dataclasses.asdict(config.data)})
        flags["columns"] = _columns_to_store(config, index_folder.read_manifest(out), dataset)
        manifest: dict[str, Any] = fingerprint_record(model) | sizes | flags | provenance.working_folder_entries(out)
        if pixel_range := dataset.pixel_range():
            manifest |= pixel_range.record()

        comm.on_first_rank("index", lambda: _lock_folder(out, manifest, exit_stack))
        reusable_towers = _require_same_model(out, model, manifest)
        old_index = _existing_index(config, out, dataset)
        comm.on_first_rank("index", lambda: upgrade_index(out, dataset))
        stored_embeddings = []
        old_image_ids = np.zeros(0, np.int64)
        if old_index:
            stored_embeddings = indexing.stored_embeddings(old_index, with_captions="text" in reusable_towers)
            stored_image_ids, _ = stored_embeddings[0]  # the images come before the captions
            old_image_ids = stored_image_ids[old_index.checksums != UNREADABLE]
        # The samples are encoded and saved in pieces, so that a killed update loses at most one.
        piece_count = math.ceil(len(dataset) / indexing.SAMPLES_PER_PIECE)
        writer = IndexWriter(out, manifest["model_key"], model.embed_dim, piece_count, stored_embeddings)
        comm.on_first_rank("index", writer.begin)
        embedding_bytes = FP32_BYTES * model.embed_dim * len(dataset)
        # The finished index needs room for each embedding. A new index has them all in its pieces too, until the end.
        require_disk_space(out, embedding_bytes if old_index else 2 * embedding_bytes)

        dtype = autocast_dtype(config.precision, comm.device)
        embedder = Embedder.for_model(model, config.chunk, comm.single_rank(), dtype)
        columns, workers = flags["columns"], config.data.workers
        encoded_counts = indexing.index_samples(writer, model, dataset, columns, embedder, workers, comm)
        comm.on_first_rank("index", lambda: _commit_update(config, writer, old_index, old_image_ids, manifest))
        counts = comm.on_first_rank("index", lambda: _report_counts(out, old_image_ids, encoded_counts))
        truncated_count = encoded_counts["truncated"]
        Truncation(truncated_count, encoded_counts["captions"], "encoded captions", model.context_length).notify()
        return {"out": out} | counts | {"truncated_captions": truncated_count}


def run(config: EmbedConfig) -> dict[str, Any]:
    """Updates the index on all ranks, and returns what --json prints."""
    with supervised() as (comm, _):
        return update(config, comm)
