"""Hides the credentials in a data source. What remains is its *public name*, which is all that is printed or stored.

A *source* says where data lies: a path, a URL, or "pipe:" and a shell command that prints the data. A URL's user,
password and query may be credentials, and so may any word of a command. Only the code that fetches a source sees those.
"""

import hashlib
import re
from collections.abc import Mapping, Sequence
from typing import Any
from urllib.parse import unquote

PIPE = "pipe:"
HIDDEN = "<hidden>"
MIN_SECRET_LENGTH = 4
"""A shorter piece of a query, such as the 2 of v=2, is not searched for in a library's message."""
_SOURCE_FLAGS = ("data.train", "data.val", "eval.zero_shot")
_MAX_MISSING_SHOWN = 5
# A source may end in options for its reader, as in table.csv::image=path.
_OPTIONS_START = re.compile(r"::\w+=")
# A password may hold an unescaped / or @. A port's number is no password, and a path may hold an @.
_USER_AND_PASSWORD = re.compile(r"(?<=://)(?:[^/:@\[\s]*:(?!\d+[/?])[^@\n]*@(?:[^/?\s]*@)?|[^/?\s]*@)")
_QUERY = re.compile(r"[?#].*", re.DOTALL)
# In free text, a query ends at white space, without any closing punctuation. One that is already hidden is skipped.
_QUERY_IN_TEXT = re.compile(rf"(://[^\n?]*\?)(?!{HIDDEN}(?:$|[\s'\".,:)]))\S*[^\s'\".,:)]")
# A command's first word, without its folder.
_PROGRAM = re.compile(r"\s*(?:\S*/)?([\w.+-]+)\s")
_SHARD_FILE = re.compile(r"(?<=[/\s])[\w.{},-]+\.(?:tar\.gz|tar|tgz)(?![\w.])(?: -$)?")
_REDACTED_COMMAND = re.compile(r"pipe:(?:[\w.+-]+ )?<hidden [0-9a-f]{12}>")


def is_remote(source: str) -> bool:
    """Returns whether a source is a URL or a pipe: command."""
    return source.startswith(PIPE) or "://" in source


def public_name(source: str) -> str:
    """Returns a source with all that may be a credential hidden.

    Its `::key=value` options stay. A local path, or a source that is already redacted, is returned unchanged.

    `https://me:pw@host/a.tar?sig=1` gives `https://<hidden>@host/a.tar?<hidden>`, whatever the signature.
    `pipe:curl -H KEY host/a.tar` gives `pipe:curl <hidden 0123456789ab> a.tar`, with a digest of the whole command.
    """
    if not is_remote(source) or _REDACTED_COMMAND.match(source):
        return source
    address = _OPTIONS_START.split(source, maxsplit=1)[0]
    options = without_secrets(source.removeprefix(address))
    if address.startswith(PIPE):
        return _redacted_command(address.removeprefix(PIPE)) + options
    if is_remote(address):
        address = _USER_AND_PASSWORD.sub(f"{HIDDEN}@", address)
        address = _QUERY.sub(f"?{HIDDEN}", address)
    return address + options


def _redacted_command(command: str) -> str:
    """Returns a pipe: source that shows only the command's program, a digest of it, and its shard's name."""
    program_match = _PROGRAM.match(command)
    program = program_match[1] if program_match else ""
    checksum = hashlib.blake2b(command.encode(errors="surrogatepass"), digest_size=6).hexdigest()
    words = [program, f"<hidden {checksum}>", shard_file(command)]
    return PIPE + " ".join(word for word in words if word)


def shard_file(command: str) -> str:
    """Returns the name of the shard that a pipe: command fetches, such as 00001.tar, or the empty string."""
    match = _SHARD_FILE.search(command)
    return match[0] if match else ""


def missing_data_message(missing: Sequence[str], values: Sequence[str]) -> str:
    """Returns the error message for `missing` local files. `values` are all the values of the flag that named them."""
    # The shell splits an unquoted pipe: command, whose later words then look like files and may be credentials.
    has_split_command = any(value.startswith(PIPE) and len(value.split()) == 1 for value in values)
    if has_split_command:
        return "Data is missing. If it is a part of a pipe: command, put the whole command in quotation marks."
    shown, omitted = missing[:_MAX_MISSING_SHOWN], missing[_MAX_MISSING_SHOWN:]
    more = f" and {len(omitted):,} more" if omitted else ""
    return f"Data is missing: {', '.join(shown)}{more}\nRestore it, or correct the path."


def is_redacted(source: str) -> bool:
    """Returns whether a part of this source has been hidden, so that no data can be read from it."""
    return is_remote(source) and "<hidden" in source


def public_flags(flags: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Returns a copy of the flags in which each data source is replaced by its public name.

    The flags may be nested dicts, or have dotted names such as --data.train. `prefix` is the dotted path of a
    nested dict.
    """
    redacted_flags = dict(flags)
    for name, value in flags.items():
        dotted_name = f"{prefix}{name}"
        if isinstance(value, Mapping):
            redacted_flags[name] = public_flags(value, f"{dotted_name}.")
        elif value and dotted_name.removeprefix("--") in _SOURCE_FLAGS:
            redacted_flags[name] = public_name(value) if isinstance(value, str) else list(map(public_name, value))
    return redacted_flags


def with_public_names(text: str, sources: Sequence[str]) -> str:
    """Returns the text with each of these sources replaced by its public name."""
    for source in sorted(sources, key=len, reverse=True):
        text = text.replace(source, public_name(source))
    return text


def without_secrets(text: str, sources: Sequence[str] = ()) -> str:
    """Returns the text with the user, password and query of every URL hidden, and the secrets of `sources` too.

    A library may quote a part of a URL on its own, so each secret of the `sources` is also searched for separately.
    """
    text = _USER_AND_PASSWORD.sub(f"{HIDDEN}@", with_public_names(text, sources))
    text = _QUERY_IN_TEXT.sub(rf"\1{HIDDEN}", text)
    urls = [source for source in sources if not source.startswith(PIPE)]
    secrets = {secret for url in urls for secret in _secrets_in_url(url)}
    for secret in sorted(secrets, key=len, reverse=True):
        as_whole_word = rf"(?<![^\W_]){re.escape(secret)}(?![^\W_])"  # with no letter or digit beside it
        text = re.sub(as_whole_word, HIDDEN, text)
    return text


def redacted_text(text: str) -> str:
    """Returns free text, such as a command line, with the credentials of any URL or pipe: command in it hidden.

    Unlike `without_secrets`, it finds a command without being given it in a list of sources.
    Nothing marks the end of a pipe: command, so all the text after "pipe:" is treated as the command.
    """
    text_before, pipe_prefix, command = text.partition(PIPE)
    redacted_command = public_name(pipe_prefix + command)  # empty if the text has no command
    return without_secrets(text_before) + redacted_command


def _secrets_in_url(url: str) -> set[str]:
    """Returns a URL's user, its password and the values in its query, both as written and percent-decoded."""
    address = _OPTIONS_START.split(url, maxsplit=1)[0]
    secrets = [secret for login in _USER_AND_PASSWORD.findall(address) for secret in re.split("[:/@]", login)]
    for query in _QUERY.findall(_USER_AND_PASSWORD.sub("", address)):
        fields = query[1:].split("&")  # without the leading ? or #
        secrets += [field.split("=", 1)[-1] for field in fields]  # a field without a name counts whole
    return {form for secret in secrets for form in (secret, unquote(secret)) if len(form) >= MIN_SECRET_LENGTH}
