"""Fetches what is not on a local disk: URLs through fsspec, and the output of pipe: commands."""

import os
import selectors
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import fsspec

from dsclip.errors import UserError, first_line, import_extra

Result = TypeVar("Result")
ATTEMPTS = 6
FIRST_PAUSE = 0.25
PIPE = "pipe:"


class NotFound(UserError):
    pass


def is_remote(source: str) -> bool:
    return source.startswith(PIPE) or "://" in source


def _filesystem(url: str, timeout: float) -> Any:
    scheme = url.split("://")[0]
    options: dict[str, Any] = {}
    if scheme in ("http", "https"):
        limits = import_extra("aiohttp", "http").ClientTimeout(sock_connect=timeout, sock_read=timeout)
        options = {"client_kwargs": {"timeout": limits, "trust_env": True}}
    elif scheme == "s3":
        import_extra("s3fs", "s3")
        options = {"config_kwargs": {"connect_timeout": timeout, "read_timeout": timeout}}
    try:
        return fsspec.filesystem(scheme, **options)
    except (ImportError, ValueError) as error:
        raise UserError(f"{url} cannot be read: {first_line(error)}") from error


def _with_retries(source: str, action: Callable[[], Result]) -> Result:
    for attempt in range(ATTEMPTS):
        try:
            return action()
        except UserError:
            raise
        except Exception as error:  # each file system has failures of its own kinds
            # fsspec reports any failed HTTP request as a missing file, with the real cause behind it.
            cause = error.__cause__ if "http" in source[:4] and error.__cause__ else error
            if isinstance(cause, FileNotFoundError | PermissionError) or getattr(cause, "status", 0) in (403, 404):
                raise NotFound(f"{source} is missing, or access to it is denied.") from error
            failure = first_line(cause)
            time.sleep(FIRST_PAUSE * 2**attempt if attempt + 1 < ATTEMPTS else 0)
    raise UserError(f"{source} could not be read in {ATTEMPTS} attempts: {failure}")


def version(url: str, timeout: float) -> str:
    details = _with_retries(url, lambda: _filesystem(url, timeout).info(url))
    return "-".join(str(details.get(key)) for key in ("size", "ETag", "Last-Modified", "mtime"))


def read_if_present(url: str, timeout: float) -> bytes | None:
    with suppress(NotFound):
        return _with_retries(url, lambda: _filesystem(url, timeout).cat_file(url))
    return None


def matching(pattern: str, timeout: float) -> list[str]:
    files = _filesystem(pattern, timeout)
    return sorted(map(files.unstrip_protocol, _with_retries(pattern, lambda: files.glob(pattern))))


def download(source: str, target: Path, timeout: float) -> None:
    if source.startswith(PIPE):
        _with_retries(source, lambda: _run(source.removeprefix(PIPE), target, timeout))
    else:
        _with_retries(source, lambda: _filesystem(source, timeout).get_file(source, str(target)))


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
            raise OSError(f"it exited with {status}: {complaints.read(300).decode(errors='replace')}")
