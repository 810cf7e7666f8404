"""`Part`, the base class of a shard, a table or a folder of samples, and the types that describe one.

A source is one value of a flag such as --data.train, and consists of parts. A count file, such as sizes.json, states
how many samples each shard holds.
"""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, TypedDict

import numpy as np

from dsclip.data.sample import BadSample, Sample
from dsclip.errors import UserError
from dsclip.utils.units import pluralize

Options = dict[str, str]
"""The options that follow a source's path, as in a.csv::caption=title."""


class AmbiguousSource(UserError):
    """A source cannot be read without further options from the user.

    `suggestions` are sets of options that might work. The resolver tries them, and shows the user those that do.
    """

    def __init__(self, message: str, suggestions: Sequence[Options] = (), reason: str = "") -> None:
        """`reason` is a short form of the message, for the list of files that are left out."""
        super().__init__(message, suggestions, reason)
        self.message, self.suggestions, self.reason = message, suggestions, reason

    def __str__(self) -> str:
        return self.message


class NotData(AmbiguousSource):
    """A file holds no samples of the wanted kind. It is an error if the user named the file, and else is left out."""

    @classmethod
    def about(cls, name: str, fault: str, advice: str = "", suggestions: Sequence[Options] = ()) -> "NotData":
        """Returns the error for the file `name`. `fault` completes a sentence that begins with that name."""
        return cls(f"{name} {fault}.\n{advice}".strip(), suggestions, f"it {fault}")


NO_SPLIT = ""
"""The split of a sample or a path that names none. Cached surveys store this value."""
ALSO_TRAINED_ON = "also in train"
"""The split that is given to a validation or test row whose image is in the training split too."""


class LeftOut(TypedDict):
    """Everything that was left out for one reason."""

    count: int
    unit: str
    """What is counted: "file", "row" or "sample"."""
    reason: str
    example: str


@dataclass
class Leftovers:
    """Counts the files, rows and samples of a source that are not used."""

    companions: int = 0
    """The number of files that usually come with a data set and hold no samples, such as a README or a count file."""
    left_out: list[LeftOut] = field(default_factory=list)

    def leave_out(self, count: int, unit: str, reason: str, example: str) -> None:
        """Counts files, rows or samples as left out. Only the first example of each reason is kept."""
        for entry in self.left_out:
            if (entry["unit"], entry["reason"]) == (unit, reason):
                entry["count"] += count
                return
        if count:
            self.left_out.append({"count": count, "unit": unit, "reason": reason, "example": example})

    def recount_as_companion(self, entry: LeftOut) -> None:
        """Moves one of the entry's files to the count of companions, because it has turned out to be used."""
        entry["count"] -= 1
        self.companions += 1
        self.left_out = [other for other in self.left_out if other["count"]]

    def add(self, other: "Leftovers") -> None:
        """Adds the counts of `other` to these."""
        self.companions += other.companions
        for entry in other.left_out:
            self.leave_out(**entry)

    def totals(self) -> str:
        """Returns the totals in words, such as "3 files, 12 rows", or the empty string if nothing is left out."""
        counts: Counter[str] = Counter()
        for entry in self.left_out:
            counts[entry["unit"]] += entry["count"]
        return ", ".join(pluralize(count, unit) for unit, count in sorted(counts.items()))

    def lines(self) -> list[str]:
        """Returns a line of text for each reason, commonest first."""
        lines = []
        for entry in sorted(self.left_out, key=lambda entry: -entry["count"]):
            example = entry["example"] if entry["count"] == 1 else f"such as {entry['example']}"
            lines.append(f"{pluralize(entry['count'], entry['unit'])}, {example}: {entry['reason']}.")
        return lines


class SurveyDetails(TypedDict, total=False):
    """The findings that only some kinds of part have. The cache stores them as JSON, under these keys."""

    held_out_folders: bool
    """Present, and true, if some samples lie in a folder such as val/ that has not been taken as a split."""
    class_names: list[str]
    """The names of numeric labels, where a Parquet file or a Python data set states them."""

    # Shards.
    declared: int | None
    """The number of samples according to a count file such as sizes.json."""
    indexed: bool
    """Whether the samples were counted by reading the shard, as opposed to taken from the count file."""
    first_count: int | None
    """The count file's number, if a run started with it and then found it to be too low."""
    copied: bool
    """Whether the shard is read from a copy in the cache, because it is remote or gzipped."""
    tag: str
    """The server's ETag or date for a remote shard."""

    # Tables.
    holds_images: bool
    """Whether the images are stored inside the table's file."""
    joins: bool
    """Whether a Parquet file repeats images, so that rows with the same image are joined into one sample."""
    roots: list[str]
    """The folders that the table's image paths are relative to."""

    # Tables and folders, whose images are separate files.
    spot_checks: list[tuple[int, int | None]]
    """A few rows, each with a digest of its files. They are checked again during a run, to detect changes."""
    newest_change: float
    """The latest ctime among the files that were looked at."""


@dataclass
class Survey:
    """What one rank finds out about a part at the start of a command. It is sent to the other ranks as JSON."""

    samples: dict[str, int] = field(default_factory=dict)
    """The number of samples in each split. Samples that name no split are under `NO_SPLIT`."""
    size: int | None = 0
    """The file's size in bytes, or None if its server does not give one."""
    content: int = 0
    """A digest of the content, which stays the same when the data is copied. For a URL, of the server's tag."""
    modified: float = 0
    """When a local file last changed."""
    cached_bytes: int = 0
    """The bytes that the part's copy takes in the cache, if it needs a copy."""
    leftovers: Leftovers = field(default_factory=Leftovers)
    refusal: Sequence[Any] = ()
    """If the file is not data, the arguments of the `NotData` error that says why."""
    labels: list[str] = field(default_factory=list)
    """The distinct class labels that have been seen."""
    options: Options = field(default_factory=dict)
    """The source options that name the columns which are read."""
    details: SurveyDetails = field(default_factory=lambda: SurveyDetails())

    def as_json(self) -> dict[str, Any]:
        """Returns the fields as JSON values. Empty fields are omitted, since there may be a million surveys to send."""
        leftovers = {} if self.leftovers == Leftovers() else vars(self.leftovers)
        fields = vars(self) | {"leftovers": leftovers}
        return {name: value for name, value in fields.items() if value or value is None}

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Survey":
        """Rebuilds a survey from the output of `as_json`."""
        survey = cls(**fields)
        survey.leftovers = Leftovers(**fields.get("leftovers", {}))
        return survey


class Part(ABC):
    """A shard, a table or a folder, whose samples are read by index. An epoch shuffles parts first, then samples.

    It is set up in two steps: `survey` counts the samples of every split, and `select_splits` chooses which to read.
    """

    name: str
    """The part's path or, if it is remote, its address without credentials."""
    settings: Any
    """The `ReadSettings` of the part's source."""
    kind = "files"
    """A source's parts of one kind are shuffled together, and the kinds are mixed in proportion."""
    split = NO_SPLIT
    """The split that the part's path names. It applies to the samples that name none themselves."""
    count = 0
    """The number of samples in the selected splits."""
    survey_result = Survey()
    """The result of `survey`. It is empty until then."""
    _selected_splits: Collection[str] | None = None
    """The keys of `survey_result.samples` that are read, or None if all are."""
    _row_splits: np.ndarray | None = None
    """The split of each row, where the rows have splits of their own."""
    _selected_rows: np.ndarray | None = None
    """The indices of the rows in the selected splits, once they have been needed."""

    @property
    def address(self) -> str:
        """The path, URL or command to read from. It may hold a credential, so it is never written or printed."""
        return self.name

    @property
    def initial_count(self) -> int:
        """The count before a wrong count file was corrected. Runs record it, so that they can still resume."""
        initial_count = self.survey_result.details.get("first_count")
        return self.count if initial_count is None else initial_count

    def survey(self) -> Survey:
        """Counts the samples. Raises `UserError` if the part turns out to be unusable."""
        return Survey({NO_SPLIT: self.count})

    def splits(self) -> set[str]:
        """Returns the splits in which the part has samples or, before its survey, the split that its path names."""
        if not self.survey_result.samples:
            return {self.split}
        return {split or self.split for split, count in self.survey_result.samples.items() if count}

    def select_splits(self, wanted: Collection[str], leftovers: Leftovers) -> None:
        """Restricts the part to the samples of the `wanted` splits, and counts the other samples in `leftovers`."""
        self.close()
        counts = self.survey_result.samples
        selected = [split for split in counts if (split or self.split) in wanted]
        self.count = sum(counts[split] for split in selected)
        self._selected_splits = selected if len(selected) < len(counts) else None
        for split in sorted(counts.keys() - selected):
            reason = unread_split_reason(split or self.split)
            leftovers.leave_out(counts[split], "sample", reason, f"one in {self.name}")

    def resplit(self, row_splits: Sequence[str]) -> None:
        """Replaces the split of every row, and the survey's counts with them. Call it after the survey."""
        self._row_splits = np.array(row_splits)
        self.survey_result.samples = dict(sorted(Counter(row_splits).items()))

    def _splits_of_rows(self) -> np.ndarray:
        assert self._row_splits is not None
        return self._row_splits

    def _row_of(self, index: int) -> int:
        """Converts an index among the selected samples to a row among the samples of every split."""
        if self._selected_splits is None:
            return index
        if self._selected_rows is None:
            is_selected = np.isin(self._splits_of_rows(), list(self._selected_splits))
            self._selected_rows = np.flatnonzero(is_selected)
        return int(self._selected_rows[index])

    def version(self) -> tuple[object, ...]:
        """Returns values for a cache key. While they stay the same, each index gives the same sample."""
        survey = self.survey_result
        return self.name, self.split, self._selected_splits, self.count, survey.size, survey.content, survey.modified

    @abstractmethod
    def key(self, index: int) -> str:
        """Returns the name under which the user can find a sample in this part."""

    @abstractmethod
    def read(self, index: int) -> Sample:
        """Returns a sample. Raises `BadSample` if this sample alone cannot be used."""

    def prepare(self) -> None:  # noqa: B027
        """Fills the cache with what `read` will need, unless another process is doing so. Any thread may call it."""

    def close(self) -> None:  # noqa: B027
        """Closes the part's files. The next read opens them again."""

    def text(self, index: int, role: str) -> bytes:
        """Returns a sample's caption file, where `role` is "txt" or "json". Raises `BadSample` if it has none."""
        raise BadSample("it has no caption files")


class PartView(Part):
    """Wraps another part. A subclass changes that part's samples, or selects some of them."""

    def __init__(self, wrapped: Part) -> None:
        self._wrapped = wrapped
        self.name, self.kind = wrapped.name, wrapped.kind
        self.survey_result, self.count = wrapped.survey_result, wrapped.count

    @property
    def address(self) -> str:
        return self._wrapped.address

    def _wrapped_index(self, index: int) -> int:
        """Converts an index in this view to the same sample's index in the wrapped part."""
        return index

    def key(self, index: int) -> str:
        return self._wrapped.key(self._wrapped_index(index))

    def read(self, index: int) -> Sample:
        return self._wrapped.read(self._wrapped_index(index))

    def version(self) -> tuple[object, ...]:
        return self._wrapped.version()

    def prepare(self) -> None:
        self._wrapped.prepare()

    def close(self) -> None:
        self._wrapped.close()


def unread_split_reason(split: str) -> str:
    """Returns the reason to show the user for leaving out the samples of this split."""
    if split == ALSO_TRAINED_ON:
        return "it is in the training split too, and counts only there"
    if split == NO_SPLIT:
        return "it is in no split; to read every sample, end the source in ::split=all"
    return f"its split is {split}; to read that, end the source in ::split={split}"
