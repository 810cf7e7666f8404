"""Lists the files that a value of --data.train names, and sorts them into shards, tables and loose files."""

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

from dsclip.data.part import Leftovers
from dsclip.data.read import pairing, remote, splits
from dsclip.data.read.rows import TABLE_ENDINGS
from dsclip.data.read.shards import SHARD_ENDINGS
from dsclip.data.sample import IMAGE_EXTENSIONS
from dsclip.errors import UserError, require
from dsclip.storage import embedding_store, run_folder
from dsclip.utils.redaction import PIPE, describe_missing, is_redacted, is_remote, public_name, without_secrets

MOST_NAMES = 1_000_000
PACKED_FROM = ".dsclip_packed_from"
"""In a folder of shards that dsclip wrote: the paths of what they were made from, as JSON."""
_CHECKS_FILES = ("contact_sheet.png", "contact_sheet.html")


@dataclass(frozen=True)
class Match:
    """A file, folder, URL or command that a value stands for."""

    name: str
    base: str | None = None
    """If a glob matched it, the part of the glob that comes before any wildcard."""

    def inside_base(self) -> str:
        """The part of its path that the user did not spell out, which may name a split."""
        return "" if self.base is None else self.name.removeprefix(self.base).lstrip("/")


def _base(pattern: str) -> str:
    fixed = pattern[: min(pattern.find(wildcard) for wildcard in "*?[" if wildcard in pattern)]
    return fixed[: fixed.rfind("/") + 1]


def expand(value: str, timeout: float) -> list[Match]:
    """Expand a value's braces, variables and wildcards."""
    value = value.removeprefix("file://")
    shown = public_name(value)
    require(
        not is_redacted(value),
        f"{value} is only a public name. Give the source with its hidden part.",
    )
    ranges = re.findall(r"\{(\d+)\.\.(\d+)(?:\.\.\d+)?\}", value)
    named = math.prod(abs(int(last) - int(first)) + 1 for first, last in ranges)
    require(named <= MOST_NAMES, f"The pattern {shown} names {named:,} files, above the limit of {MOST_NAMES:,}.")
    try:
        patterns = [value] if os.path.exists(value) else expand_urls(value)
    except (ValueError, AssertionError) as error:
        cause = "its braces or variables are wrong" if value.startswith(PIPE) else without_secrets(str(error), [value])
        raise UserError(f"The pattern {shown} cannot be expanded: {cause}") from None
    matches = []
    for pattern in map(os.path.expanduser, patterns):
        address = pattern.split("?")[0]
        if pattern.startswith(PIPE):
            found = [Match(pattern)]
        elif is_remote(pattern) and ("*" in address or pattern.endswith("/")):
            pattern = f"{pattern}*" if pattern.endswith("/") else pattern
            listed = remote.matching(pattern, timeout)
            found = [Match(name, _base(pattern)) for name in listed if name.lower().endswith(SHARD_ENDINGS)]
        elif not is_remote(pattern) and glob.has_magic(pattern) and not os.path.exists(pattern):  # type: ignore[attr-defined]
            found = [Match(as_path(name), _base(pattern)) for name in sorted(glob.glob(pattern, recursive=True))]
        else:
            found = [Match(pattern)]
        require(found, f"No data matches {public_name(pattern)}.")
        matches += found
    return matches


def as_path(name: str) -> str:
    """Only the user's own words are commands, never a file that is named like one."""
    return f"./{name}" if name.startswith(PIPE) else name


def describing_shards(names: Iterable[str]) -> set[str]:
    """What img2dataset and `dsclip pack` write beside these shards: it describes them, and holds no samples."""
    stems = {name.rsplit(".", 1)[0] for name in names if name.lower().endswith(SHARD_ENDINGS)}
    sizes = {posixpath.join(posixpath.dirname(stem), "sizes.json") for stem in stems}
    return sizes | {stem + ending for stem in stems for ending in (".parquet", "_stats.json")}


def require_present(names: list[str]) -> None:
    """Refuse local files that do not exist, naming the first few."""
    if missing := [name for name in names if not is_remote(name) and not os.path.exists(name)]:
        raise UserError(describe_missing(missing, names))


def is_table(name: str) -> bool:
    """Whether a file that the user named is a table. Any other is taken for a shard."""
    if name.startswith(PIPE):
        return False
    if is_remote(name):
        address = name.split("?")[0]
        require(
            not address.lower().endswith(TABLE_ENDINGS),
            f"{public_name(name)} is a table, and only shards can be remote.",
        )
        return False
    if fault := pairing.OTHER_FORMATS.get(pairing.extension(name)):
        raise UserError(f"{name} {fault}.")
    return name.lower().endswith(TABLE_ENDINGS)


def _is_our_output(folder: str, files: list[str], root: str) -> bool:
    """Whether dsclip wrote this folder: a run, a model, embeddings, or shards of what lies around it in `root`."""
    if PACKED_FROM in files and not os.path.samefile(folder, root):
        sources = json.loads(Path(folder, PACKED_FROM).read_bytes())
        return any(Path(source).is_relative_to(os.path.abspath(root)) for source in sources)
    is_run = run_folder.SUMMARY in files and (run_folder.METRICS in files or ".lock" in files)
    is_store = (
        embedding_store.MANIFEST in files and b'"model_key"' in Path(folder, embedding_store.MANIFEST).read_bytes()
    )
    return is_run or is_store or "dsclip_probe.json" in files


@dataclass
class Tree:
    """Files that are neither shards nor known to be tables, by their paths inside a folder."""

    root: str
    split: str
    """The split that the folder's own path names."""
    paths: list[str]

    def name(self, path: str) -> str:
        """The path by which to open one of the files."""
        return as_path(os.path.join(self.root, path).removeprefix("./"))

    @functools.cached_property
    def folder_splits(self) -> dict[str, str]:
        """The split of each folder that holds a file."""
        return splits.of_folders({path.rpartition("/")[0] for path in self.paths})

    def stated_splits(self) -> set[str]:
        """The splits that its folders name."""
        return {self.split, *self.folder_splits.values()}

    def split_of(self, path: str) -> str:
        """The split of a shard or a table."""
        folder, _, name = path.rpartition("/")
        return splits.named_by_file(name) or self.folder_splits[folder] or self.split

    def neighbours(self) -> list[str]:
        """The files beside a root such as images/ or train/, which is only a part of its data set."""
        root = Path(os.path.abspath(self.root))
        if not (splits.is_filler(root.name) or splits.named_by_folders(root.name)):
            return []
        folders = [root.parent, *(path for path in root.parent.glob("*/") if splits.is_for_tables(path.name))]
        return sorted(str(path) for folder in folders for path in folder.glob("[!.]*.*"))


@dataclass
class Listing:
    """The files of one source. Shards and tables each come with the split that their paths name."""

    shards: dict[str, str] = field(default_factory=dict)
    tables: dict[str, str] = field(default_factory=dict)
    trees: list[Tree] = field(default_factory=list)
    named: set[str] = field(default_factory=set)
    """Those that the user spelt out, which must hold data."""
    leftovers: Leftovers = field(default_factory=Leftovers)
    ignore: str = ""

    @classmethod
    def of(cls, matches: list[Match], ignore: str = "") -> "Listing":
        """List the folders among the matches, to any depth, without the files that fit a pattern in `ignore`."""
        listing = cls(ignore=ignore)
        globbed: dict[str, Tree] = {}
        folders = {match.name.rstrip("/") for match in matches if os.path.isdir(match.name)}
        for match in matches:
            inside = match.inside_base()
            if match.base is not None and _lies_in(match.name.rstrip("/"), folders):
                continue  # ** matches a folder, and also all that it holds
            if pairing.lies_hidden(inside):
                listing.leftovers.companions += 1
            elif match.name.rstrip("/") in folders:
                paths = listing._walk(match.name)
                listing._sort(Tree(match.name, splits.named_by_folders(inside), paths))
            elif match.base is None:
                (listing.tables if is_table(match.name) else listing.shards)[match.name] = ""
                listing.named.add(match.name)
            elif is_remote(match.name) or _is_archive(match.name):
                listing.shards[match.name] = splits.named_by_path(inside)
            else:
                globbed.setdefault(match.base, Tree(match.base or ".", "", [])).paths.append(inside)
        for tree in globbed.values():
            listing._sort(tree)
        return listing

    def _walk(self, root: str) -> list[str]:
        def fail(error: OSError) -> None:
            raise UserError(f"{error.filename} cannot be listed: {error.strerror}")

        paths, visited = [], set()
        for folder, inner, files in os.walk(root, onerror=fail, followlinks=True):
            real = os.path.realpath(folder)
            if real in visited or _is_our_output(folder, files, root):
                self.leftovers.companions += 1
                inner.clear()
                continue
            visited.add(real)
            self.leftovers.companions += sum(map(pairing.is_hidden, inner + files))
            inner[:] = sorted(name for name in inner if not pairing.is_hidden(name))
            prefix = os.path.join(os.path.relpath(folder, root), "").removeprefix("./")
            paths += [prefix + name for name in files if not pairing.is_hidden(name) and name not in _CHECKS_FILES]
        return sorted(paths)

    def _sort(self, tree: Tree) -> None:
        """Take the shards out of a tree, and keep the rest of it."""
        loose = []
        for path in tree.paths:
            if self.ignore and fits(path, self.ignore):
                self.leftovers.leave_out(1, "file", "the source's option ignore names it", tree.name(path))
            elif path.lower().endswith(SHARD_ENDINGS):
                self.shards[tree.name(path)] = tree.split_of(path)
            elif path.endswith(".parquet") and _describes_folder(tree.name(path)):
                self.leftovers.companions += 1
            else:
                loose.append(path)
        described = describing_shards(tree.paths)
        tree.paths = [path for path in loose if path not in described]
        self.leftovers.companions += len(loose) - len(tree.paths)
        self.trees.append(tree)


def fits(path: str, patterns: str) -> bool:
    """Whether a path, or its end, fits one of these patterns, which commas separate."""
    return any(fnmatch.fnmatch(f"/{path}", f"*/{pattern}") for pattern in patterns.split(","))


def _lies_in(name: str, folders: set[str]) -> bool:
    while folders and (name := name.rpartition("/")[0]):
        if name in folders:
            return True
    return False


def _describes_folder(name: str) -> bool:
    """img2dataset writes 00000.parquet and 00000_stats.json beside the images in 00000/."""
    stem = name.removesuffix(".parquet")
    return os.path.isdir(stem) and os.path.exists(f"{stem}_stats.json")


def _is_archive(name: str) -> bool:
    """Whether a file that a glob matched is a shard, by its name or else by its first bytes."""
    if name.lower().endswith(SHARD_ENDINGS):
        return True
    if name.lower().endswith(TABLE_ENDINGS) or pairing.extension(name) in IMAGE_EXTENSIONS or not os.path.isfile(name):
        return False
    with suppress(OSError), open(name, "rb") as file:
        start = file.read(262)
        return start.startswith(b"\x1f\x8b") or start.endswith(b"ustar")
    return False
