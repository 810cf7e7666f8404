"""Detects data from which a model cannot learn, by looking at the tokens and the images that it would be given.

A few samples are checked first. A problem is reported only if many more samples, from all over the data, confirm it.
"""

import re
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

import numpy as np

from dsclip.data.find.dataset import Dataset
from dsclip.data.find.overlap import spread_sample_numbers
from dsclip.data.sample import IMAGE_EXTENSIONS, BadSample
from dsclip.utils.seeds import digest

FIRST_SAMPLES = 32
CONFIRMATIONS = ((256, 8), (10_000, 64))
"""The later rounds, as (samples, shards or tables). Sound data that is sorted by class passes an early one."""
MAX_CAPTIONS_PER_SAMPLE = 2
UNKNOWN_FRACTION = 1 / 3
"""A caption counts as unreadable if at least this fraction of its tokens is unknown."""
MIN_WORDS_IN_TITLE = 3
"""A file name with this many words, such as "Eiffel Tower at night.jpg", is a usable caption."""
MULTILINGUAL_TOWER = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
_IMAGE_FILE = re.compile(rf"(?is).*\.({'|'.join(IMAGE_EXTENSIONS)}|heic)(\?\S*)?")


@dataclass(frozen=True)
class _Pair:
    """An image with one of its captions."""

    image_digest: int
    key: str
    caption: str
    label: str
    has_hard_negative: bool
    tokens: np.ndarray


def _read_pairs(dataset: Dataset, numbers: list[int], tokenizer: Any) -> list[_Pair]:
    """Reads and tokenizes the samples with these numbers, skipping the bad ones."""
    pairs = []
    with closing(dataset):
        for number in numbers:
            with suppress(BadSample):
                sample = dataset.read(number)
                captions = sample.captions[:MAX_CAPTIONS_PER_SAMPLE]
                image_digest, key = digest(sample.image), dataset.source_and_key(number)["key"]
                has_hard_negative = not set(sample.negatives) <= set(sample.captions)
                for caption, tokens in zip(captions, tokenizer(captions).numpy(), strict=True):
                    pairs.append(_Pair(image_digest, key, caption, sample.label, has_hard_negative, tokens))
    return pairs


def _is_file_name(pair: _Pair) -> bool:
    """Returns whether the pair's caption is only the name of an image file."""
    caption = pair.caption.strip()
    name = PurePosixPath(caption.replace("\\", "/")).stem
    word_count = sum(word.isalpha() for word in name.split())
    if word_count >= MIN_WORDS_IN_TITLE:
        return False
    # A file may be named after its caption. So without an extension, only a name such as IMG_0042 counts.
    is_name_of_own_file = caption == PurePosixPath(pair.key).stem and re.fullmatch(r"\S*\d\d\S*", caption)
    return bool(is_name_of_own_file or _IMAGE_FILE.fullmatch(caption))


def _check_for_file_names(pairs: list[_Pair], _tokenizer: Any) -> str:
    """Returns a message if most captions are file names, and otherwise the empty string."""
    file_names = [pair.caption for pair in pairs if _is_file_name(pair)]
    if 2 * len(file_names) <= len(pairs):
        return ""
    return (
        f"its captions are files' names, such as {file_names[0][:80]!r}, and the model would be given those as text.\n"
        "Name the column that describes each image, with --data.caption. dsclip does not train on pairs of images."
    )


def _check_for_unknown_tokens(pairs: list[_Pair], tokenizer: Any) -> str:
    """Returns a message if the tokenizer cannot read most captions, and otherwise the empty string."""
    wrapped_tokenizer = getattr(tokenizer, "tokenizer", None)  # transformers', if open_clip wraps one
    unknown_token = getattr(wrapped_tokenizer, "unk_token_id", None)
    special_tokens = tokenizer([""]).numpy()  # an empty text has only the start, end and padding tokens
    # CLIP's tokenizer reads any bytes, and gives its end token as the unknown one.
    if unknown_token is None or unknown_token in special_tokens:
        return ""
    tokens = np.stack([pair.tokens for pair in pairs])
    unknown_counts = (tokens == unknown_token).sum(1)
    lengths = (~np.isin(tokens, special_tokens)).sum(1)
    is_unreadable = unknown_counts >= UNKNOWN_FRACTION * lengths
    if 2 * is_unreadable.sum() <= len(pairs):
        return ""
    unknown_share = unknown_counts.sum() / max(1, lengths.sum())
    return (
        f"its tokenizer cannot read the captions. {unknown_share:.0%} of their tokens are "
        f"unknown to it, as in {pairs[is_unreadable.argmax()].caption[:40]!r}.\n"
        f"Choose a model that reads their language, such as --model.text_tower {MULTILINGUAL_TOWER}."
    )


def _check_for_no_negatives(pairs: list[_Pair], _tokenizer: Any) -> str:
    """Returns a message if all the pairs share one class, caption or image, and otherwise the empty string."""
    if any(pair.has_hard_negative for pair in pairs):
        return ""
    first, prefix = pairs[0], "no pair has a negative, since"
    if first.label and all(pair.label.casefold() == first.label.casefold() for pair in pairs):
        return f"{prefix} all are of one class, {first.label!r}.\nGive it at least two classes."
    if all(pair.caption == first.caption for pair in pairs):
        return (
            f"{prefix} all have one caption, {first.caption[:80]!r}.\n"
            "Give each image a caption of its own, or name the column that has them with --data.caption."
        )
    if all(np.array_equal(pair.tokens, first.tokens) for pair in pairs):
        return (
            f"{prefix} the captions all give the same {len(first.tokens)} tokens, which is all that the model reads. "
            f"They begin {first.caption[:60]!r}.\nPut what differs first, or raise --model.context_length."
        )
    if all(pair.image_digest == first.image_digest for pair in pairs):
        return f"{prefix} all have one image, {first.key}.\nName the column that has each pair's own with --data.image."
    return ""


def describe_unlearnable_data(dataset: Dataset, tokenizer: Any, needs_negatives: bool = True) -> str:
    """Returns a message that says why a run on this data cannot learn and what to change, or the empty string."""
    checks: list[Callable[[list[_Pair], Any], str]] = [_check_for_file_names, _check_for_unknown_tokens]
    checks += [_check_for_no_negatives] if needs_negatives and dataset.has_images else []

    for sample_count, part_count in ((FIRST_SAMPLES, len(dataset.sources)), *CONFIRMATIONS):
        pairs = _read_pairs(dataset, spread_sample_numbers(dataset, sample_count, part_count), tokenizer)
        if not pairs:
            return ""
        message_of_check = {check: message for check in checks if (message := check(pairs, tokenizer))}
        if not message_of_check:
            return ""
        checks = list(message_of_check)  # the next round repeats only the checks that failed
    return f"The model cannot learn from this data: {message_of_check[checks[0]]}"
