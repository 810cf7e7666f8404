"""The settings with which one source is read: the data flags, with the source's own options on top."""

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

FOLDER, CLS = "folder", "cls"
"""The values of --data.label that name no column: the image's folder, and a .cls file beside it."""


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
    held_out: str | None = None
    """COLUMN:VALUE for the rows to validate on, or the empty string to ignore columns that seem to mark such rows."""
    keeps_columns: bool = False
    """Whether a sample carries the other columns of its row, such as a price."""
    reads_every_split: bool = False
    """Whether all splits are read, in which case a column that may mark a split is no reason to stop."""
    split_column: str | None = None
    """The column that the user names for the splits, or the empty string where none gives them."""

    reads_sentences: bool = False
    """Whether the source is a table of sentences with their translations, and has no images."""

    def with_options(self, options: dict[str, str]) -> "ReadSettings":
        """Returns these settings with a source's own options applied."""
        flags: dict[str, Any] = {name: value for name, value in options.items() if hasattr(self.config, name)}
        held_out = options.get("held_out", self.held_out)
        config = dataclasses.replace(self.config, **flags)
        split_column = options.get("split_column", self.split_column)
        return dataclasses.replace(self, config=config, held_out=held_out, split_column=split_column)

    @property
    def folder_level(self) -> int | None:
        """The N of --data.label folder:N, which is 1 for plain `folder`, or None if labels do not come from folders."""
        match = re.fullmatch(rf"{FOLDER}(?::([1-9]))?", self.config.label or "")
        return int(match[1] or 1) if match and self.labelled else None

    @property
    def label_field(self) -> str | None:
        """The column or JSON field that --data.label names, if it names one."""
        return self.config.label if self.labelled and not self.folder_level and self.config.label != CLS else None

    @property
    def negatives(self) -> str | None:
        """The column or field of hard negatives, if they are read."""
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
            held_out=self.held_out,
            split_column=self.split_column,
            reads_every_split=self.reads_every_split,
        )

    @functools.cached_property
    def cache(self) -> Cache:
        """The cache that the flags name."""
        return Cache(self.config)

    @functools.cached_property
    def _companions(self) -> dict[str, bytes | None]:
        """The content of each companion file that has been looked for, by its location.

        None stands for a missing one.
        """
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

    def read_nearby_file(self, part: str, name: str) -> bytes | None:
        """Returns the content of the file `name` in a part's folder or in the one above, or None if it is in neither.

        That is where CLIP_benchmark describes its data sets.
        """
        if "?" in part and is_remote(part):
            return None
        if not is_remote(part):
            part = os.path.join(os.path.abspath(part), "") if os.path.isdir(part) else os.path.abspath(part)
        folder = part
        for _ in range(2):
            folder = folder.rpartition("/")[0]
            if not folder.endswith("/") and (content := self._read_companion_once(f"{folder}/{name}")) is not None:
                return content
        return None

    def caption_lines(self, part: str) -> str:
        """Returns how to read the lines of a part's caption files: joined, separate, or auto if nothing says which."""
        if self.labelled:
            return "joined"
        if self.config.caption_lines != "auto":
            return self.config.caption_lines
        dataset_type = self.read_nearby_file(part, "dataset_type.txt") or b""
        return "separate" if dataset_type.strip().lower().endswith(b"retrieval") else "auto"

    @functools.cached_property
    def _sizes_files(self) -> dict[str, dict[str, Any]]:
        """The content of each folder's sizes.json that has been read, by the folder."""
        return {}

    def declared_count(self, shard: str) -> int | None:
        """Returns the number of samples that sizes.json or img2dataset's _stats.json gives for a shard, if any."""
        if "?" in shard:
            return None
        folder, slash, name = shard.rpartition("/")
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
