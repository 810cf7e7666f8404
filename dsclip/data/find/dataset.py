"""A data set: the parts of some sources, with one number for each sample."""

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
from dsclip.data.part import Leftovers, Options, Part
from dsclip.data.pixel_range import PixelRange
from dsclip.data.read import remote
from dsclip.data.sample import BadSample, Sample
from dsclip.utils.redaction import PIPE, shard_file
from dsclip.utils.seeds import derive_seed

SHOWN_CLASSES = 10


@dataclass(frozen=True)
class SourceSpec:
    """One value of --data.train or --data.val, as the resolver has settled it."""

    name: str
    """Short, and unlike that of any other source in the data set. Metrics are named by it."""
    parts: list[Part]
    weight: float | None = None
    leftovers: Leftovers = field(default_factory=Leftovers)
    location: str = ""
    """The public name of the value, without its options."""
    options: Options = field(default_factory=dict)
    """Those that spell out the reading."""
    splits: dict[str, int | None] = field(default_factory=dict)
    """The samples in each split that it has, read or not. None where its shards were not opened."""
    classes: Classes | None = None
    listed_captions: int = 0
    """The most captions seen in a sample's JSON, where that is read in place of its .txt."""
    pixel_range: PixelRange | None = None
    """Black and white in its images that are deeper than 8 bits, if it has any."""

    def __len__(self) -> int:
        return sum(part.count for part in self.parts)

    def describe(self) -> str:
        """The number of samples, and where they are."""
        return _describe(self.parts)

    def spelled(self) -> str:
        """A value for the flag that gives this same reading."""
        return "".join([self.location or self.name, *(f"::{name}={value}" for name, value in self.options.items())])

    def meaning(self) -> str:
        """What decides its samples' captions and pixels, wherever its files lie. A resumed run must have the same."""
        deciding = ("split", "held_out", "image", "caption", "caption_lines", "encoding", "label", "pixels")
        words = [f"{name}={self.options[name]}" for name in deciding if name in self.options]
        if any(part.kind == "parquet" and len(part.surveyed.samples) > 1 for part in self.parts):
            words.append("each Parquet row in its own split")  # see `migrate/readings.py`
        if "split_column" in self.options:
            words.append(f"split_column={self.options['split_column']}")
        if classes := self.classes:
            digest = derive_seed(classes.names, classes.index_of, classes.templates)
            words.append(f"{len(classes.names)} classes such as {classes.prompts(0)[0]!r} ({digest:016x})")
        return ", ".join(words) or "captions"

    def record(self) -> dict[str, Any]:
        """For run.json and `dsclip check`."""
        named = {split: count for split, count in self.splits.items() if split}
        return {"reading": self.spelled(), "classes": self.classes.names if self.classes else [], "splits": named}

    def files(self) -> str:
        """A digest of the parts' names, counts and sizes, which is the same wherever they are moved to."""
        return _files_digest(self.parts)

    def content(self) -> str:
        """Where the parts are, and a digest of what they hold. Digests from different places cannot be compared."""
        places = sorted({remote.place(part.name) for part in self.parts})
        return f"{' '.join(places)} {derive_seed([part.surveyed.content for part in self.parts]):016x}"

    def differs_from(self, files: str | None, content: str | None) -> bool:
        """Whether it has changed since `files` and `content` gave these. None stands for what is not known."""
        old_place, _, old_digest = (content or "").rpartition(" ")
        place, _, digest = self.content().rpartition(" ")
        if place == old_place == "pipe":  # each command's output is in the digest, and its words may be renewed
            return digest != old_digest
        return files not in (None, self.files()) or (place == old_place and digest != old_digest)


def _describe(parts: Sequence[Part]) -> str:
    others = f" and {len(parts) - 1:,} more" if len(parts) > 1 else ""
    return f"{sum(part.count for part in parts):,} samples in {parts[0].name}{others}"


def _files_digest(parts: Sequence[Part]) -> str:
    files = []
    for part in parts:
        size = "" if part.surveyed.size == 0 else str(part.surveyed.size)
        name = shard_file(part.name) if part.name.startswith(PIPE) else Path(part.name.split("?")[0]).name
        files.append((name, part.first_count, size))
    return f"{derive_seed(files):016x}"


class Dataset:
    """Parts laid end to end, so that one number names a sample. Only a window's worth of each stream stay open."""

    def __init__(self, parts: Sequence[Part] | Sequence[SourceSpec], window: int = 1, cache_bytes: int = 0) -> None:
        """Bare parts are taken as one source. `cache_bytes` is the bytes of copies that the cache is sure to keep."""
        loose = [part for part in parts if isinstance(part, Part)]
        self.sources = (
            [SourceSpec("data", loose)] if loose else [part for part in parts if isinstance(part, SourceSpec)]
        )
        self.window, self.cache_bytes = window, cache_bytes
        self.parts = [part for source in self.sources for part in source.parts]
        self.starts = np.cumsum([0, *(part.count for part in self.parts)])
        """The number of each part's first sample, and then the number of samples."""
        self._firsts = array.array("q", self.starts.tolist())  # numpy is slow at one number at a time
        self.source_starts = np.cumsum([0, *map(len, self.sources)])
        self.streams = self._streams()
        self._stream_of_part = [index for index, stream in enumerate(self.streams) for _ in stream.parts]
        self._open: dict[int, OrderedDict[int, Part]] = defaultdict(OrderedDict)
        self.open_windows = 1
        self.times_closed = 0
        """Work in the background ends when this goes up."""

    def __len__(self) -> int:
        return int(self.starts[-1])

    def fractions(self, as_first_counted: bool = False) -> list[Fraction]:
        """Each source's fraction of the samples that training draws."""
        sizes = (
            sum(part.first_count if as_first_counted else part.count for part in each.parts) for each in self.sources
        )
        weights = [Fraction(str(source.weight or size)) for source, size in zip(self.sources, sizes, strict=True)]
        total = sum(weights)
        return [weight / total for weight in weights]

    def _streams(self) -> list[Stream]:
        streams, first = [], 0
        for index, (source, fraction) in enumerate(zip(self.sources, self.fractions(), strict=True)):
            for _, of_one_kind in itertools.groupby(source.parts, lambda part: part.kind):
                counts = [part.count for part in of_one_kind]
                parts = range(first, first + len(counts))
                streams.append(Stream(index, parts, sum(counts), fraction * Fraction(sum(counts), len(source))))
                first = parts.stop
        return streams

    def order(self, seed: int) -> Mix:
        """The order in which training draws the samples."""
        return Mix(self.starts, self.streams, self.window, seed)

    def _locate(self, number: int) -> tuple[Part, int]:
        which = bisect.bisect_right(self._firsts, number) - 1
        open_parts = self._open[self._stream_of_part[which]]
        open_parts[which] = self.parts[which]
        open_parts.move_to_end(which)
        if len(open_parts) > self.open_windows * self.window:
            _, least_recent = open_parts.popitem(last=False)
            least_recent.close()
        return self.parts[which], number - self._firsts[which]

    def read(self, number: int) -> Sample:
        """The sample with this number, or `BadSample`."""
        part, index = self._locate(number)
        return part.read(index)

    def name(self, number: int) -> dict[str, str]:
        """The file and the key under which the user can find a sample."""
        part, index = self._locate(number)
        return {"source": part.name, "key": part.key(index)}

    def fault(self, number: int, cause: BadSample) -> dict[str, str]:
        """A bad sample's row in bad_samples.jsonl."""
        return self.name(number) | cause.fields()

    def close(self) -> None:
        """Let go of all files. The next read opens them again."""
        for open_parts in self._open.values():
            for part in open_parts.values():
                part.close()
        self._open.clear()
        self.times_closed += 1

    def describe(self) -> str:
        """The number of samples, and where they are."""
        return _describe(self.parts)

    def pixel_range(self) -> PixelRange | None:
        """That of the first source with images deeper than 8 bits."""
        return next(filter(None, (source.pixel_range for source in self.sources)), None)

    def leftovers(self) -> Leftovers:
        """What all the sources hold besides their samples."""
        leftovers = Leftovers()
        for source in self.sources:
            leftovers.add(source.leftovers)
        return leftovers

    def fingerprint(self) -> str:
        """The same for the same files, wherever they have been moved to."""
        return f"{len(self):,} samples in {len(self.parts):,} parts, digest {_files_digest(self.parts)}"

    def layout(self) -> str:
        """All that the order depends on, besides the seed, the window and the sources' fractions."""
        sizes = [[self.parts[index].first_count for index in stream.parts] for stream in self.streams]
        return f"{sum(map(sum, sizes)):,} samples in {len(self.parts):,} parts, layout {derive_seed(sizes):016x}"

    def content(self) -> list[str]:
        """Changes when the files do. Large files and folders are sampled, and not read whole."""
        return [source.content() for source in self.sources]

    def version(self) -> list[tuple[object, ...]]:
        """Changes with the files and with how they are read, so that what is derived from the samples can be reused."""
        return [part.version() for part in self.parts]

    def sources_of(self, numbers: np.ndarray) -> np.ndarray:
        """The index of each of these samples' sources."""
        return self.source_starts.searchsorted(numbers, side="right") - 1


def describe_reading(source: SourceSpec) -> dict[str, str]:
    """Lines that say how a source is read."""
    lines, record = {"read as": shlex.quote(source.spelled())}, source.record()
    if classes := source.classes:
        shown = ", ".join(classes.names[:SHOWN_CLASSES]) + (", ..." if classes.names[SHOWN_CLASSES:] else "")
        origin = f" (named by {classes.origin})" if classes.origin else ""
        lines["classes"] = f'{len(classes.names):,}{origin}: {shown}; prompts such as "{classes.prompts(0)[0]}"'
    if record["splits"]:
        sizes = (f"{split} {'not opened' if size is None else f'{size:,}'}" for split, size in record["splits"].items())
        lines["splits"] = ", ".join(sizes)
    if levels := source.options.get("pixels"):
        lines["pixels"] = f"images deeper than 8 bits go from black to white over {levels}"
    return lines
