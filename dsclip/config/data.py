"""The flags for training data and for evaluation."""

import codecs
import math
import re
from dataclasses import dataclass
from typing import Literal

from dsclip.config.values import OneOrMany, as_list, fixed, require_at_least, require_fraction
from dsclip.errors import UserError, require
from dsclip.utils.units import parse_size


@dataclass
class DataConfig:
    """The data."""

    train: OneOrMany = None
    """WebDataset shards, tables or folders, with captions or class labels, as paths, globs, brace patterns, URLs or
    pipe: commands. A source may end in options of its own, as in a.csv::caption=title. Default: built-in synthetic
    images."""
    val: OneOrMany = None
    """Sources to measure retrieval on. Each gets its own scores."""
    workers: int | None = None
    """Loader processes per rank; 0 loads in the rank itself. Default: the rank's cores less one."""
    augment: bool = True
    """Augment images. With false, training uses the model's evaluation transform."""
    caption: str | None = None
    """The column, or the field of a sample's JSON, that holds the caption or a list of captions."""
    image: str | None = None
    """The column that holds the image or its path."""
    encoding: str = "utf-8"
    """Encoding of text that has no byte-order mark."""
    quotes: Literal["auto", "quoted", "raw"] = "auto"
    """Whether quotation marks in a table wrap cells (quoted) or belong to the caption (raw)."""
    max_bad_share: float = 0.05
    """Stop when more than this fraction of the samples, and at least ten, cannot be read."""
    window: int = fixed(32)
    """Shards whose samples are shuffled together."""
    cache_dir: str | None = None
    """Folder for indexes and fetched shards. Default: dsclip in the user's cache folder."""
    cache_size: str = "50GiB"
    """Most that fetched and unpacked shards may take there, and again the embeddings of finished runs."""
    timeout: float = 60
    """Seconds that a download or a pipe: command may stay silent before it is tried again."""
    image_root: str | None = None
    """The folder that a table's image paths start from. Default: found, where only one folder fits."""
    weights: list[float] | None = None
    """Each --data.train value's fraction of the samples drawn, scaled to a sum of 1. Default: by their sizes."""
    val_fraction: float = fixed(0.0)
    """Hold this fraction of the training images out for validation, chosen by their content."""
    caption_lines: Literal["auto", "joined", "separate"] = "auto"
    """Whether the lines of a caption file are one caption (joined) or a caption each (separate)."""
    accept_changes: bool = False
    """Go on with a run although its data has been edited, or is now read otherwise. The number of samples must be
    the same. With `dsclip embed`: let the index follow another source, or lose many of its images."""
    embeddings_dir: str | None = None
    """Folder for the embeddings that a run stores. All nodes must share it. Default: embeddings in --data.cache_dir,
    or in --out on several nodes."""
    crop_scale: float | None = None
    """The least fraction of an image's area that a random crop keeps. With 1 there is no random crop.
    Default: 0.9, or 1 with --model.fit squash or pad."""
    flip: bool = False
    """Mirror half of the training images."""
    color_jitter: float = 0.0
    """Change brightness, contrast and saturation at random, each by up to this fraction."""
    class_names: str | None = None
    """For sources with class labels: as --eval.class_names, whose default it is where the labels are the same."""
    templates: str | None = None
    """For sources with class labels: as --eval.templates. A sample takes one of the prompts as its caption."""
    negatives: str | None = None
    """The column, or the field of a sample's JSON, that holds hard negatives: wrong captions for its image."""
    max_negatives: int = 4
    """The most hard negatives that a pair brings to a step. Of more, so many are drawn at random."""
    label: str | None = None
    """The column, or the field of a sample's JSON, that holds a class label; or folder, for the image's folder.
    Default: labels are read where a source has no captions."""
    short_captions: float = fixed(0.0)
    """The fraction of training pairs whose caption is shortened to some of its sentences, drawn at random. It keeps
    short queries good while a model trains on long captions."""

    source_text: str | None = None
    """Teach --model.text_tower other languages from tables of sentences, with no images. This is the column that has
    the sentence in the CLIP's own language, and --data.caption is its translation, or the same column. In a table
    without a header, give both as numbers."""

    @property
    def has_sentences(self) -> bool:
        """Whether the training data is sentences with their translations, and not images with captions."""
        return bool(self.source_text) or any("::source_text=" in value for value in as_list(self.train))

    @property
    def negatives_per_pair(self) -> int:
        """The most hard negatives that a pair may have: 0 unless --data.negatives or a source's ::negatives= is set."""
        has_negatives = self.negatives or any(re.search("::negatives=[^:]", value) for value in as_list(self.train))
        return self.max_negatives if has_negatives else 0

    def require_images(self, command: str) -> None:
        """Refuses tables of sentences, for a command that works on images."""
        require(not self.has_sentences, f"`dsclip {command}` needs images. --data.source_text is for training.")

    def require_no_mixing_flags(self, command: str) -> None:
        """Refuses --data.weights and --data.val_fraction, which a command that reads each sample once would ignore."""
        require(
            not (self.weights or self.val_fraction),
            f"`dsclip {command}` reads each sample once. Give --data.weights and --data.val_fraction to training.",
        )

    def __post_init__(self) -> None:
        require_at_least(0, "data.", self, "workers", "max_bad_share")
        require_at_least(1, "data.", self, "window", "max_negatives")
        require_at_least(0.1, "data.", self, "timeout")
        require_fraction("data.", self, "val_fraction", "color_jitter", "short_captions")
        require(self.crop_scale is None or 0 < self.crop_scale <= 1, "--data.crop_scale must be above 0 and at most 1.")
        require(
            self.augment or not (self.flip or self.color_jitter or self.crop_scale not in (None, 1)),
            "--data.crop_scale, --data.flip and --data.color_jitter do nothing with --data.augment false.",
        )
        if self.weights is not None:
            are_positive = all(0 < weight < math.inf for weight in self.weights)
            require(are_positive, "Each of --data.weights must be above 0. To leave a source out, do not name it.")
            source_count = len(as_list(self.train))
            require(
                len(self.weights) == source_count,
                f"--data.weights needs one number for each value of --data.train: "
                f"{source_count}, not {len(self.weights)}.\n"
                "Put a pattern in quotation marks, so that the shell leaves it as one value.",
            )
        parse_size(self.cache_size, "--data.cache_size")
        try:
            codecs.lookup(self.encoding)
        except LookupError:
            raise UserError(f"--data.encoding {self.encoding} is unknown. Try utf-8 or cp1252.") from None


@dataclass
class EvalConfig:
    """Evaluation. Retrieval uses --data.val."""

    every: int | None = None
    """Steps between evaluations; 0 evaluates only at the end. Default: 1,000, or from pretrained weights a quarter of
    a shorter run."""
    zero_shot: OneOrMany = None
    """Sources with class labels to classify. Each has its own classes and scores."""
    class_names: str | None = None
    """A file with one class name a line, a JSON file that maps labels to names, or imagenet.
    Default: the names that come with the data, else the labels."""
    templates: str | None = None
    """A file with one prompt a line, {} or {c} standing for the class, or imagenet.
    Default: zeroshot_classification_templates.txt beside the data, else: a photo of a {}."""
    equal_captions: bool = True
    """Count an equal caption, or a copy of the image, as a hit. With false, use the published protocol."""
    patience: int = 0
    """Early stopping: end the run after this many evaluations in a row without a new best; 0 never does."""

    def __post_init__(self) -> None:
        require_at_least(0, "eval.", self, "every", "patience")
