"""From the values of --data.train or --data.val to a data set. Every command comes here, and nothing else decides.

It checks the outcome, whatever the layout. Where no reading is left, or two are, it stops, and offers only readings
that it has tried.
"""

import itertools
import re
import shlex
import uuid
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import partial
from pathlib import Path

from dsclip.config import DataConfig
from dsclip.config.values import Values, listed
from dsclip.data.find import probing, split_checks
from dsclip.data.find.assembly import Assembly
from dsclip.data.find.classes import Classes, Labelled, Naming, UnnamedLabels
from dsclip.data.find.dataset import Dataset, SourceSpec
from dsclip.data.find.listing import Listing
from dsclip.data.find.lists import FEWEST_IMAGES
from dsclip.data.find.requests import Request, absolute, requests_for, short_names
from dsclip.data.part import ALSO_TRAINED_ON, Leftovers, NotData, Options, Part, Unsettled
from dsclip.data.pixel_range import PixelRange
from dsclip.data.read import pairing, splits
from dsclip.data.read.cache import Cache
from dsclip.data.read.folders import Folder
from dsclip.data.read.python_data import PythonData, PythonRows
from dsclip.data.read.reading import FOLDER, Reading
from dsclip.data.read.shards import Shard
from dsclip.data.sample import Sample
from dsclip.dist.comm import Comm
from dsclip.errors import UserError, require
from dsclip.utils.console import notice
from dsclip.utils.units import counted

SHOWN_REASONS = 8
FEWEST_UNDECODABLE = 10
_NUMBER = re.compile(r"[\W\d_]+(e-?\d+)?")
MOST_TRIES, MOST_OFFERS = 24, 6
_AS_A_TABLE = "Any layout can be given as a table with the columns image, caption or label, and perhaps split."
_AS_ROWS = "Give only the rows and columns that you mean. data.image, data.caption and data.label can name the columns."


class Purpose(Enum):
    TRAINING = auto()
    """The training split, with captions or else with prompts for its labels."""
    VALIDATION = auto()
    """The same of the validation split, or else of the test split."""
    CLASSIFICATION = auto()
    """That split's labels. A sample's one caption is the index of its class."""
    INDEX = auto()
    """Every image of every split, with any captions that it has."""


@dataclass(frozen=True)
class Resolver:
    """Every rank must call its methods. Copies of pipe: shards are reused within one `scope`."""

    config: DataConfig
    purpose: Purpose = Purpose.TRAINING
    comm: Comm = field(default_factory=Comm)
    scope: str = field(default_factory=lambda: uuid.uuid4().hex)
    trust_counts: bool = True
    """If not, every shard is indexed now."""
    inherited: dict[str, str] = field(default_factory=dict)
    """Names for labels that have none of their own."""
    pixel_range: PixelRange | None = None
    """The model's or the training data's, for deep images in a source that states none."""
    only_copies: bool = False
    """Whether what training would read is only written again, as by `dsclip pack`. A test split alone may be."""

    def dataset(self, values: Values, weights: Sequence[float] | None = None) -> Dataset:
        """Find and count the samples of some sources."""
        require(listed(values), "No data was given.")
        requests, sources = requests_for(values, weights, self.config.timeout), []
        taken: set[str] = set()
        for request, name in zip(requests, short_names(requests), strict=True):
            try:
                source = self._settled(request)
            except Unsettled as doubt:
                raise UserError(f"{doubt}\n{self._advice(request, doubt.tries)}") from None
            if parts := _without_repeats(source, request, taken) if len(requests) > 1 else source.parts:
                sources.append(replace(source, name=name, parts=parts))
                self._remark_on(sources[-1], request)
        if self.purpose is Purpose.TRAINING:
            _require_one_pixel_range(sources)
        return Dataset(sources, self.config.window, Cache(self.config).kept_bytes)

    def _settled(self, request: Request) -> SourceSpec:
        """Captions come first. Labels are read where they are asked for, or nothing was meant as a caption."""
        options, config = request.options, self.config
        read = partial(self._read, request, request.listed())
        asks_for_captions = options.get("labels") == "false" or bool(options.get("caption"))
        asks_for_labels = options.get("labels") == "true" or options.get("label", config.label)
        if self.purpose is Purpose.CLASSIFICATION or (asks_for_labels and not asks_for_captions):
            return read(labelled=True)
        if self.purpose is Purpose.INDEX or asks_for_captions or config.caption:
            return read(labelled=False)
        try:
            source = read(labelled=False)
        except NotData as no_captions:
            try:
                return read(labelled=True)
            except NotData as no_labels:
                causes = dict.fromkeys(no_captions.message.splitlines() + no_labels.message.splitlines()[:2])
                raise Unsettled("\n".join(causes), [*no_captions.tries, *no_labels.tries]) from None
        self._require_true_captions(source, request)
        return source

    def _require_true_captions(self, source: SourceSpec, request: Request) -> None:
        texts = [" ".join(sample.captions) for sample in probing.some_samples(source.parts)]
        both = [{"labels": "true"}, {"label": FOLDER}, {"labels": "false"}]
        # Whoever makes a shard means its text as the caption.
        words = [] if source.parts[0].kind == Shard.kind else " ".join(texts).split()
        if 4 * sum(not _NUMBER.fullmatch(word) for word in words) < len(words):  # as in a file of boxes
            raise Unsettled(
                f'The captions of {request.value} would hardly hold words, such as "{texts[0][:40]}".', both
            )
        are_terse = len(texts) >= 8 and 2 * len(set(texts)) <= len(texts) and all(len(t.split()) <= 2 for t in texts)
        is_doubtful = are_terse or _without_text(source.leftovers) > len(source)
        if is_doubtful and next(self._offers(request, both[:2]), None):
            raise Unsettled(f"{request.value} can be read by its class labels or by its captions.", both)

    def _chosen_split(self, options: Options) -> str | None:
        return options.get("split", splits.ALL if self.purpose is Purpose.INDEX else None)

    def _wanted(self, present: set[str], options: Options) -> set[str]:
        chosen = self._chosen_split(options)
        return splits.wanted(present - {ALSO_TRAINED_ON}, self.purpose is not Purpose.TRAINING, chosen)

    def _read(self, request: Request, listing: Listing, labelled: bool) -> SourceSpec:
        config = self.config if self.purpose is Purpose.TRAINING else replace(self.config, negatives=None)
        is_index = self.purpose is Purpose.INDEX
        is_optional = is_index and not labelled
        reading = Reading(
            config,
            labelled,
            self.scope,
            captions_optional=is_optional,
            keeps_columns=is_index,
            reads_every_split=self._chosen_split(request.options) == splits.ALL,
        )
        reading = reading.with_options(request.options)
        assembly = Assembly(listing, reading, request.options, self.comm, self.trust_counts)
        every: list[Part] = assembly.parts(partial(self._wanted, options=request.options))
        if isinstance(request.value, PythonData):
            every = [PythonRows(request.value, reading)]
            every[0].survey()
        counts: Counter[str] = Counter()
        for part in every:
            for split, count in part.surveyed.samples.items():
                counts[split or part.split] += count
        sizes: dict[str, int | None] = {**dict.fromkeys(assembly.unopened_splits), **+counts}
        wanted = self._wanted(set(sizes), request.options)
        for part in every:
            assembly.leftovers.add(part.surveyed.leftovers)
            part.take(wanted, assembly.leftovers)
        parts = sorted((part for part in every if part.count), key=lambda part: part.kind)
        if not parts:
            raise _no_samples(request, assembly, set(sizes) - {"", ALSO_TRAINED_ON})
        _require_few_undecodable(request, assembly.leftovers, counts.total(), config.max_bad_share)
        classes = None
        try:
            if labelled:
                named = [part for part in every if part.count or part.split != splits.OTHER]
                classes = self._classes(request, reading, assembly, named)
        finally:  # a file that goes unread is the likelier cause of labels that make no sense
            if self.purpose is not Purpose.INDEX:
                read = {split: counts[split] for split in wanted}
                self._require_own_split(request, assembly, parts, set(sizes) - {ALSO_TRAINED_ON}, read)
                assembly.require_lists_used(classes.origin if classes else "")

        options = self._options(reading, parts, wanted) | request.options
        if assembly.folder_level and all(isinstance(part, Folder) for part in every):
            options.setdefault("label", FOLDER)
        sizes.pop(ALSO_TRAINED_ON, None)
        source = SourceSpec(
            "", parts, request.weight, assembly.leftovers, request.value, options, dict(sorted(sizes.items()))
        )
        if classes:
            views: list[Part] = [Labelled(part, classes, self.purpose is not Purpose.CLASSIFICATION) for part in parts]
            source = replace(source, parts=views, classes=classes)
        else:
            source = self._with_all_captions(source, reading)
        return self._in_eight_bits(source)

    def _require_own_split(
        self, request: Request, assembly: Assembly, parts: list[Part], present: set[str], read: dict[str, int]
    ) -> None:
        """Stop where the other side's samples may be among those that are `read`, which are counted by split."""
        if "split" in request.options:
            return
        is_training = self.purpose is Purpose.TRAINING
        others = set(splits.HELD_OUT) if is_training else {"train"}
        if read.keys() <= others and _without_text(assembly.leftovers) >= FEWEST_IMAGES:
            message = f"In {request.value}, only the {min(read)} split has captions or labels that can be read."
            raise NotData(message, [{"split": min(read)}])
        if len(present) > 1:
            by_names = [{"split": splits.TRAIN_AND_NONE if "" in read else min(read)}, {"split": max(read)}]
            split_checks.require_confirmed_names(request, assembly.split_files(), assembly.stated_splits, by_names)
        split_checks.require_few_unsplit(request, parts, read, has_lists=bool(assembly.lists.split_of))
        if is_training and not self.only_copies:
            split_checks.require_nothing_held_out(request, parts, present, assembly.unsplit_folders)

    def _options(self, reading: Reading, parts: list[Part], wanted: set[str]) -> Options:
        """Those that spell out what was chosen, as far as one option can say it for all the parts."""
        named = wanted - {""}
        has_one_split = len(named) == 1 and not any("" in part.splits() for part in parts)
        options = {"split": min(named)} if has_one_split else {}
        if all(part.surveyed.options == parts[0].surveyed.options for part in parts):
            options |= parts[0].surveyed.options
        role = "label" if reading.labelled else "caption"
        for flag in (role, "caption_lines", "encoding"):
            if (value := getattr(reading.config, flag)) != getattr(DataConfig, flag):
                options.setdefault(flag, value)
        if reading.labelled and "label" not in options and not any(isinstance(part, Folder) for part in parts):
            options["labels"] = "true"
        return options

    def _classes(self, request: Request, reading: Reading, assembly: Assembly, parts: list[Part]) -> Classes:
        # A source such as flowers/train or labels.csv has its names beside it.
        own = Path(request.matches[0].name if request.matches else "")
        beside = sorted(map(str, own.parent.iterdir())) if own.is_file() else assembly.neighbours()
        nearby = [
            name
            for name in assembly.strays() + beside
            if name not in {part.name for part in parts[:MOST_TRIES]}
            and name.lower().endswith((".txt", ".json", ".csv", ".tsv", ".names"))
        ]
        group = "--eval" if self.purpose is Purpose.CLASSIFICATION else "--data"
        classes = Naming(reading, parts, nearby, self.inherited, group).classes()
        for entry in [each for each in assembly.leftovers.left_out if each["example"] == classes.origin]:
            assembly.leftovers.take_back(entry)
        return classes

    def _with_all_captions(self, source: SourceSpec, reading: Reading) -> SourceSpec:
        if reading.negatives:
            probing.require_negatives(source.parts, reading.negatives)
        if reading.config.caption:
            return source
        have_lines, listed = probing.caption_files(source.parts, reading.config.encoding)
        if (
            have_lines
            and self.purpose is not Purpose.INDEX
            and reading.caption_lines(source.parts[0].address) == "auto"
        ):
            raise Unsettled(
                f"The caption files in {source.location} have several lines, which may be one caption or one each.",
                [{"caption_lines": "separate"}, {"caption_lines": "joined"}],
            )
        if listed:
            with_list = replace(reading, prefers_list=True)
            for part in source.parts:
                part.reading = with_list
            source = replace(source, options=source.options | {"caption": pairing.LIST_FIELD}, listed_captions=listed)
        return source

    def _in_eight_bits(self, source: SourceSpec) -> SourceSpec:
        """Deep images take the range that the source states, else the model's, else one that holds a few of them."""
        if stated := source.options.get("pixels"):
            levels = PixelRange.parse(stated)
        elif probed := probing.pixel_range(probing.some_samples(source.parts)):
            levels = self.pixel_range or probed
        elif source.parts[0].kind == Shard.kind:
            return replace(source, pixel_range=PixelRange.of_shards_in(Path(source.parts[0].name).parent))
        else:
            return source
        parts: list[Part] = [probing.EightBits(part, levels) for part in source.parts]
        return replace(source, parts=parts, options=source.options | {"pixels": str(levels)}, pixel_range=levels)

    def _offers(self, request: Request, tries: Sequence[Options], with_unnamed: bool = False) -> Iterator[str]:
        """A line for each of these, or for what it leads to, that gives samples. This rank tries them on its own.

        `with_unnamed` adds the readings by a column of labels that lack only a file of their names.
        """
        unnamed = []
        alone, waiting = replace(self, comm=Comm()), [_combined(request.options, more) for more in reversed(tries)]
        seen, outcomes = [request.options], set()
        while waiting and len(seen) <= MOST_TRIES:
            if (options := waiting.pop()) in seen:
                continue
            seen.append(options)
            try:
                source = alone._settled(replace(request, options=options))
            except UserError as error:
                if with_unnamed and isinstance(error, UnnamedLabels) and options.get("label") and not error.tries:
                    unnamed.append(options | {"class_names": "FILE"})
                further = error.tries if isinstance(error, Unsettled) else []
                fitting = (more for more in reversed(further) if options.keys().isdisjoint(more.keys() - {"ignore"}))
                waiting += [_combined(options, more) for more in fitting]
                continue
            probed = list(probing.some_samples(source.parts))
            outcome = (len(source), *((sample.checksum(), len(sample.captions)) for sample in probed))
            if probed and outcome not in outcomes:
                outcomes.add(outcome)
                spelled = shlex.quote(replace(source, options=options).spelled())
                yield f"  {spelled}   ({counted(len(source), 'sample')}, {_example(source, probed[0])})"
        for options in unnamed:
            spelled = shlex.quote(SourceSpec("", [], location=request.value, options=options).spelled())
            yield f"  {spelled}   (its labels are no words, so FILE must give their names)"

    def _advice(self, request: Request, tries: Sequence[Options]) -> str:
        if isinstance(request.value, PythonData):  # which takes no options
            return _AS_ROWS
        offers = list(itertools.islice(self._offers(request, tries, with_unnamed=True), MOST_OFFERS))
        if not offers:
            return _AS_A_TABLE
        others = ", and end its other values alike" if request.values > 1 else ""
        return "\n".join(
            [f"If one of these is what you mean, give it in the source's place{others}:", *offers, _AS_A_TABLE]
        )

    def _remark_on(self, source: SourceSpec, request: Request) -> None:
        lines = source.leftovers.lines()
        for line in lines[:SHOWN_REASONS]:
            notice(f"Left out {line}")
        if len(lines) > SHOWN_REASONS:
            notice(f"There are {len(lines) - SHOWN_REASONS} more reasons. `dsclip check` shows them all.")
        if self.purpose is Purpose.VALIDATION and request.values > 1:
            notice(
                f"{request.value} and {counted(request.values - 1, 'more value')} are scored as one source. "
                "To score them apart, end each in ::name=NAME."
            )
        if len(kinds := probing.first_of_each_kind(source.parts)) > 1:
            examples = ", ".join(f"{part.kind} form ({part.name})" for part in kinds)
            notice(f"{request.value} holds samples of several kinds, and all are read: {examples}.")


def _require_one_pixel_range(sources: list[SourceSpec]) -> None:
    """Two cameras have two ranges, and one camera's dark and bright images have one. Only the user knows which."""
    deep = [(source, source.pixel_range) for source in sources if source.pixel_range]
    require(
        len({str(levels) for _, levels in deep}) < 2 or all(levels.is_window for _, levels in deep),
        "These sources' images are deeper than 8 bits, and their values suggest different ranges:\n"
        + "".join(f"  {source.location}::pixels={levels}\n" for source, levels in deep)
        + "End each source in ::pixels=BLACK..WHITE, with one range for the images of one device.",
    )


def _without_text(leftovers: Leftovers) -> int:
    return sum(each["count"] for each in leftovers.left_out if each["reason"] in (pairing.NO_CAPTION, pairing.NO_LABEL))


def _require_few_undecodable(request: Request, leftovers: Leftovers, samples: int, limit: float) -> None:
    """Images in a format such as HEIC are lost as bad samples are, so they have the same limit."""
    entries = [each for each in leftovers.left_out if each["reason"].endswith(pairing.CANNOT_BE_DECODED)]
    count = sum(each["count"] for each in entries)
    if count >= FEWEST_UNDECODABLE and count > limit * (samples + count):
        raise UserError(
            f"{request.value} has {count:,} images that cannot be decoded, such as {entries[0]['example']}, "
            f"beside {counted(samples, 'sample')}.\nSave them as JPEG or PNG. To do without them, raise "
            "--data.max_bad_share."
        )


def _combined(options: Options, more: Options) -> Options:
    patterns = (pattern for each in (options, more) if "ignore" in each for pattern in each["ignore"].split(","))
    ignored = ",".join(dict.fromkeys(patterns))
    return options | more | ({"ignore": ignored} if ignored else {})


def _example(source: SourceSpec, sample: Sample) -> str:
    if classes := source.classes:
        return f"{len(classes.names)} classes: {', '.join(classes.names[:3])}"
    return f"{counted(len(sample.captions), 'caption')} such as {sample.captions[0][:60]!r}"


def _no_samples(request: Request, assembly: Assembly, present: set[str]) -> Unsettled:
    """The error for a source that gives nothing, with its likeliest cause."""
    if present:
        wanted = request.options.get("split", "train")
        message = f"{request.value} has no {wanted} split, only {', '.join(sorted(present))}."
        return Unsettled(message, [{"split": split} for split in sorted(present)])
    refusals = list(assembly.refusals.values())[:2]
    reasons = [f"Left out {line}" for line in assembly.leftovers.lines()[:SHOWN_REASONS]]
    message = "\n".join([f"There are no samples in {request.value}.", *map(str, refusals), *reasons])
    tries = [options for refusal in refusals for options in refusal.tries]
    # Captions that fit no image are a fault to name, and not a reason to train on the folders' names.
    return Unsettled(message, [*tries, {"labels": "true"}]) if assembly.has_lost_captions else NotData(message, tries)


def _without_repeats(source: SourceSpec, request: Request, taken: set[str]) -> list[Part]:
    """Its parts that no earlier source has, as one may where both a folder and a file in it are named."""
    options = sorted(request.options.items())
    parts = {f"{absolute(part.address)} {part.count} {options}": part for part in source.parts}
    repeats = {part for key, part in parts.items() if key in taken and part.kind != Folder.kind}
    taken.update(parts)
    if repeats:
        example = min(part.name for part in repeats)
        require(not request.weight, f"{example} is in two sources. Each file can have only one weight.")
        notice(f"Two sources both hold {counted(len(repeats), 'file')}, such as {example}. Each is used once.")
    return [part for part in source.parts if part not in repeats]


def open_dataset(
    values: Values, config: DataConfig, purpose: Purpose = Purpose.TRAINING, pixel_range: PixelRange | None = None
) -> Dataset:
    """For a process on its own."""
    return Resolver(config, purpose, pixel_range=pixel_range).dataset(values)
