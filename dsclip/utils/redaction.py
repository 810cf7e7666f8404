"""The public name of a source, which is all that dsclip writes or prints of it.

A URL's user, password and query may be credentials, and so may any word of a pipe: command. Only the code that
fetches a source sees those.
"""

import hashlib
import re
from collections.abc import Mapping, Sequence
from typing import Any
from urllib.parse import unquote

PIPE = "pipe:"
HIDDEN = "<hidden>"
SHORTEST_SECRET = 4
"""A shorter piece of a query, such as the 2 of v=2, is not searched for in a library's message."""
_SOURCE_FLAGS = ("data.train", "data.val", "eval.zero_shot")
_OPTIONS = re.compile(r"::\w+=")
# A password may hold an unescaped / or @. A port's number is no password, and a path may hold an @.
_USER = re.compile(r"(?<=://)(?:[^/:@\[\s]*:(?!\d+[/?])[^@\n]*@(?:[^/?\s]*@)?|[^/?\s]*@)")
_QUERY = re.compile(r"[?#].*", re.DOTALL)
_QUERY_IN_TEXT = re.compile(rf"(://[^\n?]*\?)(?!{HIDDEN}(?:$|[\s'\".,:)]))\S*[^\s'\".,:)]")
_PROGRAM = re.compile(r"\s*(?:\S*/)?([\w.+-]+)\s")
_SHARD_FILE = re.compile(r"(?<=[/\s])[\w.{},-]+\.(?:tar\.gz|tar|tgz)(?![\w.])(?: -$)?")
_PUBLIC_COMMAND = re.compile(r"pipe:(?:[\w.+-]+ )?<hidden [0-9a-f]{12}>")


def is_remote(source: str) -> bool:
    """Whether a source is a URL or a pipe: command."""
    return source.startswith(PIPE) or "://" in source


def public_name(source: str) -> str:
    """A source without what may be a credential. Its options stay, and so does a local path or a public name.

    `https://me:pw@host/a.tar?sig=1` gives `https://<hidden>@host/a.tar?<hidden>`, whatever the signature.
    `pipe:curl -H KEY host/a.tar` gives `pipe:curl <hidden 0123456789ab> a.tar`, with a digest of the whole command.
    """
    if not is_remote(source) or _PUBLIC_COMMAND.match(source):
        return source
    address = _OPTIONS.split(source, maxsplit=1)[0]
    options = without_secrets(source.removeprefix(address))
    if address.startswith(PIPE):
        return _public_command(address.removeprefix(PIPE)) + options
    if is_remote(address):
        address = _QUERY.sub(f"?{HIDDEN}", _USER.sub(f"{HIDDEN}@", address))
    return address + options


def _public_command(command: str) -> str:
    program = _PROGRAM.match(command)
    checksum = hashlib.blake2b(command.encode(errors="surrogatepass"), digest_size=6).hexdigest()
    words = [program and program[1], f"<hidden {checksum}>", shard_file(command)]
    return PIPE + " ".join(filter(None, words))


def shard_file(command: str) -> str:
    """The name of the shard that a pipe: command fetches, such as 00001.tar, or the empty string."""
    found = _SHARD_FILE.search(command)
    return found[0] if found else ""


def describe_missing(missing: Sequence[str], values: Sequence[str]) -> str:
    """The error for local files that do not exist, among the `values` of one flag."""
    if any(value.startswith(PIPE) and len(value.split()) == 1 for value in values):  # the others may be its words
        return "Data is missing. If it is a part of a pipe: command, put the whole command in quotation marks."
    more = f" and {len(missing) - 5:,} more" if len(missing) > 5 else ""
    return f"Data is missing: {', '.join(missing[:5])}{more}\nRestore it, or correct the path."


def is_redacted(source: str) -> bool:
    """Whether this is a public name that lacks a part of its source, so that nothing can be read from it."""
    return is_remote(source) and "<hidden" in source


def public_flags(flags: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """A copy of flags, by dotted names such as --data.train or nested, with the public name of each source."""
    public = dict(flags)
    for name, value in flags.items():
        if isinstance(value, Mapping):
            public[name] = public_flags(value, f"{prefix}{name}.")
        elif value and f"{prefix}{name}".removeprefix("--") in _SOURCE_FLAGS:
            public[name] = public_name(value) if isinstance(value, str) else list(map(public_name, value))
    return public


def with_public_names(text: str, sources: Sequence[str]) -> str:
    """A message with the public name in the place of each of these sources."""
    for source in sorted(sources, key=len, reverse=True):
        text = text.replace(source, public_name(source))
    return text


def without_secrets(text: str, sources: Sequence[str] = ()) -> str:
    """A message without the user, password and query of any URL in it, and without the secrets of these sources.

    A library may quote a piece of a URL on its own, so each piece of the `sources` is searched for.
    """
    text = _USER.sub(f"{HIDDEN}@", with_public_names(text, sources))
    text = _QUERY_IN_TEXT.sub(rf"\1{HIDDEN}", text)
    pieces = {piece for source in sources if not source.startswith(PIPE) for piece in _secret_pieces(source)}
    for piece in sorted(pieces, key=len, reverse=True):
        text = re.sub(rf"(?<![^\W_]){re.escape(piece)}(?![^\W_])", HIDDEN, text)
    return text


def redacted_text(text: str) -> str:
    """Text that may quote a source which is not known. Nothing marks a command's end, so all after it is hidden."""
    before, pipe, command = text.partition(PIPE)
    return without_secrets(before) + public_name(pipe + command)


def _secret_pieces(url: str) -> set[str]:
    """A URL's user, its password and the values in its query, as they are written and decoded."""
    address = _OPTIONS.split(url, maxsplit=1)[0]
    pieces = [piece for user in _USER.findall(address) for piece in re.split("[:/@]", user)]
    for query in _QUERY.findall(_USER.sub("", address)):
        pieces += [field.split("=", 1)[-1] for field in query[1:].split("&")]
    return {form for piece in pieces for form in (piece, unquote(piece)) if len(form) >= SHORTEST_SECRET}
