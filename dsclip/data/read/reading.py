"""How one source is to be read: the flags, with the source's own options on top."""

import dataclasses
import functools
import json
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from dsclip.config import DataConfig
from dsclip.data.read import remote, splits
from dsclip.data.read.cache import Cache
from dsclip.errors import require, suggestion
from dsclip.utils.redaction import PIPE, is_remote, public_name

_CHOICES = {
    "quotes": ("auto", "quoted", "raw"),
    "caption_lines": ("auto", "joined", "separate"),
    "labels": ("true", "false"),
    "split": ("train", "val", "test", splits.OTHER, splits.ALL, splits.TRAIN_AND_NONE),
}
_AS_FLAGS = ("caption", "label", "negatives", "image", "image_root", "encoding", "class_names", "templates")
OPTIONS = (*_AS_FLAGS, *_CHOICES, "split_column", "held_out", "lists", "ignore", "pixels", "name")
FOLDER, CLS = "folder", "cls"
"""The values of --data.label that name no column: the image's folder, and a .cls file beside it."""


def split_options(value: str) -> tuple[str, dict[str, str]]:
    """Separate `a.csv::caption=title::split=val` into its path and its options."""
    options = {}
    while not os.path.exists(value) and (match := re.fullmatch(r"(.+)::(\w+)=(.*)", value, re.DOTALL)):
        value, name, setting = match.groups()
        shown = public_name(value)
        require(
            name in OPTIONS,
            f"{shown} has the unknown option {name}.{suggestion(name, OPTIONS)} A source takes {', '.join(OPTIONS)}.",
        )
        if name == "labels":
            setting = setting.lower()
        if name == "split":
            setting = splits.named_by_word(setting) or setting
        choices = _CHOICES.get(name)
        require(not choices or setting in choices, f"In {shown}, {name} must be one of {', '.join(choices or ())}.")
        options[name] = setting
    return value, options


class Choices(NamedTuple):
    """All that decides which samples a file gives. It is part of the keys of caches and of stored embeddings."""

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
class Reading:
    """What all the parts of a source share."""

    config: DataConfig
    labelled: bool
    """The samples have class labels in place of captions."""
    scope: str
    """Copies of pipe: shards are reused within one scope."""
    captions_optional: bool = False
    """An image without a usable caption is a sample too, and has none."""
    prefers_list: bool = False
    """Where a sample's JSON lists its captions, its .txt holds only the first."""
    held_out: str | None = None
    """COLUMN:VALUE for the rows to validate on, or the empty string where no such column is to be heeded."""
    keeps_columns: bool = False
    """Whether a sample brings what else its row holds, such as a price."""
    reads_every_split: bool = False
    """If so, a column that may mark a split is no reason to stop."""
    split_column: str | None = None
    """The column that the user names for the splits, or the empty string where none gives them."""

    def with_options(self, options: dict[str, str]) -> "Reading":
        """The reading for a source that has options of its own."""
        flags: dict[str, Any] = {name: value for name, value in options.items() if hasattr(self.config, name)}
        held_out = options.get("held_out", self.held_out)
        config = dataclasses.replace(self.config, **flags)
        split_column = options.get("split_column", self.split_column)
        return dataclasses.replace(self, config=config, held_out=held_out, split_column=split_column)

    @property
    def folder_level(self) -> int | None:
        """Which of an image's folders --data.label names, counted from 1, if it names one."""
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
        config = self.config
        return Choices(
            image=config.image,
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
        return {}

    def _read_companion(self, location: str) -> bytes | None:
        if location.startswith(PIPE) or (is_remote(location) and "?" in location):
            return None  # a command has no neighbours, and a signature is good for one URL only
        if is_remote(location):
            return remote.read_if_present(location, self.config.timeout)
        return Path(location).read_bytes() if os.path.isfile(location) else None

    def _shared_companion(self, location: str) -> bytes | None:
        if location not in self._companions:
            self._companions[location] = self._read_companion(location)
        return self._companions[location]

    def beside(self, part: str, name: str) -> bytes | None:
        """The file `name` in a part's folder or in the one above, where CLIP_benchmark describes its sets."""
        if "?" in part and is_remote(part):
            return None
        if not is_remote(part):
            part = os.path.join(os.path.abspath(part), "") if os.path.isdir(part) else os.path.abspath(part)
        for _ in range(2):
            part = part.rpartition("/")[0]
            if not part.endswith("/") and (content := self._shared_companion(f"{part}/{name}")) is not None:
                return content
        return None

    def caption_lines(self, part: str) -> str:
        """joined, separate, or auto where nothing says which the lines of a caption file are."""
        if self.labelled:
            return "joined"
        if self.config.caption_lines != "auto":
            return self.config.caption_lines
        kind = self.beside(part, "dataset_type.txt") or b""
        return "separate" if kind.strip().lower().endswith(b"retrieval") else "auto"

    @functools.cached_property
    def _sizes(self) -> dict[str, dict[str, Any]]:
        return {}

    def declared_count(self, shard: str) -> int | None:
        """The number of samples that sizes.json or img2dataset's _stats.json gives for a shard."""
        if "?" in shard:
            return None
        folder, slash, name = shard.rpartition("/")
        if folder not in self._sizes:
            self._sizes[folder] = _json_object(self._read_companion(f"{folder}{slash}sizes.json"))
        count = self._sizes[folder].get(name)
        if count is None:
            stats = self._read_companion(f"{folder}{slash}{name.split('.')[0]}_stats.json")
            count = _json_object(stats).get("successes")
        return count if isinstance(count, int) and count >= 0 else None


def _json_object(data: bytes | None) -> dict[str, Any]:
    """A count file only saves time, so one that makes no sense is passed over."""
    try:
        content = json.loads(data or "{}")
    except ValueError:
        return {}
    return content if isinstance(content, dict) else {}
