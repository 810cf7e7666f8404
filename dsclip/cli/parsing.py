"""From typed words to a command's config, and its --help. Both come from the config classes."""

import argparse
import dataclasses
import functools
import inspect
import json
import os
import textwrap
import typing
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

import jsonargparse
import yaml
from jsonargparse import ArgumentParser, Namespace

from dsclip.cli import options, overruling
from dsclip.cli.other_trainers import pointer
from dsclip.cli.recipes import without_training_flags
from dsclip.config import TrainConfig
from dsclip.config.values import Values, flag_fields
from dsclip.errors import UserError, require, suggestion
from dsclip.migrate.flags import upgrade_recipe
from dsclip.utils.files import shipped_files
from dsclip.utils.redaction import public_flags, redacted_text

# Each command's flags, and the flag that its bare arguments go to.
COMMANDS: dict[str, tuple[type, str | None]] = {
    "train": (TrainConfig, None),
    "verify": (options.VerifyConfig, None),
    "plan": (options.PlanConfig, None),
    "check": (options.CheckConfig, "data.train"),
    "pack": (options.PackConfig, "data.train"),
    "filter": (options.FilterDataConfig, "data.train"),
    "evaluate": (options.EvaluateConfig, "model.name"),
    "embed": (options.EmbedConfig, "data.train"),
    "search": (options.SearchConfig, "query"),
    "export": (options.ExportConfig, "run"),
    "report": (options.ReportConfig, "runs"),
}
_SEVERAL_VALUES = (Values, list[float] | None)
_OWN_FLAGS = {
    "config": "A recipe: a YAML file of these flags, or a shipped one such as finetune. Typed flags overrule it.",
    "json": "Leave only a JSON result on standard output.",
    "print_config": "Print all the flags as a recipe, and do nothing else.",
}


def flag_types(command: str) -> dict[str, Any]:
    return {name: flag.type for name, flag in flag_fields(COMMANDS[command][0])}


def _grouped(words: Sequence[str], bare: str | None) -> list[tuple[str, list[str]]]:
    """Each flag with the values that follow it. Values before the first flag go to `bare`."""
    leading: list[str] = []
    given: list[tuple[str, list[str]]] = []
    for word in words:
        if word.startswith("--"):
            flag, equals, value = word[2:].partition("=")
            given.append((flag.replace("-", "_"), [value] if equals else []))
        else:
            (given[-1][1] if given else leading).append(word)
    require(bare or not leading, f"{redacted_text(' '.join(leading))} is not a flag. Flags start with --.")
    return [(str(bare), leading), *given] if leading else given


def _recipe(value: str) -> str:
    """A shipped recipe is lora or recipes/lora.yaml in any folder, unless the user has a file of that name."""
    shipped = shipped_files("recipes/*.yaml")
    name = value.removeprefix("recipes/").removesuffix(".yaml") if value.startswith("recipes/") else value
    return str(shipped[name]) if name in shipped and not os.path.isfile(value) else value


def _require_flags_in(recipe: str) -> None:
    """Refuse a file that is empty, or is YAML of another shape. The parser's versions differ on those."""
    file = Path(recipe).expanduser()
    if file.is_file():  # a pipe can be read only once
        with suppress(yaml.YAMLError):  # the parser names the line
            content = yaml.safe_load(file.read_bytes())
            require(isinstance(content, dict), f"--config needs lines of `flag: value`, and {recipe} has none.")


def _normalised(words: Sequence[str], types: dict[str, Any], bare: str | None) -> list[str]:
    """Let a flag take several values or be repeated, a switch stand alone, and - stand for _."""
    given = _grouped(words, bare)
    lists: dict[str, list[str]] = {}
    # A recipe comes first wherever it is written, so that flags overrule it.
    recipes = [_recipe(value) for name, values in given if name == "config" for value in values]
    for recipe in recipes:
        _require_flags_in(recipe)
    flags = [f"--config={upgrade_recipe(recipe)}" for recipe in recipes]
    for name, values in given:
        if name in ("json", "print_config"):
            require(not values, f"--{name} takes no value.")
            flags.append(f"--{name}")
        elif name in ("config", "local_rank"):  # the launcher adds its rank, which is also in the environment
            require(values, f"--{name} needs a value.")
        elif name not in types:
            advice = pointer(name, types) or suggestion(f"--{name}", (f"--{known}" for known in types))
            raise UserError(f"There is no flag --{name}.{advice}")
        elif types[name] in _SEVERAL_VALUES and values:
            lists.setdefault(name, []).extend(values)
        else:
            if types[name] in (bool, bool | None) and not values:
                values = ["true"]
            require(len(values) == 1, f"--{name} takes one value, and was given {len(values)}.")
            flags.append(f"--{name}={values[0]}")
    return flags + [f"--{name}={json.dumps(values, ensure_ascii=False)}" for name, values in lists.items()]


def _instantiate(config: Any, values: dict[str, Any]) -> Any:
    parts = {flag.name: flag.type for flag in dataclasses.fields(config) if dataclasses.is_dataclass(flag.type)}
    own = {flag.name: values[flag.name] for flag in dataclasses.fields(config)}
    return config(**own | {name: _instantiate(part, values[name]) for name, part in parts.items()})


def _new_parser(command: str) -> ArgumentParser:
    parser = ArgumentParser(prog=f"dsclip {command}", usage=argparse.SUPPRESS, add_help=False, exit_on_error=False)
    parser.add_argument("--config", action="config", metavar="FILE")
    parser.add_argument("--json", action="store_true")
    parser.add_class_arguments(COMMANDS[command][0])
    return parser


_parser = functools.cache(_new_parser)


def parse(command: str, words: Sequence[str]) -> tuple[Any, bool]:
    """The command's config, and whether --json was given."""
    config, bare = COMMANDS[command]
    flags = _normalised(words, flag_types(command), bare)
    prints_config = "--print_config" in flags
    flags = [flag for flag in flags if flag != "--print_config"]
    recipes = [flag for flag in flags if flag.startswith("--config=")]
    typed = dict(flag[2:].partition("=")[::2] for flag in flags[len(recipes) :])
    # Recipes are read once, since a pipe cannot be read again.
    own = (without_training_flags(flag.removeprefix("--config="), command, flag_types(command)) for flag in recipes)
    from_recipes = _parsed(command, [f"--config={recipe}" for recipe in own])
    recipe = dict(from_recipes.items())
    taken_back = [f"--{flag}=null" for flag in overruling.replaced(recipe, typed)]
    values = _parsed(command, taken_back + flags[len(recipes) :], from_recipes)
    overruling.require_still_pretrained(recipe, dict(values.items()), typed)
    if prints_config:
        _parsed(command, ["--print_config"], Namespace(public_flags(dict(values.items()))))  # which exits
    return _instantiate(config, values.as_dict()), values["json"]


def _parsed(command: str, flags: list[str], earlier: Namespace | None = None) -> Namespace:
    try:
        return _parser(command).parse_args(flags, earlier and earlier.clone())
    except argparse.ArgumentError as error:
        # It quotes a value or a recipe's line, which may be a source.
        lines = [redacted_text(line.strip()) for line in str(error).splitlines() if line.strip()]
        cause = " ".join(lines[:3])[:400]
        raise UserError(f"{cause}\n`dsclip {command} --help` lists the flags.") from None


class _HelpFormatter(argparse.RawDescriptionHelpFormatter):
    def _split_lines(self, text: str, width: int) -> list[str]:
        return textwrap.wrap(" ".join(text.split()), width, break_on_hyphens=False)  # 24gb-bf16 stays whole


def _inherited_help(config: type) -> dict[str, str | None]:
    """The help of the flags that a command takes over from `train`, which jsonargparse 4.40 does not find."""
    if TrainConfig not in config.__bases__:
        return {}
    own = inspect.get_annotations(config)
    return {action.dest: action.help for action in _new_parser("train")._actions if action.dest not in own}


def command_help(command: str) -> str:
    """What the command does, an example, and every flag."""
    jsonargparse.set_parsing_settings(docstring_parse_attribute_docstrings=True)
    parser, types = _new_parser(command), flag_types(command)
    parser.description = inspect.cleandoc(COMMANDS[command][0].__doc__ or "")
    parser.formatter_class = _HelpFormatter
    parser._action_groups[2].title = f"Flags of {parser.prog}"  # it would repeat the description
    inherited = _inherited_help(COMMANDS[command][0])
    for action in parser._actions:
        if action.dest not in types:  # jsonargparse adds a flag for each group, which dsclip does not take
            action.help = _OWN_FLAGS.get(action.dest, argparse.SUPPRESS)
            continue
        action.help = inherited.get(action.dest, action.help)
        action.option_strings, action.metavar = [f"--{action.dest}"], _placeholder(types[action.dest])
        if action.default is not None:
            default = json.dumps(action.default).strip('"')
            action.help = f"{action.help} Default: {default}."
    return parser.format_help()


def _placeholder(kind: Any) -> str:
    if kind in _SEVERAL_VALUES:
        return "VALUE..."
    kinds = (kind, *typing.get_args(kind))
    choices = [typing.get_args(each) for each in kinds if typing.get_origin(each) is Literal]
    names = {bool: "[true|false]", int: "N", float: "X"}
    return "|".join(choices[0]) if choices else next((names[each] for each in kinds if each in names), "VALUE")
