"""Checks on what a source turned out to hold, and the error for one that holds no samples.

The checks on its splits are in split_checks.py. `Leftovers` counts a source's unused files and rows, by reason.
"""

import re

from dsclip.data.find.assembly import Assembly
from dsclip.data.find.dataset import SourceSpec
from dsclip.data.find.requests import SourceRequest
from dsclip.data.part import AmbiguousSource, Leftovers, NotData
from dsclip.data.read import pairing
from dsclip.errors import UserError, require
from dsclip.utils.units import pluralize

SHOWN_REASONS = 8
"""How many of the reasons for leaving files or rows out are printed."""
SHOWN_REFUSALS = 2
MIN_TEXTS_TO_JUDGE = 8
MIN_UNDECODABLE_IMAGES = 10
_NUMBER = re.compile(r"[\W\d_]+(e-?\d+)?")


def are_mostly_numbers(texts: list[str]) -> bool:
    """Returns whether over three quarters of the texts' words are numbers or punctuation, as in files of boxes."""
    words = " ".join(texts).split()
    real_word_count = sum(not _NUMBER.fullmatch(word) for word in words)
    return 4 * real_word_count < len(words)


def look_like_labels(texts: list[str]) -> bool:
    """Returns whether there are enough texts to judge, and they are short and repeat as class names do."""
    repeat_often = 2 * len(set(texts)) <= len(texts)
    are_short = all(len(text.split()) <= 2 for text in texts)
    return len(texts) >= MIN_TEXTS_TO_JUDGE and repeat_often and are_short


def count_without_text(leftovers: Leftovers) -> int:
    """Returns how many images were left out for lack of a caption or a label."""
    reasons = (pairing.NO_CAPTION, pairing.NO_LABEL)
    return sum(entry["count"] for entry in leftovers.left_out if entry["reason"] in reasons)


def require_one_pixel_range(sources: list[SourceSpec]) -> None:
    """Raises `UserError` if the sources have different pixel ranges, unless the user stated each of them.

    Two cameras need two ranges, but one camera's dark and bright images need one. Only the user knows which it is.
    """
    ranges = [(source.location, source.pixel_range) for source in sources if source.pixel_range]
    are_all_equal = len({str(pixel_range) for _, pixel_range in ranges}) < 2
    are_all_stated = all(pixel_range.is_window for _, pixel_range in ranges)
    require(
        are_all_equal or are_all_stated,
        "These sources' images are deeper than 8 bits, and their values suggest different ranges:\n"
        + "".join(f"  {location}::pixels={pixel_range}\n" for location, pixel_range in ranges)
        + "End each source in ::pixels=BLACK..WHITE, with one range for the images of one device.",
    )


def require_few_undecodable(
    request: SourceRequest, leftovers: Leftovers, sample_count: int, max_bad_share: float
) -> None:
    """Raises `UserError` if too many images were left out for their format, such as HEIC.

    They are lost just as bad samples are, so the same `max_bad_share` applies.
    """
    entries = [entry for entry in leftovers.left_out if entry["reason"].endswith(pairing.CANNOT_BE_DECODED)]
    count = sum(entry["count"] for entry in entries)
    if count >= MIN_UNDECODABLE_IMAGES and count > max_bad_share * (sample_count + count):
        raise UserError(
            f"{request.value} has {count:,} images that cannot be decoded, such as {entries[0]['example']}, "
            f"beside {pluralize(sample_count, 'sample')}.\nSave them as JPEG or PNG. To do without them, raise "
            "--data.max_bad_share."
        )


def no_samples_error(request: SourceRequest, assembly: Assembly, present_splits: set[str]) -> AmbiguousSource:
    """Returns the error for a source that gives no samples, with the likeliest cause."""
    if present_splits:
        requested_split = request.options.get("split", "train")
        message = f"{request.value} has no {requested_split} split, only {', '.join(sorted(present_splits))}."
        return AmbiguousSource(message, [{"split": split} for split in sorted(present_splits)])
    refusals = list(assembly.refusals.values())[:SHOWN_REFUSALS]
    reasons = [f"Left out {line}" for line in assembly.leftovers.lines()[:SHOWN_REASONS]]
    message = "\n".join([f"There are no samples in {request.value}.", *map(str, refusals), *reasons])
    suggestions = [options for refusal in refusals for options in refusal.suggestions]
    if assembly.has_unmatched_captions:
        # After `NotData`, the resolver would try the source's labels. But captions without images are a fault to
        # report, and no reason to train on the folders' names.
        return AmbiguousSource(message, [*suggestions, {"labels": "true"}])
    return NotData(message, suggestions)
