"""File systems that lack a call, as FUSE's, SMB's and Lustre may, or that are read-only."""

import errno
import os
import stat

import pytest

from dsclip.errors import UserError
from dsclip.utils import files


def failing(number):
    def call(*_, **__):
        raise OSError(number, os.strerror(number))

    return call


def write_folder(target, text):
    with files.atomic_write(target) as draft:
        draft.mkdir()
        with files.umask_permissions(draft / "weights"):
            (draft / "weights").write_text(text)


@pytest.mark.parametrize("number", [errno.EINVAL, errno.ENOSYS, errno.ENOTSUP])
def test_a_folder_is_replaced_without_fsync_modes_or_times(tmp_path, monkeypatch, number):
    write_folder(tmp_path / "best", "old")
    (tmp_path / "best/notes").mkdir()
    (tmp_path / "best/notes/mine.txt").write_text("mine")
    (tmp_path / "best/link").symlink_to("notes")
    for call in ("fsync", "chmod", "utime"):
        monkeypatch.setattr(os, call, failing(number))
    write_folder(tmp_path / "best", "new")
    assert [(tmp_path / "best" / name).read_text() for name in ("weights", "link/mine.txt")] == ["new", "mine"]
    assert (tmp_path / "best/link").is_symlink() and os.listdir(tmp_path) == ["best"]


def test_a_users_file_keeps_its_mode_in_a_replaced_folder(tmp_path):
    write_folder(tmp_path / "best", "old")
    (tmp_path / "best/private").touch(0o600)
    write_folder(tmp_path / "best", "new")
    assert stat.S_IMODE((tmp_path / "best/private").stat().st_mode) == 0o600


def test_a_failed_fsync_keeps_the_old_files_and_names_the_new(tmp_path, monkeypatch):
    write_folder(tmp_path / "best", "old")
    monkeypatch.setattr(os, "fsync", failing(errno.ENOSPC))
    with pytest.raises(OSError) as failed:
        write_folder(tmp_path / "best", "new")
    assert "weights: No space left on device. The disk is full" in files.explain_error(failed.value)
    assert (tmp_path / "best/weights").read_text() == "old"


def test_an_error_of_the_file_system_says_where_and_what_to_do():
    said = files.explain_error(OSError(errno.EROFS, os.strerror(errno.EROFS), "/data/runs"))
    assert said.startswith("/data/runs: Read-only") and "can be written to" in said and "Errno" not in said
    assert files.explain_error(OSError("our own words")) == "our own words"


def test_a_lock_has_one_holder_at_a_time(tmp_path):
    with files.file_lock(tmp_path / "lock"), pytest.raises(files.LockHeld), files.file_lock(tmp_path / "lock", 0):
        pass
    with files.file_lock(tmp_path / "lock", 0):
        pass


@pytest.mark.parametrize("number", [errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP])
def test_without_locks_only_the_user_can_rule_out_a_second_writer(tmp_path, monkeypatch, number):
    with pytest.raises(UserError, match=r"(?s)without locks.*DSCLIP_WITHOUT_LOCKS=1"):
        files.try_lock(0, tmp_path, failing(number))
    monkeypatch.setenv("DSCLIP_WITHOUT_LOCKS", "1")
    assert files.try_lock(0, tmp_path, failing(number))
    with pytest.raises(UserError, match=r"a local disk with --data\.cache_dir"):
        files.try_lock(0, tmp_path, failing(number), folder_flag="--data.cache_dir")
