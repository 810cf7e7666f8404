"""The values of --data.train or --data.val as sources to find: expanded, with each file in only one."""

import dataclasses
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from dsclip.config.values import Values, listed
from dsclip.data.find import listing
from dsclip.data.find.listing import Match
from dsclip.data.read.python_data import PythonData
from dsclip.data.read.reading import split_options
from dsclip.errors import require
from dsclip.utils.console import notice
from dsclip.utils.redaction import PIPE, is_remote, public_name, shard_file

MOST_SOURCES = 16
"""Each source keeps a window of files open. More values than this come from a shell's wildcard, and are one source."""
_UNPOOLED_ENDINGS = (".csv", ".tsv", ".tab", ".txt", ".json", ".jsonl", ".ndjson")
# A hash, a number that is a word of its own, or a padded one. Not the 8 of flickr8k.tar.
_SERIAL_NUMBER = re.compile(r"[0-9a-f]{8,}|(?<![A-Za-z0-9])[0-9]+(?![A-Za-z0-9])|(?<![0-9])0[0-9]+|[0-9]{5,}")


@dataclass
class Request:
    """A source as the user wrote it."""

    value: str
    """Its public name, without its options."""
    options: dict[str, str]
    matches: list[Match] = field(repr=False)
    """These may hold credentials."""
    weight: float | None
    values: int = 1
    """How many values were joined to make it."""
    listings: dict[str, listing.Listing] = field(default_factory=dict)
    """By the option `ignore`. Copies with other options share it, so that trying a reading lists nothing again."""

    def listed(self) -> listing.Listing:
        if (ignore := self.options.get("ignore", "")) not in self.listings:
            self.listings[ignore] = listing.Listing.of(self.matches, ignore)
        return self.listings[ignore]


def absolute(name: str) -> str:
    return name if is_remote(name) else os.path.abspath(name)


def requests_for(values: Values, weights: Sequence[float] | None, timeout: float) -> list[Request]:
    """The sources, with each file in only one of them."""
    if isinstance(values, PythonData):
        return [Request(values, {}, [], None)]
    requests = []
    for position, written in enumerate(listed(values)):
        value, options = split_options(written)
        matches = listing.expand(value, timeout)
        requests.append(Request(public_name(value), options, matches, weights[position] if weights else None))
    names = [match.name for request in requests for match in request.matches]
    listing.require_present(names)
    companions = listing.describing_shards(names)
    seen, repeats = set(), 0
    for request in requests:
        distinct = []
        for match in request.matches:
            key = (absolute(match.name), *sorted(request.options.items()))
            repeats += key in seen
            if key not in seen and match.name not in companions:
                distinct.append(match)
            seen.add(key)
        require(
            distinct or not weights, f"{request.value} has a weight, but no file that another source does not have."
        )
        request.matches = distinct
    if repeats:
        notice(f"{repeats:,} sources are named more than once. Each is used once.")
    requests = [request for request in requests if request.matches]
    return requests if weights else _pooled(requests)


def _pooled(requests: list[Request]) -> list[Request]:
    """Join values that a shell made of one pattern: files in one folder whose names differ only in their numbers."""

    def series(request: Request) -> str:
        if len(request.matches) > 1 or os.path.isdir(request.value):
            return request.value
        is_table = request.value.lower().endswith(_UNPOOLED_ENDINGS)
        address = request.matches[0].name if request.value.startswith(PIPE) else request.value
        folder, _, name = address.split("?")[0].rpartition("/")
        return request.value if is_table else f"{folder}/{_SERIAL_NUMBER.sub('*', name)}"

    is_expansion = len(set(map(series, requests))) > MOST_SOURCES
    pools: dict[object, Request] = {}
    for request in requests:
        key = ("" if is_expansion else series(request), *sorted(request.options.items()))
        pool = pools.setdefault(key, dataclasses.replace(request, matches=[], values=0))
        pool.matches += request.matches
        pool.values += 1
    return list(pools.values())


def short_names(requests: list[Request]) -> list[str]:
    """The last words of each source's path, with as many of the folders above as tell the sources apart."""
    paths = []
    for request in requests:
        # A command's digest would rename its metrics when a token is renewed.
        path = (shard_file(request.value) or "pipe") if request.value.startswith(PIPE) else absolute(request.value)
        steps = [step.split(".")[0] for step in path.split("?")[0].split("/")]
        paths.append([word for step in steps if (word := re.sub(r"\{.*|[^\w-]+", "", step).strip("-_"))] or ["data"])
    for depth in range(1, max(map(len, paths)) + 1):
        names = [r.options.get("name") or "-".join(path[-depth:]) for r, path in zip(requests, paths, strict=True)]
        if len(set(names)) == len(names):
            return names
    names = [request.options.get("name") or path[-1] for request, path in zip(requests, paths, strict=True)]
    return [f"{name}-{number}" for number, name in enumerate(names, 1)]
