"""Finds a table's columns by their names, and converts its cells to values that strict JSON can hold."""

import functools
import math
import re
from collections.abc import Sequence
from typing import Any


@functools.lru_cache(1024)
def normalised_name(name: str) -> str:
    """Returns a column's name in lower case and without spaces, hyphens or underscores, for comparing names."""
    return re.sub(r"[\s_\-]", "", name).lower()


def json_safe_cells(cells: dict[str, Any]) -> dict[str, Any]:
    """Returns the cells as JSON values: dates and decimals become text, and bytes and NaN become None."""
    return {str(name): _json_safe(cell) for name, cell in cells.items()}


def _json_safe(cell: Any) -> Any:
    if isinstance(cell, dict):
        return json_safe_cells(cell)
    if isinstance(cell, list | tuple):
        return list(map(_json_safe, cell))
    if cell is None or isinstance(cell, bytes) or (isinstance(cell, float) and not math.isfinite(cell)):
        return None
    return cell if isinstance(cell, str | int | float) else str(cell)


def columns_named(names: Sequence[str], wanted_name: str) -> list[int]:
    """Returns the positions of the columns with exactly this name or, failing that, with the same `normalised_name`."""
    matches = columns_among(names, [normalised_name(wanted_name)])
    return [position for position in matches if names[position] == wanted_name] or matches


def columns_among(names: Sequence[str], normalised_names: Sequence[str]) -> list[int]:
    """Returns the positions of the columns whose `normalised_name` is one of these."""
    return [position for position, name in enumerate(names) if normalised_name(name) in normalised_names]
