"""Checks that refuse a source if validation or test samples may be trained on, or if its splits may be misread.

Each raises `AmbiguousSource` with suggestions: source options, such as split=train, that would settle the doubt.
A `Part` is one shard, table or folder of samples.
"""

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from dsclip.data.find.requests import SourceRequest
from dsclip.data.part import NO_SPLIT, AmbiguousSource, Options, Part
from dsclip.data.read import splits
from dsclip.utils.redaction import PIPE, is_remote, public_name, shard_file
from dsclip.utils.units import pluralize

MAX_UNSPLIT_FRACTION = 0.05
"""Lists may miss a few images, as Flickr8k's do, and a split column a few rows. That few are trained on unasked."""
_EVERY_SPLIT = {"split": splits.ALL}
_ONLY_TRAIN = {"split": "train"}
_TRAIN_AND_UNSPLIT = {"split": splits.TRAIN_AND_NONE}


def require_confirmed_names(
    request: SourceRequest, files: Sequence[str], stated_splits: set[str], suggestions: list[Options]
) -> None:
    """Raises `AmbiguousSource` if a file gets its split from a word inside a longer name, as test_tubes.csv would.

    Such a name is accepted if another split is named beside it, by one of the `files` or in `stated_splits`.
    """
    if doubtful_files := splits.ambiguous_files(files, stated_splits):
        file = doubtful_files[0]
        split = splits.from_file_name(file)
        message = f"In {request.value}, {file} may be a {split} split, but nothing beside it names another."
        raise AmbiguousSource(message, suggestions=[_EVERY_SPLIT, *suggestions])


def require_few_unsplit(
    request: SourceRequest, parts: Sequence[Part], counts: Mapping[str, int], has_split_lists: bool
) -> None:
    """Raises `AmbiguousSource` if samples in no split would join a training split. They may be an unnamed test set.

    `counts` has the number of samples in each split that is read. `has_split_lists` says whether the splits come from
    files such as train.txt, which list the images of a split.
    """
    train_count, unsplit_count = counts.get("train"), counts.get(NO_SPLIT)
    if not (train_count and unsplit_count):
        return
    # Unsplit rows among training rows, and images that the lists missed, are likely oversights. A file or a folder
    # that lies apart from the training samples may be a test set, however small it is.
    splits_of_parts_without_train = [part.splits() for part in parts if "train" not in part.splits()]
    has_separate_unsplit_part = any(NO_SPLIT in part_splits for part_splits in splits_of_parts_without_train)
    may_be_oversights = has_split_lists or not has_separate_unsplit_part
    allowed_count = MAX_UNSPLIT_FRACTION * train_count if may_be_oversights else 0
    if unsplit_count > allowed_count:
        message = f"Beside its training split, {request.value} has {pluralize(unsplit_count, 'sample')} in no split."
        raise AmbiguousSource(message, suggestions=[_ONLY_TRAIN, _TRAIN_AND_UNSPLIT])


def require_nothing_held_out(
    request: SourceRequest, parts: Sequence[Part], present_splits: set[str], unsplit_folders: list[str]
) -> None:
    """Raises `AmbiguousSource` if training would read something that is named like a validation or test split.

    `unsplit_folders` are the folders of the source's captioned images that are in no split.
    """
    if len(present_splits) == 1 and (only_split := min(present_splits)) in splits.HELD_OUT:
        message = f"{request.value} has only a {only_split} split, which would be trained on."
        raise AmbiguousSource(message, suggestions=[{"split": only_split}])

    if "train" not in present_splits and (path := next(_paths_named_like_held_out(request), None)):
        message = f"{path} is named like a validation or test split, and would be trained on."
        raise AmbiguousSource(message, suggestions=[_EVERY_SPLIT if len(present_splits) == 1 else _TRAIN_AND_UNSPLIT])

    for part in parts:
        if part.kind == "shard" and part.survey_result.details.get("held_out_folders"):
            message = f"{part.name} has a folder such as val/ or test/ inside it, which would be trained on."
            raise AmbiguousSource(message, suggestions=[_ONLY_TRAIN, _EVERY_SPLIT])

    folder_names = {name for folder in unsplit_folders for name in folder.split("/")}
    if held_out_names := sorted(filter(splits.suggests_held_out, folder_names)):
        example = held_out_names[0]
        message = f"In {request.value}, {example}/ may be a validation or test split, and would be trained on."
        patterns = ",".join(f"{name}/*" for name in held_out_names)
        raise AmbiguousSource(message, suggestions=[{"ignore": patterns}, _TRAIN_AND_UNSPLIT])


def _paths_named_like_held_out(request: SourceRequest) -> Iterator[str]:
    """Yields the paths that the user spelt out, or their parent folders, that are named for validation or test."""
    parent_folders = set()
    for expanded in request.expanded_paths:
        spelt_out = expanded.name if expanded.glob_base is None else expanded.glob_base
        name = public_name(spelt_out)  # without credentials, since it goes into a message
        path = shard_file(name) if name.startswith(PIPE) else name.partition("?")[0]
        parent, _, base_name = path.rpartition("/")
        if splits.from_file_name(base_name) not in splits.HELD_OUT:
            parent_folders.add(parent)
        elif not os.path.isdir(path) or _is_held_out_folder(path, needs_train_sibling=False):
            yield name
    for folder in sorted(filter(None, parent_folders)):
        if _is_held_out_folder(folder, needs_train_sibling=not is_remote(folder)):
            yield folder


def _is_held_out_folder(folder: str, needs_train_sibling: bool) -> bool:
    """Returns whether a folder is named like val/, or like cars_test/ beside cars_train/.

    With `needs_train_sibling`, a training split must lie beside it, since a project may lie in a folder called dev/.
    """
    path = Path(folder)
    if not splits.suggests_held_out(path.name):
        return False
    siblings = [] if is_remote(folder) else [sibling.name for sibling in path.parent.glob("*/")]
    split_of_name = splits.by_sibling_name({path.name, *siblings})
    has_train_sibling = "train" in split_of_name.values()
    return split_of_name[path.name] in splits.HELD_OUT and (has_train_sibling or not needs_train_sibling)
