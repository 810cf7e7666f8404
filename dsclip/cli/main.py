"""The `dsclip` command: parse, run, and turn a user's mistake into a few lines."""

import gc
import importlib
import json
import sys
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from pathlib import Path
from types import ModuleType

from dsclip.cli.early_checks import check_before_imports
from dsclip.cli.parsing import COMMANDS, command_help, parse
from dsclip.errors import UserError, require, suggestion
from dsclip.utils.console import deliver, fill_closed_streams, flush_output, stdout_sent_to
from dsclip.utils.files import explained
from dsclip.utils.logs import quieten_libraries
from dsclip.utils.redaction import redacted_text, with_public_names
from dsclip.version import __version__


def _import_command(command: str) -> ModuleType:
    """The libraries make a million objects that stay. Searching those for garbage would take a second."""
    gc.disable()
    try:
        return importlib.import_module(f"dsclip.cli.{command}")
    finally:
        gc.freeze()
        gc.enable()


def run(words: Sequence[str]) -> None:
    """Run the command that these words name."""
    rows = [f"  {name:9} {(config.__doc__ or '').splitlines()[0]}" for name, (config, _) in COMMANDS.items()]
    overview = "\n".join(
        ["usage: dsclip COMMAND [FLAGS]", "", *rows, "", "`dsclip COMMAND --help` describes each flag."]
    )
    if not words or words[0] in ("-h", "--help", "--version"):
        print(f"dsclip {__version__}" if "--version" in words else overview)
        return
    command = words[0]
    require(command in COMMANDS, f"There is no command {command}.{suggestion(command, COMMANDS)}\n{overview}")
    if "-h" in words or "--help" in words:
        with suppress(BrokenPipeError):  # as under `| head`
            print(command_help(command))
        return
    config, as_json = parse(command, words[1:])
    check_before_imports(command, config)
    fill_closed_streams()
    quieten_libraries()
    with stdout_sent_to(sys.stderr.fileno()) if as_json else nullcontext():
        module = _import_command(command)
        quieten_libraries()
        result = module.run(config)
    if as_json:
        deliver(json.dumps(result, default=lambda value: str(value) if isinstance(value, Path) else float(value)))
    require(result.get("passed", True), "The check did not pass.")


def main(words: Sequence[str] | None = None) -> None:
    """The entry point. A user's mistake ends it with one message and a non-zero status."""
    words = sys.argv[1:] if words is None else words
    sources = [word.partition("=")[2] if word.startswith("--") else word for word in words]
    sys.argv = list(map(redacted_text, sys.argv))  # W&B and Comet upload it
    try:
        run(words)
    except (UserError, OSError) as error:
        sys.exit(f"error: {with_public_names(explained(error), sources)}")
    except KeyboardInterrupt:
        sys.exit(130)
    finally:
        flush_output()
