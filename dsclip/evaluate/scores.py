"""The names of an evaluation's scores, and how they are put together and shown."""

import math
import statistics
from collections.abc import Sequence
from itertools import takewhile
from typing import Any

DEPTHS = (1, 5, 10)
DIRECTIONS = ("text_to_image", "image_to_text")
RECALLS = [f"{direction}_R@{depth}" for direction in DIRECTIONS for depth in DEPTHS]
CHANCE = "_chance"
"""After a score's name, for its chance level."""
SHOWN_CLASSES = 10
Scores = dict[str, float]


def of_sources(by_source: dict[str, Scores]) -> Scores:
    """The mean of the sources' scores and the sum of their counts. Several sources also keep their own scores."""
    first, *others = by_source.values() or [{}]
    if not others:
        return first
    scores: Scores = {}
    for name in first:
        values = [own[name] for own in by_source.values()]
        scores[name] = (
            sum(values) if name.endswith(("_pictures", "_images", "_samples", "_classes")) else statistics.fmean(values)
        )
    return scores | {f"{source}/{name}": value for source, own in by_source.items() for name, value in own.items()}


def merit(scores: Scores) -> tuple[float, float]:
    """What makes a model the best: the mean of its recalls plus its zero-shot accuracy, and in a tie its lower loss."""
    overall = sum(scores.get(name, 0.0) for name in RECALLS) / len(RECALLS) + scores.get("zero_shot_top1", 0.0)
    losses = (scores.get(name, 0.0) for name in ("val_loss", "zero_shot_loss"))
    return round(overall, 9), -sum(math.inf if loss is None else loss for loss in losses)


def best_of(rows: Sequence[dict[str, Any]]) -> int:
    """Which of a run's evaluations best/ holds: the first with the most merit on the present evaluation data."""
    now = rows[-1].get("scored_on")
    rivals = len(list(takewhile(lambda row: row.get("scored_on") == now, reversed(rows))))
    return max(range(len(rows) - rivals, len(rows)), key=lambda index: merit(rows[index]))


def describe_classes(details: dict[str, Any]) -> str:
    """The least accurate classes and the commonest confusions, in a line each."""
    worst = sorted(details["classes"].items(), key=lambda item: item[1])[:SHOWN_CLASSES]
    lines = ["least accurate: " + ", ".join(f"{name} {accuracy:.1%}" for name, accuracy in worst)]
    if confusions := details["confusions"][:SHOWN_CLASSES]:
        lines.append("confused: " + ", ".join("{true} as {predicted} ({count:,})".format_map(c) for c in confusions))
    return "\n".join(lines)


def _beside_chance(scores: Scores, names: list[str]) -> str:
    found, chances = (" ".join(f"{scores[name + ending]:.1%}" for name in names) for ending in ("", CHANCE))
    return f"{found} (chance {chances})"


def _describe_recalls(scores: Scores, prefix: str) -> str:
    to_image, to_text = (
        _beside_chance(scores, [f"{prefix}{direction}_R@{depth}" for depth in DEPTHS]) for direction in DIRECTIONS
    )
    source = f" of {prefix.removesuffix('/')}" if prefix else ""
    return (
        f"recall at 1, 5, 10 among {scores[f'{prefix}val_pictures']:,} images{source}: "
        f"text to image {to_image}, image to text {to_text}, loss {scores[f'{prefix}val_loss']:.3f}"
    )


def describe_scores(scores: Scores) -> str:
    """The scores in words, with a line for each validation source if there are several."""

    def prefixes(ending: str) -> list[str]:
        found = [name.removesuffix(ending) for name in scores if name.endswith(ending)]
        return list(filter(None, found)) or found

    retrieving, classifying = prefixes("val_pictures"), prefixes("zero_shot_classes")
    parts = [_describe_recalls(scores, prefix) for prefix in retrieving]
    parts += [_describe_zero_shot(scores, prefix) for prefix in classifying]
    return ("\n  " if any(retrieving + classifying) else "; ").join(parts)


def _describe_zero_shot(scores: Scores, prefix: str) -> str:
    own = {name.removeprefix(f"{prefix}zero_shot_"): value for name, value in scores.items()}
    source = f" of {prefix.removesuffix('/')}" if prefix else ""
    return (
        f"zero-shot among {own['classes']:,} classes, on {own['images']:,} images{source}: "
        f"top-1 {_beside_chance(own, ['top1'])}, top-5 {_beside_chance(own, ['top5'])}, "
        f"mean of the classes {own['mean_per_class']:.1%}"
    )
