"""Makes short captions from long ones, so that a model which trains on long captions stays good at short queries."""

import random
import re

import sentencex

_ABBREVIATIONS_OF = "en"
"""The language whose abbreviations sentencex knows. It ends sentences at every script's punctuation in any case."""

# Where sentencex ends a sentence too early: patterns for the end of the text before, and the start of the text after.
_FALSE_BOUNDARIES = [
    (re.compile(before), re.compile(after))
    for before, after in [
        (r"^[\W\d]*$", ""),  # a list's number
        ("", r"\W*$"),  # blank lines
        (r"^[A-Z][a-z]{1,3}\. $", ""),  # a title such as "Dr.", straight after a Chinese or Japanese full stop
        (r"\d\N{FULLWIDTH FULL STOP}$", r"\d"),  # a decimal in full-width digits
        (r"[」』”]$", r"[ぁ-ん的]"),  # a quotation that a particle ties into its sentence
    ]
]


def split_sentences(text: str) -> list[str]:
    """Returns the text's sentences, each with the white space that follows it."""
    sentences: list[str] = []
    for segment in sentencex.segment(_ABBREVIATIONS_OF, text):
        if sentences and _is_false_boundary(sentences[-1], segment):
            sentences[-1] += segment
        else:
            sentences.append(segment)
    return sentences


def _is_false_boundary(text_before: str, text_after: str) -> bool:
    return any(after.match(text_after) and before.search(text_before) for before, after in _FALSE_BOUNDARIES)


def shorten(caption: str, rng: random.Random) -> str:
    """Returns from one to all but one of the caption's sentences, drawn at random and in random order.

    A caption of one sentence is returned as it is. The first sentence is not preferred: it is often a summary, and a
    model that always gets it learns to skip the rest.
    """
    sentences = split_sentences(caption)
    if len(sentences) < 2:
        return caption
    drawn = rng.sample(sentences, rng.randrange(1, len(sentences)))
    has_spaces = any(sentence[-1].isspace() for sentence in sentences)  # Chinese and Japanese have none
    return (" " if has_spaces else "").join(sentence.strip() for sentence in drawn)
