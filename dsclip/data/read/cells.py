"""A row's other cells, as the values that strict JSON can hold, and its columns' names."""

import functools
import math
import re
from typing import Any


@functools.lru_cache(1024)
def plain_name(name: str) -> str:
    """A column's name without what people vary in it: letter case, spaces, hyphens and underscores."""
    return re.sub(r"[\s_\-]", "", name).lower()


def plain_cells(cells: dict[str, Any]) -> dict[str, Any]:
    """Text and numbers stay as they are, dates and decimals become text, and bytes and NaN become null."""
    return {str(name): _plain(cell) for name, cell in cells.items()}


def _plain(cell: Any) -> Any:
    if isinstance(cell, dict):
        return plain_cells(cell)
    if isinstance(cell, list | tuple):
        return list(map(_plain, cell))
    if cell is None or isinstance(cell, bytes) or (isinstance(cell, float) and not math.isfinite(cell)):
        return None
    return cell if isinstance(cell, str | int | float) else str(cell)
