"""`Sample` and `BadSample`, with the helpers that read and decode a sample's files within size limits.

A "fault" is the record of one bad sample: its "source", "key" and "cause", as in a row of bad_samples.jsonl.
"""

import codecs
import functools
import os
import stat
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import webencodings

IMAGE_EXTENSIONS = ("jpg", "jpeg", "png", "webp", "bmp", "gif", "tif", "tiff", "avif", "ppm", "pgm", "jfif")
MAX_IMAGE_BYTES = 256 * 2**20
MAX_TEXT_BYTES = 4 * 2**20


class BadSample(Exception):
    """One sample cannot be used. It is counted, and another takes its place."""

    def __init__(self, kind: str, detail: str = "") -> None:
        """`kind` describes the fault in words that many samples may share. `detail` is particular to this sample."""
        super().__init__(f"{kind}: {detail}" if detail else kind)
        self.kind, self.detail = kind, detail

    def fields(self) -> dict[str, str]:
        """Returns the fields that describe the cause in a row of bad_samples.jsonl."""
        return {"cause": str(self)} | ({"kind": self.kind, "detail": self.detail} if self.detail else {})


def describe_fault(fault: dict[str, str]) -> str:
    """Returns a sentence that names a bad sample and its cause, from its row in bad_samples.jsonl."""
    return "In {source}, {key}: {cause}.".format_map(fault)


@dataclass(frozen=True)
class Sample:
    """An image, still encoded, and its captions."""

    image: bytes
    """In a table of sentences, the source sentence as UTF-8. The captions are then its translations."""
    captions: list[str]
    """A labelled source's parts put the raw label here, and `LabelledPart` replaces it with prompts."""
    label: str = ""
    """The name of the sample's class, if its captions are prompts that were made from that name."""
    negatives: Sequence[str] = ()
    """Hard negatives: captions that are wrong for the image."""
    columns: Sequence[dict[str, Any]] = ()
    """Metadata for a search index: the other cells of each row that names the image, or its JSON's other fields."""

    def checksum(self) -> int:
        """Returns a CRC of the image and the captions, which shows whether the sample has changed between two reads."""
        image_checksum = zlib.crc32(self.image)
        return zlib.crc32("\n".join(self.captions).encode(), image_checksum)


@functools.cache
def _encoding(name: str) -> Any:
    return webencodings.Encoding(name, codecs.lookup(name))


def decode_text(data: bytes, encoding: str) -> str:
    """Decodes text by its byte-order mark or, if it has none, in `encoding`. Raises `BadSample` if that fails."""
    try:
        text, _ = webencodings.decode(data, _encoding(encoding), errors="strict")
        return text
    except UnicodeError:
        raise BadSample(undecodable_reason(encoding)) from None


def decode_stream(blocks: Iterable[bytes], encoding: str) -> Iterator[str]:
    """Decodes blocks of text by their byte-order mark or, if they have none, in `encoding`.

    Bytes that do not decode become surrogates and raise no error, so that they spoil only their own row of a table.
    """
    texts, _ = webencodings.iter_decode(blocks, _encoding(encoding), errors="surrogateescape")
    return texts


def undecodable_reason(encoding: str) -> str:
    """Returns the reason to show the user for text that is not valid in this encoding."""
    return f"the text is not {encoding}; name its encoding with --data.encoding"


def check_size(size: int, max_bytes: int, file_role: str) -> None:
    """Raises `BadSample` if a file's size is above the limit. `file_role`, such as "image", names it."""
    if size > max_bytes:
        raise BadSample(f"the {file_role} has {size:,} bytes, above the limit of {max_bytes:,}")


def commonest_causes(faults: Iterable[dict[str, str]], limit: int) -> Iterator[tuple[int, str, str]]:
    """Yields (count, cause, example) for up to `limit` causes among these bad samples, commonest first."""
    counts: Counter[str] = Counter()
    examples: dict[str, dict[str, str]] = {}
    for fault in faults:
        cause = fault.get("kind", fault["cause"])
        counts[cause] += 1
        examples.setdefault(cause, fault)
    for cause, count in counts.most_common(limit):
        example = examples[cause]
        detail = f": {example['detail']}" if "detail" in example else ""
        yield count, cause, f"such as {example['key']} in {example['source']}{detail}"


def read_file(path: str, max_bytes: int, file_role: str) -> bytes:
    """Returns a file's bytes, or raises `BadSample` if it is unreadable or too large. `file_role` names it."""
    try:
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):  # a pipe or a device might never end
            raise FileNotFoundError
        check_size(status.st_size, max_bytes, file_role)
        with open(path, "rb", buffering=0) as file:
            return file.readall()
    except (FileNotFoundError, NotADirectoryError):
        raise BadSample(f"the {file_role} is missing", path) from None
    except OSError as error:
        raise BadSample(f"the {file_role} cannot be read", str(error)) from None
