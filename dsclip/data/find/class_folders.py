"""Reads the folders of images without captions: which of them name a split, and which may name a class."""

import posixpath
from collections.abc import Collection
from typing import NamedTuple

from dsclip.data.part import NO_SPLIT
from dsclip.data.read import splits


class FolderRole(NamedTuple):
    """What a folder's path says about the images in it."""

    split: str
    class_names: tuple[str, ...]
    """The names in the path that may be a class, outermost first. Splits and wrappers like images/ are omitted."""

    def label(self, level: int) -> str:
        """Returns the outermost name for level 1. For a deeper level, joins all the names from that level on."""
        return " ".join(self.class_names[:1] if level == 1 else self.class_names[level - 1 :])


def folder_roles(folders: Collection[str]) -> dict[str, FolderRole]:
    """Returns the role of each of these relative paths of image folders, and of every folder above them."""
    children = splits.subfolders(folders)
    names_with_siblings = {name for names in children.values() if len(names) > 1 for name in names}
    roles = {"": FolderRole(NO_SPLIT, class_names=())}  # the root
    for parent in sorted(children):
        parent_split, parent_names = roles[parent]
        paths = {name: posixpath.join(parent, name) for name in children[parent]}
        split_of_name = splits.by_sibling_name(paths)
        has_subfolders = {name: path in children for name, path in paths.items()}
        are_splits = _are_splits(split_of_name, has_subfolders, parent_split)
        for name, path in paths.items():
            if are_splits:
                roles[path] = FolderRole(split_of_name[name] or splits.OTHER, parent_names)
                continue
            # An only child just wraps its contents if it is a filler such as images/, or if it is at the top or
            # repeats its parent's name, unless that name is one of several classes elsewhere.
            is_redundant = (not parent_names or name == parent_names[-1]) and name not in names_with_siblings
            is_wrapper = len(paths) == 1 and (splits.is_generic_name(name) or is_redundant)
            roles[path] = FolderRole(parent_split, parent_names if is_wrapper else (*parent_names, name))
    return roles


def _are_splits(split_of_name: dict[str, str], has_subfolders: dict[str, bool], parent_split: str) -> bool:
    """Returns whether these sibling folders are splits, and not classes. Beside bus/ and car/, train/ is a class."""
    named_splits = set(split_of_name.values()) - {NO_SPLIT}
    if len(named_splits) != 1:
        return bool(named_splits)
    if all(split_of_name.values()):
        return parent_split in (NO_SPLIT, *named_splits)
    # Only some siblings are named like a split. They are one if they, and only they, have subfolders.
    return all(is_nested == bool(split_of_name[name]) for name, is_nested in has_subfolders.items())
