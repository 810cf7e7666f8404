"""A part of a data set, which is a shard, a table or a folder, and what it holds besides samples."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from dsclip.data.sample import BadSample, Sample
from dsclip.errors import UserError
from dsclip.utils.units import counted

Options = dict[str, str]
"""A source's own options, as in a.csv::caption=title."""


class Unsettled(UserError):
    """A source cannot be read as it is named. `tries` are options that might settle it, and have yet to be tried."""

    def __init__(self, message: str, tries: Sequence[Options] = (), reason: str = "") -> None:
        """`reason` is what to say of a file in a list of those that are left out."""
        super().__init__(message, tries, reason)
        self.message, self.tries, self.reason = message, tries, reason

    def __str__(self) -> str:
        return self.message


class NotData(Unsettled):
    """A file holds no samples of the kind that is looked for. Unless the user named it, it is only left out."""

    @classmethod
    def about(cls, name: str, fault: str, advice: str = "", tries: Sequence[Options] = ()) -> "NotData":
        """`fault` completes a sentence that begins with the file's name."""
        return cls(f"{name} {fault}.\n{advice}".strip(), tries, f"it {fault}")


ALSO_TRAINED_ON = "also in train"
"""In place of the split of a held-out row whose image is trained on."""


@dataclass
class Leftovers:
    """What was found that is neither a sample nor part of one."""

    companions: int = 0
    """Files that are known to come with data sets, such as a README or a count file."""
    left_out: list[dict[str, Any]] = field(default_factory=list)
    """For each reason: the `reason`, a `count` of some `unit`, and an `example`."""

    def leave_out(self, count: int, unit: str, reason: str, example: str) -> None:
        """Count files, rows or samples as left out. A reason keeps its first example."""
        for entry in self.left_out:
            if (entry["unit"], entry["reason"]) == (unit, reason):
                entry["count"] += count
                return
        if count:
            self.left_out.append({"count": count, "unit": unit, "reason": reason, "example": example})

    def take_back(self, entry: dict[str, Any]) -> None:
        """One of the entry's files has turned out to be of use."""
        entry["count"] -= 1
        self.companions += 1
        self.left_out = [each for each in self.left_out if each["count"]]

    def add(self, other: "Leftovers") -> None:
        """Take over other leftovers."""
        self.companions += other.companions
        for entry in other.left_out:
            self.leave_out(**entry)

    def totals(self) -> str:
        """Such as "3 files, 12 rows", or the empty string if nothing is left out."""
        counts: Counter[str] = Counter()
        for entry in self.left_out:
            counts[entry["unit"]] += entry["count"]
        return ", ".join(counted(count, unit) for unit, count in sorted(counts.items()))

    def lines(self) -> list[str]:
        """A line for each reason, commonest first."""
        lines = []
        for entry in sorted(self.left_out, key=lambda entry: -entry["count"]):
            example = entry["example"] if entry["count"] == 1 else f"such as {entry['example']}"
            lines.append(f"{counted(entry['count'], entry['unit'])}, {example}: {entry['reason']}.")
        return lines


@dataclass
class Survey:
    """What one rank finds out about a part at the start, and tells the others as JSON."""

    samples: dict[str, int] = field(default_factory=dict)
    """The number of samples in each split. Those that name no split are under the empty string."""
    size: int | None = 0
    """The file's bytes, or None where a server does not say."""
    content: int = 0
    """A digest of the content, which is the same wherever the data is copied to; or else of a server's tag for it."""
    modified: float = 0
    """When a local file last changed."""
    cached_bytes: int = 0
    """The room that a copy takes in the cache, if the part needs one."""
    leftovers: Leftovers = field(default_factory=Leftovers)
    refusal: Sequence[Any] = ()
    """If the file is not data, the arguments of the `NotData` that says why."""
    labels: list[str] = field(default_factory=list)
    """The different class labels, as far as they have been seen."""
    options: Options = field(default_factory=dict)
    """The options that spell out the columns that are read."""
    details: dict[str, Any] = field(default_factory=dict)
    """What only this kind of part needs."""

    def as_json(self) -> dict[str, Any]:
        """The fields that say anything. There may be a survey for each of a million shards."""
        fields = vars(self) | {"leftovers": self.leftovers != Leftovers() and vars(self.leftovers)}
        return {name: value for name, value in fields.items() if value or value is None}

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Survey":
        """The inverse of `as_json`."""
        survey = cls(**fields)
        survey.leftovers = Leftovers(**fields.get("leftovers", {}))
        return survey


class Part(ABC):
    """The unit that is shuffled first. Its samples are read by number."""

    name: str
    """Its path or, if it is remote, its public name. It holds no credential."""
    reading: Any
    """Its source's `Reading`."""
    kind = "files"
    """A source's parts of one kind are shuffled together, and the kinds are mixed in proportion."""
    split = ""
    """The split that its path names, for the samples that name none themselves."""
    count = 0
    surveyed = Survey()
    _taken: Collection[str] | None = None
    """The keys of `surveyed.samples` that are read, unless all are."""
    _row_splits: np.ndarray | None = None
    _taken_rows: np.ndarray | None = None

    @property
    def address(self) -> str:
        """What it is read from. It may hold a credential, so it is never written or printed."""
        return self.name

    @property
    def first_count(self) -> int:
        """Its count before any correction in mid-run. A run is known by it, so that a correction does not end it."""
        return self.surveyed.details.get("first_count", self.count)

    def survey(self) -> Survey:
        """Count the samples, and raise `UserError` if the part is seen to be unusable."""
        return Survey({"": self.count})

    def splits(self) -> set[str]:
        """The splits that it has samples of or, before its survey, that its path names."""
        if not self.surveyed.samples:
            return {self.split}
        return {split or self.split for split, count in self.surveyed.samples.items() if count}

    def take(self, wanted: Collection[str], leftovers: Leftovers) -> None:
        """Number the samples of the wanted splits, and count the others as left out."""
        self.close()
        samples = self.surveyed.samples
        taken = [split for split in samples if (split or self.split) in wanted]
        self.count = sum(samples[split] for split in taken)
        self._taken = taken if len(taken) < len(samples) else None
        for split in sorted(samples.keys() - taken):
            leftovers.leave_out(samples[split], "sample", other_split(split or self.split), f"one in {self.name}")

    def resplit(self, row_splits: Sequence[str]) -> None:
        """Give each row its split, after the survey."""
        self._row_splits = np.array(row_splits)
        self.surveyed.samples = dict(sorted(Counter(row_splits).items()))

    def _splits_of_rows(self) -> np.ndarray:
        assert self._row_splits is not None
        return self._row_splits

    def _row_of(self, index: int) -> int:
        """The row, among those of every split, of the sample with this index."""
        if self._taken is None:
            return index
        if self._taken_rows is None:
            self._taken_rows = np.flatnonzero(np.isin(self._splits_of_rows(), list(self._taken)))
        return int(self._taken_rows[index])

    def version(self) -> tuple[object, ...]:
        """What must be the same for the same numbers to mean the same samples."""
        surveyed = self.surveyed
        return self.name, self.split, self._taken, self.count, surveyed.size, surveyed.content, surveyed.modified

    @abstractmethod
    def key(self, index: int) -> str:
        """The name under which the user can find a sample."""

    @abstractmethod
    def read(self, index: int) -> Sample:
        """A sample, or `BadSample` if this one alone cannot be used."""

    def prepare(self) -> None:  # noqa: B027
        """Fill the cache with what reading will need, unless another process is at it. Safe in any thread."""

    def close(self) -> None:  # noqa: B027
        """Let go of files. The next read opens them again."""

    def text(self, index: int, role: str) -> bytes:
        """A sample's file in the role txt or json, or `BadSample`."""
        raise BadSample("it has no caption files")


class View(Part):
    """Another part's samples, of which a subclass changes or chooses some."""

    def __init__(self, whole: Part) -> None:
        self._whole = whole
        self.name, self.kind, self.surveyed, self.count = whole.name, whole.kind, whole.surveyed, whole.count

    @property
    def address(self) -> str:
        return self._whole.address

    def _in_whole(self, index: int) -> int:
        return index

    def key(self, index: int) -> str:
        return self._whole.key(self._in_whole(index))

    def read(self, index: int) -> Sample:
        return self._whole.read(self._in_whole(index))

    def version(self) -> tuple[object, ...]:
        return self._whole.version()

    def prepare(self) -> None:
        self._whole.prepare()

    def close(self) -> None:
        self._whole.close()


def other_split(split: str) -> str:
    """The reason to give for leaving out a split."""
    if split == ALSO_TRAINED_ON:
        return "it is in the training split too, and counts only there"
    if not split:
        return "it is in no split; to read every sample, end the source in ::split=all"
    return f"its split is {split}; to read that, end the source in ::split={split}"
