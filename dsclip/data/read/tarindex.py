"""Finds the samples in a tar archive: members grouped by name, wherever they lie."""

import gzip
import json
import os
import posixpath
import tarfile
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from dsclip.data.part import Leftovers, NotData
from dsclip.data.read import pairing, splits
from dsclip.data.read.cache import Damaged
from dsclip.data.read.changes import sampled_digest
from dsclip.data.read.reading import Reading
from dsclip.data.sample import IMAGE_EXTENSIONS, MAX_TEXT_BYTES, BadSample
from dsclip.errors import UserError, require

ABSENT = -1
MAX_UNPACKED_MEMBER = 2**30
_BLOCK = tarfile.BLOCKSIZE


def is_gzipped(file: BinaryIO) -> bool:
    """Whether a file is compressed with gzip, whatever its name."""
    return os.pread(file.fileno(), 2, 0) == b"\x1f\x8b"


def is_whole(file: BinaryIO) -> bool:
    """Whether a plain archive ends as it must, in a block of zeros."""
    size = os.fstat(file.fileno()).st_size
    return size >= _BLOCK and size % _BLOCK == 0 and not any(os.pread(file.fileno(), _BLOCK, size - _BLOCK))


def check_end(file: BinaryIO, name: str) -> None:
    """Refuse a plain archive that is not whole."""
    require(is_whole(file), f"The shard {name} is cut off, or is not a tar archive. Fetch or write it again.")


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


@dataclass
class Index:
    """What one pass over an archive's headers finds."""

    rows: np.ndarray
    """For each sample: its key, its split, and each role's offset and size."""
    samples: dict[str, int]
    """The number of rows in each split."""
    leftovers: Leftovers
    content: int
    """A digest of the archive that the offsets belong to."""
    size: int
    refusal: Sequence[Any]
    labels: list[str]
    """Both as a `Survey`'s."""

    def save(self, path: Path) -> None:
        """Write it as a zip file, whose checksums show any damage."""
        facts = vars(self) | {"leftovers": asdict(self.leftovers)}
        del facts["rows"]
        with path.open("wb") as file:
            np.savez(file, rows=self.rows, facts=np.frombuffer(json.dumps(facts).encode(), np.uint8))

    @classmethod
    def load(cls, path: Path, with_rows: bool = True) -> "Index":
        """Read what `save` wrote, or raise `Damaged`. The rows are nearly all of it, and counting needs none."""
        try:
            with path.open("rb") as file, np.load(file, allow_pickle=False) as stored:
                facts = json.loads(stored["facts"].tobytes())
                rows = stored["rows"] if with_rows else np.empty(0)
                return cls(rows, **facts | {"leftovers": Leftovers(**facts["leftovers"])})
        except (zipfile.BadZipFile, EOFError, ValueError, KeyError) as error:
            raise Damaged(error) from None


def _visible(members: list[tuple[str, tuple[int, int]]]) -> list[tuple[str, tuple[int, int]]]:
    """The members that are not hidden. The folder that holds them all may be, as one under .cache/ is."""
    steps = [(member, *member[0].rpartition("/")[::2]) for member in members]
    folders = {folder for _, folder, name in steps if not pairing.is_hidden(name)}
    depth = len(posixpath.commonprefix([folder.split("/") for folder in folders]))
    shown = {folder for folder in folders if not any(map(pairing.lies_hidden, folder.split("/")[depth:]))}
    return [member for member, folder, name in steps if folder in shown and not pairing.is_hidden(name)]


def index_archive(file: BinaryIO, name: str, reading: Reading) -> Index:
    """Find the samples in a plain archive, and account for its other members."""
    members = [(path.removeprefix("./"), place) for path, place in _members(file, name)]
    visible = _visible(members)
    paths = [path for path, _ in visible]
    paired = pairing.pair(paths, reading)
    leftovers = paired.leftovers(paths, lambda path: f"{path} in {name}")
    leftovers.companions += len(members) - len(visible)

    rows: list[tuple[Any, ...]] = []
    labels: set[str] = set()
    for roles in paired.samples:
        path, _ = visible[next(iter(roles.values()))]
        key = os.fsencode(posixpath.splitext(path)[0])[-255:]
        places = (visible[roles[role]][1] if role in roles else (ABSENT, 0) for role in pairing.ROLES)
        if reading.labelled:
            labels.update(_labels(file, {role: visible[at][1] for role, at in roles.items()}, reading))
        rows.append((key, splits.named_by_folders(posixpath.dirname(path)), *places))
    longest_key = max((len(row[0]) for row in rows), default=1)
    layout = [("key", f"S{longest_key}"), ("split", "S5"), *((role, "<i8", (2,)) for role in pairing.ROLES)]
    refusal = _no_samples(paths, name, reading).args if paths and not rows else ()
    counts, size = dict(Counter(split for _, split, *_ in rows)), os.fstat(file.fileno()).st_size
    return Index(np.array(rows, dtype=layout), counts, leftovers, sampled_digest(file), size, refusal, sorted(labels))


def _labels(file: BinaryIO, places: dict[str, tuple[int, int]], reading: Reading) -> list[str]:
    def read(role: str) -> bytes:
        offset, size = places[role]
        return os.pread(file.fileno(), min(size, MAX_TEXT_BYTES), max(0, offset))

    with suppress(BadSample):
        return pairing.read_sample(b"", places, read, "joined", reading).captions
    return []


def _no_samples(paths: list[str], name: str, reading: Reading) -> NotData:
    extensions = {posixpath.basename(path).partition(".")[2].lower() or "none" for path in paths}
    missing, wanted = ("label", "cls") if reading.labelled else ("caption", "txt, caption or json")
    return NotData.about(
        name,
        f"holds no image with a {missing}",
        f"Found extensions: {', '.join(sorted(extensions)[:12])}.\n"
        f"Wanted, under one name: one of {', '.join(IMAGE_EXTENSIONS)}, and {wanted}.\n"
        "Unpack an archive of any other layout.",
    )
