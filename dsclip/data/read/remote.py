"""Fetches what is not on a local disk: URLs through fsspec, and the output of pipe: commands."""

import email.utils
import errno
import glob
import itertools
import os
import re
import selectors
import signal
import subprocess
import tempfile
import time
import urllib.parse
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from http import HTTPStatus
from pathlib import Path
from typing import Any, TypeVar

import fsspec

from dsclip.data.read.cache import DISK_FULL
from dsclip.errors import UserError, first_line, import_extra
from dsclip.utils.console import notice
from dsclip.utils.redaction import PIPE, public_name, without_secrets

Result = TypeVar("Result")
ATTEMPTS = 6
FIRST_PAUSE, LONGEST_PAUSE = 0.25, 15.0
PATIENCE = 600.0
"""Seconds of outage that are waited out. Below the limits on a loader worker and on a collective."""
_DENIED = (401, 403, 404, 410)
_OVERLOADED = (408, 429, 500, 502, 503, 504)
_URL_PUNCTUATION = "%/:?#[]@!$&'()*+,;=~"


class NotFound(UserError):
    """The server says that there is no such file for us, so that waiting would not help."""


def place(source: str) -> str:
    """Where a source is: local, pipe, or its URL's scheme and host."""
    if source.startswith(PIPE):
        return "pipe"
    scheme, is_url, rest = source.partition("://")
    return f"{scheme}://{rest.split('/')[0].rpartition('@')[2]}" if is_url else "local"


def _is_http(url: str) -> bool:
    return url.startswith(("http://", "https://"))


def _as_sent(url: str) -> str:
    """Quote only what cannot stand in a URL. Quoting anything anew would break a signature."""
    return urllib.parse.quote(url, safe=_URL_PUNCTUATION) if _is_http(url) else url


def _filesystem(url: str, timeout: float) -> Any:
    scheme = url.split("://")[0]
    options: dict[str, Any] = {}
    if _is_http(url):
        limits = import_extra("aiohttp", "http").ClientTimeout(sock_connect=timeout, sock_read=timeout)
        client = {"timeout": limits, "trust_env": True, "requote_redirect_url": False}
        options = {"encoded": True, "client_kwargs": client}
    elif scheme == "s3":
        import_extra("s3fs", "s3")
        options = {"config_kwargs": {"connect_timeout": timeout, "read_timeout": timeout}}
    try:
        return fsspec.filesystem(scheme, **options)
    except (ImportError, ValueError) as error:
        raise UserError(f"{public_name(url)} cannot be read: {_public_cause(error, url)}") from None


def _public_cause(error: BaseException, source: str) -> str:
    """A library's error in one line. It is redacted before it is cut, since a part of a secret would not be found."""
    return first_line(Exception(without_secrets(str(error) or type(error).__name__, [source])))


def _requested_pause(error: BaseException) -> float:
    """The seconds that a server's Retry-After header asks for, which it gives as a number or as a date."""
    header = (getattr(error, "headers", None) or {}).get("Retry-After", "").strip()
    if header.isdecimal():
        return float(header)
    date = email.utils.parsedate_tz(header)
    return email.utils.mktime_tz(date) - time.time() if date else 0.0


def _status(error: BaseException) -> int:
    """The HTTP status behind an error of aiohttp's or s3fs's, or 0."""
    answer = getattr(error.__cause__ or error, "response", None)
    from_s3 = answer.get("ResponseMetadata", {}).get("HTTPStatusCode", 0) if isinstance(answer, dict) else 0
    return getattr(error, "status", from_s3)


def _with_retries(source: str, action: Callable[[], Result], needed_since: float | None = None) -> Result:
    """Try a few times, which is enough to tell a mistyped address, or for minutes where it must be an outage.

    It is one if the server says that it is overloaded, or if the source has worked before, which the caller says
    by giving the time since which it has been waiting.

    No library's error is chained to ours, since a traceback would show the URL in it.
    """
    name = public_name(source)
    started = time.monotonic() if needed_since is None else needed_since
    is_outage = needed_since is not None
    pause = FIRST_PAUSE
    for attempt in itertools.count(1):
        try:
            return action()
        except UserError:
            raise
        except Exception as error:  # each file system has failures of its own kinds
            if getattr(error, "errno", None) in DISK_FULL:
                raise
            # fsspec reports any failed HTTP request as a missing file, with the real cause behind it.
            cause = error.__cause__ if _is_http(source) and error.__cause__ else error
            status = _status(cause)
            if isinstance(cause, FileNotFoundError | PermissionError) or status in _DENIED:
                raise NotFound(f"{name} is missing, or access to it is denied.") from None
            is_outage |= status in _OVERLOADED
            waited = time.monotonic() - started
            if attempt >= ATTEMPTS and not (is_outage and waited < PATIENCE):
                failure = f"{name} could not be read in {attempt} attempts over {waited:.0f} s"
                raise UserError(f"{failure}: {_public_cause(cause, source)}") from None
            if attempt == ATTEMPTS:
                notice(f"Waiting up to {PATIENCE / 60:.0f} minutes for {name}: {_public_cause(cause, source)}")
            time.sleep(max(pause, min(_requested_pause(cause), PATIENCE - waited)))
            pause = min(2 * pause, LONGEST_PAUSE)
    raise AssertionError("The loop ends by a return or an error.")


def version(url: str, timeout: float, needed_since: float | None = None) -> tuple[int | None, str]:
    """A remote file's size, and the server's tag or date, which changes with its content."""
    files = _filesystem(url, timeout)
    files.invalidate_cache()
    details = _with_retries(url, lambda: files.info(_as_sent(url)), needed_since)
    tags = (details.get(key) for key in ("ETag", "etag", "Last-Modified", "mtime"))
    return details.get("size"), str(next(filter(None, tags), ""))


def read_if_present(url: str, timeout: float) -> bytes | None:
    """A small remote file, or None if the server has none for us."""
    with suppress(NotFound):
        return _with_retries(url, lambda: _filesystem(url, timeout).cat_file(_as_sent(url)))
    return None


def matching(pattern: str, timeout: float) -> list[str]:
    """The URLs that a glob matches. fsspec's own glob would pass over a folder that it fails to list."""
    files = _filesystem(pattern, timeout)
    steps = files._strip_protocol(_as_sent(pattern)).split("/")
    first = next(depth for depth, step in enumerate(steps) if glob.has_magic(step))  # type: ignore[attr-defined]

    def inside(folder: str) -> Iterator[str]:
        entries = _with_retries(files.unstrip_protocol(folder), partial(files.ls, folder, detail=True, refresh=True))
        for entry in entries:
            name = entry["name"].rstrip("/")
            depth = name.count("/") + 1
            so_far = "/".join(steps[:depth])
            if entry["type"] != "directory":
                yield name
            elif name.startswith(f"{folder}/") and ("**" in so_far or (depth < len(steps) and fits(so_far, name))):
                yield from inside(name)

    def fits(wanted: str, name: str) -> bool:
        return bool(re.match(fsspec.utils.glob_translate(wanted), name))

    found = inside("/".join(steps[:first]))
    return sorted({files.unstrip_protocol(name) for name in found if fits("/".join(steps), name)})


def download(source: str, target: Path, timeout: float, needed_since: float | None = None) -> None:
    """Copy a URL's content, or a command's output, to `target`."""

    def attempt() -> None:
        if source.startswith(PIPE):
            _run(source.removeprefix(PIPE), target, timeout)
        else:
            _filesystem(source, timeout).get_file(_as_sent(source), str(target))

    _with_retries(source, attempt, needed_since)


def _run(command: str, target: Path, timeout: float) -> None:
    with (
        tempfile.TemporaryFile() as complaints,
        target.open("wb") as copy,
        selectors.DefaultSelector() as selector,
        subprocess.Popen(
            command, shell=True, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=complaints, process_group=0
        ) as process,
    ):
        assert process.stdout
        selector.register(process.stdout, selectors.EVENT_READ)
        try:
            while selector.select(timeout) and (block := os.read(process.stdout.fileno(), 2**20)):
                copy.write(block)
            status = process.wait(min(timeout, 5))
        except subprocess.TimeoutExpired:
            raise TimeoutError(f"it sent nothing for {timeout:g} s") from None
        finally:
            if process.returncode is None:
                os.killpg(process.pid, signal.SIGKILL)
        if status:
            complaints.seek(0)
            cause = _known_cause(complaints.read(2**16).decode(errors="replace"))
            raise OSError(f"it exited with {status}{cause}. Run it yourself to see all that it says.")


def _known_cause(complaint: str) -> str:
    """A standard error's name that a command printed, in brackets. Its other words may repeat a token in any form."""
    phrases = [*map(os.strerror, errno.errorcode), "command not found"]
    phrases += [status.phrase for status in HTTPStatus if status >= HTTPStatus.BAD_REQUEST]
    found = [phrase for phrase in phrases if phrase.lower() in complaint.lower()]
    return f" ({max(found, key=len)})" if found else ""
