"""Lists the files that a value of --data.train names, and sorts them into shards, tables and loose files.

A loose file is one that is not inside a shard. `Leftovers` counts the files that are not used, and its "companions" are
those that nobody expects to be used, such as hidden files and metadata.
"""

import fnmatch
import functools
import glob
import json
import math
import os
import posixpath
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from webdataset.shardlists import expand_urls

from dsclip.data.part import NO_SPLIT, Leftovers
from dsclip.data.read import pairing, remote, splits
from dsclip.data.read.rows import table_ending
from dsclip.data.read.shards import SHARD_ENDINGS
from dsclip.data.sample import IMAGE_EXTENSIONS
from dsclip.errors import UserError, require
from dsclip.storage import embedding_store, run_folder
from dsclip.utils.redaction import PIPE, is_redacted, is_remote, missing_data_message, public_name, without_secrets

MAX_EXPANDED_NAMES = 1_000_000
PACKED_FROM = ".dsclip_packed_from"
"""A file in a folder of shards that dsclip wrote. It lists, as JSON, the paths that the shards were made from."""
_CONTACT_SHEET_FILES = ("contact_sheet.png", "contact_sheet.html")  # `dsclip check` writes these
_GZIP_SIGNATURE = b"\x1f\x8b"
_TAR_SIGNATURE, _TAR_SIGNATURE_END = b"ustar", 262


@dataclass(frozen=True)
class ExpandedPath:
    """A file, folder, URL or command that a flag's value expands to."""

    name: str
    glob_base: str | None = None
    """If a glob matched it, the glob's folders before the first wildcard. None if the user spelt it out."""

    def below_glob_base(self) -> str:
        """Returns the part of the path that the user did not spell out, which may name a split."""
        return "" if self.glob_base is None else self.name.removeprefix(self.glob_base).lstrip("/")


def _glob_base(pattern: str) -> str:
    """Returns the folders of a glob that come before its first wildcard, with the final slash."""
    first_wildcard = min(pattern.find(wildcard) for wildcard in "*?[" if wildcard in pattern)
    return pattern[: pattern.rfind("/", 0, first_wildcard) + 1]


def expand(value: str, timeout: float) -> list[ExpandedPath]:
    """Expands a value's braces, variables and wildcards. Raises `UserError` if a pattern matches nothing."""
    value = value.removeprefix("file://")
    shown_value = public_name(value)
    require(not is_redacted(value), f"{value} is only a public name. Give the source with its hidden part.")
    ranges = re.findall(r"\{(\d+)\.\.(\d+)(?:\.\.\d+)?\}", value)
    name_count = math.prod(abs(int(last) - int(first)) + 1 for first, last in ranges)
    require(
        name_count <= MAX_EXPANDED_NAMES,
        f"The pattern {shown_value} names {name_count:,} files, above the limit of {MAX_EXPANDED_NAMES:,}.",
    )
    try:
        patterns = [value] if os.path.exists(value) else expand_urls(value)
    except (ValueError, AssertionError) as error:
        cause = "its braces or variables are wrong" if value.startswith(PIPE) else without_secrets(str(error), [value])
        raise UserError(f"The pattern {shown_value} cannot be expanded: {cause}") from None
    expanded_paths = []
    for pattern in map(os.path.expanduser, patterns):
        address = pattern.split("?")[0]
        if pattern.startswith(PIPE):
            pattern_paths = [ExpandedPath(pattern)]
        elif is_remote(pattern) and ("*" in address or pattern.endswith("/")):
            pattern = f"{pattern}*" if pattern.endswith("/") else pattern
            remote_files = remote.expand_glob(pattern, timeout)
            shards = [name for name in remote_files if name.lower().endswith(SHARD_ENDINGS)]
            pattern_paths = [ExpandedPath(name, _glob_base(pattern)) for name in shards]
        elif not is_remote(pattern) and glob.has_magic(pattern) and not os.path.exists(pattern):  # type: ignore[attr-defined]
            names = sorted(glob.glob(pattern, recursive=True))
            pattern_paths = [ExpandedPath(_escape_pipe_prefix(name), _glob_base(pattern)) for name in names]
        else:
            pattern_paths = [ExpandedPath(pattern)]
        require(pattern_paths, f"No data matches {public_name(pattern)}.")
        expanded_paths += pattern_paths
    return expanded_paths


def _escape_pipe_prefix(name: str) -> str:
    """Prefixes ./ to a file name that begins with "pipe:". Only what the user typed may be run as a command."""
    return f"./{name}" if name.startswith(PIPE) else name


def shard_metadata_files(names: Iterable[str]) -> set[str]:
    """Returns the paths at which img2dataset and `dsclip pack` write metadata for the shards among `names`."""
    stems = {name.rsplit(".", 1)[0] for name in names if name.lower().endswith(SHARD_ENDINGS)}
    count_files = {posixpath.join(posixpath.dirname(stem), "sizes.json") for stem in stems}
    return count_files | {stem + ending for stem in stems for ending in (".parquet", "_stats.json")}


def require_present(names: list[str]) -> None:
    """Raises `UserError`, naming the first few, if any of these local files does not exist."""
    if missing := [name for name in names if not is_remote(name) and not os.path.exists(name)]:
        raise UserError(missing_data_message(missing, names))


def is_table(name: str) -> bool:
    """Returns whether a file that the user named is a table, and not a shard. Raises for a format that is neither."""
    if name.startswith(PIPE):
        return False
    if is_remote(name):
        address = name.split("?")[0]
        require(not table_ending(address), f"{public_name(name)} is a table, and only shards can be remote.")
        return False
    if fault := pairing.OTHER_FORMATS.get(pairing.extension(name)):
        raise UserError(f"{name} {fault}.")
    return bool(table_ending(name))


def _is_dsclip_output(folder: str, files: list[str], root: str) -> bool:
    """Returns whether dsclip wrote this folder: a run, a model, embeddings, or shards packed from within `root`."""
    if PACKED_FROM in files and not os.path.samefile(folder, root):
        sources = json.loads(Path(folder, PACKED_FROM).read_bytes())
        return any(Path(source).is_relative_to(os.path.abspath(root)) for source in sources)
    is_run = run_folder.SUMMARY in files and (run_folder.METRICS in files or ".lock" in files)
    manifest = Path(folder, embedding_store.MANIFEST)
    is_embedding_store = manifest.name in files and b'"model_key"' in manifest.read_bytes()
    is_model = "dsclip_probe.json" in files
    return is_run or is_embedding_store or is_model


@dataclass
class Tree:
    """The loose files in a folder, at any depth: those that are neither shards nor known to be tables."""

    root: str
    split: str
    """The split that the folder's own path names."""
    paths: list[str]
    """The files' paths, relative to `root`."""

    def full_path(self, path: str) -> str:
        """Returns the path by which to open one of the `paths`."""
        return _escape_pipe_prefix(os.path.join(self.root, path).removeprefix("./"))

    def absolute_prefix(self) -> str:
        """Returns the root's absolute path with a final slash, which makes one of the `paths` absolute."""
        return os.path.join(os.path.abspath(self.root), "")

    @functools.cached_property
    def split_of_folder(self) -> dict[str, str]:
        """The split of each folder that holds a file."""
        return splits.by_folder({path.rpartition("/")[0] for path in self.paths})

    def stated_splits(self) -> set[str]:
        """Returns the splits that the root and its subfolders name."""
        return {self.split, *self.split_of_folder.values()}

    def split_of(self, path: str) -> str:
        """Returns the split of a shard or a table: from its name, else from its folders, else the tree's."""
        folder, _, name = path.rpartition("/")
        return splits.from_file_name(name) or self.split_of_folder[folder] or self.split

    def neighbouring_files(self) -> list[str]:
        """Returns the files beside the root, and those in a sibling folder such as annotations/.

        There are none unless the root has a name such as images/ or train/, which shows it to be part of a data set.
        """
        root = Path(os.path.abspath(self.root))
        if not (splits.is_generic_name(root.name) or splits.from_folders(root.name)):
            return []
        annotation_folders = [path for path in root.parent.glob("*/") if splits.is_annotation_folder(path.name)]
        folders = [root.parent, *annotation_folders]
        return sorted(str(path) for folder in folders for path in folder.glob("[!.]*.*"))


@dataclass
class Listing:
    """The files of one source, sorted into shards, tables and trees of loose files."""

    shards: dict[str, str] = field(default_factory=dict)
    """Maps each shard to the split that its path names, or to `NO_SPLIT`."""
    tables: dict[str, str] = field(default_factory=dict)
    """Maps each table that the user named to its split. Any other table is still among the loose files."""
    trees: list[Tree] = field(default_factory=list)
    explicit_files: set[str] = field(default_factory=set)
    """The files that the user spelt out. It is an error if one of these holds no data."""
    leftovers: Leftovers = field(default_factory=Leftovers)
    ignore: str = ""
    """The source's option `ignore`: patterns, separated by commas, for files to leave out."""

    @classmethod
    def of(cls, expanded_paths: list[ExpandedPath], ignore: str = "") -> "Listing":
        """Lists and sorts the matched files and everything in the matched folders, except what `ignore` names."""
        listing = cls(ignore=ignore)
        tree_of_glob: dict[str, Tree] = {}
        folders = {expanded.name.rstrip("/") for expanded in expanded_paths if os.path.isdir(expanded.name)}
        for expanded in expanded_paths:
            relative_path = expanded.below_glob_base()
            if expanded.glob_base is not None and _lies_in(expanded.name.rstrip("/"), folders):
                continue  # ** matches a folder, and also all that it holds
            if pairing.has_hidden_component(relative_path):
                listing.leftovers.companions += 1
            elif expanded.name.rstrip("/") in folders:
                paths = listing._walk(expanded.name)
                listing._add_tree(Tree(expanded.name, splits.from_folders(relative_path), paths))
            elif expanded.glob_base is None:
                split_of_file = listing.tables if is_table(expanded.name) else listing.shards
                split_of_file[expanded.name] = NO_SPLIT
                listing.explicit_files.add(expanded.name)
            elif is_remote(expanded.name) or _is_archive(expanded.name):
                listing.shards[expanded.name] = splits.from_path(relative_path)
            else:
                empty_tree = Tree(expanded.glob_base or ".", NO_SPLIT, paths=[])
                tree = tree_of_glob.setdefault(expanded.glob_base, empty_tree)
                tree.paths.append(relative_path)
        for tree in tree_of_glob.values():
            listing._add_tree(tree)
        return listing

    def _walk(self, root: str) -> list[str]:
        """Returns the sorted relative paths of the files under `root`, without hidden files and dsclip's own output."""

        def raise_listing_error(error: OSError) -> None:
            raise UserError(f"{error.filename} cannot be listed: {error.strerror}")

        paths, visited = [], set()
        for folder, subfolders, files in os.walk(root, onerror=raise_listing_error, followlinks=True):
            real_path = os.path.realpath(folder)
            if real_path in visited or _is_dsclip_output(folder, files, root):
                self.leftovers.companions += 1
                subfolders.clear()  # so that os.walk does not descend
                continue
            visited.add(real_path)
            self.leftovers.companions += sum(map(pairing.is_hidden, subfolders + files))
            subfolders[:] = sorted(name for name in subfolders if not pairing.is_hidden(name))
            prefix = os.path.join(os.path.relpath(folder, root), "").removeprefix("./")
            visible_files = (name for name in files if not pairing.is_hidden(name))
            paths += [prefix + name for name in visible_files if name not in _CONTACT_SHEET_FILES]
        return sorted(paths)

    def _add_tree(self, tree: Tree) -> None:
        """Moves a tree's shards to `shards`, drops its ignored files and metadata, and adds the rest to `trees`."""
        loose_paths = []
        for path in tree.paths:
            if self.ignore and matches_any(path, self.ignore):
                self.leftovers.leave_out(1, "file", "the source's option ignore names it", tree.full_path(path))
            elif path.lower().endswith(SHARD_ENDINGS):
                self.shards[tree.full_path(path)] = tree.split_of(path)
            elif path.endswith(".parquet") and _is_img2dataset_metadata(tree.full_path(path)):
                self.leftovers.companions += 1
            else:
                loose_paths.append(path)
        metadata_files = shard_metadata_files(tree.paths)
        tree.paths = [path for path in loose_paths if path not in metadata_files]
        self.leftovers.companions += len(loose_paths) - len(tree.paths)
        self.trees.append(tree)


def matches_any(path: str, patterns: str) -> bool:
    """Returns whether a path, or its last components, match one of these comma-separated glob patterns."""
    return any(fnmatch.fnmatch(f"/{path}", f"*/{pattern}") for pattern in patterns.split(","))


def _lies_in(path: str, folders: set[str]) -> bool:
    """Returns whether a path lies, at any depth, inside one of these folders."""
    while folders and (path := path.rpartition("/")[0]):
        if path in folders:
            return True
    return False


def _is_img2dataset_metadata(parquet_file: str) -> bool:
    """Returns whether this is a file such as the 00000.parquet that img2dataset writes beside the images in 00000/."""
    stem = parquet_file.removesuffix(".parquet")
    return os.path.isdir(stem) and os.path.exists(f"{stem}_stats.json")


def _is_archive(name: str) -> bool:
    """Returns whether a file that a glob matched is a shard, by its name or else by its first bytes."""
    if name.lower().endswith(SHARD_ENDINGS):
        return True
    if table_ending(name) or pairing.extension(name) in IMAGE_EXTENSIONS or not os.path.isfile(name):
        return False
    with suppress(OSError), open(name, "rb") as file:
        start = file.read(_TAR_SIGNATURE_END)
        return start.startswith(_GZIP_SIGNATURE) or start.endswith(_TAR_SIGNATURE)
    return False
