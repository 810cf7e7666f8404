"""Files that name a source's images without being its table. Each gives their splits, or stops the command.

Whatever its format, such a file is someone's captions, labels or split. Passing over it would train on the wrong thing.
"""

import functools
import json
import os
import posixpath
import re
import zipfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from dsclip.data.part import Options, Unsettled
from dsclip.data.read import columns, pairing, rows, splits
from dsclip.data.read.reading import FOLDER
from dsclip.data.sample import IMAGE_EXTENSIONS, decode_stream
from dsclip.utils.units import counted

FEWEST_IMAGES, ENOUGH_IMAGES, LEAST_FRACTION = 3, 1000, 0.1
MOST_FILES, FIRST_BYTES = 500, 2**23
_TEXTS = (*rows.TABLE_ENDINGS, ".lst", ".list", ".xml", ".yaml", ".yml", ".xlsx", ".ods")
_UNREADABLE = (".mat", ".npy", ".npz", ".pkl", ".pickle", ".h5", ".xls")
_BETWEEN_CELLS = re.compile(r"""[,;|\t"'\[\]{}<>]+""")


class Mention(NamedTuple):
    """A row that names an image."""

    images: list[str]
    """Several, if the name fits several."""
    split: str
    rest: tuple[str, ...]
    name: str
    """The image's path, as the row gives it."""


def _without_ending(name: str) -> str:
    name = name.replace("\\", "/").partition("?")[0]
    return posixpath.splitext(name)[0] if pairing.extension(name) in IMAGE_EXTENSIONS else name


class Images:
    """A source's image files, by any name that a list may give them."""

    def __init__(self, paths: Iterable[str]) -> None:
        self._by_stem: defaultdict[str, list[str]] = defaultdict(list)
        for path in paths:
            self._by_stem[posixpath.splitext(posixpath.basename(path))[0]].append(path)
        self._by_ending: dict[str, defaultdict[str, list[str]]] = {}
        """The paths that end alike, by the folder before that ending."""
        self.count = sum(map(len, self._by_stem.values()))

    def named(self, name: str) -> list[str]:
        """Those whose paths end most like this name, which may lack its ending."""
        *folders, stem = _without_ending(name).split("/")
        found, ending = self._by_stem.get(stem, []), f"/{stem}"
        while len(found) > 1 and folders:
            if ending not in self._by_ending:
                self._by_ending[ending] = defaultdict(list)
                for path in found:
                    above = posixpath.splitext(path)[0].removesuffix(ending)
                    self._by_ending[ending][posixpath.basename(above)].append(path)
            folder = folders.pop()
            if folder not in self._by_ending[ending]:
                break
            found, ending = self._by_ending[ending][folder], f"/{folder}{ending}"
        return found

    def are_many(self, count: int, fraction: float = LEAST_FRACTION) -> bool:
        return count >= max(FEWEST_IMAGES, min(ENOUGH_IMAGES, fraction * self.count))


def _json_rows(value: Any, keys: tuple[str, ...] = ()) -> Iterator[list[str]]:
    if isinstance(value, list):
        for item in value:
            yield from _json_rows(item, keys)
    elif not isinstance(value, dict):
        yield [*keys, str(value)]
    elif any(isinstance(item, dict | list) for item in value.values()) or len(value) > 20 or not keys:
        for key, item in value.items():
            yield from _json_rows(item, (*keys, key))
    else:
        yield [*keys, *map(str, value.values())]


def _rows(file: str, encoding: str, most_bytes: int) -> Iterable[list[str]]:
    """The cells of any text, row by row. It is no table, so nothing about its format is known."""
    with suppress(OSError, UnicodeError, zipfile.BadZipFile):
        if file.lower().endswith((".xlsx", ".ods")):
            with zipfile.ZipFile(file) as sheets:
                content = b"".join(sheets.open(name).read(FIRST_BYTES) for name in sheets.namelist()[:20])
            return ([cell] for cell in _BETWEEN_CELLS.split(content.decode(errors="replace")))
        with open(file, "rb") as opened:
            text = "".join(decode_stream([opened.read(most_bytes)], encoding))
        with suppress(ValueError, RecursionError):
            return list(_json_rows(json.loads(text), ("",)))
        lines = text.splitlines() if "\n" in text[:FIRST_BYTES] or "\r" in text else text.split("}")
        return ([cell.strip() for cell in _BETWEEN_CELLS.split(line) if cell.strip()] for line in lines)
    return []


def _mentions(file: str, images: Images, encoding: str, most_bytes: int = -1) -> list[Mention]:
    own_split, found = _own_split(file), []
    for row in _rows(file, encoding, most_bytes):
        words = [word for cell in row for word in ([cell] if images.named(cell) else cell.split())]
        # A bare number is more often a label or a size than an image's name, unless it begins its line.
        names = (word for at, word in enumerate(words) if not word.isdecimal() or (at == 0 and row[0]))
        if name := max(filter(images.named, names), key=len, default=None):
            split = own_split or next(filter(None, map(splits.named_by_word, words)), "")
            rest = tuple(word for word in words if word != name and not splits.named_by_word(word))
            found.append(Mention(images.named(name), split, rest, _without_ending(name)))
    return _of_these_files(found, file)


def _of_these_files(mentions: list[Mention], file: str) -> list[Mention]:
    """Drop the rows that name other files than the source's, with the same base names.

    A row names a file by its path. Its base name alone counts only where nothing shows it to be another file's.
    """
    here = Path(os.path.abspath(file)).parent
    starts = [here, here.parent] if splits.is_for_tables(here.name) else [here]
    if mentions and _own_split(file):  # val.txt may list the files in val/
        for start in list(starts):
            named = splits.among_siblings(folder.name for folder in start.glob("*/"))
            starts += [start / name for name, split in named.items() if split == _own_split(file)]

    @functools.cache
    def files_in(folder: str) -> list[tuple[str, set[str]]]:
        """Each folder that this one in a row's path may be, with the names of its images."""
        places = filter(os.path.isdir, (os.path.normpath(start / folder) for start in starts))
        images = {place: [name for name in os.listdir(place) if columns.is_image_name(name)] for place in places}
        return [(place, set(map(_without_ending, names))) for place, names in images.items()]

    def folder_names(mention: Mention) -> tuple[str, str]:
        """The name of the image's folder in the row, if that gives one, and in the source."""
        listed, found = (posixpath.basename(posixpath.dirname(path)) for path in (mention.name, mention.images[0]))
        return listed.strip("."), found

    gives_true_folders = any(listed == found for listed, found in map(folder_names, mentions))

    def is_another_file(mention: Mention) -> bool:
        listed, found = folder_names(mention)
        if listed == found:
            return False
        are_two_splits = len({splits.named_by_folders(listed), splits.named_by_folders(found)} - {""}) == 2
        if listed and (gives_true_folders or are_two_splits):
            return True
        folder, stem = posixpath.split(mention.name)
        on_disk = {place for place, stems in files_in(folder) if stem in stems}
        return bool(on_disk) and on_disk.isdisjoint(map(posixpath.dirname, mention.images))

    return [mention for mention in mentions if not is_another_file(mention)]


def _says_more_than_folders(mentions: list[Mention]) -> bool:
    """Whether it tells images of one folder apart, as labels of its own would. A row's number does not count."""
    firsts = {mention.rest[:1] for mention in mentions}
    is_numbered = len(firsts) == len(mentions) and all("".join(first).isdecimal() for first in firsts)
    said = {(posixpath.dirname(mention.images[0]), mention.rest[is_numbered:]) for mention in mentions}
    return len(said) > len({folder for folder, _ in said})


def _pattern_for(files: list[str]) -> str:
    names = list(dict.fromkeys(map(os.path.basename, files)))
    return ",".join(
        names if len(names) <= 5 else {"*" + re.sub(r".*(?=[_-])|^[^.]*", "", name, count=1) for name in names}
    )


@dataclass
class Lists:
    """What a source's remaining files say of its images."""

    split_of: dict[str, str] = field(default_factory=dict)
    used: list[str] = field(default_factory=list)
    unused: list[str] = field(default_factory=list)
    """Those that name many images, or a split, and are no plain list of a split's images."""
    ambiguous: list[str] = field(default_factory=list)
    """Those of the unused that list a held-out split by names which fit several images."""

    @classmethod
    def among(cls, files: list[str], images: Callable[[], Images], encoding: str, by_folder: bool) -> "Lists":
        """`by_folder` says that the images' folders are their labels."""
        lists, named, of_file = cls(), 0, {}
        by_number = []  # with a row for most images, which it must name in some other way
        lists.unused = [file for file in files if file.lower().endswith(_UNREADABLE) and _own_split(file)]
        texts = sorted((file for file in files if file.lower().endswith(_TEXTS)), key=lambda file: file.count("/"))
        for file in texts[:MOST_FILES]:
            mentions = _mentions(file, images(), encoding, FIRST_BYTES)
            is_list = all(mention.split and len(mention.images) == 1 for mention in mentions)
            if mentions and is_list and not (by_folder and _says_more_than_folders(mentions)):
                of_file[file] = _mentions(file, images(), encoding) if os.path.getsize(file) > FIRST_BYTES else mentions
            elif _own_split(file) in splits.HELD_OUT and any(len(mention.images) > 1 for mention in mentions):
                lists.ambiguous.append(file)
            elif len(mentions) > 1:
                named += len({mention.images[0] for mention in mentions})
                lists.unused.append(file)
            elif _own_split(file) and images().are_many(sum(map(bool, _rows(file, encoding, FIRST_BYTES))), 0.5):
                by_number.append(file)
        if texts and not images().are_many(named):
            lists.unused = [file for file in lists.unused if file not in texts]
        lists.unused += by_number + lists.ambiguous
        lists._assign(of_file)
        return lists

    def _assign(self, of_file: dict[str, list[Mention]]) -> None:
        self.used = list(of_file)
        sums = [file for file in of_file if "trainval" in os.path.basename(file).lower()]
        has_parts = any(_own_split(file) == "train" for file in of_file.keys() - sums)
        files = [file for file in of_file if not (has_parts and file in sums)]
        listed = {(mention.images[0], mention.split) for file in files for mention in of_file[file]}
        for image, split in sorted(listed, key=lambda pair: ("test", "val", "train").index(pair[1])):
            self.split_of[image] = split  # the last wins, so no image of the training split is held out
        if len(listed) > len(self.split_of) and len(files) > len({_own_split(file) for file in files}):
            folds = sorted({re.sub(r".*?(?=\d)|.*(?=\.)", "*", os.path.basename(file), count=1) for file in files})
            message = f"The lists {_pattern_for(files)} put an image in several splits. They may be several folds."
            raise Unsettled(message, [{"lists": fold} for fold in folds])

    def require_all_used(self, tries: list[Options]) -> None:
        """`tries` are the options under which one of the files might be a table."""
        if self.ambiguous:
            raise Unsettled(
                f"{self.ambiguous[0]} lists images by names that fit several files. Give their paths there.",
                [*tries, {"ignore": _pattern_for(self.unused)}, {"lists": ""}],
            )
        if self.unused:
            others = f" and {counted(len(self.unused) - 1, 'more file')}" if self.unused[1:] else ""
            raise Unsettled(
                f"{self.unused[0]}{others} may hold these images' captions, labels or splits, and would go unread.",
                [*tries, {"ignore": _pattern_for(self.unused)}, {"label": FOLDER}],
            )


def _own_split(file: str) -> str:
    return splits.named_by_file(os.path.basename(file))
