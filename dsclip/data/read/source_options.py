"""The options that a source may end in, as in a.csv::caption=title."""

import os
import re

from dsclip.data.read import splits
from dsclip.errors import did_you_mean, require
from dsclip.utils.redaction import public_name

_OPTION_CHOICES = {
    "quotes": ("auto", "quoted", "raw"),
    "caption_lines": ("auto", "joined", "separate"),
    "labels": ("true", "false"),
    "split": ("train", "val", "test", splits.OTHER, splits.ALL, splits.TRAIN_AND_NONE),
}
# The options that override the --data flag of the same name, for one source.
_FLAG_OPTIONS = (
    "caption",
    "label",
    "negatives",
    "image",
    "image_root",
    "encoding",
    "class_names",
    "templates",
    "source_text",
)
OPTIONS = (*_FLAG_OPTIONS, *_OPTION_CHOICES, "split_column", "held_out", "lists", "ignore", "pixels", "name")


def parse_source(value: str) -> tuple[str, dict[str, str]]:
    """Separates `a.csv::caption=title::split=val` into its path and its options. Refuses an unknown option."""
    options = {}
    # Options are taken off from the end, until what is left is an existing path or has none.
    while not os.path.exists(value) and (match := re.fullmatch(r"(.+)::(\w+)=(.*)", value, re.DOTALL)):
        value, name, option_value = match.groups()
        redacted_path = public_name(value)
        require(
            name in OPTIONS,
            f"{redacted_path} has the unknown option {name}.{did_you_mean(name, OPTIONS)} "
            f"A source takes {', '.join(OPTIONS)}.",
        )
        if name == "labels":
            option_value = option_value.lower()
        if name == "split":
            option_value = splits.from_word(option_value) or option_value
        choices = _OPTION_CHOICES.get(name)
        require(
            not choices or option_value in choices,
            f"In {redacted_path}, {name} must be one of {', '.join(choices or ())}.",
        )
        options[name] = option_value
    return value, options
