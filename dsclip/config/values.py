"""Helpers that the config classes share: declaring and checking flags, and addressing them by dotted names."""

import dataclasses
import json
from collections.abc import Iterator
from typing import Any, Literal, TypeVar

from dsclip.errors import require

OneOrMany = list[str] | str | None
"""The type of a flag that takes one string or several."""
Precision = Literal["auto", "fp32", "bf16", "fp16"]
Default = TypeVar("Default")


def fixed(default: Default, earlier: Any = dataclasses.MISSING) -> Default:
    """Returns the dataclass field for a flag that cannot change when a run resumes.

    `earlier` is the value that gives the behaviour from before the flag existed, if the default does not. A run that
    did not record the flag resumes with that value.
    """
    earlier = default if earlier is dataclasses.MISSING else earlier
    return dataclasses.field(default=default, metadata={"fixed": True, "earlier": earlier})


def flag_fields(config: Any, prefix: str = "") -> Iterator[tuple[str, dataclasses.Field]]:
    """Yields the dotted name and the dataclass field of each flag in a config class, including nested groups."""
    for field in dataclasses.fields(config):
        if dataclasses.is_dataclass(field.type):
            yield from flag_fields(field.type, f"{prefix}{field.name}.")
        else:
            yield prefix + field.name, field


def with_flags(config: Any, flags: dict[str, Any]) -> Any:
    """Returns a copy of `config` with these flags set. They are given by dotted names, such as "model.name"."""
    for flag, value in flags.items():
        name, _, nested_flag = flag.partition(".")
        new_value = with_flags(getattr(config, name), {nested_flag: value}) if nested_flag else value
        config = dataclasses.replace(config, **{name: new_value})
    return config


def flatten_dict(tree: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Returns nested dictionaries as one with dotted keys. The values go through JSON, so tuples become lists."""
    flat: dict[str, Any] = {}
    for key, value in json.loads(json.dumps(tree)).items():
        flat |= flatten_dict(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return flat


def as_list(values: OneOrMany) -> list[str]:
    """Returns a flag's value as a list, whether it is None, one string or several."""
    return [values] if isinstance(values, str) else list(values or [])


def require_at_least(lowest: float, prefix: str, config: object, *names: str) -> None:
    """Raises `UserError` if any of the named flags is set below `lowest`. `prefix` is their group, such as "data."."""
    for name in names:
        value = getattr(config, name)
        require(value is None or value >= lowest, f"--{prefix}{name} must be {lowest} or more, not {value}.")


def require_fraction(prefix: str, config: object, *names: str) -> None:
    """Raises `UserError` if any of the named flags is set outside [0, 1). `prefix` is their group, such as "data."."""
    for name in names:
        value = getattr(config, name)
        require(value is None or 0 <= value < 1, f"--{prefix}{name} must be from 0 to below 1, not {value}.")
