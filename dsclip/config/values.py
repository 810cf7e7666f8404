"""Checks and conversions that the groups of flags share."""

from dsclip.errors import require

Values = list[str] | str | None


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
