"""What every source gives, and the limits that it must keep to."""

import codecs
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import webencodings

IMAGE_EXTENSIONS = ("jpg", "jpeg", "png", "webp", "bmp", "gif", "tif", "tiff", "avif", "ppm", "pgm", "jfif")
MAX_IMAGE_BYTES = 256 * 2**20
MAX_TEXT_BYTES = 4 * 2**20
MAX_CAPTION_CHARACTERS = 20_000


class BadSample(Exception):
    """One sample cannot be used. It is counted, and another takes its place."""


def describe_fault(fault: dict[str, str]) -> str:
    return "In {source}, {key}: {cause}.".format_map(fault)


@dataclass(frozen=True)
class Sample:
    image: bytes
    captions: list[str]
    """In a labelled source, the one label."""


class Part(ABC):
    """A shard, a table or a folder: the unit that is shuffled first. Its samples are read by number."""

    name: str
    count = 0
    version = ""
    """Changes when the content does."""

    def survey(self) -> None:  # noqa: B027
        """Set `count` and `version`, and refuse the part if it is seen to be unusable."""

    @abstractmethod
    def key(self, index: int) -> str: ...

    @abstractmethod
    def read(self, index: int) -> Sample: ...

    def close(self) -> None:  # noqa: B027
        """Let go of files. The next read opens them again."""

    def remarks(self) -> list[str]:
        """What the user should know about how this part is read."""
        return []


def _encoding(name: str) -> Any:
    return webencodings.Encoding(name, codecs.lookup(name))


def decode_text(data: bytes, encoding: str) -> str:
    """A byte-order mark picks the encoding, else `encoding`."""
    try:
        return webencodings.decode(data, _encoding(encoding), errors="strict")[0]
    except UnicodeError:
        raise BadSample(undecodable(encoding)) from None


def decode_stream(blocks: Iterable[bytes], encoding: str) -> Iterator[str]:
    """As `decode_text`, but bytes that do not decode stay, as surrogates, to spoil only their own row."""
    return webencodings.iter_decode(blocks, _encoding(encoding), errors="surrogateescape")[0]


def undecodable(encoding: str) -> str:
    return f"the text is not {encoding}; name its encoding with --data.encoding"


def check_size(size: int, limit: int, what: str) -> None:
    if size > limit:
        raise BadSample(f"the {what} has {size:,} bytes, above the limit of {limit:,}")


def by_cause(faults: list[dict[str, str]], most: int) -> Iterator[tuple[int, str, str]]:
    """The commonest causes, each with its count and an example. What follows a cause's colon is one sample's detail."""
    causes = [fault["cause"].partition(": ")[0] for fault in faults]
    for cause, count in Counter(causes).most_common(most):
        first = faults[causes.index(cause)]
        yield count, cause, f"such as {first['key']} in {first['source']}{first['cause'].removeprefix(cause)}"


def read_file(path: Path, limit: int, what: str) -> bytes:
    try:
        if not path.is_file():  # a pipe or a device might never end
            raise BadSample(f"the {what} is missing: {path}")
        check_size(path.stat().st_size, limit, what)
        return path.read_bytes()
    except OSError as error:
        raise BadSample(f"the {what} cannot be read: {error}") from None


def as_captions(value: Any) -> list[str]:
    """The usable captions in a cell or a JSON field."""
    values = value if isinstance(value, list) else [value]
    # NaN, which is how pandas writes an empty cell, differs from itself.
    captions = [str(v).strip() for v in values if isinstance(v, str | int | float) and v == v]
    captions = [caption for caption in captions if caption]
    if not captions:
        raise BadSample("the caption is empty")
    if (longest := max(map(len, captions))) > MAX_CAPTION_CHARACTERS:
        raise BadSample(f"the caption has {longest:,} characters, above the limit of {MAX_CAPTION_CHARACTERS:,}")
    try:
        "".join(captions).encode()
    except UnicodeError:
        raise BadSample("the caption does not decode; name its encoding with --data.encoding") from None
    return captions


def file_version(path: Path) -> str:
    status = path.stat()
    return f"{status.st_size}-{status.st_mtime_ns}"
