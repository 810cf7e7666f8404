"""`SourceSpec`, which is one resolved source, and `Dataset`, which numbers the samples of several sources.

A `Part` is one shard, table or folder of samples. A stream is one source's parts of one kind, and a window is
the few parts of a stream whose samples are shuffled together.
"""

import array
import bisect
import itertools
import shlex
from collections import OrderedDict, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np

from dsclip.data.find.classes import Classes
from dsclip.data.order import Mix, Stream
from dsclip.data.part import NO_SPLIT, Leftovers, Options, Part
from dsclip.data.pixel_range import PixelRange
from dsclip.data.read import remote
from dsclip.data.sample import BadSample, Sample
from dsclip.utils.redaction import PIPE, shard_file
from dsclip.utils.seeds import derive_seed

SHOWN_CLASSES = 10
_SAMPLE_DEFINING_OPTIONS = (
    "split",
    "held_out",
    "image",
    "caption",
    "caption_lines",
    "encoding",
    "label",
    "pixels",
    "source_text",
)


@dataclass(frozen=True)
class SourceSpec:
    """One value of --data.train or --data.val, after the resolver has found its files and decided how to read them."""

    name: str
    """A short name that no other source in the data set has. Metrics are named by it."""
    parts: list[Part]
    weight: float | None = None
    leftovers: Leftovers = field(default_factory=Leftovers)
    location: str = ""
    """The value without its options and without credentials."""
    options: Options = field(default_factory=dict)
    """The options that reproduce how the source is read: the user's, and those that the resolver chose."""
    splits: dict[str, int | None] = field(default_factory=dict)
    """The number of samples in each split, whether it is read or not. None where its shards were not opened."""
    classes: Classes | None = None
    max_listed_captions: int = 0
    """The most captions seen in one sample's JSON, if those are read in place of its .txt, and otherwise 0."""
    pixel_range: PixelRange | None = None
    """The range by which its images with more than 8 bits per channel are scaled, if it has any."""
    has_images: bool = True
    """False for a table of sentences, whose samples have a source sentence in place of the image."""

    def __len__(self) -> int:
        return sum(part.count for part in self.parts)

    def describe(self) -> str:
        """Returns a phrase such as "1,000 samples in a.tar and 9 more"."""
        return _describe_parts(self.parts)

    def as_flag_value(self) -> str:
        """Returns a value for the flag that reads the source in this same way, such as a.csv::caption=title."""
        return "".join([self.location or self.name, *(f"::{name}={value}" for name, value in self.options.items())])

    def read_options(self) -> str:
        """Describes the options that decide the samples' captions and pixels, wherever the files lie.

        Runs and stores record this text, and a resumed run must have the same.
        """
        phrases = [f"{name}={self.options[name]}" for name in _SAMPLE_DEFINING_OPTIONS if name in self.options]
        if any(part.kind == "parquet" and len(part.survey_result.samples) > 1 for part in self.parts):
            phrases.append("each Parquet row in its own split")  # see `migrate/readings.py`
        if "split_column" in self.options:
            phrases.append(f"split_column={self.options['split_column']}")
        if classes := self.classes:
            digest = derive_seed(classes.names, classes.index_of, classes.templates)
            phrases.append(f"{len(classes.names)} classes such as {classes.prompts(0)[0]!r} ({digest:016x})")
        return ", ".join(phrases) or "captions"

    def record(self) -> dict[str, Any]:
        """Returns the source's entry in run.json and in the output of `dsclip check`."""
        named_splits = {split: count for split, count in self.splits.items() if split != NO_SPLIT}
        class_names = self.classes.names if self.classes else []
        return {"reading": self.as_flag_value(), "classes": class_names, "splits": named_splits}

    def files_digest(self) -> str:
        """Returns a digest of the parts' file names, counts and sizes. It stays the same when the files are moved."""
        return _digest_files(self.parts)

    def content_digest(self) -> str:
        """Returns the parts' hosts and a digest of their content. Only digests from the same hosts can be compared."""
        hosts = sorted({remote.host_of(part.name) for part in self.parts})
        digest = derive_seed([part.survey_result.content for part in self.parts])
        return f"{' '.join(hosts)} {digest:016x}"

    def differs_from(self, files: str | None, content: str | None) -> bool:
        """Returns whether the source has changed since `files_digest` and `content_digest` gave these results.

        A result that was not recorded is None, and is not compared.
        """
        old_hosts, _, old_digest = (content or "").rpartition(" ")
        hosts, _, digest = self.content_digest().rpartition(" ")
        if hosts == old_hosts == "pipe":  # the digest covers all of the output, and the command's tokens may be renewed
            return digest != old_digest
        has_other_files = files is not None and files != self.files_digest()
        return has_other_files or (hosts == old_hosts and digest != old_digest)


def _describe_parts(parts: Sequence[Part]) -> str:
    and_more = f" and {len(parts) - 1:,} more" if len(parts) > 1 else ""
    return f"{sum(part.count for part in parts):,} samples in {parts[0].name}{and_more}"


def _digest_files(parts: Sequence[Part]) -> str:
    files = []
    for part in parts:
        size = "" if part.survey_result.size == 0 else str(part.survey_result.size)
        name = shard_file(part.name) if part.name.startswith(PIPE) else Path(part.name.split("?")[0]).name
        files.append((name, part.initial_count, size))
    return f"{derive_seed(files):016x}"


class Dataset:
    """The parts of some sources, concatenated, so that each sample has one number.

    Of each stream, only as many parts as make up a window are kept open.
    """

    def __init__(self, parts: Sequence[Part] | Sequence[SourceSpec], window: int = 1, cache_bytes: int = 0) -> None:
        """Takes either sources or bare parts, which become one source.

        `window` is the number of parts that are shuffled together. `cache_bytes` is how much the cache is sure to keep.
        """
        if bare_parts := [part for part in parts if isinstance(part, Part)]:
            self.sources = [SourceSpec("data", bare_parts)]
        else:
            self.sources = [source for source in parts if isinstance(source, SourceSpec)]
        self.window, self.cache_bytes = window, cache_bytes
        self.has_images = all(source.has_images for source in self.sources)
        self.parts = [part for source in self.sources for part in source.parts]
        self.part_starts = np.cumsum([0, *(part.count for part in self.parts)])
        """The number of each part's first sample, and then the total number of samples."""
        self._starts_for_lookup = array.array("q", self.part_starts.tolist())  # numpy is slow at one number at a time
        self.source_starts = np.cumsum([0, *map(len, self.sources)])
        """The number of each source's first sample, and then the total number of samples."""
        self.streams = self._make_streams()
        self._stream_of_part = [index for index, stream in enumerate(self.streams) for _ in stream.part_indices]
        self._open_parts: dict[int, OrderedDict[int, Part]] = defaultdict(OrderedDict)
        """For each stream, its open parts by index, least recently used first."""
        self.max_open_windows = 1
        """How many windows of each stream may be open at once."""
        self.times_closed = 0
        """Counts the calls of `close`. Background work stops when it goes up."""

    def __len__(self) -> int:
        return int(self.part_starts[-1])

    def fractions(self, use_initial_counts: bool = False) -> list[Fraction]:
        """Returns each source's share of the samples that training draws: by its weight, or else by its size.

        `use_initial_counts` takes the sizes from before any wrong count file was corrected.
        """
        weights = []
        for source in self.sources:
            size = sum(part.initial_count if use_initial_counts else part.count for part in source.parts)
            weights.append(Fraction(str(source.weight or size)))  # through text, so that 0.1 is exactly a tenth
        total = sum(weights)
        return [weight / total for weight in weights]

    def _make_streams(self) -> list[Stream]:
        streams, first_part = [], 0
        for index, (source, source_fraction) in enumerate(zip(self.sources, self.fractions(), strict=True)):
            for _, parts_of_one_kind in itertools.groupby(source.parts, lambda part: part.kind):
                counts = [part.count for part in parts_of_one_kind]
                part_indices = range(first_part, first_part + len(counts))
                fraction = source_fraction * Fraction(sum(counts), len(source))
                streams.append(Stream(index, part_indices, sample_count=sum(counts), fraction=fraction))
                first_part = part_indices.stop
        return streams

    def order(self, seed: int) -> Mix:
        """Returns the order in which training draws the samples."""
        return Mix(self.part_starts, self.streams, self.window, seed)

    def _locate(self, number: int) -> tuple[Part, int]:
        """Returns a sample's part and its index in that part. If too many parts are then open, it closes one."""
        part_index = bisect.bisect_right(self._starts_for_lookup, number) - 1
        open_parts = self._open_parts[self._stream_of_part[part_index]]
        open_parts[part_index] = self.parts[part_index]
        open_parts.move_to_end(part_index)
        if len(open_parts) > self.max_open_windows * self.window:
            _, least_recent = open_parts.popitem(last=False)
            least_recent.close()
        return self.parts[part_index], number - self._starts_for_lookup[part_index]

    def read(self, number: int) -> Sample:
        """Returns the sample with this number, or raises `BadSample`."""
        part, index = self._locate(number)
        return part.read(index)

    def source_and_key(self, number: int) -> dict[str, str]:
        """Returns where the user can find a sample: its file or folder as "source", and its "key" in that."""
        part, index = self._locate(number)
        return {"source": part.name, "key": part.key(index)}

    def fault_record(self, number: int, cause: BadSample) -> dict[str, str]:
        """Returns a bad sample's row for bad_samples.jsonl."""
        return self.source_and_key(number) | cause.fields()

    def close(self) -> None:
        """Closes all files. The next read opens them again."""
        for open_parts in self._open_parts.values():
            for part in open_parts.values():
                part.close()
        self._open_parts.clear()
        self.times_closed += 1

    def describe(self) -> str:
        """Returns a phrase such as "1,000 samples in a.tar and 9 more"."""
        return _describe_parts(self.parts)

    def pixel_range(self) -> PixelRange | None:
        """Returns the pixel range of the first source that has one, or None."""
        return next(filter(None, (source.pixel_range for source in self.sources)), None)

    def leftovers(self) -> Leftovers:
        """Returns the sum of all the sources' leftovers."""
        leftovers = Leftovers()
        for source in self.sources:
            leftovers.add(source.leftovers)
        return leftovers

    def fingerprint(self) -> str:
        """Returns a text that is the same for the same files, wherever they have been moved to."""
        return f"{len(self):,} samples in {len(self.parts):,} parts, digest {_digest_files(self.parts)}"

    def layout(self) -> str:
        """Returns a text with a digest of the parts' sizes, which fix the order, given seed, window and fractions."""
        sizes = [[self.parts[index].initial_count for index in stream.part_indices] for stream in self.streams]
        return f"{sum(map(sum, sizes)):,} samples in {len(self.parts):,} parts, layout {derive_seed(sizes):016x}"

    def content_digests(self) -> list[str]:
        """Returns each source's content digest. Large files and folders are sampled for it, and not read whole."""
        return [source.content_digest() for source in self.sources]

    def version(self) -> list[tuple[object, ...]]:
        """Returns values for a cache key. They change with the files, and with how the files are read."""
        return [part.version() for part in self.parts]

    def sources_of(self, numbers: np.ndarray) -> np.ndarray:
        """Returns the index of the source of each of these samples."""
        return self.source_starts.searchsorted(numbers, side="right") - 1


def describe_reading(source: SourceSpec) -> dict[str, str]:
    """Returns lines for the user that say how a source is read, each under its heading."""
    lines = {"read as": shlex.quote(source.as_flag_value())}
    if classes := source.classes:
        ellipsis = ", ..." if len(classes.names) > SHOWN_CLASSES else ""
        shown = ", ".join(classes.names[:SHOWN_CLASSES]) + ellipsis
        origin = f" (named by {classes.origin})" if classes.origin else ""
        lines["classes"] = f'{len(classes.names):,}{origin}: {shown}; prompts such as "{classes.prompts(0)[0]}"'
    if split_sizes := source.record()["splits"]:
        sizes = (f"{split} {'not opened' if size is None else f'{size:,}'}" for split, size in split_sizes.items())
        lines["splits"] = ", ".join(sizes)
    if pixel_range := source.options.get("pixels"):
        lines["pixels"] = f"images deeper than 8 bits go from black to white over {pixel_range}"
    return lines
