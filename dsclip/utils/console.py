"""Prints messages and progress bars. Only rank 0 prints."""

import os
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TextIO

from tqdm import tqdm

from dsclip.errors import UserError

_STDOUT_DESCRIPTOR, _STDERR_DESCRIPTOR = 1, 2

unrecorded_notices: deque[str] = deque(maxlen=1000)
"""The notices that have been printed but not yet saved. A run takes them from here and writes them to its folder."""


def _is_first_rank() -> bool:
    return os.environ.get("RANK", "0") == "0"


class _TolerantStream:
    """Wraps a standard stream, so that a closed pipe, a hung-up terminal or a full disk does not end the run."""

    def __init__(self, stream: TextIO | None) -> None:
        self._stream = stream
        self.encoding = getattr(stream, "encoding", "ascii")

    def write(self, text: str) -> None:
        if self._stream is None:
            return
        cause = _write_and_flush(self._stream, text)
        if cause and self._stream is sys.stdout:
            _TolerantStream(sys.stderr).write(f"note: Standard output is lost ({cause}). The command goes on.\n")

    def flush(self) -> None:
        self.write("")

    def fileno(self) -> int:
        """Returns standard error's descriptor, from which tqdm reads the terminal's width."""
        return _STDERR_DESCRIPTOR

    def __eq__(self, other: object) -> bool:
        """Treats all wrappers as equal, since tqdm clears only the bars of an equal stream before it prints."""
        return isinstance(other, _TolerantStream)


def _write_and_flush(stream: TextIO, text: str) -> str | None:
    """Writes the text. Returns None on success, and otherwise the cause, after pointing the stream at /dev/null."""
    try:
        stream.write(text)
        stream.flush()
    except OSError as error:
        _redirect_to_null(stream.fileno())  # or every later write, and Python's last flush, would fail too
        return error.strerror
    return None


def _redirect_to_null(descriptor: int) -> None:
    """Points an open or closed file descriptor at the null device."""
    null_device = os.open(os.devnull, os.O_RDWR)
    if null_device != descriptor:
        os.dup2(null_device, descriptor)
        os.close(null_device)
    os.set_inheritable(descriptor, True)


def print_above_bars(line: str, stream: TextIO | None) -> None:
    """Prints a line on any rank, without garbling the progress bars."""
    with tqdm.external_write_mode(file=_TolerantStream(sys.stderr)):
        _TolerantStream(stream).write(f"{line}\n")


def print_result(result: str) -> None:
    """Prints a result that a program is waiting to read. Unlike `say`, it raises a `UserError` if that fails."""
    if not _is_first_rank():
        return
    if cause := _write_and_flush(sys.stdout, f"{result}\n"):
        raise UserError(f"The result could not be written to standard output: {cause}.")


def flush_output() -> None:
    """Flushes standard output before Python does at exit, where a closed pipe would show as an exception."""
    if sys.stdout is not None:
        _write_and_flush(sys.stdout, "")


def say(message: str) -> None:
    """Prints a line on standard output, on rank 0 only."""
    if _is_first_rank():
        print_above_bars(message, sys.stdout)


def notice(message: str) -> None:
    """Prints a "note:" on standard error, on rank 0 only, and keeps it in `unrecorded_notices`."""
    if _is_first_rank():
        print_above_bars(f"note: {message}", sys.stderr)
        unrecorded_notices.append(message)


def progress_bar(total: float | None, label: str, **options: Any) -> tqdm:
    """Returns a tqdm bar on standard error, which shows on rank 0 only. `options` go to tqdm."""
    on_terminal = sys.stderr is not None and sys.stderr.isatty()
    return tqdm(
        total=total,
        desc=label,
        file=_TolerantStream(sys.stderr),
        disable=not _is_first_rank(),
        mininterval=0.2 if on_terminal else 10,  # in a log file each redraw stays as a line
        miniters=0,
        dynamic_ncols=on_terminal,
        **options,
    )


def fill_closed_streams() -> None:
    """Opens the null device for a closed stdout or stderr. Otherwise the next file opened would get its descriptor."""
    for name, descriptor in (("stdout", _STDOUT_DESCRIPTOR), ("stderr", _STDERR_DESCRIPTOR)):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, "w"))  # noqa: SIM115
            try:
                os.fstat(descriptor)  # raises if the descriptor is still closed
            except OSError:
                _redirect_to_null(descriptor)


@contextmanager
def stdout_redirected(descriptor: int) -> Iterator[None]:
    """Redirects standard output to this file descriptor during the block, including the output of C libraries."""
    fill_closed_streams()
    _TolerantStream(sys.stdout).flush()
    original_stdout = os.dup(_STDOUT_DESCRIPTOR)
    os.dup2(descriptor, _STDOUT_DESCRIPTOR)
    try:
        yield
    finally:
        _TolerantStream(sys.stdout).flush()
        os.dup2(original_stdout, _STDOUT_DESCRIPTOR)
        os.close(original_stdout)


@contextmanager
def stdout_silenced() -> Iterator[None]:
    """Discards standard output during the block. Warnings on standard error still show."""
    fill_closed_streams()
    with open(os.devnull, "w") as null_device, stdout_redirected(null_device.fileno()):
        yield
