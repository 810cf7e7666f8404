"""The class names and prompts of zero-shot classification."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import open_clip

from dsclip.config import EvalConfig
from dsclip.data.sample import BadSample, decode_text
from dsclip.errors import UserError, require

IMAGENET = "imagenet"
_SPLITS = {"train", "training", "val", "valid", "validation", "dev", "test", "testing"}


def _lines(path: str, flag: str, encoding: str) -> list[str]:
    try:
        text = decode_text(Path(path).read_bytes(), encoding)
    except (OSError, BadSample) as error:
        raise UserError(f"{flag} takes a text file or imagenet. {path} cannot be read: {error}") from None
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    require(lines, f"{path}, given as {flag}, is empty.")
    return lines


def templates(config: EvalConfig, encoding: str) -> Sequence[Callable[[str], str]]:
    if (config.templates or config.class_names or "").lower() == IMAGENET:
        return open_clip.OPENAI_IMAGENET_TEMPLATES
    prompts = _lines(config.templates, "--eval.templates", encoding) if config.templates else ["a photo of a {}."]
    for prompt in prompts:
        require("{}" in prompt, f'The template "{prompt}" has no {{}} for the class name.')
    return [lambda name, prompt=prompt: prompt.replace("{}", name) for prompt in prompts]  # type: ignore[misc]


def given_names(config: EvalConfig, encoding: str) -> list[str] | None:
    if config.class_names is None:
        return None
    if config.class_names.lower() == IMAGENET:
        return list(open_clip.IMAGENET_CLASSNAMES)
    return _lines(config.class_names, "--eval.class_names", encoding)


def _plain(name: str) -> str:
    return name.replace("_", " ").lower()


def match(labels: Iterable[str], names: list[str] | None) -> tuple[list[str], dict[str, int]]:
    """The classes' names, and the class of each label: by its number, its name or its sorted place."""
    labels = sorted(set(labels))
    if all(label.isdecimal() for label in labels):
        if names is None:
            raise UserError("The labels are numbers. Give their names, one a line, with --eval.class_names.")
        highest = max(map(int, labels))
        require(
            highest < len(names), f"Labels count from 0 and reach {highest}, but there are {len(names)} class names."
        )
        return names, {label: int(label) for label in labels}
    names = names or [label.replace("_", " ") for label in labels]
    one_level_too_high = len(names) == 1 if len(labels) == 1 else _SPLITS.issuperset(map(_plain, labels))
    require(
        not one_level_too_high,
        f"The only {'class' if len(labels) == 1 else 'classes'} would be {', '.join(labels)}. "
        "Give --eval.zero_shot the folder that holds one folder for each class.",
    )
    by_name = {_plain(name): index for index, name in enumerate(names)}
    if all(_plain(label) in by_name for label in labels):
        return names, {label: by_name[_plain(label)] for label in labels}
    require(
        len(labels) == len(names),
        f"There are {len(labels)} labels and {len(names)} class names. Give one name for each label, in sorted order.",
    )
    for place, label in enumerate(labels):
        require(
            by_name.get(_plain(label), place) == place,
            f"The class names would pair the label {label} with {names[place]}. List them in the labels' sorted order.",
        )
    return names, {label: place for place, label in enumerate(labels)}
