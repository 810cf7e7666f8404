"""Finds a labelled source's classes: a name in words for each label, and the prompts that are made from it.

A `Part` is one shard, table or folder of samples. A "synset" is a WordNet id, such as ImageNet's n01440764.
"""

import functools
import os
import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module
from typing import NamedTuple

from dsclip.data.find.class_names import NAMES_FILE, NO_LABEL, Names, canonical_label, parse_class_names
from dsclip.data.part import AmbiguousSource, NotData, Part, PartView
from dsclip.data.read import splits
from dsclip.data.read.row import is_image_name
from dsclip.data.read.settings import ReadSettings
from dsclip.data.sample import MAX_TEXT_BYTES, BadSample, Sample, decode_text, read_file
from dsclip.errors import UserError, require

IMAGENET = "imagenet"
TEMPLATES_FILE = "zeroshot_classification_templates.txt"
MAX_NEARBY_FILES = 50
FROM_LABELS = ""
"""The origin of class names that are the labels themselves."""
_PLACEHOLDER = re.compile(r"\{c?\}", re.IGNORECASE)
_SYNSET = re.compile(r"n\d{8}")
# A synset or a number, as in 001.Albatross, or an index letter, as in /a/abbey. A letter must follow.
_NUMBER_PREFIX = re.compile(r"^((n\d{8}|\d+)[\s._-]+|/\w/)(?=.*[^\W\d_])")
# A synset, an answer to a question that is not given, several labels in one, or a camera's folder.
_NOT_A_NAME = re.compile(r"n\d{8}|(?i:true|false|yes|no)|.*\|.*|\d{3}[A-Z_]{5}")
_CLASS_LIST_FILE_NAME = re.compile("class|label|name|categor", re.IGNORECASE)


class UnnamedLabels(AmbiguousSource):
    """The labels are not words, and no file gives their names."""


class Classes(NamedTuple):
    """A source's classes. Older releases hashed its `repr`, so the class and its fields must keep their names."""

    names: list[str]
    index_of: dict[str, int]
    """Maps each label to the index of its class in `names`."""
    templates: list[str]
    """The prompts, each with {} in place of the class name."""
    origin: str
    """The file or flag that the names come from, or `FROM_LABELS`."""
    given: Names | None
    """The names as a flag or classnames.txt gave them, or None if neither did."""

    def class_index(self, label: str) -> int:
        """Returns the index of a label's class. Raises `BadSample` if it is missing, `UserError` if unknown."""
        if canonical_label(label) == NO_LABEL:
            raise BadSample("it has no label")
        if (index := self.index_of.get(canonical_label(label))) is None:
            raise UserError(f"The label {label} has no name among the {len(self.names):,} in {self.origin}.")
        return index

    def prompts(self, index: int) -> list[str]:
        """Returns each template, filled in with the name of the class with this index."""
        return [_PLACEHOLDER.sub(lambda _: self.names[index], template) for template in self.templates]


class LabelledPart(PartView):
    """Replaces each sample's label with its class's prompts or, without `as_prompts`, with its class's index."""

    def __init__(self, wrapped: Part, classes: Classes, as_prompts: bool) -> None:
        super().__init__(wrapped)
        self._classes = classes
        self._captions_of_class = functools.cache(classes.prompts) if as_prompts else lambda index: [str(index)]

    def read(self, index: int) -> Sample:
        sample = super().read(index)
        labels = list(dict.fromkeys(sample.captions))
        if len(labels) > 1:
            raise BadSample("it has several labels", ", ".join(labels[:3]))
        class_index = self._classes.class_index(labels[0])
        captions, class_name = self._captions_of_class(class_index), self._classes.names[class_index]
        return Sample(sample.image, captions, label=class_name, columns=sample.columns)

    def version(self) -> tuple[object, ...]:
        return super().version(), self._classes


def _normalise_spaces(name: str) -> str:
    """Replaces each run of underscores or white space with one space."""
    return " ".join(name.replace("_", " ").split())


def _is_words(name: str) -> bool:
    """Returns whether a name would make sense in a prompt."""
    is_split_name = splits.from_folders(name) and name.lower() != "train"  # a train is also a vehicle
    describes_layout = splits.is_generic_name(name) or is_split_name
    return any(map(str.isalpha, name)) and not _NOT_A_NAME.fullmatch(name) and not describes_layout


def _are_words(names: Collection[str]) -> bool:
    """Returns whether the names all make sense in prompts, and differ in more than numbers, unlike class_1, class_2."""
    letters_only = {re.sub(r"[\d\W_]+", "", name.lower()) for name in names}
    return all(map(_is_words, names)) and len(letters_only - {"train"}) > 1


def _labels_as_names(labels: list[str]) -> dict[str, str]:
    """Returns each label as words. If all begin with a number, that is dropped, unless it is what tells them apart."""
    without_numbers = {label: _normalise_spaces(_NUMBER_PREFIX.sub("", label)) for label in labels}
    stay_distinct = len(set(without_numbers.values())) == len(labels) or all(map(_SYNSET.match, labels))
    are_numbered = all(map(_NUMBER_PREFIX.match, labels))
    return without_numbers if stay_distinct and are_numbered else {label: _normalise_spaces(label) for label in labels}


def _imagenet_names(synsets: list[str]) -> dict[str, str]:
    """Maps ImageNet-1k's synsets to open_clip's names, and any other of the `synsets` to its first name in WordNet."""
    imagenet_info = import_module("timm.data").ImageNetInfo
    imagenet_22k, synsets_1k = imagenet_info("imagenet-22k"), imagenet_info("imagenet-1k").label_names()
    wordnet_names = {
        synset: imagenet_22k.label_name_to_description(synset).partition(",")[0]
        for synset in {*imagenet_22k.label_names()} & {*synsets}
    }
    return wordnet_names | dict(zip(synsets_1k, import_module("open_clip").IMAGENET_CLASSNAMES, strict=True))


def _nonblank_lines(content: bytes, file: str, encoding: str) -> list[str]:
    """Decodes a file's content into its non-blank lines. Raises `UserError` if it does not decode or has none."""
    try:
        text = decode_text(content, encoding)
    except BadSample as cause:
        raise UserError(f"In {file}, {cause}.") from None
    lines = [line.rstrip() for line in text.splitlines() if line.strip()]
    require(lines, f"{file} is empty.")
    return lines


def _read_text_file(path: str, flag: str) -> bytes:
    try:
        return read_file(os.path.expanduser(path), MAX_TEXT_BYTES, "file")
    except BadSample as cause:
        raise UserError(f"{flag} takes a text file or imagenet, and {cause}.") from None


class _MatchedClasses(NamedTuple):
    """The class names, and the index among them of each label's class."""

    names: list[str]
    index_of: dict[str, int]


def _match_labels(labels: list[str], names: Names, origin: str) -> _MatchedClasses:
    """Matches the sorted labels to class names. Raises `UserError` if they do not fit. `origin` is for its message.

    A label is looked up in a mapping of names. In a list, it is matched by number, else by name, else by position.
    """
    index_by_position = {label: index for index, label in enumerate(labels)}
    if isinstance(names, dict):
        missing = [label for label in labels if label not in names]
        require(not missing, f"{origin} has no name for the label {''.join(missing[:1])}.")
        as_words = _labels_as_names([names[label] for label in labels])
        return _MatchedClasses([as_words[names[label]] for label in labels], index_by_position)

    if all(label.isdecimal() for label in labels):
        counts_from_one = "0" not in labels and labels[-1:] == [str(len(names))]
        first_label = 1 if counts_from_one else 0
        require(
            max(map(int, labels), default=0) < first_label + len(names),
            f"Labels count from 0 and reach {''.join(labels[-1:])}, but {origin} has {len(names)} class names.",
        )
        index_by_number = {str(first_label + index): index for index in range(len(names))}
        return _MatchedClasses(names, index_by_number)

    index_of_name = {_normalise_spaces(name).lower(): index for index, name in enumerate(names)}
    index_by_name = {}
    for label, words in _labels_as_names(labels).items():
        index = index_of_name.get(_normalise_spaces(label).lower(), index_of_name.get(words.lower()))
        if index is not None:
            index_by_name[label] = index
    if len(index_by_name) == len(labels):
        # If the names that match no label all stand at the top of the list, they may be a header.
        extra_name_count = len(names) - len(labels)
        may_have_header = extra_name_count > 0 and min(index_by_name.values(), default=0) == extra_name_count
        require(
            not may_have_header or origin in (NAMES_FILE, IMAGENET),
            f"In {origin}, {names[0]!r} is no label. Delete it if it is a header, or move it down.",
        )
        return _MatchedClasses(names, index_by_name)

    require(
        len(labels) == len(names),
        f"There are {len(labels)} labels and {len(names)} class names. Give one name for each label, in sorted order.",
    )
    for index, label in enumerate(labels):
        require(
            index_by_name.get(label, index) == index,
            f"The class names would pair the label {label} with {names[index]}. List them in the labels' sorted order.",
        )
    return _MatchedClasses(names, index_by_position)


@dataclass(frozen=True)
class ClassFinder:
    """Finds the class names and the prompt templates for one source's labels."""

    settings: ReadSettings
    parts: Sequence[Part]
    """The parts of every split, so that each split gets the same classes."""
    nearby_files: Sequence[str]
    """Files in or beside the source that may hold the names."""
    training_names: dict[str, str]
    """The training data's name for each label, for a source that is scored beside it."""
    flag_group: str
    """--data or --eval, for messages."""

    def find(self) -> Classes:
        """Returns the source's classes. Raises `UserError` if there are fewer than two, or they lack usable names."""
        distinct_labels = {canonical_label(label) for part in self.parts for label in part.survey_result.labels}
        distinct_labels.discard(NO_LABEL)
        are_numbers = all(label.isdecimal() for label in distinct_labels)
        labels = sorted(distinct_labels, key=int if are_numbers else str)
        given_names, origin = self._given_names(labels)
        names, origin = (given_names, origin) if given_names else self._inferred_names(labels)
        matched = _match_labels(labels, names, origin)
        class_names = [" ".join(name.split()) for name in matched.names]
        if len(class_names) < 2:
            raise NotData(
                f"The only class would be {''.join(labels)}. Name the folder that holds one folder for each class."
            )
        has_empty_name = not all(any(map(str.isalnum, name)) for name in class_names)
        require(not has_empty_name, f"{origin or 'The data'} has an empty class name.")
        require(not given_names or len(set(class_names)) > 1, f"{origin} calls every class {class_names[0]}.")
        come_from_the_data = origin in (FROM_LABELS, self.parts[0].name)
        if come_from_the_data and not _are_words(class_names):
            raise self._unnamed_labels_error(labels)
        return Classes(class_names, matched.index_of, self._templates(), origin, given_names)

    def _given_names(self, labels: list[str]) -> tuple[Names | None, str]:
        """Returns the names from the class_names flag or classnames.txt, or None, together with their origin."""
        config = self.settings.config
        if (config.class_names or "").lower() == IMAGENET:
            if labels and all(map(_SYNSET.fullmatch, labels)):
                return _imagenet_names(labels), IMAGENET
            return list(import_module("open_clip").IMAGENET_CLASSNAMES), IMAGENET
        lines, origin = self._read_lines(config.class_names, "class_names", NAMES_FILE)
        return (parse_class_names(lines, labels, origin) if lines else None), origin

    def _read_lines(self, path: str | None, flag: str, default_file: str) -> tuple[list[str], str]:
        """Returns the lines and the name of the file at `path`, which is the value of `flag`.

        Without a path it reads `default_file`, which CLIP_benchmark puts beside its shards. If that is absent too, both
        results are empty.
        """
        if path:
            content: bytes | None = _read_text_file(path, f"{self.flag_group}.{flag}")
        else:
            content = self.settings.read_nearby_file(self.parts[0].address, default_file)
        if content is None:
            return [], ""
        file = path or default_file
        return _nonblank_lines(content, file, self.settings.config.encoding), file

    def _inferred_names(self, labels: list[str]) -> tuple[Names, str]:
        """Returns names and their origin where the user gave none. Raises `UnnamedLabels` if there are none.

        It tries the data's own metadata, the training data's names, the labels themselves, ImageNet, and nearby files.
        """
        for part in self.parts:
            stated_names = part.survey_result.details.get("class_names")
            if stated_names and all(map(str.isdecimal, labels)):
                as_words = _labels_as_names(stated_names)
                if all(map(_SYNSET.fullmatch, stated_names)):
                    as_words |= _imagenet_names(stated_names)
                return [as_words[name] for name in stated_names], self.parts[0].name
        if labels and self.training_names.keys() >= set(labels):
            return self.training_names, "--data.class_names"
        as_words = _labels_as_names(labels)
        if len(labels) < 2 or _are_words(as_words.values()):
            return as_words, FROM_LABELS
        if all(map(_SYNSET.fullmatch, labels)):
            imagenet_names = _imagenet_names(labels)
            if imagenet_names.keys() >= set(labels):
                return imagenet_names, "ImageNet"
        nearby_files = self.nearby_files[:MAX_NEARBY_FILES]
        names_of_file = {file: names for file in nearby_files if (names := self._names_in_nearby_file(file, labels))}
        distinct_namings = {tuple(_match_labels(labels, names, file).names) for file, names in names_of_file.items()}
        if len(distinct_namings) == 1:
            first_file = next(iter(names_of_file))
            return names_of_file[first_file], first_file
        raise self._unnamed_labels_error(labels, list(names_of_file))

    def _names_in_nearby_file(self, file: str, labels: list[str]) -> Names | None:
        """Returns the names in a file that the user did not point to, but only if they clearly belong to the labels."""
        with suppress(UserError):
            lines = _nonblank_lines(_read_text_file(file, flag=""), file, self.settings.config.encoding)
            names = parse_class_names(lines, labels, file)
            is_class_list = _CLASS_LIST_FILE_NAME.search(os.path.basename(file)) and len(names) == len(labels)
            fits_labels = isinstance(names, dict) or (is_class_list and all(map(str.isdecimal, labels)))
            class_names = _match_labels(labels, names, file).names
            if fits_labels and _are_words(class_names) and not any(map(is_image_name, class_names)):
                return names
        return None

    def _unnamed_labels_error(self, labels: list[str], candidate_files: Sequence[str] = ()) -> UnnamedLabels:
        example = next((label for label in labels if not _is_words(label)), "".join(labels[:1]))
        return UnnamedLabels(
            f"A label such as {example} is no class name in words, and would make a meaningless prompt.\n"
            f"If the labels are classes, give their names in a file, with {self.flag_group}.class_names.",
            [{"class_names": file} for file in candidate_files],
        )

    def _templates(self) -> list[str]:
        """Returns the prompt templates: ImageNet's, those in a file, or else the default one."""
        config = self.settings.config
        if (config.templates or config.class_names or "").lower() == IMAGENET:
            return [template("{}") for template in import_module("open_clip").OPENAI_IMAGENET_TEMPLATES]
        templates, _ = self._read_lines(config.templates, "templates", TEMPLATES_FILE)
        for template in templates:
            has_placeholder = _PLACEHOLDER.search(template)
            require(has_placeholder, f'The template "{template}" has no {{}} or {{c}} for the class name.')
        return [_PLACEHOLDER.sub("{}", template.strip()) for template in templates] or ["a photo of a {}."]
