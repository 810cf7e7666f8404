"""Finds data from which a model cannot learn, by the tokens and the images that it would be given.

A few samples are tried. What they suggest counts only if many more, from all over the data, confirm it.
"""

import re
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

import numpy as np

from dsclip.data.find.dataset import Dataset
from dsclip.data.find.overlap import spread_over
from dsclip.data.sample import IMAGE_EXTENSIONS, BadSample
from dsclip.utils.seeds import digest

FIRST_SAMPLES = 32
CONFIRMATIONS = ((256, 8), (10_000, 64))
"""So many samples from so many parts, in turn. Sound data, such as shards sorted by class, passes an early one."""
MOST_CAPTIONS_OF_A_SAMPLE = 2
UNKNOWN_FRACTION = 1 / 3
"""A caption with so many unknown tokens counts as unreadable."""
FEWEST_WORDS_OF_A_TITLE = 3
"""A name such as "Eiffel Tower at night.jpg" describes its image."""
MULTILINGUAL_TOWER = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
_IMAGE_FILE = re.compile(rf"(?is).*\.({'|'.join(IMAGE_EXTENSIONS)}|heic)(\?\S*)?")


@dataclass(frozen=True)
class _Pair:
    image: int
    """The digest of its bytes."""
    key: str
    caption: str
    label: str
    has_hard_negative: bool
    tokens: np.ndarray


def _read_pairs(dataset: Dataset, numbers: list[int], tokenizer: Any) -> list[_Pair]:
    pairs = []
    with closing(dataset):
        for number in numbers:
            with suppress(BadSample):
                sample = dataset.read(number)
                captions = sample.captions[:MOST_CAPTIONS_OF_A_SAMPLE]
                image, key = digest(sample.image), dataset.name(number)["key"]
                has_hard_negative = not set(sample.negatives) <= set(sample.captions)
                for caption, tokens in zip(captions, tokenizer(captions).numpy(), strict=True):
                    pairs.append(_Pair(image, key, caption, sample.label, has_hard_negative, tokens))
    return pairs


def _is_file_name(pair: _Pair) -> bool:
    caption = pair.caption.strip()
    name = PurePosixPath(caption.replace("\\", "/")).stem
    if sum(word.isalpha() for word in name.split()) >= FEWEST_WORDS_OF_A_TITLE:
        return False
    # Without its ending, only a name such as IMG_0042 can be told from a caption after which a file was named.
    is_own_name = caption == PurePosixPath(pair.key).stem and re.fullmatch(r"\S*\d\d\S*", caption)
    return bool(is_own_name or _IMAGE_FILE.fullmatch(caption))


def _captions_are_file_names(pairs: list[_Pair], _: Any) -> str:
    names = [pair.caption for pair in pairs if _is_file_name(pair)]
    if 2 * len(names) <= len(pairs):
        return ""
    return (
        f"its captions are files' names, such as {names[0][:80]!r}, and the model would be given those as text.\n"
        "Name the column that describes each image, with --data.caption. dsclip does not train on pairs of images."
    )


def _captions_are_unreadable(pairs: list[_Pair], tokenizer: Any) -> str:
    unknown = getattr(getattr(tokenizer, "tokenizer", None), "unk_token_id", None)
    special = tokenizer([""]).numpy()
    if unknown is None or unknown in special:  # CLIP's reads any bytes, and calls its end token unknown
        return ""
    tokens = np.stack([pair.tokens for pair in pairs])
    unknowns, lengths = (tokens == unknown).sum(1), (~np.isin(tokens, special)).sum(1)
    is_unreadable = unknowns >= UNKNOWN_FRACTION * lengths
    if 2 * is_unreadable.sum() <= len(pairs):
        return ""
    return (
        f"its tokenizer cannot read the captions. {unknowns.sum() / max(1, lengths.sum()):.0%} of their tokens are "
        f"unknown to it, as in {pairs[is_unreadable.argmax()].caption[:40]!r}.\n"
        f"Choose a model that reads their language, such as --model.text_tower {MULTILINGUAL_TOWER}."
    )


def _no_pair_has_a_negative(pairs: list[_Pair], _: Any) -> str:
    if any(pair.has_hard_negative for pair in pairs):
        return ""
    first, start = pairs[0], "no pair has a negative, since"
    if first.label and all(pair.label.casefold() == first.label.casefold() for pair in pairs):
        return f"{start} all are of one class, {first.label!r}.\nGive it at least two classes."
    if all(pair.caption == first.caption for pair in pairs):
        return (
            f"{start} all have one caption, {first.caption[:80]!r}.\n"
            "Give each image a caption of its own, or name the column that has them with --data.caption."
        )
    if all(np.array_equal(pair.tokens, first.tokens) for pair in pairs):
        return (
            f"{start} the captions all give the same {len(first.tokens)} tokens, which is all that the model reads. "
            f"They begin {first.caption[:60]!r}.\nPut what differs first, or raise --model.context_length."
        )
    if all(pair.image == first.image for pair in pairs):
        return f"{start} all have one image, {first.key}.\nName the column that has each pair's own with --data.image."
    return ""


def why_nothing_is_learnt(dataset: Dataset, tokenizer: Any, needs_negatives: bool = True) -> str:
    """A message that says why a run on this data cannot learn, and what to change. Empty if it may learn."""
    checks: list[Callable[[list[_Pair], Any], str]] = [_captions_are_file_names, _captions_are_unreadable]
    checks += [_no_pair_has_a_negative] if needs_negatives else []

    for samples, parts in ((FIRST_SAMPLES, len(dataset.sources)), *CONFIRMATIONS):
        pairs = _read_pairs(dataset, spread_over(dataset, samples, parts), tokenizer)
        causes = {check: cause for check in checks if pairs and (cause := check(pairs, tokenizer))}
        if not causes:
            return ""
        checks = list(causes)
    return f"The model cannot learn from this data: {causes[checks[0]]}"
