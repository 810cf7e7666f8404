"""Which split a file, a folder or a row belongs to, and which splits a source gives."""

import functools
import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

ALL, OTHER, TRAIN_AND_NONE = "all", "other", "train+none"
_SPLIT_OF_WORD = (
    # Karpathy's restval is the part of COCO's validation images that is trained on.
    dict.fromkeys(("train", "training", "trainval", "restval"), "train")
    | dict.fromkeys(("val", "valid", "validation", "dev", "eval", "holdout", "heldout"), "val")
    | dict.fromkeys(("test", "testing"), "test")
)
_FILLERS = {"image", "images", "img", "imgs", "data", "set", "split", "shards", "seg"}
HELD_OUT = ("val", "test")
_DIGITS, _HASH = re.compile(r"\d+"), re.compile(r"[0-9a-f]{16,}")
_TABLE_FOLDER_WORD = re.compile("(annotation|caption|text|label|split|list)s?|meta(data)?")


def words(name: str) -> list[str]:
    """The words of a name such as Flickr_8k.trainImages, in lower case."""
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]


def is_filler(name: str) -> bool:
    """Whether a folder's name only says that it holds data, as images/ does."""
    return bool(words(name)) and _FILLERS.issuperset(words(name))


def is_for_tables(name: str) -> bool:
    """Whether a folder's name says that it describes data which lies beside it, as annotations/ does."""
    return any(map(_TABLE_FOLDER_WORD.fullmatch, words(name)))


def named_by_word(word: str) -> str:
    """train, val or test for a word that means one of them, and otherwise the empty string."""
    return _SPLIT_OF_WORD.get(word.strip().lower(), "")


def named_by_field(value: Any) -> str:
    """The split that a cell of a `split` column names. One that is unknown is not trained on beside the known."""
    if not isinstance(value, str) or not value.strip():
        return ""
    return named_by_file(unicodedata.normalize("NFKC", value)) or OTHER


def named_by_file(name: str) -> str:
    """The split in the name of a shard, a table or a list, such as captions_val2017.json."""
    return _named_by_any_word(_DIGITS.sub("0", name))  # so that a series of shards is one entry of the cache


@functools.lru_cache(1024)
def _named_by_any_word(name: str) -> str:
    found = {_SPLIT_OF_WORD.get(word) for word in words(name)}
    return next((split for split in ("train", "test", "val") if split in found), "")


def _other_words(file: str) -> frozenset[str]:
    """What a file's name says besides its split, its number and its kind: tubes, for test_tubes.csv."""
    stem = posixpath.splitext(_HASH.sub("", file).removesuffix(".gz"))[0]
    usual = {*_SPLIT_OF_WORD, *_FILLERS, "of", "part", "shard"}
    return frozenset(word for word in words(stem) if word not in usual and not is_for_tables(word))


def unconfirmed(files: Iterable[str], stated: set[str]) -> list[str]:
    """The files whose longer names hold a split's word, while nothing beside them names another split.

    test_tubes.csv is one, unless it lies beside train.csv or train_tubes.csv. `stated` are the splits that folders
    and columns name. Of a numbered series, one file is returned.
    """
    series = {_DIGITS.sub("0", file): file for file in files}.values()
    named = {file: (split, _other_words(file)) for file in series if (split := named_by_file(file))}
    plain = stated | {split for split, rest in named.values() if not rest}
    splits_with: defaultdict[str, set[str]] = defaultdict(set)
    for split, rest in named.values():
        for word in rest:
            splits_with[word].add(split)
    return [
        file
        for file, (split, rest) in named.items()
        if rest and plain.union(*(splits_with[word] for word in rest)) <= {split}
    ]


@functools.lru_cache(1024)
def named_by_folders(path: str) -> str:
    """The split of the first folder in `path` that is named for nothing else: val2014/, but not blood_test/."""
    for folder in path.split("/"):
        telling = [word for word in words(folder) if word not in _FILLERS]
        if len(telling) == 1 and telling[0] in _SPLIT_OF_WORD:
            return _SPLIT_OF_WORD[telling[0]]
    return ""


@functools.lru_cache(1024)
def suggests_held_out(path: str) -> bool:
    """Whether any word of a path is one for validation or test data."""
    return any(_SPLIT_OF_WORD.get(word) in HELD_OUT for word in words(path))


def among_siblings(names: Iterable[str]) -> dict[str, str]:
    """The split of each of one folder's subfolders. cars_train/ names one only beside the like of cars_test/."""
    alike: defaultdict[tuple[str, ...], list[str]] = defaultdict(list)
    for name in names:
        alike[tuple(word for word in words(name) if word not in _SPLIT_OF_WORD)].append(name)
    found: dict[str, str] = {}
    for group in alike.values():
        are_splits = len(set(map(named_by_file, group)) - {""}) > 1
        found |= {name: named_by_file(name) if are_splits else named_by_folders(name) for name in group}
    return found


def of_folders(folders: Iterable[str]) -> dict[str, str]:
    """The split of each of these relative paths, and of those above them: the first that a step of it names."""
    found = {"": ""}
    for parent, names in sorted(subfolders(folders).items()):
        found |= {posixpath.join(parent, name): found[parent] or split for name, split in among_siblings(names).items()}
    return found


def subfolders(folders: Iterable[str]) -> dict[str, set[str]]:
    """The names in each folder that lies above one of these relative paths."""
    children: defaultdict[str, set[str]] = defaultdict(set)
    for folder in folders:
        while folder:
            folder, _, name = folder.rpartition("/")
            children[folder].add(name)
    return dict(children)


def named_by_path(path: str) -> str:
    """The split of a shard or a table, from its path inside the source."""
    folders, _, name = path.rpartition("/")
    return named_by_file(name) or named_by_folders(folders)


def wanted(present: set[str], validation: bool, chosen: str | None) -> set[str]:
    """The splits to read of those that a source has. The empty string stands for samples in no split."""
    if chosen:
        return {ALL: present, TRAIN_AND_NONE: {"train", ""}}.get(chosen, {chosen})
    if len(present) == 1:
        return present
    if not validation:
        return {"train", ""}
    return next(({split} for split in HELD_OUT if split in present), present)
