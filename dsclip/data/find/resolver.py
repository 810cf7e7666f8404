"""Turns the values of --data.train or --data.val into a data set. Every command's data is resolved here.

The resolver decides how each source is read, and checks the outcome, whatever the layout. If no way of reading a source
works, or two do, it stops, and suggests only options that it has tried.

A source is one value of such a flag. A `Part` is one shard, table or folder of samples. An `Assembly` builds the
parts from a source's files, and its "stray" files are those that belong to no sample.
"""

import itertools
import uuid
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import partial
from pathlib import Path

from dsclip.config import DataConfig
from dsclip.config.values import OneOrMany, as_list
from dsclip.data.find import probing, source_checks, split_checks
from dsclip.data.find.assembly import Assembly
from dsclip.data.find.classes import Classes, ClassFinder, LabelledPart
from dsclip.data.find.dataset import Dataset, SourceSpec
from dsclip.data.find.mentions import MIN_IMAGES
from dsclip.data.find.requests import SourceRequest, absolute_if_local, requests_for, short_names
from dsclip.data.find.source_checks import SHOWN_REASONS
from dsclip.data.find.suggestions import advice, describe_working_options
from dsclip.data.part import ALSO_TRAINED_ON, NO_SPLIT, AmbiguousSource, NotData, Options, Part
from dsclip.data.pixel_range import PixelRange
from dsclip.data.read import caption_files, pairing, splits
from dsclip.data.read.cache import Cache
from dsclip.data.read.folders import Folder
from dsclip.data.read.python_data import PythonData, PythonRows
from dsclip.data.read.settings import LABEL_FROM_FOLDER, ReadSettings
from dsclip.data.read.shards import Shard
from dsclip.data.sample import IMAGE_EXTENSIONS
from dsclip.dist.comm import Comm
from dsclip.errors import UserError, require
from dsclip.utils.console import notice
from dsclip.utils.redaction import public_name
from dsclip.utils.units import pluralize

MAX_PARTS_EXCLUDED_AS_NAMES = 24
"""A source's own tables are no candidates for its file of class names. Only this many of its parts are ruled out."""
_CLASS_NAME_FILE_ENDINGS = (".txt", ".json", ".csv", ".tsv", ".names")


class Purpose(Enum):
    """What the data is for. That decides which split is read, and what the samples' captions are."""

    TRAINING = auto()
    """Reads the training split, with its captions or else with prompts for its labels."""
    VALIDATION = auto()
    """Reads the validation split, or else the test split, with captions as for training."""
    CLASSIFICATION = auto()
    """Reads the same split as validation, by its labels. A sample's one caption is the index of its class."""
    INDEX = auto()
    """Reads every image of every split, with any captions that it has."""


@dataclass(frozen=True)
class Resolver:
    """Finds the samples of sources, and decides how to read them. Every rank must call `dataset`."""

    config: DataConfig
    purpose: Purpose = Purpose.TRAINING
    comm: Comm = field(default_factory=Comm)
    pipe_cache_id: str = field(default_factory=lambda: uuid.uuid4().hex)
    """An id for the cached copies of pipe: shards. They are reused only by resolvers with the same id."""
    trust_count_files: bool = True
    """Whether to rely on count files such as sizes.json. If not, every shard is indexed now."""
    training_class_names: dict[str, str] = field(default_factory=dict)
    """The training data's name for each label, for a source whose labels have no names of their own."""
    pixel_range: PixelRange | None = None
    """The model's or the training data's range, for images of more than 8 bits in a source that states none."""
    allow_held_out: bool = False
    """Accepts a test split as training data. It is for commands that only copy the data, such as `dsclip pack`."""

    def dataset(self, values: OneOrMany, weights: Sequence[float] | None = None) -> Dataset:
        """Finds and counts the samples of these sources. Raises `UserError`, with advice, if one cannot be read."""
        require(as_list(values), "No data was given.")
        requests = requests_for(values, weights, self.config.timeout)
        sources = []
        seen_part_keys: set[str] = set()
        languages = [request.options.get("caption", self.config.caption) for request in requests]
        names = short_names(requests, languages if self.config.has_sentences else ())
        for request, name in zip(requests, names, strict=True):
            try:
                source = self._resolve(request)
            except AmbiguousSource as error:
                expects_sentences = self.config.has_sentences and self.purpose is Purpose.TRAINING
                remedy = advice(request, error.suggestions, self._resolve_on_this_rank, expects_sentences)
                raise UserError(f"{error}\n{remedy}") from None
            parts = _drop_repeated_parts(source, request, seen_part_keys) if len(requests) > 1 else source.parts
            if parts:
                sources.append(replace(source, name=name, parts=parts))
                self._print_notices(sources[-1], request)
        if self.purpose is Purpose.TRAINING:
            source_checks.require_one_pixel_range(sources)
        return Dataset(sources, self.config.window, Cache(self.config).retained_bytes)

    def _resolve(self, request: SourceRequest) -> SourceSpec:
        """Reads a source as images or as sentences. A run on sentences is scored on a source's images if it has any."""
        if not self.config.has_sentences or self.purpose not in (Purpose.TRAINING, Purpose.VALIDATION):
            return self._resolve_images(request)
        if self.purpose is Purpose.TRAINING or "source_text" in request.options:
            return self._read_sentences(request)
        try:
            return self._resolve_images(request)
        except AmbiguousSource as no_images:
            try:
                return self._read_sentences(request)
            except NotData as no_sentences:
                message = f"As images: {no_images}\nAs sentences: {no_sentences}"
                raise AmbiguousSource(message, no_images.suggestions) from None

    def _read_sentences(self, request: SourceRequest) -> SourceSpec:
        """Reads a source that consists of tables of sentences. Raises `NotData` if it holds anything else."""
        listing = request.list_files()
        loose_files = (tree.full_path(path) for tree in listing.trees for path in tree.paths)
        images = (name for name in loose_files if pairing.extension(name) in IMAGE_EXTENSIONS)
        if other_file := next(itertools.chain(map(public_name, listing.shards), images), None):
            raise NotData.about(other_file, "is not a table of sentences")
        return self._read(request, labelled=False, reads_sentences=True)

    def _resolve_images(self, request: SourceRequest) -> SourceSpec:
        """Reads a source by its captions or by its labels: as the user asked, or else by captions if it has any."""
        options, config = request.options, self.config
        asks_for_captions = options.get("labels") == "false" or bool(options.get("caption"))
        asks_for_labels = options.get("labels") == "true" or options.get("label", config.label)
        if self.purpose is Purpose.CLASSIFICATION or (asks_for_labels and not asks_for_captions):
            return self._read(request, labelled=True)
        if self.purpose is Purpose.INDEX or asks_for_captions or config.caption:
            return self._read(request, labelled=False)
        try:
            source = self._read(request, labelled=False)
        except NotData as no_captions:
            try:
                return self._read(request, labelled=True)
            except NotData as no_labels:
                lines = no_captions.message.splitlines() + no_labels.message.splitlines()[:2]
                message = "\n".join(dict.fromkeys(lines))  # both errors may begin with the same line
                raise AmbiguousSource(message, [*no_captions.suggestions, *no_labels.suggestions]) from None
        self._require_real_captions(source, request)
        return source

    def _resolve_on_this_rank(self, request: SourceRequest) -> SourceSpec:
        """Resolves a source without the other ranks, to try out a suggestion."""
        return replace(self, comm=Comm())._resolve(request)

    def _require_real_captions(self, source: SourceSpec, request: SourceRequest) -> None:
        """Raises `AmbiguousSource` if the captions are mostly numbers, or if the source may be meant as classes."""
        texts = [" ".join(sample.captions) for sample in probing.probe_samples(source.parts)]
        label_suggestions = [{"labels": "true"}, {"label": LABEL_FROM_FOLDER}]
        suggestions = [*label_suggestions, {"labels": "false"}]
        is_shard = source.parts[0].kind == Shard.kind  # a shard's text is always meant as a caption
        if not is_shard and source_checks.are_mostly_numbers(texts):
            message = f'The captions of {request.value} would hardly hold words, such as "{texts[0][:40]}".'
            raise AmbiguousSource(message, suggestions)
        most_lack_captions = source_checks.count_without_text(source.leftovers) > len(source)
        is_doubtful = source_checks.look_like_labels(texts) or most_lack_captions
        if is_doubtful and any(describe_working_options(request, label_suggestions, self._resolve_on_this_rank)):
            raise AmbiguousSource(f"{request.value} can be read by its class labels or by its captions.", suggestions)

    def _requested_split(self, options: Options) -> str | None:
        """Returns the split that the source's options name. If they name none: `ALL` for an index, and else None."""
        return options.get("split", splits.ALL if self.purpose is Purpose.INDEX else None)

    def _choose_splits(self, present_splits: set[str], options: Options) -> set[str]:
        """Returns the splits to read, of those that the source has."""
        is_validation = self.purpose is not Purpose.TRAINING
        return splits.select(present_splits - {ALSO_TRAINED_ON}, is_validation, self._requested_split(options))

    def _make_settings(self, options: Options, labelled: bool) -> ReadSettings:
        config = self.config if self.purpose is Purpose.TRAINING else replace(self.config, negatives=None)
        is_index = self.purpose is Purpose.INDEX
        settings = ReadSettings(
            config,
            labelled,
            self.pipe_cache_id,
            captions_optional=is_index and not labelled,
            keeps_columns=is_index,
            reads_every_split=self._requested_split(options) == splits.ALL,
        )
        return settings.with_options(options)

    def _read(self, request: SourceRequest, labelled: bool, reads_sentences: bool = False) -> SourceSpec:
        """Finds and checks a source's samples, with labels or with captions. Raises `NotData` if it has none."""
        listing = request.list_files()
        settings = replace(self._make_settings(request.options, labelled), reads_sentences=reads_sentences)
        assembly = Assembly(listing, settings, request.options, self.comm, self.trust_count_files)
        all_parts = assembly.parts(partial(self._choose_splits, options=request.options))
        if isinstance(request.value, PythonData):
            all_parts = [PythonRows(request.value, settings)]
            all_parts[0].survey()

        counts = _count_by_split(all_parts)
        split_sizes: dict[str, int | None] = dict.fromkeys(assembly.unopened_splits)  # their sizes are unknown
        split_sizes |= {split: count for split, count in counts.items() if count > 0}
        split_sizes.pop(ALSO_TRAINED_ON, None)
        chosen_splits = self._choose_splits(set(split_sizes), request.options)
        for part in all_parts:
            assembly.leftovers.add(part.survey_result.leftovers)
            part.select_splits(chosen_splits, assembly.leftovers)
        parts = sorted((part for part in all_parts if part.count), key=lambda part: part.kind)
        if not parts:
            raise source_checks.no_samples_error(request, assembly, set(split_sizes) - {NO_SPLIT})
        source_checks.require_few_undecodable(request, assembly.leftovers, counts.total(), self.config.max_bad_share)

        classes = None
        try:
            if labelled:
                labelled_parts = [part for part in all_parts if part.count or part.split != splits.OTHER]
                classes = self._find_classes(request, settings, assembly, labelled_parts)
        finally:  # these errors take precedence: a file that goes unread is the likelier cause of senseless labels
            if self.purpose is not Purpose.INDEX:
                chosen_counts = {split: counts[split] for split in chosen_splits}
                self._require_right_split(request, assembly, parts, set(split_sizes), chosen_counts)
                assembly.require_lists_used(class_names_file=classes.origin if classes else None)

        options = self._inferred_options(settings, parts, chosen_splits) | request.options
        if assembly.folder_level and all(isinstance(part, Folder) for part in all_parts):
            options.setdefault("label", LABEL_FROM_FOLDER)
        max_listed_captions = 0
        if classes:
            as_prompts = self.purpose is not Purpose.CLASSIFICATION
            parts = [LabelledPart(part, classes, as_prompts) for part in parts]
        elif not reads_sentences:
            if settings.negatives_field:
                probing.require_negatives(parts, settings.negatives_field)
            if max_listed_captions := self._choose_caption_files(request, settings, parts):
                options["caption"] = caption_files.LIST_FIELD
        source = SourceSpec(
            name="",  # `dataset` names it, since the name depends on the other sources
            parts=parts,
            weight=request.weight,
            leftovers=assembly.leftovers,
            location=request.value,
            options=options,
            splits=dict(sorted(split_sizes.items())),
            classes=classes,
            max_listed_captions=max_listed_captions,
            has_images=not reads_sentences,
        )
        return self._with_8_bit_images(source) if source.has_images else source

    def _require_right_split(
        self,
        request: SourceRequest,
        assembly: Assembly,
        parts: list[Part],
        present_splits: set[str],
        chosen_counts: dict[str, int],
    ) -> None:
        """Raises `AmbiguousSource` if held-out samples may be read for training, or training samples for scores.

        `chosen_counts` has the number of samples in each split that is read. A split that the user named is accepted.
        """
        if "split" in request.options:
            return
        is_training = self.purpose is Purpose.TRAINING
        opposite_splits = set(splits.HELD_OUT) if is_training else {"train"}
        first_split, last_split = min(chosen_counts), max(chosen_counts)
        reads_only_opposite = chosen_counts.keys() <= opposite_splits
        if reads_only_opposite and source_checks.count_without_text(assembly.leftovers) >= MIN_IMAGES:
            message = f"In {request.value}, only the {first_split} split has captions or labels that can be read."
            raise NotData(message, [{"split": first_split}])
        if len(present_splits) > 1:
            suggestions = [{"split": first_split or splits.TRAIN_AND_NONE}, {"split": last_split}]
            files = assembly.files_that_name_splits()
            split_checks.require_confirmed_names(request, files, assembly.stated_splits, suggestions)
        has_split_lists = bool(assembly.split_lists.split_of_image)
        split_checks.require_few_unsplit(request, parts, chosen_counts, has_split_lists)
        if is_training and not self.allow_held_out:
            split_checks.require_nothing_held_out(request, parts, present_splits, assembly.unsplit_folders)

    def _inferred_options(self, settings: ReadSettings, parts: list[Part], chosen_splits: set[str]) -> Options:
        """Returns the source options that state what was chosen, as far as one option holds for all the parts."""
        named_splits = chosen_splits - {NO_SPLIT}
        has_one_split = len(named_splits) == 1 and not any(NO_SPLIT in part.splits() for part in parts)
        options = {"split": min(named_splits)} if has_one_split else {}
        if all(part.survey_result.options == parts[0].survey_result.options for part in parts):
            options |= parts[0].survey_result.options
        text_flag = "label" if settings.labelled else "caption"
        for flag in (text_flag, "caption_lines", "encoding"):
            value, default = getattr(settings.config, flag), getattr(DataConfig, flag)
            if value != default:
                options.setdefault(flag, value)
        if settings.labelled and "label" not in options and not any(isinstance(part, Folder) for part in parts):
            options["labels"] = "true"
        return options

    def _find_classes(
        self, request: SourceRequest, settings: ReadSettings, assembly: Assembly, parts: list[Part]
    ) -> Classes:
        """Returns a labelled source's classes. A stray file that gives their names no longer counts as left out."""
        # A source such as flowers/train or labels.csv has its names beside it.
        path = Path(request.expanded_paths[0].name if request.expanded_paths else "")
        neighbours = sorted(map(str, path.parent.iterdir())) if path.is_file() else assembly.neighbouring_files()
        part_names = {part.name for part in parts[:MAX_PARTS_EXCLUDED_AS_NAMES]}
        nearby_files = [
            name
            for name in assembly.stray_files() + neighbours
            if name not in part_names and name.lower().endswith(_CLASS_NAME_FILE_ENDINGS)
        ]
        flag_group = "--eval" if self.purpose is Purpose.CLASSIFICATION else "--data"
        classes = ClassFinder(settings, parts, nearby_files, self.training_class_names, flag_group).find()
        for entry in list(assembly.leftovers.left_out):
            if entry["example"] == classes.origin:
                assembly.leftovers.recount_as_companion(entry)
        return classes

    def _choose_caption_files(self, request: SourceRequest, settings: ReadSettings, parts: list[Part]) -> int:
        """Makes the parts take captions from each sample's .json file, if its list of them includes the .txt's caption.

        Returns the length of the longest such list, or 0 if the parts stay as they are. Raises `AmbiguousSource` if
        the .txt files have several lines and the user has not said how to read those.
        """
        if settings.config.caption:
            return 0
        files = probing.probe_caption_files(parts, settings.config.encoding)
        needs_line_rule = files.have_several_lines and self.purpose is not Purpose.INDEX
        if needs_line_rule and settings.caption_lines(parts[0].address) == "auto":
            raise AmbiguousSource(
                f"The caption files in {request.value} have several lines, which may be one caption or one each.",
                [{"caption_lines": "separate"}, {"caption_lines": "joined"}],
            )
        if files.longest_json_list:
            list_settings = replace(settings, prefers_list=True)
            for part in parts:
                part.settings = list_settings
        return files.longest_json_list

    def _with_8_bit_images(self, source: SourceSpec) -> SourceSpec:
        """Returns the source with any images of more than 8 bits per channel scaled to 8 bits.

        They are scaled by the range that the source states, else by the model's, else by one inferred from a few.
        """
        if stated_range := source.options.get("pixels"):
            pixel_range = PixelRange.parse(stated_range)
        elif inferred_range := probing.infer_pixel_range(probing.probe_samples(source.parts)):
            pixel_range = self.pixel_range or inferred_range
        elif source.parts[0].kind == Shard.kind:  # `dsclip pack` may have scaled the images, and recorded the range
            return replace(source, pixel_range=PixelRange.of_shards_in(Path(source.parts[0].name).parent))
        else:
            return source
        parts: list[Part] = [probing.EightBitPart(part, pixel_range) for part in source.parts]
        options = source.options | {"pixels": str(pixel_range)}
        return replace(source, parts=parts, options=options, pixel_range=pixel_range)

    def _print_notices(self, source: SourceSpec, request: SourceRequest) -> None:
        """Tells the user what was left out of a source, and whether it merges several values or kinds of part."""
        lines = source.leftovers.lines()
        for line in lines[:SHOWN_REASONS]:
            notice(f"Left out {line}")
        if len(lines) > SHOWN_REASONS:
            notice(f"There are {len(lines) - SHOWN_REASONS} more reasons. `dsclip check` shows them all.")
        if self.purpose is Purpose.VALIDATION and request.value_count > 1:
            notice(
                f"{request.value} and {pluralize(request.value_count - 1, 'more value')} are scored as one source. "
                "To score them apart, end each in ::name=NAME."
            )
        if len(first_parts := probing.first_of_each_kind(source.parts)) > 1:
            examples = ", ".join(f"{part.kind} form ({part.name})" for part in first_parts)
            notice(f"{request.value} holds samples of several kinds, and all are read: {examples}.")


def _count_by_split(parts: list[Part]) -> Counter[str]:
    """Returns the number of samples in each split of these surveyed parts."""
    counts: Counter[str] = Counter()
    for part in parts:
        for split, count in part.survey_result.samples.items():
            counts[split or part.split] += count
    return counts


def _drop_repeated_parts(source: SourceSpec, request: SourceRequest, seen_part_keys: set[str]) -> list[Part]:
    """Returns the source's parts that no earlier source has, and adds keys for all its parts to `seen_part_keys`.

    A part is repeated where, for example, both a folder and a file in it are named.
    """
    options = sorted(request.options.items())
    part_of_key = {f"{absolute_if_local(part.address)} {part.count} {options}": part for part in source.parts}
    repeated_parts = {part for key, part in part_of_key.items() if key in seen_part_keys and part.kind != Folder.kind}
    seen_part_keys.update(part_of_key)
    if repeated_parts:
        example = min(part.name for part in repeated_parts)
        require(not request.weight, f"{example} is in two sources. Each file can have only one weight.")
        notice(f"Two sources both hold {pluralize(len(repeated_parts), 'file')}, such as {example}. Each is used once.")
    return [part for part in source.parts if part not in repeated_parts]


def open_dataset(
    values: OneOrMany, config: DataConfig, purpose: Purpose = Purpose.TRAINING, pixel_range: PixelRange | None = None
) -> Dataset:
    """Finds and counts the samples of these sources in a single process, without other ranks."""
    return Resolver(config, purpose, pixel_range=pixel_range).dataset(values)
