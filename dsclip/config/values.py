"""What the groups of flags share: checks, conversions, and their dotted names."""

import dataclasses
import json
from collections.abc import Iterator
from typing import Any, Literal, TypeVar

from dsclip.errors import require

Values = list[str] | str | None
Precision = Literal["auto", "fp32", "bf16", "fp16"]
Default = TypeVar("Default")


def fixed(default: Default, earlier: Any = dataclasses.MISSING) -> Default:
    """The default of a flag that cannot change when a run resumes.

    `earlier` is the value that gives the behaviour from before the flag existed, if the default does not.
    A run that did not record the flag goes on with that value.
    """
    earlier = default if earlier is dataclasses.MISSING else earlier
    return dataclasses.field(default=default, metadata={"fixed": True, "earlier": earlier})


def flag_fields(config: Any, prefix: str = "") -> Iterator[tuple[str, dataclasses.Field]]:
    """Each flag of a config class, by its dotted name."""
    for field in dataclasses.fields(config):
        if dataclasses.is_dataclass(field.type):
            yield from flag_fields(field.type, f"{prefix}{field.name}.")
        else:
            yield prefix + field.name, field


def with_flags(config: Any, flags: dict[str, Any]) -> Any:
    """A copy of a config with these flags, by their dotted names."""
    for flag, value in flags.items():
        name, _, inner = flag.partition(".")
        own = with_flags(getattr(config, name), {inner: value}) if inner else value
        config = dataclasses.replace(config, **{name: own})
    return config


def flattened(tree: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested dictionaries as one, with dotted keys and JSON's values."""
    flat: dict[str, Any] = {}
    for key, value in json.loads(json.dumps(tree)).items():
        flat |= flattened(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return flat


def listed(values: Values) -> list[str]:
    """A flag's one or several values as a list."""
    return [values] if isinstance(values, str) else list(values or [])


def at_least(lowest: float, prefix: str, config: object, *names: str) -> None:
    """Refuse any of these flags that is set below `lowest`."""
    for name in names:
        value = getattr(config, name)
        require(value is None or value >= lowest, f"--{prefix}{name} must be {lowest} or more, not {value}.")


def below_one(prefix: str, config: object, *names: str) -> None:
    """Refuse any of these flags that is not a fraction from 0 to below 1."""
    for name in names:
        value = getattr(config, name)
        require(value is None or 0 <= value < 1, f"--{prefix}{name} must be from 0 to below 1, not {value}.")
