"""Extracts captions from a table's cell, a JSON field or a text file, where they may be nested in lists or objects."""

import ast
import json
import re
import warnings
from collections.abc import Sequence
from typing import Any

from dsclip.data.sample import BadSample

MAX_CAPTION_CHARACTERS = 20_000
EMPTY_CAPTION = "the caption is empty"
TEXT_FIELDS = ("raw", "caption", "captions", "text", "sentence", "value", "content")
"""The fields in which an object keeps its text, in order of preference."""
_ASSISTANT_ROLES = ("gpt", "assistant")
_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_LIST_OF_QUOTED = re.compile(rf"\[\s*(?:(?:{_QUOTED})[\s,]*)+\]")
_CONTAINER_START = re.compile(r"""[\[{\s]+["']|\[\]$""")  # brackets and then a quote, or an empty list


def as_captions(value: Any, field_path: Sequence[str] = (), literal: bool = False) -> list[str]:
    """Returns the non-empty captions in a value. Raises `BadSample` if there is none, or if one is unusable.

    `field_path` names the fields to follow into nested objects. With `literal`, the value is taken as a caption or a
    plain list of captions, and is not parsed or searched.
    """
    try:
        items = value if isinstance(value, list) else [value]
        values = items if literal else _flatten(value, field_path)
    except RecursionError:
        raise BadSample("the caption is nested too deeply") from None
    # NaN, which is how pandas writes an empty cell, differs from itself.
    texts = [str(item).strip() for item in values if isinstance(item, str | int | float) and item == item]
    captions = [text for text in texts if text]
    if not captions:
        raise BadSample(EMPTY_CAPTION)
    if (longest := max(map(len, captions))) > MAX_CAPTION_CHARACTERS:
        raise BadSample(f"the caption has {longest:,} characters, above the limit of {MAX_CAPTION_CHARACTERS:,}")
    try:
        "".join(captions).encode()
    except UnicodeError:
        raise BadSample("the caption does not decode; name its encoding with --data.encoding") from None
    return captions


def as_negatives(value: Any, field_path: Sequence[str] = ()) -> list[str]:
    """Returns the hard negative captions in a value, or an empty list: a sample need not have any."""
    try:
        return as_captions(value, field_path)
    except BadSample:
        return []


def _flatten(value: Any, field_path: Sequence[str]) -> list[Any]:
    """Returns the innermost values of nested lists and objects, taking only the text field of each object."""
    if isinstance(value, bytes):  # Parquet files from older writers do not mark their strings
        value = value.decode(errors="surrogateescape")
    if isinstance(value, str):
        value = _parse_container(value)
    if isinstance(value, str):
        return [value.replace("\N{NO-BREAK SPACE}", " ")]
    if isinstance(value, list | tuple):
        return [text for item in _answer_only(list(value)) for text in _flatten(item, field_path)]
    if isinstance(value, dict) and value:
        return _flatten(_text_field(value, field_path[:1]), field_path[1:])
    return [value]


def _parse_container(text: str) -> Any:
    """Parses a list or object that JSON, Python or numpy printed as text. Any other text is returned unchanged."""
    text = text.strip()
    is_bracketed = text[:1] + text[-1:] in ("[]", "{}")
    if not is_bracketed or not _CONTAINER_START.match(text):
        return text
    try:
        return json.loads(text)
    except ValueError:
        pass
    try:
        with warnings.catch_warnings(action="ignore"):  # Python warns of backslashes that escape nothing
            if _LIST_OF_QUOTED.fullmatch(text):
                # One by one, because numpy prints no commas, and Python would then join the strings.
                return [ast.literal_eval(item) for item in re.findall(_QUOTED, text)]
            parsed = ast.literal_eval(text) if len(text) <= MAX_CAPTION_CHARACTERS else text
    except (ValueError, SyntaxError, TypeError, MemoryError):
        return text
    return parsed if isinstance(parsed, list | dict) else text


def _answer_only(items: list[Any]) -> list[Any]:
    """Returns the assistant's turn if the list is a conversation in LLaVA's format, and otherwise the whole list."""
    speakers = [(item.get("from") or item.get("role")) if isinstance(item, dict) else None for item in items]
    if not any(speakers):
        return items
    answers = [item for item, speaker in zip(items, speakers, strict=True) if str(speaker).lower() in _ASSISTANT_ROLES]
    if len(answers) > 1:
        raise BadSample("the caption is a conversation with several answers, and only a single answer is a caption")
    return answers


def _text_field(fields: dict[Any, Any], wanted: Sequence[str]) -> Any:
    """Returns the value of the field that `wanted` names. If that is empty, of a usual text field or the only field."""
    by_name = {str(name).lower(): value for name, value in fields.items()}
    for name in wanted or TEXT_FIELDS:
        if name.lower() in by_name:
            return by_name[name.lower()]
    if len(fields) == 1 and not wanted:
        return next(iter(fields.values()))
    raise BadSample(
        f"the caption is an object with the fields {', '.join(list(by_name)[:12])}; "
        "name one with --data.caption COLUMN.FIELD"
    )
