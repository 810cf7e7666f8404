"""A run's data: its identity, its reader, its lines in the summary, and its bad samples."""

import dataclasses
import time
import uuid
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from dsclip.config import SMALL_MODEL, DataConfig, TrainConfig, listed
from dsclip.data import order, prefetch
from dsclip.data.bad_samples import BadSampleWatch
from dsclip.data.batch import Batch
from dsclip.data.dataset import Dataset
from dsclip.data.holdout import open_sides
from dsclip.data.overlap import Overlap
from dsclip.data.readers import TrainingReader
from dsclip.data.sample import describe_fault
from dsclip.data.sources.remote import PIPE
from dsclip.data.sources.synthetic import Synthetic
from dsclip.data.transform import Transform
from dsclip.errors import UserError, require
from dsclip.models.model import Model
from dsclip.storage.embeddings import EmbeddingStore
from dsclip.storage.run_folder import BAD_SAMPLES, RunFolder
from dsclip.utils.comm import Comm
from dsclip.utils.console import counted, format_size, notice

COMPARED_AT_START = 5_000
"""Training sets up to this size are searched for validation images before the first step."""
NOTABLE_COPIES = 0.01
"""The fraction of a batch that may be copies of its other samples without a notice."""


def with_default_model(config: TrainConfig) -> TrainConfig:
    """In a run without data, the default model is the small one."""
    model = config.model
    if config.data.train or model.name or model.pretrained or model.image_tower or model.text_tower:
        return config
    return dataclasses.replace(config, model=dataclasses.replace(model, name=SMALL_MODEL))


def _order_version(began_as: dict[str, Any] | None, config: DataConfig) -> int:
    """A run keeps the way of finding and ordering samples that it began with."""
    version = began_as["essential"].get("data order", order.LEGACY_VERSION) if began_as else order.VERSION
    require(version <= order.VERSION, "This run was begun by a newer dsclip. Upgrade dsclip to resume it.")
    require(
        version > order.LEGACY_VERSION or not (config.weights or config.val_fraction),
        "This run was begun by dsclip 0.1 and keeps its order of samples, so it cannot take --data.weights or "
        "--data.val_fraction.\nDrop them, or choose another --out.",
    )
    require(
        version > order.LEGACY_VERSION or not config.negatives_per_pair,
        "This run was begun by dsclip 0.1 and reads its data as that did, without --data.negatives.",
    )
    return version


def most_copies(dataset: Dataset, global_batch: int, steps: int) -> int:
    """About how many samples of one batch repeat another of that batch, at worst. That is where two epochs meet."""
    copies = Fraction(0)
    for stream in dataset.streams:
        drawn = global_batch * stream.fraction
        if steps * drawn > stream.samples and stream.samples % drawn:
            from_each_epoch = min(drawn / 2, Fraction(stream.samples))
            different = 2 * from_each_epoch - from_each_epoch**2 / stream.samples
            copies += drawn - different
    return int(copies)


class TrainingData:
    """The training samples, and the validation samples that must not be among them."""

    def __init__(
        self,
        config: TrainConfig,
        global_batch: int,
        comm: Comm,
        scope: str | None = None,
        began_as: dict[str, Any] | None = None,
    ) -> None:
        """`began_as` is the stored identity of a run that resumes. `scope` names the run's copies of pipe: shards."""
        self._config, self._global_batch, self._comm = config, global_batch, comm
        self._version = _order_version(began_as, config.data)
        self.is_legacy = self._version == order.LEGACY_VERSION
        self._token = self._pipe_token(began_as)
        self.scope = scope and scope + self._token
        training, self.validation = open_sides(config.data, comm, self.scope, legacy=self.is_legacy)
        if not training:
            notice("No --data.train was given, so this run uses built-in synthetic images.")
            self.validation = self.validation or Dataset([Synthetic(validation=True)])
        self.dataset = training or Dataset([Synthetic()])
        self._bad = BadSampleWatch(len(self), global_batch, config.data.max_bad_share)
        self._overlap: Overlap | None = None
        if began_as and began_as["essential"].get("data") == self.identity()["data"]:
            self._require_same_content(began_as["adjustable"])

    def __len__(self) -> int:
        """The samples in an epoch."""
        return len(self.dataset)

    def _pipe_token(self, began_as: dict[str, Any] | None) -> str:
        """Keeps a new run from the copies that an earlier run in the same folder left in the cache."""
        if began_as:
            return began_as["adjustable"].get("data copies", "")
        data = self._config.data
        values = [*listed(data.train), *listed(data.val), *listed(self._config.eval.zero_shot)]
        has_pipe = any(value.startswith(PIPE) for value in values)
        return self._comm.exchange("data copies", uuid.uuid4().hex if has_pipe else "")[0]

    def identity(self) -> dict[str, Any]:
        """What may not change about the data when a run resumes."""
        return {
            "data": self.dataset.fingerprint() if self.is_legacy else self.dataset.layout(),
            "data order": self._version,
            "data fractions": [str(fraction) for fraction in self.dataset.fractions()],
        }

    def contents(self) -> dict[str, str]:
        """What each source holds. It may change only with --data.accept_changes, or where the source has moved."""
        record = {"data copies": self._token} if self._token else {}
        for number, source in enumerate(self.dataset.sources, 1):
            record |= {f"source {number} files": source.files(), f"source {number} content": source.content()}
            if modified := max(part.surveyed.modified for part in source.parts):
                record[f"source {number} modified"] = time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(modified))
        return record

    def _require_same_content(self, stored: dict[str, Any]) -> None:
        for number, source in enumerate(self.dataset.sources, 1):
            files, content = source.files(), source.content()
            old_place, _, old_digest = stored.get(f"source {number} content", content).rpartition(" ")
            place, _, digest = content.rpartition(" ")
            is_edited = place == old_place and digest != old_digest
            has_other_files = stored.get(f"source {number} files", files) != files
            require(
                self._config.data.accept_changes or not (is_edited or has_other_files),
                f"The data has changed since this run was saved: {source.describe()}.\n"
                "Restore it, or choose another --out. To go on with the new data, add --data.accept_changes.",
            )

    def reader(self, model: Model, stores: Sequence[EmbeddingStore] = (), small_steps: int = 0) -> TrainingReader:
        """What the loader's workers run. Every rank must call it."""
        config = self._config
        # What --data.val_fraction holds out cannot overlap.
        if config.data.train and config.data.val and self.validation and not self._overlap:
            self._overlap = Overlap(self.dataset, self.validation, config.data, self._comm)
            if len(self) <= COMPARED_AT_START:
                self._overlap.see_all()
        transform = Transform.of(model.preprocess).augmenting(config.data, config.model)
        return TrainingReader(
            self.dataset,
            transform,
            model.tokenizer,
            config.seed,
            config.data.augment,
            self._overlap,
            stores,
            max_negatives=config.data.negatives_per_pair,
            small_size=config.small_images.size or 0,
            small_positions=small_steps * self._global_batch,
        )

    def name_overlap(self) -> None:
        """Say so if training has met more validation images since this was last called. Every rank must call it."""
        if self._overlap:
            self._overlap.report()

    def summary(self, steps: int) -> dict[str, str]:
        """The summary's lines about the data. What the user should know beyond them is printed now."""
        self._warn(steps)
        sources, lines = self.dataset.sources, {"data": self.dataset.describe()}
        if len(sources) > 1:
            for number, (source, fraction) in enumerate(zip(sources, self.dataset.fractions(), strict=True), 1):
                repeats = float(steps * self._global_batch * fraction / len(source))
                lines[f"source {number}"] = (
                    f"{source.name}: {counted(len(source), 'sample')}, {float(fraction):.1%} of each batch, "
                    f"each seen {repeats:,.2f} times"
                )
        if left_out := self.dataset.account().totals():
            lines["left out"] = left_out
        if self.validation:
            sizes = (f"{counted(len(source), 'sample')} in {source.name}" for source in self.validation.sources)
            lines["validation"] = self.validation.describe() if len(self.validation.sources) == 1 else ", ".join(sizes)
        return lines

    def _warn(self, steps: int) -> None:
        self.name_overlap()
        copies = most_copies(self.dataset, self._global_batch, steps)
        if self._global_batch > len(self):
            notice(f"The batch is larger than the {len(self):,} samples, so each pair meets copies of itself.")
        elif copies >= max(1, NOTABLE_COPIES * self._global_batch):
            notice(
                f"A batch can hold about {copies:,} copies of its own samples, because it spans more than one pass "
                "over a source. A pair's copy counts as its negative. A smaller batch or more data gives fewer."
            )
        if (needed := prefetch.bytes_needed(self.dataset)) > self.dataset.cache_room:
            notice(
                f"Two windows of shards take about {format_size(needed)}, which the cache cannot keep, so training "
                "will wait for shards. Raise --data.cache_size, or lower --data.window."
            )

    def account_for(self, batch: Batch, number: int, folder: RunFolder) -> dict[str, int]:
        """Record all ranks' bad samples, stop if they are too many, and return the step's metrics about the data."""
        comm, sources = self._comm, self.dataset.sources
        own_drawn = np.bincount(self.dataset.sources_of(batch.sample_ids.numpy()), minlength=len(sources)).tolist()
        own_negatives = len(batch.negatives.tokens) if batch.negatives else 0
        bad, truncated, negatives, *drawn = comm.add_up([len(batch.bad), batch.truncated, own_negatives, *own_drawn])
        faults = [fault for found in comm.exchange("bad", batch.bad) for fault in found] if bad else []
        folder.append(BAD_SAMPLES, [{"step": number} | fault for fault in faults])
        self._check_bad(faults, folder.path / BAD_SAMPLES)
        if number.bit_count() == 1:  # early, and then ever more rarely
            self.name_overlap()
        metrics = {"bad_samples": bad, "truncated_captions": truncated}
        if self._config.data.negatives_per_pair:
            metrics["hard_negatives"] = negatives
        if self._config.small_images.size:
            metrics["image_size"] = batch.pixels.size[0]
        if len(sources) > 1:
            metrics |= {f"source_samples/{source.name}": count for source, count in zip(sources, drawn, strict=True)}
        return metrics

    def _check_bad(self, faults: list[dict[str, str]], listing: object) -> None:
        if faults and self._bad.is_quiet:
            notice(f"A bad sample was replaced. {describe_fault(faults[0])} See {listing}.")
        if too_many := self._bad.add_batch(faults):
            raise UserError(
                f"{too_many}, above --data.max_bad_share {self._config.data.max_bad_share:g}.\n"
                f"{describe_fault(faults[0])}\n{listing} lists them, and `dsclip check` finds them all."
            )
