"""Finds the samples in a tar archive: members grouped by key, wherever they lie."""

import gzip
import os
import tarfile
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

import numpy as np
from webdataset.tariterators import base_plus_ext

from dsclip.data.sample import IMAGE_EXTENSIONS, MAX_TEXT_BYTES
from dsclip.errors import UserError, require

ROLES = ("image", "txt", "json", "cls")
ABSENT = -1
MAX_UNPACKED_MEMBER = 2**30
_ROLE_OF = {role: role for role in ROLES[1:]} | dict.fromkeys(IMAGE_EXTENSIONS, "image")
_BLOCK = tarfile.BLOCKSIZE


def is_gzipped(file: BinaryIO) -> bool:
    return os.pread(file.fileno(), 2, 0) == b"\x1f\x8b"


def check_end(file: BinaryIO, name: str) -> None:
    """A whole archive ends in a block of zeros."""
    size = os.fstat(file.fileno()).st_size
    whole = size >= _BLOCK and size % _BLOCK == 0 and not any(os.pread(file.fileno(), _BLOCK, size - _BLOCK))
    require(whole, f"The shard {name} is cut off, or is not a tar archive. Fetch or write it again.")


@contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except (tarfile.TarError, EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise UserError(f"The shard {name} is cut off or damaged ({error}). Fetch or write it again.") from None


class _Header(tarfile.TarInfo):
    """tarfile reads a long name or an extended header into memory, whatever size it claims."""

    def _proc_member(self, archive: tarfile.TarFile) -> Any:
        extended = (tarfile.GNUTYPE_LONGNAME, tarfile.GNUTYPE_LONGLINK, tarfile.XHDTYPE, tarfile.XGLTYPE)
        if self.size < 0 or (self.type in extended and self.size > MAX_TEXT_BYTES):
            raise tarfile.ReadError(f"a header claims {self.size:,} bytes")
        return super()._proc_member(archive)  # type: ignore[misc]


class _Tee:
    def __init__(self, source: Any, copy: BinaryIO) -> None:
        self._source, self._copy = source, copy

    def read(self, size: int) -> bytes:
        block = self._source.read(size)
        self._copy.write(block)
        return block


def gunzip(packed: BinaryIO, copy: BinaryIO, name: str) -> None:
    """Unpack the compression only, watching the headers go by so that a bomb is refused at once."""
    with _reading(name), gzip.open(packed) as stream:
        tee: Any = _Tee(stream, copy)
        with tarfile.open(fileobj=tee, mode="r|", tarinfo=_Header, bufsize=2**16) as archive:
            for member in archive:
                require(
                    member.size <= MAX_UNPACKED_MEMBER,
                    f"{member.name} in {name} unpacks to {member.size:,} bytes, "
                    f"above the limit of {MAX_UNPACKED_MEMBER:,}.",
                )
        rest = stream.read(MAX_TEXT_BYTES)
        require(len(rest) < MAX_TEXT_BYTES, f"The shard {name} goes on long after its last member.")
        copy.write(rest)


def _members(file: BinaryIO, name: str) -> Iterator[tuple[str, tuple[int, int]]]:
    """Each file's name, offset and size."""
    places: dict[str, tuple[int, int]] = {}
    file.seek(0)
    with _reading(name), tarfile.open(fileobj=file, mode="r:", tarinfo=_Header) as archive:
        for member in archive:
            if member.isreg() and not member.issparse():
                places[member.name] = (member.offset_data, member.size)
            elif member.islnk() and member.linkname in places:  # GNU tar stores equal files once
                places[member.name] = places[member.linkname]
            elif member.isdir():
                continue
            yield member.name, places.get(member.name, (ABSENT, 0))
        # tarfile takes a damaged header for the end.
        file.seek(archive.offset)
        rest = file.read(MAX_TEXT_BYTES)
        if not rest or rest.strip(b"\0"):
            raise tarfile.ReadError(f"no member and no end at byte {archive.offset:,}")


def index_archive(file: BinaryIO, name: str, text_roles: tuple[str, ...]) -> np.ndarray:
    """A row for each sample: its key, and each role's offset and size."""
    samples: dict[tuple[str, int], dict[str, tuple[int, int]]] = {}
    repeats: Counter[tuple[str, str]] = Counter()
    extensions: set[str] = set()
    for path, place in _members(file, name):
        key, extension = base_plus_ext(path.removeprefix("./"))
        if key is None or os.path.basename(path).startswith("."):  # macOS adds ._NAME beside each file
            continue
        extension = extension.lower()
        extensions.add(extension)
        if extension in _ROLE_OF:
            # A key that comes again is another sample.
            samples.setdefault((key, repeats[key, extension]), {}).setdefault(_ROLE_OF[extension], place)
            repeats[key, extension] += 1
    usable = any("image" in roles and roles.keys() & set(text_roles) for roles in samples.values())
    require(
        usable or not extensions,
        f"The shard {name} holds no image with a {'label' if text_roles == ('cls',) else 'caption'}.\n"
        f"Found extensions: {', '.join(sorted(extensions)[:12])}.\n"
        f"Wanted, under one key: one of {', '.join(IMAGE_EXTENSIONS)}, and {' or '.join(text_roles)}.",
    )
    keys = [os.fsencode(key)[-255:] for key, _ in samples]
    layout = [("key", f"S{max(map(len, keys), default=1)}"), *((role, "<i8", (2,)) for role in ROLES)]
    rows = [
        (key, *(roles.get(role, (ABSENT, 0)) for role in ROLES))
        for key, roles in zip(keys, samples.values(), strict=True)
    ]
    return np.array(rows, dtype=layout)
