"""Counts the samples in a data set's parts at the start of a command. The ranks and their workers share the work.

A `Part` is one shard, table or folder of samples. To "index" a shard is to read it through and count its
samples. A count file, such as sizes.json, declares the shards' counts so that this can be spared.
"""

import json
import math
import statistics
from collections.abc import Callable, Sequence
from typing import Any

from dsclip.config import DataConfig
from dsclip.data.part import Part, Survey
from dsclip.data.read import changes
from dsclip.data.read.shards import Shard
from dsclip.data.workers import Workers, default_workers
from dsclip.dist.comm import Comm
from dsclip.errors import require
from dsclip.utils.console import notice, progress_bar
from dsclip.utils.units import pluralize

FIRST_REMOTE_CHECKS = 2
"""How many remote shards are indexed at first to check their count files. Each costs a download."""
MESSAGE_CHARACTERS = 2**21  # torch's store refuses a message above 8 MiB
MAX_SPOT_CHECKS = 256


def _exchange_long_list(label: str, results: list[Any], comm: Comm) -> list[list[Any]]:
    """Returns every rank's `results`. They are sent as JSON, in as many messages as their length needs."""
    text = json.dumps(results)
    longest_length = max(comm.exchange(label, len(text)))
    starts = range(0, longest_length, MESSAGE_CHARACTERS)
    rounds = [comm.exchange(label, text[start : start + MESSAGE_CHARACTERS]) for start in starts]
    return [json.loads("".join(rank_messages)) for rank_messages in zip(*rounds, strict=True)]


def map_across_ranks(job: Callable[[int], Any], count: int, label: str, config: DataConfig, comm: Comm) -> list[Any]:
    """Returns `job(n)` for each n in `range(count)`, on every rank. The ranks and their workers share the calls.

    The results must be JSON values. `label` names the progress bar.
    """
    local_tasks = range(comm.rank, count, comm.world)
    # The rank itself only waits, so its core can work too.
    max_workers = default_workers() + 1 if config.workers is None else config.workers
    worker_count = min(max_workers, len(local_tasks)) if len(local_tasks) > 1 else 0
    results = []
    with Workers(job, worker_count) as workers, progress_bar(len(local_tasks), label, delay=2, leave=False) as bar:
        for result in workers.map(local_tasks):
            results.append(result)
            bar.update()
    results_by_rank = _exchange_long_list(label, results, comm) if comm.world > 1 else [results]
    # The tasks were dealt to the ranks in turn, so this puts the results back in order.
    return [results_by_rank[task % comm.world][task // comm.world] for task in range(count)]


def survey(parts: Sequence[Part], config: DataConfig, comm: Comm) -> None:
    """Surveys each part on one rank, and sets the part's `survey_result` on every rank."""

    def survey_one(index: int) -> dict[str, Any]:
        try:
            return parts[index].survey().as_json()
        finally:
            parts[index].close()

    counts = comm.exchange("parts", len(parts))
    require(len(set(counts)) == 1, f"Ranks find different numbers of data files, {counts}. All need the same data.")
    surveys = map_across_ranks(survey_one, len(parts), "indexing", config, comm)
    for part, fields in zip(parts, surveys, strict=True):
        part.survey_result = Survey.from_json(fields)


def choose_spot_checks(shards: Sequence[Shard]) -> None:
    """Marks a few shards to be checked closely for changes. A remote one is marked only if it is the first shard.

    That is because checking a pipe: command means downloading its shard again.
    """
    checked_indices = set(changes.evenly_spaced(len(shards), MAX_SPOT_CHECKS))
    for index, shard in enumerate(shards):
        shard.is_spot_checked = (index == 0) if shard.is_remote else (index in checked_indices)


def check_declared_counts(shards: Sequence[Shard], config: DataConfig, comm: Comm) -> None:
    """Checks the count files, by indexing the shards whose declared counts fit their sizes worst.

    It indexes more for as long as wrong counts turn up. Indexing all the shards of a large set would take hours, which
    is what count files are there to avoid.
    """

    def index_shards(selected: Sequence[Shard]) -> None:
        for shard in selected:
            shard.trusts_count_file = False
        survey(selected, config, comm)

    unchecked = [shard for shard in shards if not shard.survey_result.details["indexed"]]
    if unchecked:
        median = statistics.median(map(_bytes_per_sample, unchecked))
        # Furthest from the median first. The logarithm makes half the median as far off as twice the median.
        unchecked.sort(key=lambda shard: -abs(math.log(_bytes_per_sample(shard) / median)))
    round_size = FIRST_REMOTE_CHECKS if any(shard.is_remote for shard in unchecked) else config.window
    while unchecked:
        suspects, unchecked = unchecked[:round_size], unchecked[round_size:]
        index_shards(suspects)
        if not any(map(_is_miscounted, suspects)):
            break
        round_size *= 2
    if any(not label.isdecimal() for shard in shards for label in shard.survey_result.labels):
        # Labels that are names, unlike numbers, are all known only once every shard has been read.
        index_shards(unchecked)
    if miscounted := list(filter(_is_miscounted, shards)):
        example = miscounted[0]
        true_count = sum(example.survey_result.samples.values())
        declared_count = example.survey_result.details["declared"]
        notice(
            f"The count files are wrong about {pluralize(len(miscounted), 'shard')}, "
            "and the shards' own counts are used. "
            f"{example.name} holds {pluralize(true_count, 'sample')}, not {declared_count:,}."
        )


def _bytes_per_sample(shard: Shard) -> float:
    """Returns the size of a shard that has not been indexed, divided by its declared count."""
    declared_count = shard.survey_result.details["declared"]
    assert declared_count
    return (shard.survey_result.size or 1) / declared_count


def _is_miscounted(shard: Shard) -> bool:
    """Returns whether a count file gives the shard another number of samples than its survey found."""
    declared_count = shard.survey_result.details["declared"]
    return declared_count is not None and declared_count != sum(shard.survey_result.samples.values())
