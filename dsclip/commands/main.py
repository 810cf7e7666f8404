"""The `dsclip` command: parse, run, and turn a user's mistake into a few lines."""

import argparse
import dataclasses
import importlib
import json
import sys
import typing
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from jsonargparse import ArgumentParser

from dsclip.commands import options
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
    "export": (options.ExportConfig, "run"),
    "report": (options.ReportConfig, "runs"),
}


def flag_types(config: type, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, kind in typing.get_type_hints(config).items():
        if isinstance(kind, type) and dataclasses.is_dataclass(kind):
            yield from flag_types(kind, f"{prefix}{name}.")
        else:
            yield prefix + name, kind


def _normalised(words: Sequence[str], types: dict[str, Any], bare: str | None) -> list[str]:
    """Let a flag take several values or be repeated, a switch stand alone, and - stand for _."""
    given: list[tuple[str | None, list[str]]] = [(bare, [])]
    for word in words:
        if word.startswith("--") or word == "-h":
            flag, equals, value = ("help" if word == "-h" else word[2:]).partition("=")
            given.append((flag.replace("-", "_"), [value] if equals else []))
        else:
            given[-1][1].append(word)
    require(bare or not given[0][1], f"{' '.join(given[0][1])} is not a flag. Flags start with --.")
    lists: dict[str, list[str]] = {}
    # A recipe comes first wherever it is written, so that flags overrule it.
    flags = [f"--config={path}" for name, values in given if name == "config" for path in values]
    for name, values in given if given[0][1] else given[1:]:
        if name in ("help", "json", "print_config"):
            require(not values, f"--{name} takes no value.")
            flags.append(f"--{name}")
        elif name in ("config", "local_rank"):  # the launcher adds its rank, which is also in the environment
            require(values, f"--{name} needs a value.")
        elif name is None or name not in types:
            raise UserError(f"There is no flag --{name}.{suggestion(f'--{name}', (f'--{known}' for known in types))}")
        elif types[name] in (Values, list[float] | None) and values:
            lists.setdefault(name, []).extend(values)
        else:
            values = values or ["true"] * (types[name] is bool)
            require(len(values) == 1, f"--{name} takes one value, and was given {len(values)}.")
            flags.append(f"--{name}={values[0]}")
    return flags + [f"--{name}={json.dumps(values, ensure_ascii=False)}" for name, values in lists.items()]


def _instantiate(config: Any, values: dict[str, Any]) -> Any:
    kinds = typing.get_type_hints(config).items()
    return config(**{n: _instantiate(k, values[n]) if dataclasses.is_dataclass(k) else values[n] for n, k in kinds})


def parse(command: str, words: Sequence[str]) -> tuple[Any, bool]:
    """The command's config, and whether --json was given."""
    config, bare = COMMANDS[command]
    parser = ArgumentParser(prog=f"dsclip {command}", usage="%(prog)s [FLAGS]", exit_on_error=False)
    parser.add_argument("--config", action="config", help="A YAML recipe that sets any of these flags.")
    parser.add_argument("--json", action="store_true", help="Leave only a JSON result on standard output.")
    parser.add_class_arguments(config)
    try:
        values = parser.parse_args(_normalised(words, dict(flag_types(config)), bare)).as_dict()
    except argparse.ArgumentError as error:
        lines = [line.strip() for line in str(error).splitlines() if line.strip()]
        cause = " ".join(lines[:3])[:400].replace("Unexpected config:", "--config needs lines of `flag: value`.")
        raise UserError(f"{cause}\n`dsclip {command} --help` lists the flags.") from None
    return _instantiate(config, values), values["json"]


def _overview() -> str:
    rows = [f"  {name:9} {(config.__doc__ or '').splitlines()[0]}" for name, (config, _) in COMMANDS.items()]
    return "\n".join(["usage: dsclip COMMAND [FLAGS]", "", *rows])


def run(words: Sequence[str]) -> None:
    if not words or words[0] in ("-h", "--help", "--version"):
        print(f"dsclip {__version__}" if "--version" in words else _overview())
        return
    command = words[0]
    require(command in COMMANDS, f"There is no command {command}.{suggestion(command, COMMANDS)}\n{_overview()}")
    config, as_json = parse(command, words[1:])
    quieten_libraries()
    with stdout_sent_to(sys.stderr.fileno()) if as_json else nullcontext():
        result = importlib.import_module(f"dsclip.commands.{command}").run(config)
    if as_json:
        deliver(json.dumps(result, default=lambda value: str(value) if isinstance(value, Path) else float(value)))
    require(result.get("passed", True), "The check did not pass.")


def main(words: Sequence[str] | None = None) -> None:
    try:
        run(sys.argv[1:] if words is None else words)
    except (UserError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
    finally:
        flush_output()
