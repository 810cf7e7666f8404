"""Finds the rows that name a source's images in a text file of unknown format."""

import functools
import json
import os
import posixpath
import re
import zipfile
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from dsclip.data.part import NO_SPLIT
from dsclip.data.read import pairing, splits
from dsclip.data.read.row import is_image_name
from dsclip.data.sample import IMAGE_EXTENSIONS, decode_stream

MIN_IMAGES, ENOUGH_IMAGES, LARGE_SHARE = 3, 1000, 0.1
"""The thresholds of `ImageLookup.is_large_share`."""
PROBED_BYTES = 2**23
"""How much of a file is read to decide what it is."""
_WHOLE_FILE = -1
SPREADSHEET_ENDINGS = (".xlsx", ".ods")
_MAX_SPREADSHEET_MEMBERS = 20
_MAX_FIELDS_IN_ROW = 20
_CELL_SEPARATORS = re.compile(r"""[,;|\t"'\[\]{}<>]+""")


class Mention(NamedTuple):
    """A row of a file that names one of the source's images."""

    image_paths: list[str]
    """The paths of the images that the name fits. There are several if the name is ambiguous."""
    split: str
    """The split that the file's name or a word in the row gives, or `NO_SPLIT`."""
    other_words: tuple[str, ...]
    """The row's words, apart from the image's name and the split."""
    written_path: str
    """The image's path as the row gives it, without its extension."""


def split_in_file_name(file: str) -> str:
    """Returns the split that a file's base name gives, such as val for val.txt, or `NO_SPLIT`."""
    return splits.from_file_name(os.path.basename(file))


def _without_extension(name: str) -> str:
    """Returns an image's path with forward slashes, and without a URL's query or an image extension."""
    name = name.replace("\\", "/").partition("?")[0]
    return posixpath.splitext(name)[0] if pairing.extension(name) in IMAGE_EXTENSIONS else name


class ImageLookup:
    """Looks up a source's image files by any name that a list may give them: with or without folders and extension."""

    def __init__(self, paths: Iterable[str]) -> None:
        self._paths_by_stem: defaultdict[str, list[str]] = defaultdict(list)
        for path in paths:
            stem, _ = posixpath.splitext(posixpath.basename(path))
            self._paths_by_stem[stem].append(path)
        self._paths_by_suffix: dict[str, defaultdict[str, list[str]]] = {}
        """For a suffix such as /cat/001, the paths that end in it, by the folder just before it. Filled on demand."""
        self.count = sum(map(len, self._paths_by_stem.values()))

    def matching(self, name: str) -> list[str]:
        """Returns the paths that have this name's stem and, among those, share the most trailing folders with it."""
        *folders, stem = _without_extension(name).split("/")
        paths, suffix = self._paths_by_stem.get(stem, []), f"/{stem}"
        while len(paths) > 1 and folders:
            if suffix not in self._paths_by_suffix:
                self._paths_by_suffix[suffix] = defaultdict(list)
                for path in paths:
                    prefix = posixpath.splitext(path)[0].removesuffix(suffix)
                    self._paths_by_suffix[suffix][posixpath.basename(prefix)].append(path)
            folder = folders.pop()
            if folder not in self._paths_by_suffix[suffix]:
                break
            paths, suffix = self._paths_by_suffix[suffix][folder], f"/{folder}{suffix}"
        return paths

    def is_large_share(self, count: int, fraction: float = LARGE_SHARE) -> bool:
        """Returns whether `count` reaches `fraction` of the images, or `ENOUGH_IMAGES`. It must reach `MIN_IMAGES`."""
        threshold = min(ENOUGH_IMAGES, fraction * self.count)
        return count >= max(MIN_IMAGES, threshold)


def _json_rows(value: Any, keys: tuple[str, ...] = ()) -> Iterator[list[str]]:
    """Flattens JSON into rows. Each row has the keys that lead to a value, and then the value.

    A small object of plain values is one row. Any other object is taken for a mapping, with rows for each key.
    """
    if isinstance(value, list):
        for item in value:
            yield from _json_rows(item, keys)
    elif not isinstance(value, dict):
        yield [*keys, str(value)]
    elif keys and _is_small_and_flat(value):
        yield [*keys, *map(str, value.values())]
    else:
        for key, item in value.items():
            yield from _json_rows(item, (*keys, key))


def _is_small_and_flat(fields: dict[str, Any]) -> bool:
    is_nested = any(isinstance(item, dict | list) for item in fields.values())
    return len(fields) <= _MAX_FIELDS_IN_ROW and not is_nested


def rough_rows(file: str, encoding: str, max_bytes: int) -> Iterable[list[str]]:
    """Splits a file of unknown format into rows of cells, at any usual separator. An unreadable file has no rows."""
    with suppress(OSError, UnicodeError, zipfile.BadZipFile):
        if file.lower().endswith(SPREADSHEET_ENDINGS):
            with zipfile.ZipFile(file) as archive:
                members = archive.namelist()[:_MAX_SPREADSHEET_MEMBERS]
                content = b"".join(archive.open(member).read(PROBED_BYTES) for member in members)
            return ([cell] for cell in _CELL_SEPARATORS.split(content.decode(errors="replace")))
        with open(file, "rb") as opened:
            text = "".join(decode_stream([opened.read(max_bytes)], encoding))
        with suppress(ValueError, RecursionError):
            return list(_json_rows(json.loads(text), keys=("",)))  # `find_mentions` knows JSON by this empty cell
        has_lines = "\n" in text[:PROBED_BYTES] or "\r" in text
        lines = text.splitlines() if has_lines else text.split("}")  # one long line may be JSON that was cut off
        return ([cell.strip() for cell in _CELL_SEPARATORS.split(line) if cell.strip()] for line in lines)
    return []


def find_mentions(file: str, images: ImageLookup, encoding: str, max_bytes: int = _WHOLE_FILE) -> list[Mention]:
    """Returns the rows that name one of the images, in the file's first `max_bytes` or by default in all of it."""
    file_split, mentions = split_in_file_name(file), []
    for row in rough_rows(file, encoding, max_bytes):
        words = []
        for cell in row:
            words += [cell] if images.matching(cell) else cell.split()  # an image's name may hold spaces
        # A bare number is more often a label or a size than an image's name, unless it begins its line.
        # The rows of JSON begin with an empty cell, so they have no such exception.
        possible_names = (word for index, word in enumerate(words) if not word.isdecimal() or (index == 0 and row[0]))
        if name := max(filter(images.matching, possible_names), key=len, default=None):
            split = file_split or next(filter(None, map(splits.from_word, words)), NO_SPLIT)
            other_words = tuple(word for word in words if word != name and not splits.from_word(word))
            mentions.append(Mention(images.matching(name), split, other_words, _without_extension(name)))
    return _drop_mentions_of_other_files(mentions, file)


def _drop_mentions_of_other_files(mentions: list[Mention], file: str) -> list[Mention]:
    """Drops the rows that name a file outside the source which only shares its base name with one of the source's.

    For example, a row with val/001.jpg does not name the source's train/001.jpg. A base name alone is enough only
    if neither the row's folder nor the files on disk point to another file.
    """
    list_folder = Path(os.path.abspath(file)).parent
    # The folders that the rows' paths may be relative to.
    roots = [list_folder, list_folder.parent] if splits.is_annotation_folder(list_folder.name) else [list_folder]
    if mentions and (file_split := split_in_file_name(file)):  # val.txt may list the files in val/
        for root in list(roots):
            split_of_subfolder = splits.by_sibling_name(folder.name for folder in root.glob("*/"))
            roots += [root / name for name, split in split_of_subfolder.items() if split == file_split]

    @functools.cache
    def image_stems_on_disk(written_folder: str) -> dict[str, set[str]]:
        """Maps each real folder that a row's folder may mean to the stems of the images in it."""
        folders = filter(os.path.isdir, (os.path.normpath(root / written_folder) for root in roots))
        return {
            folder: {_without_extension(name) for name in os.listdir(folder) if is_image_name(name)}
            for folder in folders
        }

    def parent_names(mention: Mention) -> tuple[str, str]:
        """Returns the name of the image's folder as the row gives it, if it does, and as it is in the source."""
        written_parent = posixpath.basename(posixpath.dirname(mention.written_path)).strip(".")
        return written_parent, posixpath.basename(posixpath.dirname(mention.image_paths[0]))

    uses_real_folder_names = any(written == actual for written, actual in map(parent_names, mentions))

    def names_another_file(mention: Mention) -> bool:
        written_parent, actual_parent = parent_names(mention)
        if written_parent == actual_parent:
            return False
        parent_splits = {splits.from_folders(written_parent), splits.from_folders(actual_parent)} - {NO_SPLIT}
        if written_parent and (uses_real_folder_names or len(parent_splits) == 2):
            return True
        written_folder, stem = posixpath.split(mention.written_path)
        folders_with_file = {folder for folder, stems in image_stems_on_disk(written_folder).items() if stem in stems}
        return bool(folders_with_file) and folders_with_file.isdisjoint(map(posixpath.dirname, mention.image_paths))

    return [mention for mention in mentions if not names_another_file(mention)]
