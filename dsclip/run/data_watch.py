"""Watches what training reads: bad samples, and copies of the images that are scored."""

from pathlib import Path

import numpy as np

from dsclip.data.load import prefetch
from dsclip.data.load.bad_samples import BadSampleWatch
from dsclip.data.load.batch import Batch
from dsclip.data.load.readers import SCORE_ON_OTHERS
from dsclip.data.sample import describe_fault
from dsclip.dist.comm import Comm
from dsclip.errors import UserError
from dsclip.run.spec import RunSpec
from dsclip.storage.run_folder import BAD_SAMPLES, RunFolder
from dsclip.utils.console import notice
from dsclip.utils.units import format_size

MOST_SKIPPED, FEWEST_JUDGED = 0.6, 1_000
"""The start lets half of the samples be copies, and chance adds to that among a few."""


class DataWatch:
    """Every rank must call its methods."""

    def __init__(self, spec: RunSpec, folder: RunFolder, comm: Comm) -> None:
        self._spec, self._dataset, self._folder, self._comm = spec, spec.training, folder, comm
        self._bad = BadSampleWatch(len(spec.training), spec.settings.batch, spec.config.data.max_bad_share)
        self._drawn = self._skipped = 0

    def begin(self) -> None:
        """Say what the user should know before the first step."""
        dataset = self._dataset
        if (needed := prefetch.bytes_needed(dataset)) > dataset.cache_bytes:
            notice(
                f"Two windows of shards take about {format_size(needed)}, which the cache cannot keep, so training "
                "will wait for shards. Raise --data.cache_size, or lower --data.window."
            )

    def observe(self, batch: Batch, number: int) -> dict[str, int]:
        """Record all ranks' bad samples, stop if they are too many, and return the step's metrics about the data."""
        comm, sources = self._comm, self._dataset.sources
        own_drawn = np.bincount(self._dataset.sources_of(batch.sample_ids.numpy()), minlength=len(sources)).tolist()
        counts = [len(batch.bad), batch.truncated, batch.skipped_copies, *own_drawn]
        bad, truncated, skipped, *drawn = comm.add_up(counts)
        faults = [fault for found in comm.exchange("bad", batch.bad) for fault in found] if bad else []
        self._folder.append(BAD_SAMPLES, [{"step": number} | fault for fault in faults])
        self._check_bad(faults, self._folder.path / BAD_SAMPLES)
        self._check_copies(skipped)
        metrics = {"bad_samples": bad, "skipped_copies": skipped, "truncated_captions": truncated}
        metrics |= self._spec.workload.metrics(batch, comm)
        if len(sources) > 1:
            metrics |= {f"source_samples/{source.name}": count for source, count in zip(sources, drawn, strict=True)}
        return metrics

    def _check_copies(self, skipped: int) -> None:
        """The start only probes the training data, so here it may yet turn out to be mostly copies."""
        if skipped and not self._skipped:
            notice("Training skips its copies of the images that are scored. The metric skipped_copies counts them.")
        self._drawn += self._spec.settings.batch
        self._skipped += skipped
        if self._skipped > MOST_SKIPPED * max(self._drawn, len(self._dataset), FEWEST_JUDGED):
            raise UserError(
                f"{self._skipped:,} of the last {self._drawn:,} training samples were copies of images that are "
                f"scored.\n{SCORE_ON_OTHERS}"
            )

    def _check_bad(self, faults: list[dict[str, str]], listing: Path) -> None:
        if faults and self._bad.is_quiet:
            notice(f"A bad sample was replaced. {describe_fault(faults[0])} See {listing}.")
        if too_many := self._bad.add_batch(faults):
            raise UserError(
                f"{too_many}, above --data.max_bad_share {self._spec.config.data.max_bad_share:g}.\n"
                f"{describe_fault(faults[0])}\n{listing} lists them, and `dsclip check` finds them all."
            )
