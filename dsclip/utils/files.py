"""Writes that are either whole or absent, even after a power cut; locks; and the files that come with dsclip."""

import ctypes
import errno
import fcntl
import math
import os
import shutil
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from dsclip.errors import UserError, require

PARTIAL, _REPLACED = ".partial", ".replaced"
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2
_UNSUPPORTED = (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP)
"""How file systems such as FUSE's, SMB's and Lustre answer a call that they do not have."""
WITHOUT_LOCKS = "DSCLIP_WITHOUT_LOCKS"
"""The environment variable by which a user promises to run one command at a time in a folder that has no locks."""
_ADVICE = {
    errno.EROFS: "It is on a read-only file system. Name a folder that can be written to, or copy this one there.",
    errno.EACCES: "You have no right to it. Change its permissions, or name another place.",
    errno.ENOSPC: "The disk is full. Make room, and give the command again.",
    errno.EDQUOT: "Your disk quota is used up. Make room, and give the command again.",
    errno.EFBIG: "The file system takes no file this large. Name a folder on another one.",
    errno.ESTALE: "The file server has replaced or lost it. Give the command again.",
} | dict.fromkeys((errno.ENOSYS, errno.ENOTSUP), "The file system lacks this operation. Name a folder on another one.")


class Locked(UserError):
    """Another process holds a lock."""


def explained(error: Exception) -> str:
    """An error's message for the user. One of the file system says what it is about, and what to do."""
    if not isinstance(error, OSError) or not error.strerror:
        return str(error)
    place = f"{os.fsdecode(error.filename)}: " if isinstance(error.filename, str | bytes | os.PathLike) else ""
    return f"{place}{error.strerror}. {_ADVICE.get(error.errno or 0, '')}".rstrip()


def try_lock(descriptor: int, folder: Path, lock: Callable[[int, int], object], elsewhere: str | None = None) -> bool:
    """Lock an open file in `folder`, by flock or by lockf. Returns False if another live process has.

    Without locks two writers would spoil each other's files, so that is an error unless the user rules them out.
    Where one command's own processes share the folder, nobody can: then give the flag that puts it `elsewhere`.
    """
    try:
        lock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return False
    except OSError as error:
        if error.errno not in (errno.ENOLCK, *_UNSUPPORTED):
            raise
        promise = (
            f"another folder. Or set {WITHOUT_LOCKS}=1, and see to it that only one command at a time writes there"
        )
        require(
            os.environ.get(WITHOUT_LOCKS) == "1" and not elsewhere,
            f"{folder} is on a file system without locks, so two processes could write over each other's files.\n"
            "Mount it with locks (on Lustre, -o flock), or choose "
            + (f"a folder on a local disk with {elsewhere}." if elsewhere else f"{promise}."),
        )
    return True


@contextmanager
def locked(path: Path, seconds: float = math.inf, elsewhere: str | None = None) -> Iterator[None]:
    """Hold the lock of this file during the block, as `try_lock` takes it. Raises `Locked` after so many `seconds`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    deadline = time.monotonic() + seconds
    with path.open("ab") as file:
        while not try_lock(file.fileno(), path.parent, fcntl.flock, elsewhere):
            if time.monotonic() >= deadline:
                raise Locked(f"Another process is writing to {path.parent}. Wait for it.")
            time.sleep(0.05)
        try:
            yield
        finally:
            with suppress(OSError):  # closing the file is not enough, since a forked worker may have it open too
                fcntl.flock(file, fcntl.LOCK_UN)


def shipped_files(pattern: str) -> dict[str, Path]:
    """Files that come with dsclip, by their stems. A wheel has them inside the package, and a checkout beside it."""
    package = Path(__file__).parents[1]
    root = package if any(package.glob(pattern)) else package.parent
    return {path.stem: path for path in root.glob(pattern)}


def flush_to_disk(path: Path) -> None:
    """Where the file system cannot, a power cut may cost the newest checkpoint, which its checksums then show."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        os.close(descriptor)


@contextmanager
def with_usual_mode(path: Path) -> Iterator[None]:
    """For safetensors, which makes its files private: the file gets the mode that the umask gives a new one."""
    path.touch()
    mode = path.stat().st_mode
    yield
    with suppress(OSError):  # some file systems have no modes
        path.chmod(mode)


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def _swap(draft: Path, target: Path) -> None:
    """Exchange two folders in one step. NFS cannot, so there a kill may leave neither until `remove_drafts`."""
    exchange = getattr(ctypes.CDLL(None), "renameat2", None)
    if exchange and exchange(_AT_FDCWD, os.fsencode(draft), _AT_FDCWD, os.fsencode(target), _RENAME_EXCHANGE) == 0:
        return
    replaced = target.with_name(f".{target.name}{_REPLACED}")
    remove(replaced)
    target.rename(replaced)
    draft.rename(target)
    remove(replaced)


def publish(draft: Path, target: Path) -> None:
    """Put a finished file or folder in the place of `target`."""
    for path in [*draft.rglob("*"), draft]:
        flush_to_disk(path)
    if draft.is_dir() and target.is_dir():
        _swap(draft, target)
    else:
        draft.replace(target)
    flush_to_disk(target.parent)
    remove(draft)


def _copy(source: Path, target: Path) -> None:
    """Copy a file, a link or a folder, with its mode and its times where the file system has them."""
    if source.is_dir() and not source.is_symlink():
        target.mkdir()
        for name in os.listdir(source):
            _copy(source / name, target / name)
    else:
        shutil.copyfile(source, target, follow_symlinks=False)
    with suppress(OSError):
        shutil.copystat(source, target, follow_symlinks=False)


@contextmanager
def drafted(target: Path) -> Iterator[Path]:
    """Yield a hidden path to write a file or folder at. It becomes `target` if the block succeeds.

    A folder is replaced whole, and keeps what the draft has no namesake for.
    """
    target = target.resolve() if target.is_dir() else target  # a link to a folder stays a link
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}{PARTIAL}")
    try:
        yield draft
        if draft.is_dir() and target.is_dir():
            for name in set(os.listdir(target)) - set(os.listdir(draft)):
                _copy(target / name, draft / name)
        publish(draft, target)
    finally:
        remove(draft)


def require_replaceable(path: Path, mark: str, kind: str) -> None:
    """An --out file may replace only one of its own kind, which `mark` near its start tells."""
    require(not path.is_dir(), f"{path} is a folder. Give --out the name of a file.")
    if path.is_file():
        with path.open("rb") as file:
            start = file.read(4096)
        require(not start or mark.encode() in start, f"{path} exists and is not {kind}. Choose another --out.")


def remove_drafts(folder: Path) -> None:
    """Clear what a killed process left behind. The caller must be the folder's only writer."""
    for replaced in folder.glob(f".*{_REPLACED}"):
        target = replaced.with_name(replaced.name[1:].removesuffix(_REPLACED))
        if not target.exists():
            replaced.rename(target)
        remove(replaced)
    for draft in folder.glob(f".*{PARTIAL}"):
        remove(draft)
