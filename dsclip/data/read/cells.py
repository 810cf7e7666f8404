"""Finds a table's columns by their names, and converts its cells to values that strict JSON can hold."""

import functools
import math
import re
from collections.abc import Sequence
from typing import Any


@functools.lru_cache(1024)
def plain_name(name: str) -> str:
    """Returns a column's name in lower case and without spaces, hyphens or underscores, for comparing names."""
    return re.sub(r"[\s_\-]", "", name).lower()


def plain_cells(cells: dict[str, Any]) -> dict[str, Any]:
    """Returns the cells as JSON values: dates and decimals become text, and bytes and NaN become None."""
    return {str(name): _json_safe(cell) for name, cell in cells.items()}


def _json_safe(cell: Any) -> Any:
    if isinstance(cell, dict):
        return plain_cells(cell)
    if isinstance(cell, list | tuple):
        return list(map(_json_safe, cell))
    if cell is None or isinstance(cell, bytes) or (isinstance(cell, float) and not math.isfinite(cell)):
        return None
    return cell if isinstance(cell, str | int | float) else str(cell)


def columns_named(names: Sequence[str], wanted: str) -> list[int]:
    """Returns the columns with exactly this name or, failing that, those whose names differ only in spelling."""
    matches = columns_among(names, [plain_name(wanted)])
    return [position for position in matches if names[position] == wanted] or matches


def columns_among(names: Sequence[str], plain_names: Sequence[str]) -> list[int]:
    """Returns the columns whose `plain_name` is one of these."""
    return [position for position, name in enumerate(names) if plain_name(name) in plain_names]
