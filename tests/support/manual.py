"""What the source and the docs say, read without dsclip's own help."""

import ast
import dataclasses
import inspect
import itertools
import re
import shlex

from dsclip.cli.parsing import COMMANDS
from support.harness import ROOT

DOCS = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
# The changelog shows old commands on purpose, and the other two pages have tests of their own.
GUIDES = [page for page in DOCS if page.name not in ("CHANGELOG.md", "benchmarks.md", "reference.md")]
_BLOCK = re.compile(r"^ *```(\w*)\n(.*?)^ *```", re.DOTALL | re.MULTILINE)


def all_blocks(page):
    """The language and the text of each fenced block."""
    return _BLOCK.findall(page.read_text())


def blocks(page, language):
    return [text for its_language, text in all_blocks(page) if its_language == language]


def inline_code(page):
    """The text of each code span outside the blocks."""
    return [" ".join(span.split()) for span in re.findall(r"`([^`]+)`", _BLOCK.sub("", page.read_text()))]


def commands_in(script):
    """The words of each command in some lines of shell, without the variables that are set before it."""
    for line in script.replace("\\\n", " ").splitlines():
        for is_separator, words in itertools.groupby(shlex.split(line, comments=True), "&&".__eq__):
            if not is_separator:
                yield list(itertools.dropwhile(re.compile(r"[A-Z_]+=").match, words))


def dsclip_arguments(words):
    """What `dsclip` gets from this command, however it is launched. None if the command runs another program."""
    for position, word in enumerate(words):
        if word in ("dsclip/train.py", "dsclip.train"):
            return ["train", *words[position + 1 :]]
        if word == "dsclip" and (position == 0 or words[position - 1] in ("-m", "--module")):
            return words[position + 1 :]
    return None


def meanings(command):
    """Each flag's dotted name, with the string under its field."""
    return list(_meanings(COMMANDS[command][0], ""))


def _meanings(config, prefix):
    written = {}
    for owner in reversed(config.__mro__[:-1]):
        for field, after in itertools.pairwise(ast.parse(inspect.getsource(owner)).body[0].body):
            if isinstance(field, ast.AnnAssign) and isinstance(after, ast.Expr):
                written[field.target.id] = " ".join(after.value.value.split())
    for field in dataclasses.fields(config):
        if dataclasses.is_dataclass(field.type):
            yield from _meanings(field.type, f"{prefix}{field.name}.")
        else:
            yield prefix + field.name, written[field.name]
