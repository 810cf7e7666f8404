"""Finds the folder that a table's image paths start from, which is called a root."""

import filecmp
import itertools
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from dsclip.data.part import AmbiguousSource
from dsclip.data.read import pairing, splits
from dsclip.data.read.row import is_image_name

LEVELS_UP = 3
"""How many of the folders above a table's own are tried."""
MANY_PATHS, PATHS_PER_ROOT = 100, 10
"""If a sample of more than `MANY_PATHS` has fewer than `PATHS_PER_ROOT` for each root, it may have missed roots."""
_USUAL_EXTENSIONS = (".jpg", ".png", ".jpeg", ".tif", ".tiff", ".webp", ".bmp", ".JPG", ".JPEG", ".PNG")


def existing_image(path: Path | str) -> str | None:
    """Returns the image file at this path, trying the usual extensions if the path has none, or None."""
    extensions = ("",) if is_image_name(str(path)) else ("", *_USUAL_EXTENSIONS)
    return next(filter(os.path.isfile, (f"{path}{extension}" for extension in extensions)), None)


def resolve_path(root: Path | str, path: str) -> str:
    """Returns the file that a table's `path` names, starting from `root`.

    An absolute path that does not exist may be from another machine, so ever shorter tails of it are tried under
    `root`.
    """
    if not path.startswith("/") or existing_image(path):
        return os.path.join(root, path)
    components = path.lstrip("/").split("/")
    # The image's own folder stays, since it may be all that tells test/0.jpg from train/0.jpg.
    tail_count = max(1, len(components) - 1)
    candidates = (os.path.join(root, *components[start:]) for start in range(tail_count))
    return next(filter(existing_image, candidates), path)


def _subfolders(folders: Sequence[Path]) -> list[Path]:
    subfolders = []
    for folder in folders:
        with suppress(OSError), os.scandir(folder) as entries:
            folder_entries = [entry for entry in entries if entry.is_dir()]
            subfolders += [Path(entry.path) for entry in folder_entries if not pairing.is_hidden(entry.name)]
    return sorted(subfolders)


def _candidate_roots(table_path: Path) -> Iterator[list[Path]]:
    """Yields lists of folders in which the images could be, nearest first. Folders in one list are equally likely."""
    folder = table_path.parent
    yield [folder]
    ancestors = list(Path(os.path.abspath(folder)).parents[:LEVELS_UP])
    # Beside a folder such as annotations/ lies the rest of its data set. Beside any other may lie other data sets.
    is_annotation_folder = splits.is_annotation_folder(os.path.basename(os.path.abspath(folder)))
    children = _subfolders([folder, *ancestors[:1]] if is_annotation_folder else [folder])
    last_word = table_path.stem.rpartition("_")[2]  # captions_val2017.json describes ../val2017/
    usual_names = ("images", last_word)
    usual_folders = [parent / name for parent in ancestors[:1] for name in usual_names if name]
    working_folder = Path()
    yield [*children, *usual_folders, *ancestors, working_folder]
    yield _subfolders([*children, *usual_folders])


def find(table_path: str, paths: Sequence[str]) -> list[str]:
    """Returns the folders from which these `paths`, a sample of a table's, lead to files. There may be none.

    Images may be spread over several folders, but no path may lead to two different files.
    """
    for candidates in _candidate_roots(Path(table_path)):
        # Of several names for one folder, the first is kept.
        folder_by_real_path: dict[str, Path] = {}
        for folder in candidates:
            folder_by_real_path.setdefault(os.path.realpath(folder), folder)
        folders = sorted(folder_by_real_path.values())
        paths_found: dict[Path, set[str]] = {}
        for folder in folders:
            paths_found[folder] = {path for path in paths if existing_image(resolve_path(folder, path))}
        roots = [folder for folder in folders if paths_found[folder]]
        if not roots:
            continue
        # train.csv means train/0.jpg, and not test/0.jpg.
        split = splits.from_file_name(os.path.basename(table_path))
        split_roots = [root for root in roots if split and splits.from_folders(root.name) == split]
        found_in_split_roots = set().union(*(paths_found[root] for root in split_roots))
        found_anywhere = set().union(*paths_found.values())
        if found_in_split_roots == found_anywhere:
            roots = split_roots
        for path in paths:
            files = {root: str(existing_image(resolve_path(root, path))) for root in roots if path in paths_found[root]}
            _require_one_image(table_path, files)
        # With only a few sampled paths in each root, the sample has probably missed other roots, so all are taken.
        may_have_missed_roots = len(paths) > MANY_PATHS and len(paths) < PATHS_PER_ROOT * len(roots)
        return list(map(str, folders if may_have_missed_roots else roots))
    return []


def _require_one_image(table_path: str, files: dict[Path, str]) -> None:
    """Raises a `UserError` if one path leads to different images. `files` gives the file under each root."""
    for first, other in itertools.pairwise(files.values()):
        if not filecmp.cmp(first, other, shallow=False):
            held_out_last = sorted(files, key=lambda root: splits.suggests_held_out(root.name))
            suggestions = [{"image_root": str(root)} for root in held_out_last]
            raise AmbiguousSource(f"An image in {table_path} could be {first} or {other}.", suggestions)
