"""Turns the values of --data.train or --data.val into one `SourceRequest` for each source, with patterns expanded."""

import dataclasses
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from dsclip.config.values import OneOrMany, as_list
from dsclip.data.find import listing
from dsclip.data.find.listing import Match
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
    matches: list[Match] = field(repr=False)
    """What the value expands to. These may hold credentials."""
    weight: float | None
    value_count: int = 1
    """How many of the flag's values were merged into this source."""
    listings: dict[str, listing.Listing] = field(default_factory=dict)
    """Caches `list_files` by the option `ignore`. Copies with other options share it, so no folder is listed again."""

    def list_files(self) -> listing.Listing:
        """Returns the source's files, without those that its option `ignore` names."""
        if (ignore := self.options.get("ignore", "")) not in self.listings:
            self.listings[ignore] = listing.Listing.of(self.matches, ignore)
        return self.listings[ignore]


def absolute(name: str) -> str:
    """Returns a local path as an absolute one, and a URL or a command unchanged."""
    return name if is_remote(name) else os.path.abspath(name)


def requests_for(values: OneOrMany, weights: Sequence[float] | None, timeout: float) -> list[SourceRequest]:
    """Returns a request for each source in a flag's values. A file that is named twice stays only in the first."""
    if isinstance(values, PythonData):
        return [SourceRequest(values, options={}, matches=[], weight=None)]
    requests = []
    for position, value_with_options in enumerate(as_list(values)):
        value, options = parse_source(value_with_options)
        matches = listing.expand(value, timeout)
        requests.append(SourceRequest(public_name(value), options, matches, weights[position] if weights else None))
    names = [match.name for request in requests for match in request.matches]
    listing.require_present(names)
    metadata_files = listing.shard_metadata_files(names)
    seen, repeat_count = set(), 0
    for request in requests:
        new_matches = []
        for match in request.matches:
            key = (absolute(match.name), *sorted(request.options.items()))
            if key in seen:
                repeat_count += 1
            elif match.name not in metadata_files:
                new_matches.append(match)
            seen.add(key)
        require(
            new_matches or not weights, f"{request.value} has a weight, but no file that another source does not have."
        )
        request.matches = new_matches
    if repeat_count:
        notice(f"{repeat_count:,} sources are named more than once. Each is used once.")
    requests = [request for request in requests if request.matches]
    return requests if weights else _merge_shell_expansions(requests)


def _series_pattern(request: SourceRequest) -> str:
    """Returns a single file's path with * for its serial numbers. For a folder, pattern or text table, the value."""
    if len(request.matches) > 1 or os.path.isdir(request.value) or request.value.lower().endswith(_TEXT_TABLE_ENDINGS):
        return request.value
    address = request.matches[0].name if request.value.startswith(PIPE) else request.value
    folder, _, name = address.split("?")[0].rpartition("/")
    return f"{folder}/{_SERIAL_NUMBER.sub('*', name)}"


def _merge_shell_expansions(requests: list[SourceRequest]) -> list[SourceRequest]:
    """Merges the values that a shell made of one pattern: files in one folder whose names differ only in numbers.

    If that would leave more than `MAX_SOURCES`, all the values with the same options are merged.
    """
    merges_all = len(set(map(_series_pattern, requests))) > MAX_SOURCES
    merged_requests: dict[object, SourceRequest] = {}
    for request in requests:
        key = ("" if merges_all else _series_pattern(request), *sorted(request.options.items()))
        merged = merged_requests.setdefault(key, dataclasses.replace(request, matches=[], value_count=0))
        merged.matches += request.matches
        merged.value_count += 1
    return list(merged_requests.values())


def _path_components(request: SourceRequest) -> list[str]:
    """Returns the components of a source's path, without extensions, brace patterns and punctuation."""
    # A command's public name has a digest, which would rename its metrics when a token is renewed.
    path = (shard_file(request.value) or "pipe") if request.value.startswith(PIPE) else absolute(request.value)
    stems = [component.split(".")[0] for component in path.split("?")[0].split("/")]
    words = [re.sub(r"\{.*|[^\w-]+", "", stem).strip("-_") for stem in stems]
    return [word for word in words if word] or ["data"]


def short_names(requests: list[SourceRequest], languages: Sequence[str | None] = ()) -> list[str]:
    """Returns a distinct name for each source: its option `name`, or as much of the end of its path as is needed.

    `languages` has each source's caption column in a run on sentences. That then counts as the end of its path.
    """
    paths = list(map(_path_components, requests))
    for path, language in zip(paths, languages, strict=False):
        if language and not language.isdecimal():
            path.append(re.sub(r"[^\w-]+", "-", language.rpartition(".")[2]))

    def names_at(depth: int) -> list[str]:
        pairs = zip(requests, paths, strict=True)
        return [request.options.get("name") or "-".join(path[-depth:]) for request, path in pairs]

    for depth in range(1, max(map(len, paths)) + 1):
        names = names_at(depth)
        if len(set(names)) == len(names):
            return names
    return [f"{name}-{number}" for number, name in enumerate(names_at(1), 1)]
