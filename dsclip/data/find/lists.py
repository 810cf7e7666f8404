"""Handles the files that name a source's images without being its table.

Such a file is either a list of a split's images, which is then used, or it stops the command. Whatever its format, it
holds someone's captions, labels or split, so ignoring it would train on the wrong thing. A `Mention` is one of its
rows that names an image.
"""

import os
import posixpath
import re
from collections.abc import Callable
from dataclasses import dataclass, field

from dsclip.data.find.mentions import (
    PROBED_BYTES,
    SPREADSHEET_ENDINGS,
    ImageLookup,
    Mention,
    find_mentions,
    rough_rows,
    split_in_file_name,
)
from dsclip.data.part import AmbiguousSource, Options
from dsclip.data.read import rows, splits
from dsclip.data.read.settings import LABEL_FROM_FOLDER
from dsclip.utils.units import pluralize

MAX_FILES = 500
_MAX_NAMES_IN_PATTERN = 5
_TEXT_ENDINGS = (*rows.TABLE_ENDINGS, ".lst", ".list", ".xml", ".yaml", ".yml", *SPREADSHEET_ENDINGS)
_BINARY_ENDINGS = (".mat", ".npy", ".npz", ".pkl", ".pickle", ".h5", ".xls")


def _has_own_labels(mentions: list[Mention]) -> bool:
    """Returns whether a file says different things about images of one folder. Row numbers do not count."""
    leading_words = {mention.other_words[:1] for mention in mentions}
    has_row_numbers = len(leading_words) == len(mentions) and all("".join(word).isdecimal() for word in leading_words)
    first_label_word = 1 if has_row_numbers else 0
    folders_with_words = set()
    for mention in mentions:
        folder = posixpath.dirname(mention.image_paths[0])
        folders_with_words.add((folder, mention.other_words[first_label_word:]))
    folders = {folder for folder, _ in folders_with_words}
    return len(folders_with_words) > len(folders)


def _pattern_for(files: list[str]) -> str:
    """Returns comma-separated patterns that match these files: their names or, if they are many, their endings."""
    names = list(dict.fromkeys(map(os.path.basename, files)))
    if len(names) <= _MAX_NAMES_IN_PATTERN:
        return ",".join(names)
    # Keep what follows from the last _ or - on, or else the extension: cat_train.txt becomes *_train.txt.
    return ",".join({"*" + re.sub(r".*(?=[_-])|^[^.]*", "", name, count=1) for name in names})


def _fold_pattern(file: str) -> str:
    """Returns a pattern for all the lists of this file's fold, such as *1.txt for train1.txt."""
    return re.sub(r".*?(?=\d)|.*(?=\.)", "*", os.path.basename(file), count=1)


@dataclass
class SplitLists:
    """The splits that list files give to a source's images, and the files that could not be used as such lists."""

    split_of_image: dict[str, str] = field(default_factory=dict)
    """Maps the absolute path of each listed image to its split."""
    used_files: list[str] = field(default_factory=list)
    unused_files: list[str] = field(default_factory=list)
    """The files that name many images, or are named for a split, but are not a plain list of a split's images."""
    ambiguous_files: list[str] = field(default_factory=list)
    """The unused files that list a held-out split by names which fit several images."""

    @classmethod
    def find(
        cls, files: list[str], get_images: Callable[[], ImageLookup], encoding: str, folders_are_labels: bool
    ) -> "SplitLists":
        """Reads the lists among these files. `get_images` is a function, so that the lookup is built only if needed."""
        lists = cls()
        binary_files = [file for file in files if file.lower().endswith(_BINARY_ENDINGS)]
        lists.unused_files = [file for file in binary_files if split_in_file_name(file)]
        text_files = [file for file in files if file.lower().endswith(_TEXT_ENDINGS)]
        text_files.sort(key=lambda file: file.count("/"))  # outermost first
        mentions_of_list: dict[str, list[Mention]] = {}
        images_in_unused_files = 0
        # Files that have a row for most of the images, but identify them in some other way than by name.
        opaque_files = []
        for file in text_files[:MAX_FILES]:
            file_split = split_in_file_name(file)
            mentions = find_mentions(file, get_images(), encoding, PROBED_BYTES)
            is_list = mentions and all(mention.split and len(mention.image_paths) == 1 for mention in mentions)
            if is_list and not (folders_are_labels and _has_own_labels(mentions)):
                was_read_whole = os.path.getsize(file) <= PROBED_BYTES
                mentions_of_list[file] = mentions if was_read_whole else find_mentions(file, get_images(), encoding)
            elif file_split in splits.HELD_OUT and any(len(mention.image_paths) > 1 for mention in mentions):
                lists.ambiguous_files.append(file)
            elif len(mentions) > 1:
                images_in_unused_files += len({mention.image_paths[0] for mention in mentions})
                lists.unused_files.append(file)
            elif file_split:
                row_count = sum(map(bool, rough_rows(file, encoding, PROBED_BYTES)))
                if get_images().is_large_share(row_count, fraction=0.5):
                    opaque_files.append(file)
        if text_files and not get_images().is_large_share(images_in_unused_files):
            lists.unused_files = [file for file in lists.unused_files if file not in text_files]
        lists.unused_files += opaque_files + lists.ambiguous_files
        lists._assign_splits(mentions_of_list)
        return lists

    def _assign_splits(self, mentions_of_list: dict[str, list[Mention]]) -> None:
        """Fills in `split_of_image`. Raises `AmbiguousSource` if the lists look like several cross-validation folds."""
        self.used_files = files = list(mentions_of_list)
        # A trainval list is the union of two splits. It adds nothing where there is a list of the training split.
        without_trainval = [file for file in files if "trainval" not in os.path.basename(file).lower()]
        if any(split_in_file_name(file) == "train" for file in without_trainval):
            files = without_trainval
        assignments = {(mention.image_paths[0], mention.split) for file in files for mention in mentions_of_list[file]}
        for split in ("test", "val", "train"):  # the last wins, so no image of the training split is held out
            self.split_of_image |= {image: split for image, listed_split in assignments if listed_split == split}
        has_image_in_two_splits = len(assignments) > len(self.split_of_image)
        has_two_lists_of_one_split = len(files) > len(set(map(split_in_file_name, files)))
        if has_image_in_two_splits and has_two_lists_of_one_split:
            message = f"The lists {_pattern_for(files)} put an image in several splits. They may be several folds."
            fold_patterns = sorted(set(map(_fold_pattern, files)))
            raise AmbiguousSource(message, suggestions=[{"lists": pattern} for pattern in fold_patterns])

    def require_all_used(self, suggestions: list[Options]) -> None:
        """Raises `AmbiguousSource` if any file is unused. `suggestions` are options that might make one a table."""
        if not self.ambiguous_files and not self.unused_files:
            return
        ignore_option = {"ignore": _pattern_for(self.unused_files)}
        if self.ambiguous_files:
            use_no_lists = {"lists": ""}
            raise AmbiguousSource(
                f"{self.ambiguous_files[0]} lists images by names that fit several files. Give their paths there.",
                [*suggestions, ignore_option, use_no_lists],
            )
        first_file, *more_files = self.unused_files
        and_more = f" and {pluralize(len(more_files), 'more file')}" if more_files else ""
        raise AmbiguousSource(
            f"{first_file}{and_more} may hold these images' captions, labels or splits, and would go unread.",
            [*suggestions, ignore_option, {"label": LABEL_FROM_FOLDER}],
        )
