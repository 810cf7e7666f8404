"""What reaches the screen. Only the first rank speaks."""

import functools
import logging
import os
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TextIO

from tqdm import tqdm

from dsclip.errors import UserError

GIB = 2**30

# What libraries say that no user of dsclip can act on, by a phrase of the message. All else is shown.
NOISE = re.compile(
    "|".join(
        [
            # open_clip: dsclip loads the weights itself, and the summary says where they came from.
            r"No pretrained weights loaded for model",
            r"initialized partially",
            # transformers, when all that it reports is a pretraining head or pooler that a text tower leaves out.
            r"LOAD REPORT(?!.*(MISSING|MISMATCH|CONVERSION))",
            # transformers, about its own defaults for SigLIP, which are CLIP's token numbers and are never used.
            r"[be]os_token_id must be `None` or an integer within the vocabulary .* got 4940[67]",
            # open_clip calls these by their old names.
            r"`gradient_checkpointing_(en|dis)able` is deprecated",
            # DeepSpeed, for any optimizer but its Adams. dsclip tests those that it offers.
            r"using ZeRO with an untested optimizer",
            # torch, about how DeepSpeed and timm call it.
            r"`torch\.distributed\.\w+` is deprecated",
            r"torch\.searchsorted\(\): input value tensor is non-contiguous",
            r"Using a non-tuple sequence for multidimensional indexing",
        ]
    ),
    re.DOTALL,
)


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


def _print(line: str, stream: TextIO | None) -> None:
    """Write a line above any progress bar."""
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
        _print(message, sys.stdout)


def notice(message: str) -> None:
    """Print something that the user should know, on standard error."""
    if _speaks():
        _print(f"note: {message}", sys.stderr)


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


@functools.cache  # so that each is shown once
def _show_warning(source: str, message: str) -> None:
    """Show a library's warning unless it is known noise. Nodes differ, so the first rank of each one speaks."""
    first_on_node = os.environ.get("LOCAL_RANK", "0") == "0"
    if first_on_node and not NOISE.search(message):
        _print(f"warning: {source}: {message.strip()}", sys.stderr)


def _show_python_warning(message: Warning | str, category: type[Warning], *_: Any, **__: Any) -> None:
    _show_warning(category.__name__, str(message))


_call_handlers = logging.Logger.callHandlers


def _route_record(logger: logging.Logger, record: logging.LogRecord) -> None:
    if record.levelno == logging.WARNING:
        _show_warning(logger.name.partition(".")[0], record.getMessage())
    else:
        _call_handlers(logger, record)


def quieten_libraries() -> None:
    """Drop the libraries' progress messages and known noise, and show each of their other warnings once.

    DSCLIP_VERBOSE leaves everything as the libraries print it. It is for commands: it changes the whole process.
    """
    fill_closed_streams()
    if os.environ.get("DSCLIP_VERBOSE"):
        return
    logging.disable(logging.INFO)
    # Each library adds handlers of its own when it is imported, and DeepSpeed's writes to standard output.
    logging.Logger.callHandlers = _route_record  # type: ignore[method-assign, assignment]
    warnings.showwarning = _show_python_warning
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    # torch's C++ log warns with a page of stack for each poll of a lost rank, which dsclip names in one line.
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    os.environ.setdefault("KINETO_LOG_LEVEL", "5")


@contextmanager
def without_noise(logger_name: str) -> Iterator[None]:
    """Drop one logger's known noise for a block, also in a program that has not called `quieten_libraries`."""
    logger = logging.getLogger(logger_name)

    def is_news(record: logging.LogRecord) -> bool:
        return not NOISE.search(record.getMessage())

    logger.addFilter(is_news)
    try:
        yield
    finally:
        logger.removeFilter(is_news)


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


def counted(count: int, noun: str) -> str:
    """Such as "1 rank" or "1,024 ranks"."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def format_epochs(epochs: float) -> str:
    """Such as "1 epoch" or "0.25 epochs"."""
    shown = f"{epochs:,.0f}" if epochs >= 100 else f"{epochs:.3g}"
    return "1 epoch" if shown == "1" else f"{shown} epochs"


def format_size(size: float) -> str:
    """Bytes as GiB, or as MiB if they are few."""
    return f"{size / GIB:.2f} GiB" if size >= GIB / 10 else f"{size / 2**20:.1f} MiB"


def parse_size(text: str, flag: str) -> int:
    """The bytes in a size such as 20GiB, 20G or 500MB. `flag` is for the error."""
    match = re.fullmatch(r"\s*(\d+(?:\.\d*)?)\s*([kmgt])(i?)(b?)\s*", text.lower())
    if not match:
        raise UserError(f"{flag} {text} is not a size. Write it with a unit, such as 20GiB or 500MB.")
    number, prefix, binary, byte = match.groups()
    base = 1000 if byte and not binary else 1024
    return int(float(number) * base ** (1 + "kmgt".index(prefix)))
