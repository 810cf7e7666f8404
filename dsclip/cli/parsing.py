"""Turns command-line arguments into a command's config, and writes its --help. Both follow the config classes.

A recipe is a YAML file of flags, which --config names.
"""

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
from dsclip.cli.other_trainers import advice_for_flag
from dsclip.cli.recipes import without_training_flags
from dsclip.config import TrainConfig
from dsclip.config.values import OneOrMany, flag_fields
from dsclip.errors import UserError, did_you_mean, require
from dsclip.migrate.flags import upgrade_recipe
from dsclip.utils.files import shipped_files
from dsclip.utils.redaction import public_flags, redacted_text

# Each command's config class, and the flag that receives its positional arguments.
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
_LIST_TYPES = (OneOrMany, list[float] | None)
_SHOWN_ERROR_LINES, _SHOWN_ERROR_CHARACTERS = 3, 400
# The help of the flags that every command takes, and that are in no config class.
_COMMON_FLAG_HELP = {
    "config": "A recipe: a YAML file of these flags, or a shipped one such as finetune. Typed flags overrule it.",
    "json": "Leave only a JSON result on standard output.",
    "print_config": "Print all the flags as a recipe, and do nothing else.",
}


def _config_class(command: str) -> type:
    config_class, _ = COMMANDS[command]
    return config_class


def flag_types(command: str) -> dict[str, Any]:
    """Returns the type of each of a command's flags, by its dotted name."""
    return {name: flag.type for name, flag in flag_fields(_config_class(command))}


def _group_by_flag(args: Sequence[str], positional_flag: str | None) -> list[tuple[str, list[str]]]:
    """Returns each flag's name with the values that follow it. Values before the first flag go to `positional_flag`."""
    positional: list[str] = []
    groups: list[tuple[str, list[str]]] = []
    current_values = positional
    for arg in args:
        if arg.startswith("--"):
            flag, equals, value = arg.removeprefix("--").partition("=")
            current_values = [value] if equals else []
            groups.append((flag.replace("-", "_"), current_values))
        else:
            current_values.append(arg)
    positional_text = redacted_text(" ".join(positional))
    require(positional_flag or not positional, f"{positional_text} is not a flag. Flags start with --.")
    return [(str(positional_flag), positional), *groups] if positional else groups


def _recipe_path(value: str) -> str:
    """Returns the file that a value of --config names.

    `lora` and `recipes/lora.yaml` both name the shipped recipe, from any working folder, unless the user has a file of
    that name.
    """
    shipped = shipped_files("recipes/*.yaml")
    name = value.removeprefix("recipes/").removesuffix(".yaml") if value.startswith("recipes/") else value
    return str(shipped[name]) if name in shipped and not os.path.isfile(value) else value


def _require_yaml_mapping(recipe: str) -> None:
    """Refuses a recipe that is empty or is not a YAML mapping. Versions of jsonargparse treat those differently."""
    file = Path(recipe).expanduser()
    if file.is_file():  # a pipe can be read only once
        with suppress(yaml.YAMLError):  # jsonargparse reports it later, with the line
            content = yaml.safe_load(file.read_bytes())
            require(isinstance(content, dict), f"--config needs lines of `flag: value`, and {recipe} has none.")


def _normalise_flags(args: Sequence[str], types: dict[str, Any], positional_flag: str | None) -> list[str]:
    """Returns the arguments as jsonargparse takes them: one --name=value for each flag, with the recipes first.

    This lets a flag take several values or be repeated, a boolean flag stand alone, and - stand for _ in a name.
    """
    groups = _group_by_flag(args, positional_flag)
    list_values: dict[str, list[str]] = {}
    # A recipe comes first wherever it is written, so that flags overrule it.
    recipes = [_recipe_path(value) for name, values in groups if name == "config" for value in values]
    for recipe in recipes:
        _require_yaml_mapping(recipe)
    flags = [f"--config={upgrade_recipe(recipe)}" for recipe in recipes]
    for name, values in groups:
        if name in ("json", "print_config"):
            require(not values, f"--{name} takes no value.")
            flags.append(f"--{name}")
        elif name in ("config", "local_rank"):  # the launcher adds its rank, which is also in the environment
            require(values, f"--{name} needs a value.")
        elif name not in types:
            known_flags = (f"--{known_name}" for known_name in types)
            advice = advice_for_flag(name, types) or did_you_mean(f"--{name}", known_flags)
            raise UserError(f"There is no flag --{name}.{advice}")
        elif types[name] in _LIST_TYPES and values:
            list_values.setdefault(name, []).extend(values)
        else:
            if types[name] in (bool, bool | None) and not values:
                values = ["true"]
            require(len(values) == 1, f"--{name} takes one value, and was given {len(values)}.")
            flags.append(f"--{name}={values[0]}")
    return flags + [f"--{name}={json.dumps(values, ensure_ascii=False)}" for name, values in list_values.items()]


def _instantiate(config_class: Any, values: dict[str, Any]) -> Any:
    """Builds a config, with its nested groups, from nested dictionaries."""
    arguments = {}
    for flag in dataclasses.fields(config_class):
        value = values[flag.name]
        arguments[flag.name] = _instantiate(flag.type, value) if dataclasses.is_dataclass(flag.type) else value
    return config_class(**arguments)


def _new_parser(command: str) -> ArgumentParser:
    parser = ArgumentParser(prog=f"dsclip {command}", usage=argparse.SUPPRESS, add_help=False, exit_on_error=False)
    parser.add_argument("--config", action="config", metavar="FILE")
    parser.add_argument("--json", action="store_true")
    parser.add_class_arguments(_config_class(command))
    return parser


_parser = functools.cache(_new_parser)


def parse(command: str, args: Sequence[str]) -> tuple[Any, bool]:
    """Returns the command's config, and whether --json was given. With --print_config, it prints and exits."""
    config_class, positional_flag = COMMANDS[command]
    types = flag_types(command)
    flags = _normalise_flags(args, types, positional_flag)
    prints_config = "--print_config" in flags
    flags = [flag for flag in flags if flag != "--print_config"]
    recipes = [flag.removeprefix("--config=") for flag in flags if flag.startswith("--config=")]
    other_flags = flags[len(recipes) :]  # the recipes come first
    name_value_pairs = (flag.removeprefix("--").partition("=") for flag in other_flags)
    command_line = {name: value for name, _, value in name_value_pairs}

    # Recipes are parsed on their own and only once, since a pipe cannot be read again.
    recipe_flags = [f"--config={without_training_flags(recipe, command, types)}" for recipe in recipes]
    recipe_namespace = _parse_flags(command, recipe_flags)
    recipe_values = dict(recipe_namespace.items())
    unset_flags = [f"--{flag}=null" for flag in overruling.flags_to_unset(recipe_values, command_line)]
    values = _parse_flags(command, unset_flags + other_flags, recipe_namespace)
    overruling.require_still_pretrained(recipe_values, dict(values.items()), command_line)
    if prints_config:
        redacted_values = Namespace(public_flags(dict(values.items())))
        _parse_flags(command, ["--print_config"], redacted_values)  # this prints them, and exits
    return _instantiate(config_class, values.as_dict()), values["json"]


def _parse_flags(command: str, flags: list[str], base: Namespace | None = None) -> Namespace:
    """Parses `flags` on top of the values in `base`, and turns jsonargparse's errors into a short `UserError`."""
    try:
        return _parser(command).parse_args(flags, base and base.clone())
    except argparse.ArgumentError as error:
        # The error quotes a value or a recipe's line, which may be a source with a credential.
        lines = [redacted_text(line.strip()) for line in str(error).splitlines() if line.strip()]
        cause = " ".join(lines[:_SHOWN_ERROR_LINES])[:_SHOWN_ERROR_CHARACTERS]
        raise UserError(f"{cause}\n`dsclip {command} --help` lists the flags.") from None


class _HelpFormatter(argparse.RawDescriptionHelpFormatter):
    """Wraps help texts at spaces only."""

    def _split_lines(self, text: str, width: int) -> list[str]:
        return textwrap.wrap(" ".join(text.split()), width, break_on_hyphens=False)  # 24gb-bf16 stays whole


def _inherited_help(config_class: type) -> dict[str, str | None]:
    """Returns the help of the flags that a command inherits from `train`, which jsonargparse 4.40 does not find."""
    if TrainConfig not in config_class.__bases__:
        return {}
    redeclared = inspect.get_annotations(config_class)
    return {action.dest: action.help for action in _new_parser("train")._actions if action.dest not in redeclared}


def command_help(command: str) -> str:
    """Returns a command's --help: what it does, an example, and every flag."""
    jsonargparse.set_parsing_settings(docstring_parse_attribute_docstrings=True)
    parser, types = _new_parser(command), flag_types(command)
    parser.description = inspect.cleandoc(_config_class(command).__doc__ or "")
    parser.formatter_class = _HelpFormatter
    config_group = parser._action_groups[2]  # after argparse's two groups, of positional arguments and of options
    config_group.title = f"Flags of {parser.prog}"  # the default title repeats the description
    inherited_help = _inherited_help(_config_class(command))
    for action in parser._actions:
        if action.dest not in types:  # jsonargparse adds a flag for each group, which dsclip does not take
            action.help = _COMMON_FLAG_HELP.get(action.dest, argparse.SUPPRESS)
            continue
        action.help = inherited_help.get(action.dest, action.help)
        action.option_strings, action.metavar = [f"--{action.dest}"], _placeholder(types[action.dest])
        if action.default is not None:
            default = json.dumps(action.default).strip('"')
            action.help = f"{action.help} Default: {default}."
    return parser.format_help()


def _placeholder(flag_type: Any) -> str:
    """Returns what --help shows after a flag of this type, such as N or adamw|muon."""
    if flag_type in _LIST_TYPES:
        return "VALUE..."
    members = (flag_type, *typing.get_args(flag_type))  # the type itself and, of a union, its members
    choices = [typing.get_args(member) for member in members if typing.get_origin(member) is Literal]
    placeholders = {bool: "[true|false]", int: "N", float: "X"}
    if choices:
        return "|".join(choices[0])
    return next((placeholders[member] for member in members if member in placeholders), "VALUE")
