"""Errors that the user can fix. They are printed as a few lines, without a traceback."""

import difflib
import importlib
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType

_MAX_SUGGESTIONS = 3
_MAX_LINE_LENGTH = 300


class UserError(Exception):
    """An error that the user can fix. Its message names the cause and the fix."""


def require(condition: object, message: str) -> None:
    """Raises a `UserError` with this message unless the condition holds."""
    if not condition:
        raise UserError(message)


def did_you_mean(word: str, known_words: Iterable[str]) -> str:
    """Returns " Did you mean ...?" with the known words nearest to `word`, or the empty string if none is near."""
    word_by_lower_case = {name.lower(): name for name in known_words}
    suffix = f".{word.lower().lstrip('-')}"
    with_group_prefix = [name for name in word_by_lower_case if name.endswith(suffix)]  # --optim.lr for --lr
    nearest = with_group_prefix[:_MAX_SUGGESTIONS]
    if not nearest:
        nearest = difflib.get_close_matches(word.lower(), word_by_lower_case, n=_MAX_SUGGESTIONS)
    if not nearest:
        return ""
    return f" Did you mean {' or '.join(word_by_lower_case[name] for name in nearest)}?"


def first_line(error: BaseException) -> str:
    """Returns the first line of an error's message, joined to the second if the first ends in a colon."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    if not lines:
        return type(error).__name__
    line_count = 2 if lines[0].endswith(":") else 1
    return " ".join(lines[:line_count])[:_MAX_LINE_LENGTH]


@contextmanager
def as_user_error(message: str) -> Iterator[None]:
    """Turns any exception from the block into a `UserError` that reads "`message`: cause".

    Wrap one call that hands the user's input to a library. Keep dsclip's own code outside the block, so that its
    bugs stay tracebacks. With DSCLIP_VERBOSE set, every exception stays a traceback.
    """
    try:
        yield
    except (UserError, MemoryError):
        raise
    except Exception as error:  # libraries raise errors of every kind for bad input
        if os.environ.get("DSCLIP_VERBOSE"):
            raise
        cause = f"the key {error} is unknown or missing" if isinstance(error, KeyError) else first_line(error)
        raise UserError(f"{message}: {cause}") from error


def import_extra(module_name: str, extra: str) -> ModuleType:
    """Imports an optional dependency, or raises a `UserError` that says how to install dsclip's `extra` for it."""
    try:
        return importlib.import_module(module_name)
    except ImportError as error:
        is_checkout = Path(__file__).parents[1].joinpath("recipes").is_dir()
        if is_checkout:
            advice = f"In dsclip's folder, run: pip install '.[{extra}]'"
        else:
            advice = f"Run: pip install 'dsclip[{extra}]'"
        raise UserError(f"This needs {module_name}. {advice}") from error
