"""The names of an evaluation's scores, and how they are put together and shown."""

import math
import statistics
from collections.abc import Sequence
from itertools import takewhile
from typing import Any

DEPTHS = (1, 5, 10)
"""The values of k for recall at k."""
DIRECTIONS = ("text_to_image", "image_to_text")
RECALL_NAMES = [f"{direction}_R@{depth}" for direction in DIRECTIONS for depth in DEPTHS]
TRANSLATION_RECALL_NAMES = [f"translation_R@{depth}" for depth in DEPTHS]
"""Recall of a held-out source sentence by its translation."""
CHANCE_SUFFIX = "_chance"
"""Appended to a score's name, for the value that a random guess would get."""
SHOWN_CLASSES = 10
_COUNT_SUFFIXES = ("_pictures", "_images", "_samples", "_classes", "_sentences")
_MAIN_SCORES = {
    "text_to_image_R@1": "text-to-image recall at 1",
    "zero_shot_top1": "zero-shot top-1",
    "translation_R@1": "recall at 1 of the source sentence",
}
Scores = dict[str, float]


def combine_sources(scores_by_source: dict[str, Scores]) -> Scores:
    """Returns the mean of the sources' scores and the sum of their counts.

    If there are several sources, each one's own scores are included too, as SOURCE/NAME.
    """
    all_scores = list(scores_by_source.values())
    if len(all_scores) <= 1:
        return all_scores[0] if all_scores else {}
    combined: Scores = {}
    for name in all_scores[0]:
        values = [scores[name] for scores in all_scores]
        combined[name] = sum(values) if name.endswith(_COUNT_SUFFIXES) else statistics.fmean(values)
    for source, scores in scores_by_source.items():
        combined |= {f"{source}/{name}": value for name, value in scores.items()}
    return combined


def ranking_key(scores: Scores) -> tuple[float, float]:
    """Returns a key that is higher for a better model: mean recall plus zero-shot accuracy, then minus the loss."""
    mean_recall = sum(scores.get(name, 0.0) for name in RECALL_NAMES) / len(RECALL_NAMES)
    overall = mean_recall + scores.get("zero_shot_top1", 0.0)
    losses = (scores.get(name, 0.0) for name in ("val_loss", "zero_shot_loss", "translation_loss"))
    # A loss that is not finite is stored as null.
    total_loss = sum(math.inf if loss is None else loss for loss in losses)
    return round(overall, 9), -total_loss


def best_evaluation_index(rows: Sequence[dict[str, Any]]) -> int:
    """Returns the index of the evaluation whose model best/ holds. Of equally good ones, that is the first.

    Only the evaluations since the evaluation data last changed are compared.
    """
    current_data = rows[-1].get("scored_on")
    comparable_rows = list(takewhile(lambda row: row.get("scored_on") == current_data, reversed(rows)))
    first_comparable = len(rows) - len(comparable_rows)
    return max(range(first_comparable, len(rows)), key=lambda index: ranking_key(rows[index]))


def describe_classes(details: dict[str, Any]) -> str:
    """Returns a line with the least accurate classes, and one with the commonest confusions."""
    accuracies = details["classes"]
    worst_classes = sorted(accuracies, key=accuracies.get)[:SHOWN_CLASSES]
    lines = ["least accurate: " + ", ".join(f"{name} {accuracies[name]:.1%}" for name in worst_classes)]
    if confusions := details["confusions"][:SHOWN_CLASSES]:
        lines.append("confused: " + ", ".join(map("{true} as {predicted} ({count:,})".format_map, confusions)))
    return "\n".join(lines)


def describe_scores(scores: Scores) -> str:
    """Returns the scores in words, with a line for each source if there are several."""

    def source_prefixes(score_name: str) -> list[str]:
        """Returns "SOURCE/" for each source with a score of this name. A lone source's score has an empty prefix."""
        prefixes = [name.removesuffix(score_name) for name in scores if name.endswith(score_name)]
        return [prefix for prefix in prefixes if prefix] or prefixes

    retrieval_prefixes, zero_shot_prefixes = source_prefixes("val_pictures"), source_prefixes("zero_shot_classes")
    descriptions = [_describe_recalls(scores, prefix) for prefix in retrieval_prefixes]
    descriptions += [_describe_zero_shot(scores, prefix) for prefix in zero_shot_prefixes]
    sentence_prefixes = source_prefixes("val_sentences")
    descriptions += [_describe_translations(scores, prefix) for prefix in sentence_prefixes]
    has_several_sources = any(retrieval_prefixes + zero_shot_prefixes + sentence_prefixes)
    return ("\n  " if has_several_sources else "; ").join(descriptions)


def _format_with_chance(scores: Scores, names: list[str]) -> str:
    """Returns these scores as percentages, followed by their chance levels in brackets."""
    values = " ".join(f"{scores[name]:.1%}" for name in names)
    chances = " ".join(f"{scores[name + CHANCE_SUFFIX]:.1%}" for name in names)
    return f"{values} (chance {chances})"


def _of_source(prefix: str) -> str:
    """Returns " of SOURCE" for the prefix "SOURCE/", and nothing for an empty prefix."""
    return f" of {prefix.removesuffix('/')}" if prefix else ""


def _describe_recalls(scores: Scores, prefix: str) -> str:
    text_to_image = _format_with_chance(scores, [f"{prefix}text_to_image_R@{depth}" for depth in DEPTHS])
    image_to_text = _format_with_chance(scores, [f"{prefix}image_to_text_R@{depth}" for depth in DEPTHS])
    of_source = _of_source(prefix)
    return (
        f"recall at 1, 5, 10 among {scores[f'{prefix}val_pictures']:,} images{of_source}: "
        f"text to image {text_to_image}, image to text {image_to_text}, loss {scores[f'{prefix}val_loss']:.3f}"
    )


def _describe_translations(scores: Scores, prefix: str) -> str:
    recalls = _format_with_chance(scores, [prefix + name for name in TRANSLATION_RECALL_NAMES])
    of_source = _of_source(prefix)
    return (
        f"recall at 1, 5, 10 among {scores[f'{prefix}val_sentences']:,} source sentences{of_source}: "
        f"{recalls}, loss {scores[f'{prefix}translation_loss']:.3f}"
    )


def describe_gains(original: Scores, scores: Scores) -> str:
    """Returns a table of each source's main score, for the original model and for the one with a new text tower."""
    lines = []
    for score_name, label in _MAIN_SCORES.items():
        names = [name for name in scores if name.endswith(f"/{score_name}")]
        if not names and score_name in scores:  # there is only one source
            names = [score_name]
        for name in names:
            source = name.rpartition("/")[0]
            heading = f"{source}: {label}" if source else label
            gain_in_points = 100 * (scores[name] - original[name])
            lines.append(f"  {heading} {original[name]:.1%} -> {scores[name]:.1%} ({gain_in_points:+.1f})")
    return "\n".join(lines)


def _describe_zero_shot(scores: Scores, prefix: str) -> str:
    zero_shot = {name.removeprefix(f"{prefix}zero_shot_"): value for name, value in scores.items()}
    of_source = _of_source(prefix)
    return (
        f"zero-shot among {zero_shot['classes']:,} classes, on {zero_shot['images']:,} images{of_source}: "
        f"top-1 {_format_with_chance(zero_shot, ['top1'])}, top-5 {_format_with_chance(zero_shot, ['top5'])}, "
        f"mean of the classes {zero_shot['mean_per_class']:.1%}"
    )
