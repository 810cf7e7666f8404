"""Indexes a tar archive: finds its samples by grouping members by name, wherever they lie in it.

A member's role is what it is to its sample: "image", "txt", "json" or "cls". `name` is the shard's name, for messages.
"""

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
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from dsclip.data.part import Leftovers, NotData
from dsclip.data.read import caption_files, pairing, splits
from dsclip.data.read.cache import Damaged
from dsclip.data.read.changes import sampled_digest
from dsclip.data.read.settings import ReadSettings
from dsclip.data.sample import IMAGE_EXTENSIONS, MAX_TEXT_BYTES, BadSample
from dsclip.errors import UserError, require

ABSENT = -1
"""The offset of a member that is missing, or is not a regular file."""
MAX_KEY_BYTES = 255
"""A sample's key is its image's path without the extension. Of a longer one, only the end is kept."""
_GZIP_MAGIC = b"\x1f\x8b"
MAX_UNPACKED_MEMBER_BYTES = 2**30
_BLOCK_BYTES = tarfile.BLOCKSIZE


class _Span(NamedTuple):
    """Where a member's content lies in the archive."""

    offset: int
    size: int


_NO_CONTENT = _Span(ABSENT, 0)


class _Member(NamedTuple):
    path: str
    span: _Span


def is_gzipped(file: BinaryIO) -> bool:
    """Returns whether a file is compressed with gzip, whatever its name."""
    return os.pread(file.fileno(), len(_GZIP_MAGIC), 0) == _GZIP_MAGIC


def is_complete(file: BinaryIO) -> bool:
    """Returns whether a plain archive ends as it must, in a block of zeros."""
    size = os.fstat(file.fileno()).st_size
    if size < _BLOCK_BYTES or size % _BLOCK_BYTES != 0:
        return False
    last_block = os.pread(file.fileno(), _BLOCK_BYTES, size - _BLOCK_BYTES)
    return not any(last_block)


def require_complete(file: BinaryIO, name: str) -> None:
    """Raises `UserError` if a plain archive is truncated."""
    require(is_complete(file), f"The shard {name} is cut off, or is not a tar archive. Fetch or write it again.")


@contextmanager
def _tar_errors(name: str) -> Iterator[None]:
    """Turns the errors of tarfile and gzip into a `UserError` about the shard `name`."""
    try:
        yield
    except (tarfile.TarError, EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise UserError(f"The shard {name} is cut off or damaged ({error}). Fetch or write it again.") from None


class _CheckedHeader(tarfile.TarInfo):
    """A tar header that refuses absurd sizes. tarfile would read a long name or an extended header of any size."""

    def _proc_member(self, archive: tarfile.TarFile) -> Any:
        extended_header_types = (tarfile.GNUTYPE_LONGNAME, tarfile.GNUTYPE_LONGLINK, tarfile.XHDTYPE, tarfile.XGLTYPE)
        if self.size < 0 or (self.type in extended_header_types and self.size > MAX_TEXT_BYTES):
            raise tarfile.ReadError(f"a header claims {self.size:,} bytes")
        return super()._proc_member(archive)  # type: ignore[misc]


class _Tee:
    """A reader that also writes all that it reads to `copy`."""

    def __init__(self, source: Any, copy: BinaryIO) -> None:
        self._source, self._copy = source, copy

    def read(self, size: int) -> bytes:
        block = self._source.read(size)
        self._copy.write(block)
        return block


def gunzip(compressed: BinaryIO, copy: BinaryIO, name: str) -> None:
    """Decompresses a gzipped tar into `copy`, checking the headers on the way so that a bomb is refused at once."""
    with _tar_errors(name), gzip.open(compressed) as stream:
        tee: Any = _Tee(stream, copy)
        with tarfile.open(fileobj=tee, mode="r|", tarinfo=_CheckedHeader, bufsize=2**16) as archive:
            for member in archive:
                require(
                    member.size <= MAX_UNPACKED_MEMBER_BYTES,
                    f"{member.name} in {name} unpacks to {member.size:,} bytes, "
                    f"above the limit of {MAX_UNPACKED_MEMBER_BYTES:,}.",
                )
        trailing_bytes = stream.read(MAX_TEXT_BYTES)
        require(len(trailing_bytes) < MAX_TEXT_BYTES, f"The shard {name} goes on long after its last member.")
        copy.write(trailing_bytes)


def _members(file: BinaryIO, name: str) -> Iterator[_Member]:
    """Yields each member of a plain archive but its folders."""
    spans: dict[str, _Span] = {}
    file.seek(0)
    with _tar_errors(name), tarfile.open(fileobj=file, mode="r:", tarinfo=_CheckedHeader) as archive:
        for member in archive:
            if member.isreg() and not member.issparse():
                spans[member.name] = _Span(member.offset_data, member.size)
            elif member.islnk() and member.linkname in spans:  # GNU tar stores equal files once
                spans[member.name] = spans[member.linkname]
            elif member.isdir():
                continue
            yield _Member(member.name.removeprefix("./"), spans.get(member.name, _NO_CONTENT))
        # tarfile mistakes a damaged header for the end, so check that only zeros follow.
        file.seek(archive.offset)
        trailing_bytes = file.read(MAX_TEXT_BYTES)
        if not trailing_bytes or trailing_bytes.strip(b"\0"):
            raise tarfile.ReadError(f"no member and no end at byte {archive.offset:,}")


@dataclass
class Index:
    """What one pass over an archive's headers finds."""

    rows: np.ndarray
    """For each sample: its key, its split, and each role's offset and size."""
    samples: dict[str, int]
    """The number of rows in each split."""
    leftovers: Leftovers
    """The counts of the members that are in no sample."""
    content: int
    """A digest of the archive that the offsets belong to."""
    size: int
    """The archive's size in bytes."""
    refusal: Sequence[Any]
    """If the archive holds no samples, the arguments of the `NotData` error that says why."""
    labels: list[str]
    """The distinct class labels, in a labelled source."""

    def save(self, path: Path) -> None:
        """Writes the index as a zip file, whose checksums show any damage."""
        metadata = vars(self) | {"leftovers": asdict(self.leftovers)}
        del metadata["rows"]
        with path.open("wb") as file:
            metadata_bytes = np.frombuffer(json.dumps(metadata).encode(), np.uint8)
            np.savez(file, rows=self.rows, facts=metadata_bytes)

    @classmethod
    def load(cls, path: Path, with_rows: bool = True) -> "Index":
        """Reads what `save` wrote, or raises `Damaged`.

        Without `with_rows`, the rows are left empty. They are nearly all of the file, and counting needs none.
        """
        try:
            with path.open("rb") as file, np.load(file, allow_pickle=False) as stored:
                metadata = json.loads(stored["facts"].tobytes())
                rows = stored["rows"] if with_rows else np.empty(0)
                metadata["leftovers"] = Leftovers(**metadata["leftovers"])
                return cls(rows, **metadata)
        except (zipfile.BadZipFile, EOFError, ValueError, KeyError) as error:
            raise Damaged(error) from None


def _visible_members(members: list[_Member]) -> list[_Member]:
    """Returns the members that are not hidden. The folder that holds them all may be hidden, as .cache/data/ is."""
    members_with_folders = []
    for member in members:
        folder, _, name = member.path.rpartition("/")
        if not pairing.is_hidden(name):
            members_with_folders.append((member, folder))
    folders = {folder for _, folder in members_with_folders}
    common_depth = len(posixpath.commonprefix([folder.split("/") for folder in folders]))
    hidden_folders = set()
    for folder in folders:
        own_components = folder.split("/")[common_depth:]
        if any(map(pairing.has_hidden_component, own_components)):
            hidden_folders.add(folder)
    return [member for member, folder in members_with_folders if folder not in hidden_folders]


def index_archive(file: BinaryIO, name: str, settings: ReadSettings) -> Index:
    """Finds the samples in a plain archive, and accounts for its other members."""
    members = list(_members(file, name))
    visible_members = _visible_members(members)
    paths = [member.path for member in visible_members]
    paired = pairing.pair_files(paths, settings)
    leftovers = paired.leftovers(paths, lambda path: f"{path} in {name}")
    leftovers.companions += len(members) - len(visible_members)  # hidden files are skipped without a warning

    rows: list[tuple[Any, ...]] = []
    labels: set[str] = set()
    for sample_files in paired.samples:
        image_path = paths[sample_files["image"]]
        key = os.fsencode(posixpath.splitext(image_path)[0])[-MAX_KEY_BYTES:]
        spans = {role: visible_members[position].span for role, position in sample_files.items()}
        if settings.labelled:
            labels.update(_read_labels(file, spans, settings))
        split = splits.from_folders(posixpath.dirname(image_path))
        rows.append((key, split, *(spans.get(role, _NO_CONTENT) for role in pairing.ROLES)))
    longest_key = max((len(key) for key, *_ in rows), default=1)
    span_fields = [(role, "<i8", (2,)) for role in pairing.ROLES]  # each is (offset, size)
    row_dtype = [("key", f"S{longest_key}"), ("split", f"S{splits.MAX_NAME_LENGTH}"), *span_fields]
    return Index(
        rows=np.array(rows, dtype=row_dtype),
        samples=dict(Counter(split for _, split, *_ in rows)),
        leftovers=leftovers,
        content=sampled_digest(file),
        size=os.fstat(file.fileno()).st_size,
        refusal=_no_samples_error(paths, name, settings).args if paths and not rows else (),
        labels=sorted(labels),
    )


def _read_labels(file: BinaryIO, spans: dict[str, _Span], settings: ReadSettings) -> list[str]:
    """Returns the label of the sample whose members lie at these spans, or an empty list if it cannot be read."""

    def read_role(role: str) -> bytes:
        offset, size = spans[role]
        return os.pread(file.fileno(), min(size, MAX_TEXT_BYTES), max(0, offset))  # an `ABSENT` one has size 0

    with suppress(BadSample):
        no_image = b""
        return caption_files.read_sample(no_image, spans, read_role, caption_lines="joined", settings=settings).captions
    return []


def _no_samples_error(paths: list[str], name: str, settings: ReadSettings) -> NotData:
    """Returns the error for an archive that has members but no sample."""
    extensions = {posixpath.basename(path).partition(".")[2].lower() or "none" for path in paths}
    missing_kind, wanted_extensions = ("label", "cls") if settings.labelled else ("caption", "txt, caption or json")
    return NotData.about(
        name,
        f"holds no image with a {missing_kind}",
        f"Found extensions: {', '.join(sorted(extensions)[:12])}.\n"
        f"Wanted, under one name: one of {', '.join(IMAGE_EXTENSIONS)}, and {wanted_extensions}.\n"
        "Unpack an archive of any other layout.",
    )
