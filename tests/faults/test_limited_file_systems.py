"""Commands on a file system that lacks locks and fsync, or is read-only."""

import errno
import fcntl
import os
from functools import partial

from support.harness import dsclip, start
from support.samples import weights


def _lacking_locks_and_fsync(folder):
    def only_elsewhere(call, number):
        def patched(file, *arguments):
            descriptor = file if isinstance(file, int) else file.fileno()
            if os.readlink(f"/proc/self/fd/{descriptor}").startswith(str(folder)):
                raise OSError(number, os.strerror(number))
            return call(file, *arguments)

        return patched

    fcntl.flock, fcntl.lockf = only_elsewhere(fcntl.flock, errno.ENOSYS), only_elsewhere(fcntl.lockf, errno.ENOLCK)
    os.fsync = only_elsewhere(os.fsync, errno.EINVAL)


def _read_only(folder):
    make = os.mkdir

    def mkdir(path, *arguments, **options):
        if str(path).startswith(str(folder)):
            raise OSError(errno.EROFS, os.strerror(errno.EROFS), str(path))
        make(path, *arguments, **options)

    os.mkdir = mkdir


def test_without_locks_a_command_says_what_to_do_and_then_works(job):
    shared = job.folder / "shared"
    options = {"before": partial(_lacking_locks_and_fsync, shared)}
    flags = job.flags(out=shared / "run")
    start("train", flags, **options).refused("without locks", "DSCLIP_WITHOUT_LOCKS=1")
    options["environment"] = {"DSCLIP_WITHOUT_LOCKS": 1}
    dsclip("train", flags, **options)
    assert weights(shared / "run/model")
    indexing = {"model.name": shared / "run/model", "out": shared / "index", "data.workers": 0}
    start(f"embed {job.shard}", indexing | {"data.cache_dir": shared / "cache"}, **options).refused("--data.cache_dir")
    assert "Stored 32 images" in dsclip(f"embed {job.shard}", indexing, **options).text


def test_a_read_only_folder_is_named_with_what_to_do(job):
    out, before = job.folder / "mounted/out", partial(_read_only, job.folder / "mounted")
    for command, flags in (("train", job.flags(out=out)), (f"export {job.model}", {"out": out})):
        ranks = start(command, flags, before=before).refused(str(out.parent), "read-only file system. Name a folder")
        assert "Errno" not in ranks.text
