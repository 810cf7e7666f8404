"""Faults that the user can mend. They are printed as a few lines, without a traceback."""

import difflib
import importlib
from collections.abc import Iterable
from types import ModuleType


class UserError(Exception):
    """The message names the cause and the fix."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise UserError(message)


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence to append that offers the known words nearest to `word`, if any are near."""
    by_lower = {name.lower(): name for name in known}
    in_group = [name for name in by_lower if name.endswith(f".{word.lower().lstrip('-')}")]  # --lr for --optim.lr
    near = [by_lower[name] for name in in_group[:3] or difflib.get_close_matches(word.lower(), by_lower, n=3)]
    return f" Did you mean {' or '.join(near)}?" if near else ""


def first_line(error: BaseException) -> str:
    lines = str(error).strip().splitlines()
    return lines[0][:300] if lines else type(error).__name__


def import_extra(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UserError(f"This needs {module}. In dsclip's folder, run: pip install '.[{extra}]'") from error
