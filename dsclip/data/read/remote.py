"""Fetches what is not on a local disk: URLs through fsspec, and the output of pipe: commands.

A URL or a command may hold a credential, so messages show only its `public_name`, in which that is hidden.
"""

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

from dsclip.data.read.cache import DISK_FULL_ERRNOS
from dsclip.errors import UserError, first_line, import_extra
from dsclip.utils.console import notice
from dsclip.utils.redaction import PIPE, public_name, without_secrets

Result = TypeVar("Result")
ATTEMPTS = 6
FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 0.25, 15.0
MAX_OUTAGE_SECONDS = 600.0
"""How long an outage is waited out. It must stay below the timeouts of a loader worker and of a collective."""
_DENIED_STATUSES = (401, 403, 404, 410)
_OVERLOADED_STATUSES = (408, 429, 500, 502, 503, 504)
_EXIT_WAIT_SECONDS = 5
_PIPE_BLOCK_BYTES, _STDERR_BYTES = 2**20, 2**16
_URL_PUNCTUATION = "%/:?#[]@!$&'()*+,;=~"


class NotFound(UserError):
    """The server says that the file is missing or forbidden, so retrying would not help."""


def host_of(source: str) -> str:
    """Returns where a source is: "local", "pipe", or its URL's scheme and host without any credential."""
    if source.startswith(PIPE):
        return "pipe"
    scheme, separator, rest = source.partition("://")
    user_and_host = rest.split("/")[0]
    host = user_and_host.rpartition("@")[2]
    return f"{scheme}://{host}" if separator else "local"


def _is_http(url: str) -> bool:
    return url.startswith(("http://", "https://"))


def _quote_url(url: str) -> str:
    """Percent-encodes only what cannot stand in an HTTP URL. Encoding anything else again would break a signature."""
    return urllib.parse.quote(url, safe=_URL_PUNCTUATION) if _is_http(url) else url


def _filesystem(url: str, timeout: float) -> Any:
    """Returns fsspec's file system for a URL, with `timeout` set on connecting and on reading."""
    scheme = url.split("://")[0]
    options: dict[str, Any] = {}
    if _is_http(url):
        client_timeout = import_extra("aiohttp", "http").ClientTimeout(sock_connect=timeout, sock_read=timeout)
        client_options = {"timeout": client_timeout, "trust_env": True, "requote_redirect_url": False}
        options = {"encoded": True, "client_kwargs": client_options}
    elif scheme == "s3":
        import_extra("s3fs", "s3")
        options = {"config_kwargs": {"connect_timeout": timeout, "read_timeout": timeout}}
    try:
        return fsspec.filesystem(scheme, **options)
    except (ImportError, ValueError) as error:
        raise UserError(f"{public_name(url)} cannot be read: {_public_cause(error, url)}") from None


def _public_cause(error: BaseException, source: str) -> str:
    """Returns a library's error as one line without secrets.

    It is redacted before it is shortened, since half of a secret would not be recognised.
    """
    message = str(error) or type(error).__name__
    return first_line(Exception(without_secrets(message, [source])))


def _requested_pause_seconds(error: BaseException) -> float:
    """Returns the seconds that a server's Retry-After header asks for, which it gives as a number or as a date."""
    header = (getattr(error, "headers", None) or {}).get("Retry-After", "").strip()
    if header.isdecimal():
        return float(header)
    date = email.utils.parsedate_tz(header)
    return email.utils.mktime_tz(date) - time.time() if date else 0.0


def _http_status(error: BaseException) -> int:
    """Returns the HTTP status behind an error of aiohttp or s3fs, or 0 if it has none."""
    response = getattr(error.__cause__ or error, "response", None)
    s3_status = response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0) if isinstance(response, dict) else 0
    return getattr(error, "status", s3_status)


def _with_retries(source: str, action: Callable[[], Result], waiting_since: float | None = None) -> Result:
    """Returns the result of `action`, retrying it with growing pauses.

    A few attempts are enough to tell a mistyped address. An outage is retried for minutes. A failure counts as an
    outage if the server says that it is overloaded, or if the source has worked before. The caller says the latter by
    passing `waiting_since`, the `time.monotonic()` at which it began to wait for the source.

    No library's error is chained to ours, since a traceback would show the URL in it.
    """
    name = public_name(source)
    start_time = time.monotonic() if waiting_since is None else waiting_since
    is_outage = waiting_since is not None
    pause_seconds = FIRST_PAUSE_SECONDS
    for attempt in itertools.count(1):
        try:
            return action()
        except UserError:
            raise
        except Exception as error:  # each file system has failures of its own kinds
            if getattr(error, "errno", None) in DISK_FULL_ERRNOS:
                raise
            # fsspec reports any failed HTTP request as a missing file, with the real cause behind it.
            cause = error.__cause__ if _is_http(source) and error.__cause__ else error
            status = _http_status(cause)
            if isinstance(cause, FileNotFoundError | PermissionError) or status in _DENIED_STATUSES:
                raise NotFound(f"{name} is missing, or access to it is denied.") from None
            is_outage |= status in _OVERLOADED_STATUSES
            waited_seconds = time.monotonic() - start_time
            seconds_left = MAX_OUTAGE_SECONDS - waited_seconds
            waits_out_outage = is_outage and seconds_left > 0
            if attempt >= ATTEMPTS and not waits_out_outage:
                failure = f"{name} could not be read in {attempt} attempts over {waited_seconds:.0f} s"
                raise UserError(f"{failure}: {_public_cause(cause, source)}") from None
            if attempt == ATTEMPTS:
                max_minutes = MAX_OUTAGE_SECONDS / 60
                notice(f"Waiting up to {max_minutes:.0f} minutes for {name}: {_public_cause(cause, source)}")
            # The server may ask for a longer pause, which is granted as far as the time left allows.
            granted_seconds = min(_requested_pause_seconds(cause), seconds_left)
            time.sleep(max(pause_seconds, granted_seconds))
            pause_seconds = min(2 * pause_seconds, LONGEST_PAUSE_SECONDS)
    raise AssertionError("The loop ends by a return or an error.")


def size_and_tag(url: str, timeout: float, waiting_since: float | None = None) -> tuple[int | None, str]:
    """Returns a remote file's size, and the server's ETag or date, which changes with its content."""
    filesystem = _filesystem(url, timeout)
    filesystem.invalidate_cache()
    info = _with_retries(url, lambda: filesystem.info(_quote_url(url)), waiting_since)
    tags = (info.get(key) for key in ("ETag", "etag", "Last-Modified", "mtime"))
    return info.get("size"), str(next(filter(None, tags), ""))


def read_if_present(url: str, timeout: float) -> bytes | None:
    """Returns the content of a small remote file, or None if it is missing or forbidden."""
    with suppress(NotFound):
        return _with_retries(url, lambda: _filesystem(url, timeout).cat_file(_quote_url(url)))
    return None


def expand_glob(pattern: str, timeout: float) -> list[str]:
    """Returns the URLs that a glob matches. fsspec's own glob would silently skip a folder that it fails to list."""
    filesystem = _filesystem(pattern, timeout)
    components = filesystem._strip_protocol(_quote_url(pattern)).split("/")
    has_wildcard = glob.has_magic  # type: ignore[attr-defined]
    fixed_depth = next(depth for depth, component in enumerate(components) if has_wildcard(component))

    def walk(folder: str) -> Iterator[str]:
        """Yields the files in a folder, and in those of its subfolders that may hold a match."""
        list_folder = partial(filesystem.ls, folder, detail=True, refresh=True)
        for entry in _with_retries(filesystem.unstrip_protocol(folder), list_folder):
            name = entry["name"].rstrip("/")
            depth = name.count("/") + 1
            pattern_prefix = "/".join(components[:depth])
            if entry["type"] != "directory":
                yield name
            elif name.startswith(f"{folder}/"):
                matches_any_depth = "**" in pattern_prefix
                pattern_goes_deeper = depth < len(components)
                if matches_any_depth or (pattern_goes_deeper and is_match(pattern_prefix, name)):
                    yield from walk(name)

    def is_match(glob_pattern: str, name: str) -> bool:
        return bool(re.match(fsspec.utils.glob_translate(glob_pattern), name))

    names = walk("/".join(components[:fixed_depth]))
    return sorted({filesystem.unstrip_protocol(name) for name in names if is_match("/".join(components), name)})


def download(source: str, target: Path, timeout: float, waiting_since: float | None = None) -> None:
    """Copies a URL's content, or a pipe: command's output, to `target`."""

    def attempt() -> None:
        if source.startswith(PIPE):
            _run_command(source.removeprefix(PIPE), target, timeout)
        else:
            _filesystem(source, timeout).get_file(_quote_url(source), str(target))

    _with_retries(source, attempt, waiting_since)


def _run_command(command: str, target: Path, timeout: float) -> None:
    """Writes a shell command's output to `target`. Raises if the command fails, or is silent for `timeout` seconds."""
    with (
        tempfile.TemporaryFile() as stderr,
        target.open("wb") as output,
        selectors.DefaultSelector() as selector,
        subprocess.Popen(
            command, shell=True, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=stderr, process_group=0
        ) as process,
    ):
        assert process.stdout
        selector.register(process.stdout, selectors.EVENT_READ)
        try:
            while selector.select(timeout) and (block := os.read(process.stdout.fileno(), _PIPE_BLOCK_BYTES)):
                output.write(block)
            exit_status = process.wait(min(timeout, _EXIT_WAIT_SECONDS))
        except subprocess.TimeoutExpired:
            raise TimeoutError(f"it sent nothing for {timeout:g} s") from None
        finally:
            if process.returncode is None:
                os.killpg(process.pid, signal.SIGKILL)
        if exit_status:
            stderr.seek(0)
            cause = _known_cause(stderr.read(_STDERR_BYTES).decode(errors="replace"))
            raise OSError(f"it exited with {exit_status}{cause}. Run it yourself to see all that it says.")


def _known_cause(stderr: str) -> str:
    """Returns " (PHRASE)" for a standard error phrase in a command's stderr, such as "Not Found", or the empty string.

    Nothing else of stderr is shown, since it may repeat a token in any form.
    """
    phrases = [*map(os.strerror, errno.errorcode), "command not found"]
    phrases += [status.phrase for status in HTTPStatus if status >= HTTPStatus.BAD_REQUEST]
    matches = [phrase for phrase in phrases if phrase.lower() in stderr.lower()]
    return f" ({max(matches, key=len)})" if matches else ""
