"""`--help`, made from the docstrings of the config classes and of their fields."""

import ast
import dataclasses
import inspect
import itertools
import shutil
import textwrap
import typing
from dataclasses import dataclass
from typing import Any, Literal

from dsclip.config import Values

INDENT = 30


@dataclass(frozen=True)
class Flag:
    name: str
    kind: Any
    default: Any
    meaning: str

    def value(self) -> str:
        """What to write after the flag."""
        if self.kind in (Values, list[float] | None):
            return "VALUE..."
        kinds = (self.kind, *typing.get_args(self.kind))
        for kind in kinds:
            if typing.get_origin(kind) is Literal:
                return "|".join(typing.get_args(kind))
        placeholders = {bool: "[true|false]", int: "N", float: "X"}
        return next((placeholders[kind] for kind in kinds if kind in placeholders), "VALUE")

    def description(self) -> str:
        """Its meaning and its default. Where the default is None, the docstring says what that comes to."""
        default = str(self.default).lower() if isinstance(self.default, bool) else self.default
        return self.meaning if default is None else f"{self.meaning} Default: {default}."


def _field_docstrings(config: type) -> dict[str, str]:
    """The string under each field. Python does not keep those, so they are read from the source."""
    found = {}
    for owner in reversed(config.__mro__[:-1]):
        (definition,) = ast.parse(inspect.getsource(owner)).body
        for field, after in itertools.pairwise(typing.cast(ast.ClassDef, definition).body):
            if isinstance(field, ast.AnnAssign) and isinstance(after, ast.Expr):
                found[ast.unparse(field.target)] = " ".join(ast.literal_eval(after.value).split())
    return found


def flag_groups(config: Any, prefix: str = "") -> dict[type, list[Flag]]:
    """The flags of this class, and then those of each of its parts."""
    meanings, kinds = _field_docstrings(config), typing.get_type_hints(config)
    groups: dict[type, list[Flag]] = {config: []}
    for field in dataclasses.fields(config):
        name, kind = prefix + field.name, kinds[field.name]
        if dataclasses.is_dataclass(kind):
            groups |= flag_groups(kind, f"{name}.")
        else:
            groups[config].append(Flag(name, kind, field.default, meanings.get(field.name, "")))
    return groups


def _entry(flag: str, description: str) -> str:
    width = min(120, max(2 * INDENT, shutil.get_terminal_size((100, 0)).columns))
    margin = " " * INDENT
    text = textwrap.fill(description, width, initial_indent=margin, subsequent_indent=margin, break_on_hyphens=False)
    left = f"  {flag}  "
    return left + text[len(left) :] if len(left) <= INDENT else f"{left.rstrip()}\n{text}"


def command_help(config: type) -> str:
    """What the command does, an example, and every flag."""
    lines = [
        inspect.cleandoc(config.__doc__ or ""),
        "\nFlags:",
        _entry("--config FILE", "A recipe: a YAML file that sets any of these flags. Typed flags overrule it."),
        _entry("--json", "Leave only a JSON result on standard output."),
        _entry("--print_config", "Print all the flags as a recipe, and do nothing else."),
    ]
    for group, flags in flag_groups(config).items():
        if group is not config:
            lines.append(f"\n{inspect.cleandoc(group.__doc__ or '')}")
        lines += [_entry(f"--{flag.name} {flag.value()}", flag.description()) for flag in flags]
    return "\n".join(lines)


def overview(commands: dict[str, type]) -> str:
    """A line for each command."""
    rows = [f"  {name:9} {(config.__doc__ or '').splitlines()[0]}" for name, config in commands.items()]
    return "\n".join(["usage: dsclip COMMAND [FLAGS]", "", *rows, "", "`dsclip COMMAND --help` describes each flag."])
