"""Turns the values of --data.train or --data.val into one `SourceRequest` for each source, with patterns expanded.

A source is one value of such a flag: a file, folder, pattern, URL or command, and perhaps options after `::`.
"""

import dataclasses
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from dsclip.config.values import OneOrMany, as_list
from dsclip.data.find import listing
from dsclip.data.find.listing import ExpandedPath
from dsclip.data.read.python_data import PythonData
from dsclip.data.read.source_options import parse_source
from dsclip.errors import require
from dsclip.utils.console import notice
from dsclip.utils.redaction import PIPE, is_remote, public_name, shard_file

MAX_SOURCES = 16
"""Each source keeps a window of files open. More values than this come from a shell's wildcard, and are one source."""
_TEXT_TABLE_ENDINGS = (".csv", ".tsv", ".tab", ".txt", ".json", ".jsonl", ".ndjson")
# A hash, a number that is a word of its own, or a padded one. Not the 8 of flickr8k.tar.
_SERIAL_NUMBER = re.compile(r"[0-9a-f]{8,}|(?<![A-Za-z0-9])[0-9]+(?![A-Za-z0-9])|(?<![0-9])0[0-9]+|[0-9]{5,}")


@dataclass
class SourceRequest:
    """A source as the user wrote it, before its samples have been found."""

    value: str
    """The flag's value, without its options and without credentials."""
    options: dict[str, str]
    expanded_paths: list[ExpandedPath] = field(repr=False)
    """The files, folders, URLs or commands that the value expands to. These may hold credentials."""
    weight: float | None
    value_count: int = 1
    """How many of the flag's values were merged into this source."""
    listing_by_ignore: dict[str, listing.Listing] = field(default_factory=dict)
    """Caches `list_files` by the option `ignore`. Copies with other options share it, so no folder is listed again."""

    def list_files(self) -> listing.Listing:
        """Returns the source's files, without those that its option `ignore` names."""
        if (ignore := self.options.get("ignore", "")) not in self.listing_by_ignore:
            self.listing_by_ignore[ignore] = listing.Listing.of(self.expanded_paths, ignore)
        return self.listing_by_ignore[ignore]


def absolute_if_local(name: str) -> str:
    """Returns a local path as an absolute one, and a URL or a command unchanged."""
    return name if is_remote(name) else os.path.abspath(name)


def requests_for(values: OneOrMany, weights: Sequence[float] | None, timeout: float) -> list[SourceRequest]:
    """Returns a request for each source in a flag's values. A file that is named twice stays only in the first."""
    if isinstance(values, PythonData):
        return [SourceRequest(values, options={}, expanded_paths=[], weight=None)]
    requests = []
    for position, value_with_options in enumerate(as_list(values)):
        value, options = parse_source(value_with_options)
        expanded_paths = listing.expand(value, timeout)
        weight = weights[position] if weights else None
        requests.append(SourceRequest(public_name(value), options, expanded_paths, weight))
    names = [path.name for request in requests for path in request.expanded_paths]
    listing.require_present(names)
    metadata_files = listing.shard_metadata_files(names)
    seen, repeat_count = set(), 0
    for request in requests:
        new_paths = []
        for path in request.expanded_paths:
            key = (absolute_if_local(path.name), *sorted(request.options.items()))
            if key in seen:
                repeat_count += 1
            elif path.name not in metadata_files:
                new_paths.append(path)
            seen.add(key)
        if weights:
            require(new_paths, f"{request.value} has a weight, but no file that another source does not have.")
        request.expanded_paths = new_paths
    if repeat_count:
        notice(f"{repeat_count:,} sources are named more than once. Each is used once.")
    requests = [request for request in requests if request.expanded_paths]
    return requests if weights else _merge_shell_expansions(requests)


def _series_pattern(request: SourceRequest) -> str:
    """Returns a single file's path with * for its serial numbers. A folder, pattern or text table is left as it is."""
    is_single_file = len(request.expanded_paths) <= 1 and not os.path.isdir(request.value)
    if not is_single_file or request.value.lower().endswith(_TEXT_TABLE_ENDINGS):
        return request.value
    address = request.expanded_paths[0].name if request.value.startswith(PIPE) else request.value
    folder, _, name = address.split("?")[0].rpartition("/")
    return f"{folder}/{_SERIAL_NUMBER.sub('*', name)}"


def _merge_shell_expansions(requests: list[SourceRequest]) -> list[SourceRequest]:
    """Merges the values that a shell made of one pattern: files in one folder whose names differ only in numbers.

    If that would leave more than `MAX_SOURCES`, all the values with the same options are merged.
    """
    merge_all = len(set(map(_series_pattern, requests))) > MAX_SOURCES
    merged_requests: dict[object, SourceRequest] = {}
    for request in requests:
        series = None if merge_all else _series_pattern(request)
        key = (series, *sorted(request.options.items()))
        merged = merged_requests.setdefault(key, dataclasses.replace(request, expanded_paths=[], value_count=0))
        merged.expanded_paths += request.expanded_paths
        merged.value_count += 1
    return list(merged_requests.values())


def _path_components(request: SourceRequest) -> list[str]:
    """Returns the components of a source's path, without extensions, brace patterns and punctuation."""
    # A command is shown with a digest of its hidden text, which would rename its metrics when a token is renewed.
    path = (shard_file(request.value) or "pipe") if request.value.startswith(PIPE) else absolute_if_local(request.value)
    stems = [component.split(".")[0] for component in path.split("?")[0].split("/")]
    words = [re.sub(r"\{.*|[^\w-]+", "", stem).strip("-_") for stem in stems]
    return [word for word in words if word] or ["data"]


def short_names(requests: list[SourceRequest], languages: Sequence[str | None] = ()) -> list[str]:
    """Returns a distinct name for each source: its option `name`, or as much of the end of its path as is needed.

    In a run on translated sentences, `languages` has each source's caption column, which is appended to its path.
    """
    paths = list(map(_path_components, requests))
    for path, language in zip(paths, languages, strict=False):
        if language and not language.isdecimal():
            innermost_field = language.rpartition(".")[2]  # de, for translation.de
            path.append(re.sub(r"[^\w-]+", "-", innermost_field))

    def names_at(depth: int) -> list[str]:
        pairs = zip(requests, paths, strict=True)
        return [request.options.get("name") or "-".join(path[-depth:]) for request, path in pairs]

    for depth in range(1, max(map(len, paths)) + 1):
        names = names_at(depth)
        if len(set(names)) == len(names):
            return names
    return [f"{name}-{number}" for number, name in enumerate(names_at(1), 1)]
