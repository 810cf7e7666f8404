"""What reaches the screen. Only the first rank speaks."""

import os
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TextIO

from tqdm import tqdm

from dsclip.errors import UserError

unrecorded_notices: deque[str] = deque(maxlen=1000)
"""Those that have been printed. A run moves them to its folder."""


def _speaks() -> bool:
    return os.environ.get("RANK", "0") == "0"


class _Screen:
    """A standard stream whose loss does not end the run: a closed pipe, a hung-up terminal, a full disk."""

    def __init__(self, stream: TextIO | None) -> None:
        self._stream = stream
        self.encoding = getattr(stream, "encoding", "ascii")

    def write(self, text: str) -> None:
        if self._stream is None:
            return
        lost = _write_through(self._stream, text)
        if lost and self._stream is sys.stdout:
            _Screen(sys.stderr).write(f"note: Standard output is lost ({lost}). The command goes on.\n")

    def flush(self) -> None:
        self.write("")

    def fileno(self) -> int:
        """For the terminal's width."""
        return 2

    def __eq__(self, other: object) -> bool:
        """tqdm clears the bars of an equal stream before a line is written."""
        return isinstance(other, _Screen)


def _write_through(stream: TextIO, text: str) -> str | None:
    """Write and flush. If the stream is lost, return the cause, and discard all that is written to it later."""
    try:
        stream.write(text)
        stream.flush()
    except OSError as error:
        _discard(stream.fileno())  # or every later write, and Python's last flush, would fail too
        return error.strerror
    return None


def _discard(descriptor: int) -> None:
    """Point an open or closed file descriptor at the null device."""
    nowhere = os.open(os.devnull, os.O_RDWR)
    if nowhere != descriptor:
        os.dup2(nowhere, descriptor)
        os.close(nowhere)
    os.set_inheritable(descriptor, True)


def print_above_bars(line: str, stream: TextIO | None) -> None:
    with tqdm.external_write_mode(file=_Screen(sys.stderr)):
        _Screen(stream).write(f"{line}\n")


def deliver(result: str) -> None:
    """Print what a program is waiting to read. Unlike a line of progress, its loss is an error."""
    if _speaks() and (lost := _write_through(sys.stdout, f"{result}\n")):
        raise UserError(f"The result could not be written to standard output: {lost}.")


def flush_output() -> None:
    """Flush standard output before Python does at exit, where a closed pipe would show as an exception."""
    if sys.stdout is not None:
        _write_through(sys.stdout, "")


def say(message: str) -> None:
    """Print a line on standard output."""
    if _speaks():
        print_above_bars(message, sys.stdout)


def notice(message: str) -> None:
    """Print something that the user should know, on standard error."""
    if _speaks():
        print_above_bars(f"note: {message}", sys.stderr)
        unrecorded_notices.append(message)


def progress_bar(total: float | None, label: str, **options: Any) -> tqdm:
    """A tqdm bar on standard error."""
    on_terminal = sys.stderr is not None and sys.stderr.isatty()
    return tqdm(
        total=total,
        desc=label,
        file=_Screen(sys.stderr),
        disable=not _speaks(),
        mininterval=0.2 if on_terminal else 10,  # in a log file each redraw stays as a line
        miniters=0,
        dynamic_ncols=on_terminal,
        **options,
    )


def fill_closed_streams() -> None:
    """Put the null device in the place of a closed standard stream, or the next file opened would become it."""
    for name, descriptor in (("stdout", 1), ("stderr", 2)):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, "w"))  # noqa: SIM115
            try:
                os.fstat(descriptor)
            except OSError:
                _discard(descriptor)


@contextmanager
def stdout_sent_to(descriptor: int) -> Iterator[None]:
    """Redirect standard output, that of C libraries included."""
    fill_closed_streams()
    _Screen(sys.stdout).flush()
    original = os.dup(1)
    os.dup2(descriptor, 1)
    try:
        yield
    finally:
        _Screen(sys.stdout).flush()
        os.dup2(original, 1)
        os.close(original)


@contextmanager
def silenced() -> Iterator[None]:
    """Drop what a library prints on standard output. Its warnings still show."""
    fill_closed_streams()
    with open(os.devnull, "w") as nowhere, stdout_sent_to(nowhere.fileno()):
        yield
