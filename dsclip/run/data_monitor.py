"""Monitors the training batches for bad samples, copies of the evaluation images, and captions that are cut.

A bad sample is one that cannot be read or decoded. The loader replaces those and the copies with other samples.
"""

from pathlib import Path

import numpy as np

from dsclip.data.load import prefetch
from dsclip.data.load.bad_samples import BadSampleWatch
from dsclip.data.load.batch import Batch
from dsclip.data.load.readers import SCORE_ON_OTHERS
from dsclip.data.sample import describe_fault
from dsclip.data.truncation import Truncation
from dsclip.dist.comm import Comm
from dsclip.errors import UserError
from dsclip.run.spec import RunSpec
from dsclip.storage.run_folder import BAD_SAMPLES, RunFolder
from dsclip.utils.console import notice
from dsclip.utils.units import format_size

MAX_SKIPPED_FRACTION = 0.6
"""The check at start-up allows half of the samples to be copies. The rest is a margin for chance."""
MIN_JUDGED_SAMPLES = 1_000
"""The fraction is taken of at least this many samples, since among fewer it is mostly chance."""


class DataMonitor:
    """Counts what the loader had to replace, and stops the run if that is too much.

    Every rank must call its methods.
    """

    def __init__(self, spec: RunSpec, folder: RunFolder, comm: Comm) -> None:
        self._spec, self._dataset, self._folder, self._comm = spec, spec.training, folder, comm
        self._bad_sample_watch = BadSampleWatch(len(spec.training), spec.settings.batch, spec.config.data.max_bad_share)
        self._samples_drawn = self._copies_skipped = 0
        self._captions_drawn = self._captions_cut = 0

    def warn_if_cache_is_too_small(self) -> None:
        """Warns if the cache cannot hold the remote shards that are read together."""
        dataset = self._dataset
        if (needed_bytes := prefetch.cache_bytes_needed(dataset)) > dataset.cache_bytes:
            notice(
                f"Two windows of shards take about {format_size(needed_bytes)}, which the cache cannot keep, so "
                "training will wait for shards. Raise --data.cache_size, or lower --data.window."
            )

    def observe(self, batch: Batch, step_number: int) -> dict[str, int]:
        """Logs all ranks' bad samples and returns the step's data metrics.

        Raises if too many samples are bad or copies.
        """
        comm, sources = self._comm, self._dataset.sources
        source_indices = self._dataset.sources_of(batch.sample_ids.numpy())
        local_source_counts = np.bincount(source_indices, minlength=len(sources)).tolist()
        local_counts = [len(batch.bad_samples), batch.caption_count, batch.truncated, batch.skipped_copies]
        global_counts = comm.sum_counts(local_counts + local_source_counts)
        bad_count, caption_count, truncated_count, copy_count, *source_counts = global_counts
        faults_by_rank = comm.exchange("bad", batch.bad_samples) if bad_count else []
        faults = [fault for rank_faults in faults_by_rank for fault in rank_faults]
        self._folder.append(BAD_SAMPLES, [{"step": step_number} | fault for fault in faults])
        self._check_bad_samples(faults, self._folder.path / BAD_SAMPLES)
        self._check_copies(copy_count)
        self._count_cut_captions(truncated_count, caption_count)
        metrics = {
            "bad_samples": bad_count,
            "skipped_copies": copy_count,
            "truncated_captions": truncated_count,
        }
        metrics |= self._spec.workload.metrics(batch, comm)
        if len(sources) > 1:
            for source, count in zip(sources, source_counts, strict=True):
                metrics[f"source_samples/{source.name}"] = count
        return metrics

    def report_truncated_captions(self, period: str) -> None:
        """Says how many captions were cut in the steps that this process has taken, if any were.

        `period` names those steps in the message, as in "so far".
        """
        context_length = self._spec.model.context_length
        Truncation(self._captions_cut, self._captions_drawn, f"training captions {period}", context_length).notify()

    def _count_cut_captions(self, cut_count: int, caption_count: int) -> None:
        """Adds this step's captions to the totals, and reports them at the first step that cuts any."""
        had_cut_any = self._captions_cut > 0
        self._captions_cut += cut_count
        self._captions_drawn += caption_count
        if not had_cut_any:
            self.report_truncated_captions("so far")

    def _check_copies(self, skipped_copies: int) -> None:
        """Adds this step's skipped copies to the total, and raises if the training data is mostly copies.

        The check at start-up looks at only a few samples, so it can miss that.
        """
        if skipped_copies and not self._copies_skipped:
            notice("Training skips its copies of the images that are scored. The metric skipped_copies counts them.")
        self._samples_drawn += self._spec.settings.batch
        self._copies_skipped += skipped_copies
        judged_samples = max(self._samples_drawn, len(self._dataset), MIN_JUDGED_SAMPLES)
        if self._copies_skipped > MAX_SKIPPED_FRACTION * judged_samples:
            raise UserError(
                f"{self._copies_skipped:,} of the last {self._samples_drawn:,} training samples were copies of "
                f"images that are scored.\n{SCORE_ON_OTHERS}"
            )

    def _check_bad_samples(self, faults: list[dict[str, str]], log_path: Path) -> None:
        """Reports the first bad sample, and raises if the share of bad samples exceeds --data.max_bad_share.

        `faults` describes each of this step's bad samples.
        """
        if faults and self._bad_sample_watch.has_no_recent_faults:
            notice(f"A bad sample was replaced. {describe_fault(faults[0])} See {log_path}.")
        if excess_message := self._bad_sample_watch.add_batch(faults):
            raise UserError(
                f"{excess_message}, above --data.max_bad_share {self._spec.config.data.max_bad_share:g}.\n"
                f"{describe_fault(faults[0])}\n{log_path} lists them, and `dsclip check` finds them all."
            )
