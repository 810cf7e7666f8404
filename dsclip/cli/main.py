"""The `dsclip` command: parses the arguments, runs the command, and prints a user's mistake as a short message."""

import gc
import importlib
import json
import signal
import sys
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from pathlib import Path
from types import ModuleType

from dsclip.cli.early_checks import check_before_imports
from dsclip.cli.parsing import COMMANDS, command_help, parse
from dsclip.errors import UserError, did_you_mean, require
from dsclip.utils.console import fill_closed_streams, flush_output, print_result, stdout_redirected
from dsclip.utils.files import explain_error
from dsclip.utils.logs import quieten_libraries
from dsclip.utils.redaction import redacted_text, with_public_names
from dsclip.version import __version__


def _import_command(command: str) -> ModuleType:
    """Imports a command's module with the garbage collector paused.

    The libraries create a million objects that live on, and searching those for garbage would take a second.
    """
    gc.disable()
    try:
        return importlib.import_module(f"dsclip.cli.{command}")
    finally:
        gc.freeze()
        gc.enable()


def _overview() -> str:
    """Returns the text of `dsclip --help`, with a line for each command."""
    lines = ["usage: dsclip COMMAND [FLAGS]", ""]
    for command, (config_class, _) in COMMANDS.items():
        summary = (config_class.__doc__ or "").splitlines()[0]
        lines.append(f"  {command:9} {summary}")
    return "\n".join([*lines, "", "`dsclip COMMAND --help` describes each flag."])


def run(args: Sequence[str]) -> None:
    """Runs the command that these command-line arguments name."""
    overview = _overview()
    if not args or args[0] in ("-h", "--help", "--version"):
        print(f"dsclip {__version__}" if "--version" in args else overview)
        return
    command = args[0]
    require(command in COMMANDS, f"There is no command {command}.{did_you_mean(command, COMMANDS)}\n{overview}")
    if "-h" in args or "--help" in args:
        with suppress(BrokenPipeError):  # as under `| head`
            print(command_help(command))
        return
    config, as_json = parse(command, args[1:])
    check_before_imports(command, config)
    fill_closed_streams()
    quieten_libraries()
    with stdout_redirected(sys.stderr.fileno()) if as_json else nullcontext():
        module = _import_command(command)
        quieten_libraries()  # again, for those that the command has just imported
        result = module.run(config)
    if as_json:
        print_result(json.dumps(result, default=lambda value: str(value) if isinstance(value, Path) else float(value)))
    require(result.get("passed", True), "The check did not pass.")


def main(args: Sequence[str] | None = None) -> None:
    """Runs the command line. A user's mistake ends it with one message and a non-zero exit status."""
    args = sys.argv[1:] if args is None else args
    # Any value may be a URL or a command with a credential, which must not appear in an error message.
    values = [arg.partition("=")[2] if arg.startswith("--") else arg for arg in args]
    sys.argv = list(map(redacted_text, sys.argv))  # W&B and Comet upload sys.argv
    try:
        run(args)
    except (UserError, OSError) as error:
        sys.exit(f"error: {with_public_names(explain_error(error), values)}")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)  # the status that a shell gives a process which the signal ended
    finally:
        flush_output()
