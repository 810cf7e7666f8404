"""The `dsclip` command: parse, run, and turn a user's mistake into a few lines."""

import argparse
import dataclasses
import functools
import importlib
import json
import sys
import typing
from collections.abc import Iterator, Sequence
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

from jsonargparse import ArgumentParser

from dsclip.commands import options, usage
from dsclip.commands.early_checks import check_before_imports
from dsclip.commands.other_trainers import pointer
from dsclip.config import TrainConfig, Values
from dsclip.errors import UserError, require, suggestion
from dsclip.utils.console import deliver, flush_output, quieten_libraries, stdout_sent_to
from dsclip.version import __version__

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


def flag_types(config: type, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each flag's dotted name and its type."""
    for name, kind in typing.get_type_hints(config).items():
        if isinstance(kind, type) and dataclasses.is_dataclass(kind):
            yield from flag_types(kind, f"{prefix}{name}.")
        else:
            yield prefix + name, kind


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
    require(bare or not leading, f"{' '.join(leading)} is not a flag. Flags start with --.")
    return [(str(bare), leading), *given] if leading else given


def _normalised(words: Sequence[str], types: dict[str, Any], bare: str | None) -> list[str]:
    """Let a flag take several values or be repeated, a switch stand alone, and - stand for _."""
    given = _grouped(words, bare)
    lists: dict[str, list[str]] = {}
    # A recipe comes first wherever it is written, so that flags overrule it.
    flags = [f"--config={path}" for name, values in given if name == "config" for path in values]
    for name, values in given:
        if name in ("json", "print_config"):
            require(not values, f"--{name} takes no value.")
            flags.append(f"--{name}")
        elif name in ("config", "local_rank"):  # the launcher adds its rank, which is also in the environment
            require(values, f"--{name} needs a value.")
        elif name not in types:
            advice = pointer(name, types) or suggestion(f"--{name}", (f"--{known}" for known in types))
            raise UserError(f"There is no flag --{name}.{advice}")
        elif types[name] in (Values, list[float] | None) and values:
            lists.setdefault(name, []).extend(values)
        else:
            if types[name] is bool and not values:
                values = ["true"]
            require(len(values) == 1, f"--{name} takes one value, and was given {len(values)}.")
            flags.append(f"--{name}={values[0]}")
    return flags + [f"--{name}={json.dumps(values, ensure_ascii=False)}" for name, values in lists.items()]


def _instantiate(config: Any, values: dict[str, Any]) -> Any:
    fields = {
        name: _instantiate(kind, values[name]) if dataclasses.is_dataclass(kind) else values[name]
        for name, kind in typing.get_type_hints(config).items()
    }
    return config(**fields)


@functools.cache
def _parser(command: str) -> ArgumentParser:
    parser = ArgumentParser(prog=f"dsclip {command}", usage="%(prog)s [FLAGS]", exit_on_error=False)
    parser.add_argument("--config", action="config")
    parser.add_argument("--json", action="store_true")
    parser.add_class_arguments(COMMANDS[command][0])
    return parser


def parse(command: str, words: Sequence[str]) -> tuple[Any, bool]:
    """The command's config, and whether --json was given."""
    config, bare = COMMANDS[command]
    try:
        values = _parser(command).parse_args(_normalised(words, dict(flag_types(config)), bare)).as_dict()
    except argparse.ArgumentError as error:
        lines = [line.strip() for line in str(error).splitlines() if line.strip()]
        cause = " ".join(lines[:3])[:400].replace("Unexpected config:", "--config needs lines of `flag: value`.")
        raise UserError(f"{cause}\n`dsclip {command} --help` lists the flags.") from None
    return _instantiate(config, values), values["json"]


def run(words: Sequence[str]) -> None:
    """Run the command that these words name."""
    overview = usage.overview({name: config for name, (config, _) in COMMANDS.items()})
    if not words or words[0] in ("-h", "--help", "--version"):
        print(f"dsclip {__version__}" if "--version" in words else overview)
        return
    command = words[0]
    require(command in COMMANDS, f"There is no command {command}.{suggestion(command, COMMANDS)}\n{overview}")
    if "-h" in words or "--help" in words:
        with suppress(BrokenPipeError):  # as under `| head`
            print(usage.command_help(COMMANDS[command][0]))
        return
    config, as_json = parse(command, words[1:])
    check_before_imports(command, config)
    quieten_libraries()
    with stdout_sent_to(sys.stderr.fileno()) if as_json else nullcontext():
        result = importlib.import_module(f"dsclip.commands.{command}").run(config)
    if as_json:
        deliver(json.dumps(result, default=lambda value: str(value) if isinstance(value, Path) else float(value)))
    require(result.get("passed", True), "The check did not pass.")


def main(words: Sequence[str] | None = None) -> None:
    """The entry point. A user's mistake ends it with one message and a non-zero status."""
    try:
        run(sys.argv[1:] if words is None else words)
    except (UserError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
    finally:
        flush_output()
