"""Atomic writes, which are whole or absent even after a power cut; file locks; and the files shipped with dsclip.

An atomic write first fills a *draft*, a hidden file or folder beside its target, and then renames it.
"""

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

DRAFT_SUFFIX = ".partial"
_REPLACED_SUFFIX = ".replaced"
"""Ends the name of a folder that has been moved aside for its successor."""
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2  # Linux's constants for renameat2
_LOCK_POLL_SECONDS = 0.05
_HEADER_BYTES = 4096
_UNSUPPORTED_ERRNOS = (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP)
"""The error numbers with which FUSE, SMB, Lustre and the like answer a call that they do not support."""
WITHOUT_LOCKS_VARIABLE = "DSCLIP_WITHOUT_LOCKS"
"""The environment variable by which a user promises to run one command at a time in a folder that has no locks."""
_UNSUPPORTED_ADVICE = "The file system lacks this operation. Name a folder on another one."
_ADVICE_BY_ERRNO = {
    errno.EROFS: "It is on a read-only file system. Name a folder that can be written to, or copy this one there.",
    errno.EACCES: "You have no right to it. Change its permissions, or name another place.",
    errno.ENOSPC: "The disk is full. Make room, and give the command again.",
    errno.EDQUOT: "Your disk quota is used up. Make room, and give the command again.",
    errno.EFBIG: "The file system takes no file this large. Name a folder on another one.",
    errno.ESTALE: "The file server has replaced or lost it. Give the command again.",
    errno.ENOSYS: _UNSUPPORTED_ADVICE,
    errno.ENOTSUP: _UNSUPPORTED_ADVICE,
}


class LockHeld(UserError):
    """Another process holds a lock."""


def explain_error(error: Exception) -> str:
    """Returns an error's message for the user. For a file system error, it names the file and says what to do."""
    if not isinstance(error, OSError) or not error.strerror:
        return str(error)
    path_prefix = f"{os.fsdecode(error.filename)}: " if isinstance(error.filename, str | bytes | os.PathLike) else ""
    advice = _ADVICE_BY_ERRNO.get(error.errno, "") if error.errno else ""
    return f"{path_prefix}{error.strerror}. {advice}".rstrip()


def try_lock(
    descriptor: int, folder: Path, lock_call: Callable[[int, int], object], folder_flag: str | None = None
) -> bool:
    """Locks an open file in `folder` without waiting. Returns False if another live process holds the lock.

    `lock_call` is `fcntl.flock` or `fcntl.lockf`. On a file system without locks, two writers would spoil each
    other's files, so this raises a `UserError` unless the user has set DSCLIP_WITHOUT_LOCKS.

    That variable cannot help where one command's own processes share the folder. For such a folder, pass
    `folder_flag`, the flag that moves it. The variable is then ignored, and the error names the flag.
    """
    try:
        lock_call(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return False
    except OSError as error:
        if error.errno not in (errno.ENOLCK, *_UNSUPPORTED_ERRNOS):
            raise
        if folder_flag:
            alternative = f"a folder on a local disk with {folder_flag}."
        else:
            promise = f"set {WITHOUT_LOCKS_VARIABLE}=1, and see to it that only one command at a time writes there."
            alternative = f"another folder. Or {promise}"
        may_skip_lock = os.environ.get(WITHOUT_LOCKS_VARIABLE) == "1" and not folder_flag
        require(
            may_skip_lock,
            f"{folder} is on a file system without locks, so two processes could write over each other's files.\n"
            f"Mount it with locks (on Lustre, -o flock), or choose {alternative}",
        )
    return True


@contextmanager
def file_lock(path: Path, timeout: float = math.inf, folder_flag: str | None = None) -> Iterator[None]:
    """Holds a lock on `path` during the block. Raises `LockHeld` if it is not free within `timeout` seconds.

    `folder_flag` is passed to `try_lock`.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    deadline = time.monotonic() + timeout
    with path.open("ab") as file:
        while not try_lock(file.fileno(), path.parent, fcntl.flock, folder_flag):
            if time.monotonic() >= deadline:
                raise LockHeld(f"Another process is writing to {path.parent}. Wait for it.")
            time.sleep(_LOCK_POLL_SECONDS)
        try:
            yield
        finally:
            with suppress(OSError):  # closing the file is not enough, since a forked worker may have it open too
                fcntl.flock(file, fcntl.LOCK_UN)


def shipped_files(pattern: str) -> dict[str, Path]:
    """Returns the files shipped with dsclip that match a glob, by their stems.

    A wheel has them inside the package, and a checkout has them beside it.
    """
    package = Path(__file__).parents[1]
    root = package if any(package.glob(pattern)) else package.parent
    return {path.stem: path for path in root.glob(pattern)}


def flush_to_disk(path: Path) -> None:
    """Calls fsync on a file or folder, unless the file system does not support it.

    On such a file system a power cut may damage the newest checkpoint, which its checksums then show.
    """
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in _UNSUPPORTED_ERRNOS:
            raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        os.close(descriptor)


@contextmanager
def umask_permissions(path: Path) -> Iterator[None]:
    """Gives the file that the block writes the permissions of an ordinary new file. safetensors makes it private."""
    path.touch()
    mode = path.stat().st_mode
    yield
    with suppress(OSError):  # some file systems have no modes
        path.chmod(mode)


def remove(path: Path) -> None:
    """Deletes a file or a whole folder, if it exists."""
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def _swap_folders(draft: Path, target: Path) -> None:
    """Replaces the folder `target` with `draft`, in one atomic exchange where the file system has one.

    NFS has none, and needs two renames. A kill between them leaves no `target`, until a later call of
    `remove_unfinished_writes` restores it.
    """
    libc = ctypes.CDLL(None)
    if hasattr(libc, "renameat2"):
        status = libc.renameat2(_AT_FDCWD, os.fsencode(draft), _AT_FDCWD, os.fsencode(target), _RENAME_EXCHANGE)
        if status == 0:
            return
    old_folder = target.with_name(f".{target.name}{_REPLACED_SUFFIX}")
    remove(old_folder)
    target.rename(old_folder)
    draft.rename(target)
    remove(old_folder)


def publish_draft(draft: Path, target: Path) -> None:
    """Flushes a finished draft, a file or a folder, to disk, and atomically puts it in the place of `target`."""
    for path in [*draft.rglob("*"), draft]:
        flush_to_disk(path)
    if draft.is_dir() and target.is_dir():
        _swap_folders(draft, target)
    else:
        draft.replace(target)
    flush_to_disk(target.parent)
    remove(draft)  # after an exchange, the old folder lies at the draft's path


def _copy(source: Path, target: Path) -> None:
    """Copies a file, a link or a folder, with its permissions and its times where the file system has them."""
    if source.is_dir() and not source.is_symlink():
        target.mkdir()
        for name in os.listdir(source):
            _copy(source / name, target / name)
    else:
        shutil.copyfile(source, target, follow_symlinks=False)
    with suppress(OSError):
        shutil.copystat(source, target, follow_symlinks=False)


@contextmanager
def atomic_write(target: Path) -> Iterator[Path]:
    """Yields a hidden path at which to write a file or folder. If the block succeeds, that replaces `target`.

    A folder is replaced as a whole, but entries of the old one that the block did not write are carried over.
    """
    target = target.resolve() if target.is_dir() else target  # a link to a folder stays a link
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}{DRAFT_SUFFIX}")
    try:
        yield draft
        if draft.is_dir() and target.is_dir():
            for name in set(os.listdir(target)) - set(os.listdir(draft)):
                _copy(target / name, draft / name)
        publish_draft(draft, target)
    finally:
        remove(draft)


def require_replaceable(path: Path, marker: str, kind: str) -> None:
    """Raises a `UserError` if the --out file `path` would overwrite something that is not the same kind of file.

    A file is of the same kind if `marker` occurs near its start. `kind` names it in the error: "a DeepSpeed JSON".
    """
    require(not path.is_dir(), f"{path} is a folder. Give --out the name of a file.")
    if path.is_file():
        with path.open("rb") as file:
            header = file.read(_HEADER_BYTES)
        require(not header or marker.encode() in header, f"{path} exists and is not {kind}. Choose another --out.")


def remove_unfinished_writes(folder: Path) -> None:
    """Deletes the drafts that a killed process left behind, and restores any folder that it was replacing.

    The caller must be the folder's only writer.
    """
    for old_folder in folder.glob(f".*{_REPLACED_SUFFIX}"):
        target_name = old_folder.name.removeprefix(".").removesuffix(_REPLACED_SUFFIX)
        target = old_folder.with_name(target_name)
        if not target.exists():
            old_folder.rename(target)
        remove(old_folder)
    for draft in folder.glob(f".*{DRAFT_SUFFIX}"):
        remove(draft)
