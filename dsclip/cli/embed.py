"""`dsclip embed`: makes the index of a collection's images and captions, or brings it up to date."""

import dataclasses
import math
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from dsclip.cli.options import EmbedConfig, column_names
from dsclip.config.values import listed
from dsclip.data.find.dataset import Dataset
from dsclip.data.find.probing import some_samples
from dsclip.data.find.resolver import Purpose, Resolver
from dsclip.data.load.bad_samples import too_many_bad
from dsclip.data.sample import describe_fault
from dsclip.data.tools.packing import require_few_bad
from dsclip.dist.comm import Comm
from dsclip.dist.supervisor import supervised
from dsclip.embeddings import indexing, origin
from dsclip.embeddings.embedder import Embedder
from dsclip.embeddings.precision import autocast_dtype
from dsclip.errors import UserError, require, suggestion
from dsclip.migrate.embeddings import upgrade_index, upgraded_manifest
from dsclip.migrate.secrets import redacted_row
from dsclip.models.formats.fingerprint import model_record
from dsclip.models.loading.load import describe_model, load_trained_model
from dsclip.models.model import Model
from dsclip.models.towers.pair import SIDES
from dsclip.storage import index_folder
from dsclip.storage.embedding_store import UNREADABLE, require_disk_space, write_manifest
from dsclip.storage.index_folder import SAMPLES, IndexFolder
from dsclip.storage.index_writer import NO_IMAGE, IndexWriter
from dsclip.utils.console import notice, say
from dsclip.utils.files import Locked, locked
from dsclip.utils.redaction import public_flags, public_name
from dsclip.utils.units import counted

LOCK_SECONDS = 3
"""A killed process's workers hold its lock a moment longer."""
PROBED_FOR_COLUMNS = 1000
_IF_MEANT = "The index is unchanged. If that is what you mean, add --data.accept_changes."


def _claim(out: Path, manifest: dict[str, Any], held: ExitStack) -> None:
    """Become the folder's one writer."""
    is_free = index_folder.read_manifest(out) or not any(out.glob("[!.]*"))
    require(is_free, f"{out} is not empty. Choose another folder.")
    out.mkdir(parents=True, exist_ok=True)
    try:
        held.enter_context(locked(out / ".lock", LOCK_SECONDS))
    except Locked:
        raise UserError(f"Another `dsclip embed` is writing to {out}. Wait for it.") from None
    index_folder.settle(out)
    if not index_folder.read_manifest(out):
        write_manifest(out, manifest | {"finished": False})


def _require_own_model(out: Path, model: Model, manifest: dict[str, Any]) -> set[str]:
    """Refuse a folder of another model's embeddings. Returns the towers whose stored embeddings serve again."""
    stored = index_folder.read_manifest(out)
    towers = origin.same_towers(model, stored, manifest["fingerprints"]) if "model" in stored else set()
    require(
        origin.is_same_model(towers, stored),
        f"{out} holds the embeddings of another model. Delete it, or choose another folder.",
    )
    if "text" in towers:
        manifest["model_key"] = stored["model_key"]  # which ONNX exports of the same age are compared with
    return towers


def _present_state(config: EmbedConfig, out: Path, dataset: Dataset) -> IndexFolder | None:
    """The index that the folder holds, if any. It must be of this collection."""
    stored = index_folder.read_manifest(out)
    if not stored["finished"]:
        return None
    index, values = IndexFolder(out), list(map(public_name, listed(config.data.train)))
    values_then = listed(upgraded_manifest(stored)["data"]["train"])
    require(
        config.data.accept_changes or origin.is_same_collection(index, values, dataset),
        f"{out} is the index of {' '.join(values_then[:3])} in {origin.working_folder(index)}, "
        f"and {' '.join(values[:3])} is another source.\n{_IF_MEANT}",
    )
    return index


def _columns_to_store(config: EmbedConfig, stored: dict[str, Any], dataset: Dataset) -> list[str] | None:
    """Their names in lower case, or None for all. An update stores no more than before, unless it is told to."""
    typed = column_names(config.columns)
    if not typed:
        return upgraded_manifest(stored)["columns"] if "data" in stored else None
    if typed in (["all"], ["none"]):
        return None if typed == ["all"] else []
    samples = (sample for source in dataset.sources for sample in some_samples(source.parts, PROBED_FOR_COLUMNS))
    known = {name.casefold(): name for sample in samples for cells in sample.columns for name in cells}
    for name in typed:
        require(name.casefold() in known, f"The data has no column {name!r}.{suggestion(name, known.values())}")
    return [name.casefold() for name in typed]


def _lost_images(writer: IndexWriter, old: IndexFolder, old_ids: np.ndarray) -> int:
    """How many of the old images are neither there under any name, nor replaced by another under their own."""
    (gone,) = np.isin(old_ids, writer.image_ids(), invert=True).nonzero()
    rows = map(redacted_row, map(old.row, np.flatnonzero(old.checksums != UNREADABLE)[gone]))
    names = Counter((row["source"], row["key"]) for row in rows)
    for row in writer.rows() if names else ():
        if "cause" not in row:
            names.pop((row["source"], row["key"]), None)
    return names.total()


def _replace(
    config: EmbedConfig, writer: IndexWriter, old: IndexFolder | None, old_ids: np.ndarray, manifest: dict[str, Any]
) -> None:
    """Write the new state, unless a part of the collection seems to be out of reach, as on a disk not mounted."""
    images, limit = int((writer.image_ids() != NO_IMAGE).sum()), config.data.max_bad_share
    bad, fault = manifest["samples"] - images, writer.first_fault()
    example = f" {describe_fault(fault)}" if fault else ""
    require(images, f"No image can be read.{example}")
    if old and not config.data.accept_changes:
        lost, before = _lost_images(writer, old, old_ids), len(old_ids)
        require(
            not too_many_bad(lost, before, limit) and 2 * lost < before,
            f"The index would lose {lost:,} of its {counted(before, 'image')}.{example}\n{_IF_MEANT}",
        )
    if not (old and config.data.accept_changes):
        allowed_before = old.manifest["bad_samples"] if old else 0
        require_few_bad(bad - allowed_before, manifest["samples"], limit, example)
    writer.finish(manifest)
    if fault:
        notice(f"Left out {counted(bad, 'bad sample')}, which {SAMPLES} lists with a cause.{example}")


def _report(out: Path, old_ids: np.ndarray, encoded: dict[str, int]) -> dict[str, int]:
    index = IndexFolder(out)
    bad, captions = index.manifest["bad_samples"], index.manifest["captions"]
    images, ids = len(index) - bad, index.array(index_folder.IMAGE_IDS)
    dropped = int(np.isin(old_ids, ids[ids != NO_IMAGE], invert=True).sum())
    say(
        f"Stored {counted(images, 'image')} and {counted(captions, 'caption')} in {out}. "
        f"Encoded {counted(encoded['images'], 'image')} and {counted(encoded['captions'], 'caption')}, "
        f"and dropped {counted(dropped, 'image')}."
    )
    uncaptioned = images - int(np.count_nonzero(np.diff(index.array("caption_starts.npy"))))
    if captions and uncaptioned:
        say(f"{uncaptioned:,} of the images have no caption that can be read.")
    counts = {"images": images, "captions": captions, "bad_samples": bad, "dropped_images": dropped}
    return counts | {f"encoded_{name}": encoded[name] for name in ("images", "captions")}


def update(config: EmbedConfig, comm: Comm) -> dict[str, Any]:
    """Embed what --out lacks, drop what is gone, and return the counts."""
    out = Path(str(config.out)).expanduser()
    require(not out.is_file(), f"{out} is a file. Give --out the name of a folder.")
    with ExitStack() as held:
        blueprint = describe_model(config.model)
        dataset = Resolver(config.data, Purpose.INDEX, comm, pixel_range=blueprint.pixel_range).dataset(
            config.data.train
        )
        model = load_trained_model(config.model, blueprint, is_recorded=bool(index_folder.read_manifest(out)))
        sizes = {"samples": len(dataset), "width": model.embed_dim, "sides": list(SIDES)}
        # A search loads the model, and reads the images that it draws, as this command did.
        flags = public_flags({"model": dataclasses.asdict(config.model), "data": dataclasses.asdict(config.data)})
        flags["columns"] = _columns_to_store(config, index_folder.read_manifest(out), dataset)
        manifest: dict[str, Any] = model_record(model) | sizes | flags | origin.places(out)
        if levels := dataset.pixel_range():
            manifest |= levels.record()

        comm.on_first_rank("index", lambda: _claim(out, manifest, held))
        towers = _require_own_model(out, model, manifest)
        old = _present_state(config, out, dataset)
        comm.on_first_rank("index", lambda: upgrade_index(out, dataset))
        stored = indexing.stored_embeddings(old, with_captions="text" in towers) if old else []
        old_ids = stored[0][0][old.checksums != UNREADABLE] if old else np.zeros(0, np.int64)
        pieces = math.ceil(len(dataset) / indexing.PIECE)
        writer = IndexWriter(out, manifest["model_key"], model.embed_dim, pieces, stored)
        comm.on_first_rank("index", writer.begin)
        require_disk_space(out, 4 * model.embed_dim * len(dataset) * (1 if old else 2))

        embedder = Embedder.of(model, config.chunk, comm.alone(), autocast_dtype(config.precision, comm.device))
        encoded = indexing.list_and_encode(
            writer, model, dataset, flags["columns"], embedder, config.data.workers, comm
        )
        comm.on_first_rank("index", lambda: _replace(config, writer, old, old_ids, manifest))
        return {"out": out} | comm.on_first_rank("index", lambda: _report(out, old_ids, encoded))


def run(config: EmbedConfig) -> dict[str, Any]:
    with supervised() as (comm, _):
        return update(config, comm)
