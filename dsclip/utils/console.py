"""What reaches the screen. Only the first rank speaks."""

import logging
import os
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tqdm import tqdm

from dsclip.errors import UserError

GIB = 2**30


def _speaks() -> bool:
    return os.environ.get("RANK", "0") == "0"


def say(message: str) -> None:
    if _speaks():
        tqdm.write(message, file=sys.stdout)
        sys.stdout.flush()


def notice(message: str) -> None:
    if _speaks():
        tqdm.write(f"note: {message}", file=sys.stderr)


def progress_bar(total: float | None, label: str, **options: Any) -> tqdm:
    # In a log file each redraw stays as a line.
    interval = 0.2 if sys.stderr.isatty() else 10
    return tqdm(total=total, desc=label, disable=not _speaks(), mininterval=interval, miniters=0, **options)


def quieten_libraries() -> None:
    """Drop the libraries' chatter, unless DSCLIP_VERBOSE is set. Their errors still show."""
    if not os.environ.get("DSCLIP_VERBOSE"):
        logging.disable(logging.WARNING)
        warnings.simplefilter("ignore")
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
        os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "FATAL")
        os.environ.setdefault("KINETO_LOG_LEVEL", "5")


@contextmanager
def stdout_sent_to(descriptor: int) -> Iterator[None]:
    """Redirect standard output, that of C libraries included."""
    sys.stdout.flush()
    original = os.dup(1)
    os.dup2(descriptor, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(original, 1)
        os.close(original)


@contextmanager
def silenced() -> Iterator[None]:
    with open(os.devnull, "w") as nowhere, stdout_sent_to(nowhere.fileno()):
        yield


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def format_size(size: float) -> str:
    return f"{size / GIB:.2f} GiB" if size >= GIB / 10 else f"{size / 2**20:.1f} MiB"


def parse_size(text: str, flag: str) -> int:
    match = re.fullmatch(r"\s*(\d+(?:\.\d*)?)\s*([kmgt])(i?)(b?)\s*", text.lower())
    if not match:
        raise UserError(f"{flag} {text} is not a size. Write it with a unit, such as 20GiB or 500MB.")
    number, prefix, binary, byte = match.groups()
    base = 1000 if byte and not binary else 1024
    return int(float(number) * base ** (1 + "kmgt".index(prefix)))
