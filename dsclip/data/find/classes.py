"""A labelled source's classes: a name in words for each label, and the prompts that are made from it."""

import functools
import os
import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module
from typing import NamedTuple, cast

from dsclip.data.find.class_names import NAMES_FILE, NO_LABEL, Names, canonical, names_in
from dsclip.data.part import NotData, Part, Unsettled, View
from dsclip.data.read import columns, splits
from dsclip.data.read.reading import Reading
from dsclip.data.sample import MAX_TEXT_BYTES, BadSample, Sample, decode_text, read_file
from dsclip.errors import UserError, require

IMAGENET = "imagenet"
TEMPLATES_FILE = "zeroshot_classification_templates.txt"
MOST_TRIED_FILES = 50
_CLASS_PLACE = re.compile(r"\{c?\}", re.IGNORECASE)
_SYNSET = re.compile(r"n\d{8}")
_NUMBER_BEFORE = re.compile(r"^((n\d{8}|\d+)[\s._-]+|/\w/)(?=.*[^\W\d_])")  # or an index letter, as in /a/abbey
# A synset, an answer to a question that is not given, several labels in one, or a camera's folder.
_NO_NAME = re.compile(r"n\d{8}|(?i:true|false|yes|no)|.*\|.*|\d{3}[A-Z_]{5}")
_NAMES_A_LIST = re.compile("class|label|name|categor", re.IGNORECASE)


class UnnamedLabels(Unsettled):
    """The labels are no words, and nothing gives their names."""


class Classes(NamedTuple):
    names: list[str]
    index_of: dict[str, int]
    """By label."""
    templates: list[str]
    """Each has {} for the name."""
    origin: str
    """Where the names come from, unless it is from the labels alone."""
    given: Names | None
    """The names that a flag or classnames.txt gave."""

    def number(self, label: str) -> int:
        if canonical(label) == NO_LABEL:
            raise BadSample("it has no label")
        if (index := self.index_of.get(canonical(label))) is None:
            raise UserError(f"The label {label} has no name among the {len(self.names):,} in {self.origin}.")
        return index

    def prompts(self, index: int) -> list[str]:
        return [_CLASS_PLACE.sub(lambda _: self.names[index], template) for template in self.templates]


class Labelled(View):
    """A part whose labels have become their classes' prompts or, for classification, their classes' indexes."""

    def __init__(self, whole: Part, classes: Classes, as_prompts: bool) -> None:
        super().__init__(whole)
        self._classes = classes
        self._captions = functools.cache(classes.prompts) if as_prompts else lambda index: [str(index)]

    def read(self, index: int) -> Sample:
        sample = super().read(index)
        labels = list(dict.fromkeys(sample.captions))
        if len(labels) > 1:
            raise BadSample("it has several labels", ", ".join(labels[:3]))
        own = self._classes.number(labels[0])
        return Sample(sample.image, self._captions(own), label=self._classes.names[own], columns=sample.columns)

    def version(self) -> tuple[object, ...]:
        return super().version(), self._classes


def _plain(name: str) -> str:
    return " ".join(name.replace("_", " ").split())


def _is_words(name: str) -> bool:
    is_about_layout = splits.is_filler(name) or (splits.named_by_folders(name) and name.lower() != "train")
    return any(map(str.isalpha, name)) and not _NO_NAME.fullmatch(name) and not is_about_layout


def _are_words(names: Collection[str]) -> bool:
    """Each must be, and they must differ in more than their numbers, as class_1 and class_2 do not."""
    different = {re.sub(r"[\d\W_]+", "", name.lower()) for name in names}
    return all(map(_is_words, names)) and len(different - {"train"}) > 1


def _from_labels(labels: list[str]) -> dict[str, str]:
    """Each label as words. Where all begin with a number, that is dropped, unless it is what tells them apart."""
    stripped = {label: _plain(_NUMBER_BEFORE.sub("", label)) for label in labels}
    is_distinct = len(set(stripped.values())) == len(labels) or all(map(_SYNSET.match, labels))
    is_numbered = all(map(_NUMBER_BEFORE.match, labels))
    return stripped if is_distinct and is_numbered else {label: _plain(label) for label in labels}


def _from_imagenet(labels: list[str]) -> dict[str, str]:
    """open_clip's names for the thousand classes, and WordNet's first word for the other synsets."""
    info = import_module("timm.data").ImageNetInfo
    everything, thousand = info("imagenet-22k"), info("imagenet-1k").label_names()
    names = {
        label: everything.label_name_to_description(label).partition(",")[0]
        for label in {*everything.label_names()} & {*labels}
    }
    return names | dict(zip(thousand, import_module("open_clip").IMAGENET_CLASSNAMES, strict=True))


def _lines(content: bytes, name: str, encoding: str) -> list[str]:
    try:
        text = decode_text(content, encoding)
    except BadSample as cause:
        raise UserError(f"In {name}, {cause}.") from None
    lines = [line.rstrip() for line in text.splitlines() if line.strip()]
    require(lines, f"{name} is empty.")
    return lines


def _content(path: str, flag: str) -> bytes:
    try:
        return read_file(os.path.expanduser(path), MAX_TEXT_BYTES, "file")
    except BadSample as cause:
        raise UserError(f"{flag} takes a text file or imagenet, and {cause}.") from None


def _matched(labels: list[str], names: Names, origin: str) -> tuple[list[str], dict[str, int]]:
    """The classes' names, and the class of each label: by its entry, its number, its name or its sorted place."""
    if isinstance(names, dict):
        missing = [label for label in labels if label not in names]
        require(not missing, f"{origin} has no name for the label {''.join(missing[:1])}.")
        own = _from_labels([names[label] for label in labels])
        return [own[names[label]] for label in labels], {label: index for index, label in enumerate(labels)}
    if all(label.isdecimal() for label in labels):
        first = int("0" not in labels and labels[-1:] == [str(len(names))])
        require(
            max(map(int, labels), default=0) < first + len(names),
            f"Labels count from 0 and reach {''.join(labels[-1:])}, but {origin} has {len(names)} class names.",
        )
        return names, {str(first + index): index for index in range(len(names))}
    by_name = {_plain(name).lower(): index for index, name in enumerate(names)}
    found = {
        label: by_name.get(_plain(label).lower(), by_name.get(own.lower()))
        for label, own in _from_labels(labels).items()
    }
    if None not in found.values():
        is_above_all = min(cast(dict[str, int], found).values(), default=0) == len(names) - len(labels) > 0
        require(
            not is_above_all or origin in (NAMES_FILE, IMAGENET),
            f"In {origin}, {names[0]!r} is no label. Delete it if it is a header, or move it down.",
        )
        return names, cast(dict[str, int], found)
    require(
        len(labels) == len(names),
        f"There are {len(labels)} labels and {len(names)} class names. Give one name for each label, in sorted order.",
    )
    for place, label in enumerate(labels):
        require(
            found[label] in (None, place),
            f"The class names would pair the label {label} with {names[place]}. List them in the labels' sorted order.",
        )
    return names, {label: place for place, label in enumerate(labels)}


@dataclass(frozen=True)
class Naming:
    """Finds the names of one source's labels."""

    reading: Reading
    parts: Sequence[Part]
    """Of every split, so that each split has the same classes."""
    nearby: Sequence[str]
    """Files that may hold the names."""
    inherited: dict[str, str]
    """The names that training gives to labels, for a source that is scored beside it."""
    group: str
    """--data or --eval, for messages."""

    def classes(self) -> Classes:
        seen = {canonical(label) for part in self.parts for label in part.surveyed.labels} - {NO_LABEL}
        labels = sorted(seen, key=int if all(label.isdecimal() for label in seen) else str)
        given, origin = self._given(labels)
        names, origin = (given, origin) if given else self._found(labels)
        matched, index_of = _matched(labels, names, origin)
        matched = [" ".join(name.split()) for name in matched]
        if len(matched) < 2:
            raise NotData(
                f"The only class would be {''.join(labels)}. Name the folder that holds one folder for each class."
            )
        require(
            all(any(map(str.isalnum, name)) for name in matched), f"{origin or 'The data'} has an empty class name."
        )
        require(not given or len(set(matched)) > 1, f"{origin} calls every class {matched[0]}.")
        if origin in ("", self.parts[0].name) and not _are_words(matched):
            raise self._not_words(labels)
        return Classes(matched, index_of, self._templates(), origin, given)

    def _given(self, labels: list[str]) -> tuple[Names | None, str]:
        config = self.reading.config
        if (config.class_names or "").lower() == IMAGENET:
            is_by_synset = labels and all(map(_SYNSET.fullmatch, labels))
            return _from_imagenet(labels) if is_by_synset else list(
                import_module("open_clip").IMAGENET_CLASSNAMES
            ), IMAGENET
        lines, origin = self._lines(config.class_names, "class_names", NAMES_FILE)
        return (names_in(lines, labels, origin) if lines else None), origin

    def _lines(self, path: str | None, flag: str, usual_name: str) -> tuple[list[str], str]:
        """Those of the flag's file or, without the flag, of the file that CLIP_benchmark puts beside its shards."""
        content = (
            _content(path, f"{self.group}.{flag}") if path else self.reading.beside(self.parts[0].address, usual_name)
        )
        name = path or usual_name
        return ([], "") if content is None else (_lines(content, name, self.reading.config.encoding), name)

    def _found(self, labels: list[str]) -> tuple[Names, str]:
        for part in self.parts:
            if (names := part.surveyed.details.get("class_names")) and all(map(str.isdecimal, labels)):
                own = _from_labels(names) | (_from_imagenet(names) if all(map(_SYNSET.fullmatch, names)) else {})
                return [own[name] for name in names], self.parts[0].name
        if self.inherited.keys() >= set(labels) and labels:
            return self.inherited, "--data.class_names"
        own = _from_labels(labels)
        if len(labels) < 2 or _are_words(own.values()):
            return own, ""
        if all(map(_SYNSET.fullmatch, labels)) and (known := _from_imagenet(labels)).keys() >= set(labels):
            return known, "ImageNet"
        offers = {file: names for file in self.nearby[:MOST_TRIED_FILES] if (names := self._offered(file, labels))}
        if len({repr(_matched(labels, names, file)[0]) for file, names in offers.items()}) == 1:
            return next((names, file) for file, names in offers.items())
        raise self._not_words(labels, list(offers))

    def _offered(self, file: str, labels: list[str]) -> Names | None:
        """The names in a file that nobody pointed to, if they can only be these labels'."""
        with suppress(UserError):
            names = names_in(_lines(_content(file, ""), file, self.reading.config.encoding), labels, file)
            is_own_list = _NAMES_A_LIST.search(os.path.basename(file)) and len(names) == len(labels)
            is_sure = isinstance(names, dict) or (is_own_list and all(map(str.isdecimal, labels)))
            words = _matched(labels, names, file)[0]
            return names if is_sure and _are_words(words) and not any(map(columns.is_image_name, words)) else None
        return None

    def _not_words(self, labels: list[str], files: Sequence[str] = ()) -> UnnamedLabels:
        example = next((label for label in labels if not _is_words(label)), "".join(labels[:1]))
        return UnnamedLabels(
            f"A label such as {example} is no class name in words, and would make a meaningless prompt.\n"
            f"If the labels are classes, give their names in a file, with {self.group}.class_names.",
            [{"class_names": file} for file in files],
        )

    def _templates(self) -> list[str]:
        config = self.reading.config
        if (config.templates or config.class_names or "").lower() == IMAGENET:
            return [write("{}") for write in import_module("open_clip").OPENAI_IMAGENET_TEMPLATES]
        templates, _ = self._lines(config.templates, "templates", TEMPLATES_FILE)
        for template in templates:
            require(
                _CLASS_PLACE.search(template), f'The template "{template}" has no {{}} or {{c}} for the class name.'
            )
        return [_CLASS_PLACE.sub("{}", template.strip()) for template in templates] or ["a photo of a {}."]
