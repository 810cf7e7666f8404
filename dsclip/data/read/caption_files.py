"""Reads the captions, label and hard negatives in the .txt, .json and .cls files that go with an image.

A file's role is what it is to its sample: "image", "txt", "json" or "cls".
"""

import json
import re
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import replace

from dsclip.data.captions import as_captions, as_negatives
from dsclip.data.read.cells import json_safe_cells
from dsclip.data.read.pairing import TEXT_EXTENSIONS
from dsclip.data.read.settings import ReadSettings
from dsclip.data.sample import BadSample, Sample, decode_text

CAPTION_FIELDS = ("caption", "captions", "text", "txt")
ReadFile = Callable[[str], bytes]
"""A function that returns the bytes of a sample's file, given its role."""
LIST_FIELD = "captions"
"""The field of a sample's JSON that lists all its captions."""


def read_sample(
    image: bytes, roles: Collection[str], read_role: ReadFile, caption_lines: str, settings: ReadSettings
) -> Sample:
    """Returns the image as a sample, with the captions, negatives and other fields that its files hold.

    `roles` are the roles of the files that it has. If `caption_lines` is "separate", each line of its .txt is a
    caption.
    """
    captions = _read_captions(roles, read_role, caption_lines, settings)
    negatives = _read_negatives(roles, read_role, settings)
    other_fields = _other_fields(read_role, settings) if settings.keeps_columns and "json" in roles else {}
    return Sample(image, captions, negatives=negatives, columns=[other_fields] if other_fields else ())


def _other_fields(read_role: ReadFile, settings: ReadSettings) -> dict[str, object]:
    """Returns the fields of a sample's JSON other than its captions, or none if the JSON cannot be read."""
    caption_fields = [settings.config.caption.lower()] if settings.config.caption else CAPTION_FIELDS
    with suppress(BadSample):
        fields = json_fields(decode_text(read_role("json"), settings.config.encoding))
        return json_safe_cells({name: value for name, value in fields.items() if name not in caption_fields})
    return {}


def _read_captions(
    roles: Collection[str], read_role: ReadFile, caption_lines: str, settings: ReadSettings
) -> list[str]:
    """Returns a sample's captions or its label. Raises `BadSample` if it has none, unless captions are optional."""
    if settings.captions_optional:
        try:
            return _read_captions(roles, read_role, caption_lines, replace(settings, captions_optional=False))
        except BadSample:
            return []

    def read_text(role: str) -> str:
        return decode_text(read_role(role), settings.config.encoding)

    if settings.labelled and not settings.label_field:
        return as_captions(read_text("cls"), literal=True)
    field_name = settings.label_field or settings.config.caption
    # --data.caption may also name a caption file's extension, such as txt.
    names_a_json_field = field_name not in (None, "", *TEXT_EXTENSIONS)
    only_json_can_serve = names_a_json_field or "txt" not in roles or settings.labelled
    if "json" in roles and only_json_can_serve:
        return _json_captions(json_fields(read_text("json")), field_name)
    if "json" in roles and settings.prefers_list:
        with suppress(BadSample):
            return _json_captions(json_fields(read_text("json")), LIST_FIELD)
    content = read_text("txt")
    return as_captions(re.split(r"[\r\n]+", content) if caption_lines == "separate" else content)


def json_fields(text: str) -> dict[str, object]:
    """Returns the fields of a JSON object, with their names in lower case. Any other JSON value has none."""
    try:
        fields = json.loads(text)
    except (ValueError, RecursionError):
        raise BadSample("its .json is not valid JSON") from None
    return {name.lower(): value for name, value in fields.items()} if isinstance(fields, dict) else {}


def _read_negatives(roles: Collection[str], read_role: ReadFile, settings: ReadSettings) -> list[str]:
    """Returns the hard negatives in a sample's JSON, if the settings ask for any."""
    if not settings.negatives_field or "json" not in roles:
        return []
    try:
        fields = json_fields(decode_text(read_role("json"), settings.config.encoding))
    except BadSample:
        return []
    field, *nested_keys = _key_path(settings.negatives_field.lower(), fields)
    return as_negatives(fields.get(field), nested_keys)


def _json_captions(fields: dict[str, object], field_name: str | None) -> list[str]:
    """Returns the captions in the field `field_name` or, without one, in the first of `CAPTION_FIELDS` that exists."""
    wanted_names = [field_name.lower()] if field_name else CAPTION_FIELDS
    for name in wanted_names:
        field, *nested_keys = _key_path(name, fields)
        if field in fields:
            return as_captions(fields[field], nested_keys)
    raise BadSample(
        f"its JSON has {', '.join(fields) or 'no fields'}, and not {' or '.join(wanted_names)}; "
        "name the caption's field with --data.caption"
    )


def _key_path(name: str, fields: dict[str, object]) -> list[str]:
    """Returns the nested keys that a name such as a.b stands for, unless a field has that very name."""
    return [name] if name in fields else name.split(".")
