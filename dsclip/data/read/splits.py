"""Tells from names which split a file, a folder or a row belongs to, and chooses the splits to read.

A split is "train", "val", "test" or `OTHER`. `NO_SPLIT` stands for none, and is false in a condition.
"""

import functools
import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from dsclip.data.part import NO_SPLIT

ALL, OTHER, TRAIN_AND_NONE = "all", "other", "train+none"
"""Values of ::split=: every split; the splits with an unknown name; and training samples with those of no split."""
_SPLIT_OF_WORD = (
    # Karpathy's restval is the part of COCO's validation images that is trained on.
    dict.fromkeys(("train", "training", "trainval", "restval"), "train")
    | dict.fromkeys(("val", "valid", "validation", "dev", "eval", "holdout", "heldout"), "val")
    | dict.fromkeys(("test", "testing"), "test")
)
# Words that say nothing about which data a name stands for.
_GENERIC_WORDS = {"image", "images", "img", "imgs", "data", "set", "split", "shards", "seg"}
HELD_OUT = ("val", "test")
MAX_NAME_LENGTH = len("train")
"""The length of the longest split's name, for arrays of fixed-width strings."""
_DIGITS, _HASH = re.compile(r"\d+"), re.compile(r"[0-9a-f]{16,}")
_TABLE_FOLDER_WORD = re.compile("(annotation|caption|text|label|split|list)s?|meta(data)?")


def words(name: str) -> list[str]:
    """Returns the words of a name in lower case: flickr, k, train and images for Flickr_8k.trainImages."""
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]


def is_generic_name(name: str) -> bool:
    """Returns whether a folder's name says only that it holds data, as images/ does."""
    return bool(words(name)) and _GENERIC_WORDS.issuperset(words(name))


def is_annotation_folder(name: str) -> bool:
    """Returns whether a folder's name says that it describes data which lies beside it, as annotations/ does."""
    return any(map(_TABLE_FOLDER_WORD.fullmatch, words(name)))


def from_word(word: str) -> str:
    """Returns train, val or test for a word that means one of them, and otherwise `NO_SPLIT`."""
    return _SPLIT_OF_WORD.get(word.strip().lower(), NO_SPLIT)


def from_cell(value: Any) -> str:
    """Returns the split that a cell of a split column names.

    An unknown name gives `OTHER`, which is not trained on if the table also has known splits.
    """
    if not isinstance(value, str) or not value.strip():
        return NO_SPLIT
    return from_file_name(unicodedata.normalize("NFKC", value)) or OTHER


def from_file_name(name: str) -> str:
    """Returns the split in the name of a shard, a table or a list, such as val for captions_val2017.json."""
    return _split_in_any_word(_DIGITS.sub("0", name))  # so that numbered shards share an entry of the LRU cache


@functools.lru_cache(1024)
def _split_in_any_word(name: str) -> str:
    """Returns the split that any word of a name means. Among several, train wins, and then test."""
    named_splits = {_SPLIT_OF_WORD.get(word) for word in words(name)}
    return next((split for split in ("train", "test", "val") if split in named_splits), NO_SPLIT)


def _other_words(file: str) -> frozenset[str]:
    """Returns the words of a file's name but its split, its number and generic words: tubes for test_tubes.csv."""
    stem = posixpath.splitext(_HASH.sub("", file).removesuffix(".gz"))[0]
    ignored = {*_SPLIT_OF_WORD, *_GENERIC_WORDS, "of", "part", "shard"}
    return frozenset(word for word in words(stem) if word not in ignored and not is_annotation_folder(word))


def ambiguous_files(files: Iterable[str], stated_splits: set[str]) -> list[str]:
    """Returns the files whose names hold a split's word that may mean something else.

    That is so if the name has other words too, and nothing beside the file names another split. test_tubes.csv is
    such a file, unless it lies beside train.csv or train_tubes.csv. `stated_splits` are those that folders and
    columns name. Of a numbered series, one file is returned.
    """
    one_per_series = {_DIGITS.sub("0", file): file for file in files}.values()
    split_by_file = {file: split for file in one_per_series if (split := from_file_name(file))}
    other_words_by_file = {file: _other_words(file) for file in split_by_file}
    certain_splits = stated_splits | {split for file, split in split_by_file.items() if not other_words_by_file[file]}
    splits_by_word: defaultdict[str, set[str]] = defaultdict(set)
    for file, split in split_by_file.items():
        for word in other_words_by_file[file]:
            splits_by_word[word].add(split)
    ambiguous = []
    for file, split in split_by_file.items():
        other_words = other_words_by_file[file]
        neighbouring_splits = certain_splits.union(*(splits_by_word[word] for word in other_words))
        if other_words and neighbouring_splits <= {split}:
            ambiguous.append(file)
    return ambiguous


@functools.lru_cache(1024)
def from_folders(path: str) -> str:
    """Returns the split of the first folder in `path` that is named for that alone: val2014/, not blood_test/."""
    for folder in path.split("/"):
        specific_words = [word for word in words(folder) if word not in _GENERIC_WORDS]
        if len(specific_words) == 1 and specific_words[0] in _SPLIT_OF_WORD:
            return _SPLIT_OF_WORD[specific_words[0]]
    return NO_SPLIT


@functools.lru_cache(1024)
def suggests_held_out(path: str) -> bool:
    """Returns whether any word of a path means validation or test data."""
    return any(_SPLIT_OF_WORD.get(word) in HELD_OUT for word in words(path))


def by_sibling_name(names: Iterable[str]) -> dict[str, str]:
    """Returns the split of each of one folder's subfolders, by name.

    A name such as cars_train/ counts as a split only beside one that differs in the split alone, such as cars_test/.
    """
    by_other_words: defaultdict[tuple[str, ...], list[str]] = defaultdict(list)
    for name in names:
        by_other_words[tuple(word for word in words(name) if word not in _SPLIT_OF_WORD)].append(name)
    split_by_name: dict[str, str] = {}
    for group in by_other_words.values():
        are_splits = len(set(map(from_file_name, group)) - {NO_SPLIT}) > 1
        split_by_name |= {name: from_file_name(name) if are_splits else from_folders(name) for name in group}
    return split_by_name


def by_folder(folders: Iterable[str]) -> dict[str, str]:
    """Returns the split of each of these relative paths and of their parents. The outermost split on a path wins."""
    top_folder = ""
    split_by_path = {top_folder: NO_SPLIT}
    for parent, names in sorted(subfolders(folders).items()):
        for name, split in by_sibling_name(names).items():
            split_by_path[posixpath.join(parent, name)] = split_by_path[parent] or split
    return split_by_path


def subfolders(folders: Iterable[str]) -> dict[str, set[str]]:
    """Returns the names of the subfolders of each folder that lies above one of these relative paths."""
    children: defaultdict[str, set[str]] = defaultdict(set)
    for folder in folders:
        while folder:
            folder, _, name = folder.rpartition("/")
            children[folder].add(name)
    return dict(children)


def from_path(path: str) -> str:
    """Returns the split of a shard or a table, from its path inside the source."""
    folders, _, name = path.rpartition("/")
    return from_file_name(name) or from_folders(folders)


def select(present_splits: set[str], validation: bool, requested_split: str | None) -> set[str]:
    """Returns which of a source's splits to read, for validation or for training.

    `requested_split` is the value of the source's ::split= option, if it has one.
    """
    if requested_split == ALL:
        return present_splits
    if requested_split == TRAIN_AND_NONE:
        return {"train", NO_SPLIT}
    if requested_split:
        return {requested_split}
    if len(present_splits) == 1:
        return present_splits
    if not validation:
        return {"train", NO_SPLIT}
    for split in HELD_OUT:  # val is preferred to test
        if split in present_splits:
            return {split}
    return present_splits
