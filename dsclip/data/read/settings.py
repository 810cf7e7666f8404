"""The settings with which one source is read: the data flags, with the source's own options on top.

A source is one value of --data.train or --data.val, and may end in options, as a.csv::caption=title does. Its parts are
the shards, tables and folders that it consists of. A companion is a small file that describes them, such as sizes.json.
"""

import dataclasses
import functools
import json
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from dsclip.config import DataConfig
from dsclip.data.read import remote
from dsclip.data.read.cache import Cache
from dsclip.utils.redaction import PIPE, is_remote

LABEL_FROM_FOLDER, LABEL_FROM_CLS_FILE = "folder", "cls"
"""The values of --data.label that name no column: the image's folder, and a .cls file beside it."""
NO_SPLIT_COLUMN = ""
"""The value of ::split_column= which says that no column gives the splits."""
IGNORE_SPLIT_CODES = ""
"""The value of ::held_out= which says to ignore columns that seem to mark held-out rows by codes such as 0 and 1."""


class Choices(NamedTuple):
    """The settings that decide which samples a file gives.

    They are part of the keys of caches and of stored embeddings, so the fields and their order must not change.
    """

    image: str | None
    caption: str | None
    encoding: str
    quotes: str
    caption_lines: str
    labelled: bool
    captions_optional: bool
    label: str | None
    prefers_list: bool
    held_out: str | None
    split_column: str | None
    reads_every_split: bool


@dataclass(frozen=True)
class ReadSettings:
    """The settings that all the parts of a source share, and access to the files that describe those parts."""

    config: DataConfig
    labelled: bool
    """The samples have class labels in place of captions."""
    pipe_cache_id: str
    """Cached copies of pipe: shards are reused only under the same id, such as within one run."""
    captions_optional: bool = False
    """An image without a usable caption is a sample too, and has none."""
    prefers_list: bool = False
    """Whether to read the list of captions in a sample's JSON in place of its .txt, which holds only the first."""
    held_out_rule: str | None = None
    """The ::held_out= option: COLUMN:VALUE for the rows to validate on, `IGNORE_SPLIT_CODES`, or None if not given."""
    keeps_columns: bool = False
    """Whether a sample carries the other columns of its row, such as a price."""
    reads_every_split: bool = False
    """Whether all splits are read, in which case a column that may mark a split is no reason to stop."""
    split_column_name: str | None = None
    """The ::split_column= option: the column that gives the splits, `NO_SPLIT_COLUMN`, or None if not given."""
    reads_sentences: bool = False
    """Whether the source is a table of sentences with their translations, and has no images."""

    def with_options(self, options: dict[str, str]) -> "ReadSettings":
        """Returns these settings with a source's own options applied."""
        flags: dict[str, Any] = {name: value for name, value in options.items() if hasattr(self.config, name)}
        return dataclasses.replace(
            self,
            config=dataclasses.replace(self.config, **flags),
            held_out_rule=options.get("held_out", self.held_out_rule),
            split_column_name=options.get("split_column", self.split_column_name),
        )

    @property
    def uses_splits(self) -> bool:
        """Whether the samples' splits matter. They do not where every image is read, as for an index."""
        return not (self.captions_optional and self.reads_every_split)

    @property
    def folder_level(self) -> int | None:
        """The N of --data.label folder:N, which is 1 for plain `folder`, or None if labels do not come from folders."""
        match = re.fullmatch(rf"{LABEL_FROM_FOLDER}(?::(?P<level>[1-9]))?", self.config.label or "")
        return int(match["level"] or 1) if match and self.labelled else None

    @property
    def label_field(self) -> str | None:
        """The column or JSON field that --data.label names, if it names one."""
        names_no_column = self.folder_level or self.config.label == LABEL_FROM_CLS_FILE
        return self.config.label if self.labelled and not names_no_column else None

    @property
    def negatives_field(self) -> str | None:
        """The name of the column or JSON field that holds hard negatives, if they are read."""
        return None if self.labelled or self.captions_optional else self.config.negatives

    def choices(self) -> Choices:
        """Returns the settings that decide which samples a file gives."""
        config = self.config
        return Choices(
            image=f"the sentence in {config.source_text}" if self.reads_sentences else config.image,
            caption=config.caption,
            encoding=config.encoding,
            quotes=config.quotes,
            caption_lines=config.caption_lines,
            labelled=self.labelled,
            captions_optional=self.captions_optional,
            label=self.label_field,
            prefers_list=self.prefers_list,
            held_out=self.held_out_rule,
            split_column=self.split_column_name,
            reads_every_split=self.reads_every_split,
        )

    @functools.cached_property
    def cache(self) -> Cache:
        """The cache that the flags name."""
        return Cache(self.config)

    @functools.cached_property
    def _companions(self) -> dict[str, bytes | None]:
        """The content of each companion file that has been looked for, by its location, or None if it is missing."""
        return {}

    def _read_companion(self, location: str) -> bytes | None:
        """Returns the content of a small file that describes the data, or None if there is none."""
        if location.startswith(PIPE) or (is_remote(location) and "?" in location):
            return None  # a command has no neighbours, and a signature is good for one URL only
        if is_remote(location):
            return remote.read_if_present(location, self.config.timeout)
        return Path(location).read_bytes() if os.path.isfile(location) else None

    def _read_companion_once(self, location: str) -> bytes | None:
        """Returns what `_read_companion` does, reading each file only once for all the parts."""
        if location not in self._companions:
            self._companions[location] = self._read_companion(location)
        return self._companions[location]

    def read_nearby_file(self, part_address: str, name: str) -> bytes | None:
        """Returns the content of the file `name` in a part's folder or in the one above, or None if it is in neither.

        That is where CLIP_benchmark describes its data sets.
        """
        if "?" in part_address and is_remote(part_address):  # a signature is good for one URL only
            return None
        if not is_remote(part_address):
            is_folder = os.path.isdir(part_address)
            part_address = os.path.abspath(part_address)
            if is_folder:  # with a closing slash, the first folder searched is the part itself
                part_address = os.path.join(part_address, "")
        folder = part_address
        for _ in range(2):  # the part's folder, and the one above
            folder = folder.rpartition("/")[0]
            is_above_host = folder.endswith("/")  # only "https:/" is left of a URL
            content = None if is_above_host else self._read_companion_once(f"{folder}/{name}")
            if content is not None:
                return content
        return None

    def caption_lines(self, part_address: str) -> str:
        """Returns how to read the lines of a part's caption files: joined, separate, or auto if nothing says which."""
        if self.labelled:
            return "joined"
        if self.config.caption_lines != "auto":
            return self.config.caption_lines
        # CLIP_benchmark's retrieval data sets have one caption on each line.
        dataset_type = self.read_nearby_file(part_address, "dataset_type.txt") or b""
        return "separate" if dataset_type.strip().lower().endswith(b"retrieval") else "auto"

    @functools.cached_property
    def _sizes_files(self) -> dict[str, dict[str, Any]]:
        """The content of each folder's sizes.json that has been read, by the folder."""
        return {}

    def declared_count(self, shard_address: str) -> int | None:
        """Returns the number of samples that sizes.json or img2dataset's _stats.json gives for a shard, if any."""
        if "?" in shard_address:  # a URL with a query has no neighbours
            return None
        folder, slash, name = shard_address.rpartition("/")
        if folder not in self._sizes_files:
            self._sizes_files[folder] = _json_object(self._read_companion(f"{folder}{slash}sizes.json"))
        count = self._sizes_files[folder].get(name)
        if count is None:
            stats = self._read_companion(f"{folder}{slash}{name.split('.')[0]}_stats.json")
            count = _json_object(stats).get("successes")
        return count if isinstance(count, int) and count >= 0 else None


def _json_object(data: bytes | None) -> dict[str, Any]:
    """Returns the JSON object in `data`, or an empty one. A count file only saves time, so a broken one is ignored."""
    try:
        content = json.loads(data or "{}")
    except ValueError:
        return {}
    return content if isinstance(content, dict) else {}
