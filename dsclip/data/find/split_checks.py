"""Stops a reading that may train on held-out samples, or leave samples out for a word in a name."""

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from dsclip.data.find.requests import Request
from dsclip.data.part import Options, Part, Unsettled
from dsclip.data.read import splits
from dsclip.utils.redaction import PIPE, is_remote, public_name, shard_file
from dsclip.utils.units import counted

MOST_UNLISTED = 0.05
"""Lists may miss a few images, as Flickr8k's do, and a split column a few rows. So few are trained on unasked."""
_EVERY_SPLIT = {"split": splits.ALL}


def require_confirmed_names(request: Request, files: Sequence[str], stated: set[str], tries: list[Options]) -> None:
    """Stop if one of these files decides a split by a word inside a longer name, as test_tubes.csv would."""
    if doubtful := splits.unconfirmed(files, stated):
        split = splits.named_by_file(doubtful[0])
        message = f"In {request.value}, {doubtful[0]} may be a {split} split, but nothing beside it names another."
        raise Unsettled(message, [_EVERY_SPLIT, *tries])


def require_few_unsplit(request: Request, parts: Sequence[Part], read: Mapping[str, int], has_lists: bool) -> None:
    """Stop if samples in no split would join a training split. They may be a test set under another name."""
    if not (read.get("train") and read.get("")):
        return
    has_own_part = not has_lists and any("" in part.splits() and "train" not in part.splits() for part in parts)
    allowed = 0 if has_own_part else MOST_UNLISTED * read["train"]
    if read[""] > allowed:
        message = f"Beside its training split, {request.value} has {counted(read[''], 'sample')} in no split."
        raise Unsettled(message, [{"split": "train"}, {"split": splits.TRAIN_AND_NONE}])


def require_nothing_held_out(request: Request, parts: Sequence[Part], present: set[str], folders: list[str]) -> None:
    """Stop if training would read what is named like a validation or test split.

    `present` are the source's splits. `folders` hold its captioned images that are in no split.
    """
    if len(present) == 1 and (only := min(present)) in splits.HELD_OUT:
        raise Unsettled(f"{request.value} has only a {only} split, which would be trained on.", [{"split": only}])
    if "train" not in present and (named := next(_named_like_held_out(request), None)):
        as_it_is = _EVERY_SPLIT if len(present) == 1 else {"split": splits.TRAIN_AND_NONE}
        raise Unsettled(f"{named} is named like a validation or test split, and would be trained on.", [as_it_is])
    if shard := next((part for part in parts if part.kind == "shard" and _has_held_out_folders(part)), None):
        message = f"{shard.name} has a folder such as val/ or test/ inside it, which would be trained on."
        raise Unsettled(message, [{"split": "train"}, _EVERY_SPLIT])
    names = sorted({name for folder in folders for name in folder.split("/") if splits.suggests_held_out(name)})
    if names:
        message = f"In {request.value}, {names[0]}/ may be a validation or test split, and would be trained on."
        ignored = ",".join(f"{name}/*" for name in names)
        raise Unsettled(message, [{"ignore": ignored}, {"split": splits.TRAIN_AND_NONE}])


def _has_held_out_folders(part: Part) -> bool:
    return "held_out_folders" in part.surveyed.details


def _named_like_held_out(request: Request) -> Iterator[str]:
    """The files and folders that the user has spelt out, and whose names or own folders say validation or test."""
    folders = set()
    for match in request.matches:
        name = public_name(match.name if match.base is None else match.base)
        path = shard_file(name) if name.startswith(PIPE) else name.partition("?")[0]
        folder, _, own = path.rpartition("/")
        if splits.named_by_file(own) not in splits.HELD_OUT:
            folders.add(folder)
        elif not os.path.isdir(path) or _is_held_out_folder(path, is_alone_enough=True):
            yield name
    for folder in sorted(filter(None, folders)):
        if _is_held_out_folder(folder, is_alone_enough=is_remote(folder)):
            yield folder


def _is_held_out_folder(folder: str, is_alone_enough: bool) -> bool:
    """Whether it is named like val/, or like cars_test/ beside cars_train/.

    A project may lie in a folder called dev/. So unless it `is_alone_enough`, a training split must lie beside it.
    """
    path = Path(folder)
    if not splits.suggests_held_out(path.name):
        return False
    siblings = [] if is_remote(folder) else [each.name for each in path.parent.glob("*/")]
    named = splits.among_siblings({path.name, *siblings})
    return named[path.name] in splits.HELD_OUT and (is_alone_enough or "train" in named.values())
