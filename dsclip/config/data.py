"""The flags for training data and for evaluation."""

import codecs
from dataclasses import dataclass
from typing import Literal

from dsclip.config.values import Values, at_least
from dsclip.errors import UserError, require
from dsclip.utils.console import parse_size


@dataclass
class DataConfig:
    """The data."""

    train: Values = None
    """Shards, tables or folders, as paths, globs, brace patterns, URLs or pipe: commands.
    Default: built-in drawn images."""
    val: Values = None
    """Sources to measure retrieval on."""
    workers: int | None = None
    """Loader processes per rank; 0 loads in the rank itself. Default: the rank's cores less one."""
    augment: bool = True
    """Crop at random. With false, training uses the model's evaluation transform."""
    caption: str | None = None
    """The column, or the field of a sample's JSON, that holds the caption or a list of captions."""
    picture: str | None = None
    """Another name for --data.image."""
    encoding: str = "utf-8"
    """Encoding of text that has no byte-order mark."""
    quotes: Literal["auto", "quoted", "raw"] = "auto"
    """Whether quotation marks in a table wrap cells (quoted) or belong to the caption (raw)."""
    max_bad_share: float = 0.05
    """Stop when more than this share of recent samples, and at least ten, cannot be read."""
    window: int = 32
    """Shards whose samples are shuffled together."""
    cache_dir: str | None = None
    """Folder for indexes and fetched shards. Default: dsclip in the user's cache folder."""
    cache_size: str = "50GiB"
    """Most that fetched and unpacked shards may take there."""
    timeout: float = 60
    """Seconds that a download or a pipe: command may stay silent before it is tried again."""
    image: str | None = None
    """The column that holds the image or its path."""

    @property
    def image_column(self) -> str | None:
        return self.image or self.picture

    def __post_init__(self) -> None:
        same_column = not (self.image and self.picture) or self.image == self.picture
        require(same_column, "--data.picture is another name for --data.image. Give one of them.")
        at_least(0, "data.", self, "workers", "max_bad_share")
        at_least(1, "data.", self, "window")
        at_least(0.1, "data.", self, "timeout")
        parse_size(self.cache_size, "--data.cache_size")
        try:
            codecs.lookup(self.encoding)
        except LookupError:
            raise UserError(f"--data.encoding {self.encoding} is unknown. Try utf-8 or cp1252.") from None


@dataclass
class EvalConfig:
    """Evaluation. Retrieval uses --data.val."""

    every: int = 1000
    """Steps between evaluations; 0 evaluates only at the end."""
    zero_shot: Values = None
    """Class folders or labelled shards to classify."""
    class_names: str | None = None
    """A file with one class name a line, or imagenet. Default: the class folders' names."""
    templates: str | None = None
    """A file with one prompt a line, {} standing for the class, or imagenet. Default: a photo of a {}."""

    def __post_init__(self) -> None:
        at_least(0, "eval.", self, "every")
