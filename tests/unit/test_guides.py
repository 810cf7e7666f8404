"""Every command and example in the guides goes through its program's own parser.

tests/runs/test_project.py also runs the dsclip commands of the shell blocks.
"""

import argparse
import ast
import importlib
import inspect
import itertools
import json
import os
import re
import sys
import tomllib
from unittest import mock

import pytest
from packaging.requirements import Requirement
from support.harness import ROOT, shell
from support.manual import GUIDES, all_blocks, commands_in, dsclip_arguments, inline_code

import dsclip
from dsclip.cli.parsing import COMMANDS, flag_types, parse
from dsclip.errors import UserError

FLAGS = {flag for command in COMMANDS for flag in flag_types(command)}
USERS_SCRIPT = "script.py"


class _Parsed(Exception):
    """Stops a script once its parser has accepted the arguments."""


def check_dsclip(arguments):
    command, *flags = arguments or ["--help"]
    assert command in (*COMMANDS, "--help", "--version")
    if flags and flags != ["--help"]:  # without flags, the text only names the command
        # A model under runs/ is one that an earlier command of the page writes, so it need not exist.
        is_written = [
            before == "--model.name" and flag.startswith("runs/") for before, flag in itertools.pairwise(arguments)
        ]
        parse(
            command, [f"local-dir:{flag}" if written else flag for flag, written in zip(flags, is_written, strict=True)]
        )


def check_launched(words):
    """What a launcher starts is dsclip, or a script that the user wrote."""
    if words != [USERS_SCRIPT]:
        arguments = dsclip_arguments(words)
        assert arguments is not None, words
        check_dsclip(arguments)


def check_deepspeed(arguments):
    from deepspeed.launcher.runner import parse_args

    given = parse_args(arguments)
    check_launched([given.user_script, *given.user_args])


def check_torchrun(arguments):
    from torch.distributed.run import parse_args

    given = parse_args(arguments)
    check_launched([given.training_script, *given.training_script_args])


def check_mpirun(arguments):
    """Open MPI is no dependency, so only the command that it starts is parsed."""
    check_python(arguments[arguments.index("python") + 1 :])


def check_sbatch(arguments):
    script, *flags = arguments
    shell("bash", "-n", script)
    check_dsclip(["train", *flags])


def check_python(arguments):
    if arguments[0] == "-m" and arguments[1].startswith("scripts.benchmarks."):
        parsed_by_script(arguments[1], arguments[2:])
    else:
        check_launched(arguments)


def parsed_by_script(module, arguments):
    """The arguments as this benchmark's parser reads them. The benchmark does not run."""
    main, parse_args = importlib.import_module(module).main, argparse.ArgumentParser.parse_args

    def parse_and_stop(parser):
        raise _Parsed(parse_args(parser, arguments))

    with mock.patch.object(argparse.ArgumentParser, "parse_args", parse_and_stop), pytest.raises(_Parsed) as parsed:
        main()
    return parsed.value.args[0]


def check_gpu_check(arguments):
    from scripts.benchmarks import gpu_check

    assert set(parsed_by_script(gpu_check.__name__, arguments).sections) <= {*gpu_check.TITLES, "all"}


def check_pip(arguments):
    # In another process, since importing pip changes how this one finds distutils.
    program = "import sys, pip._internal.commands as pip; "
    program += "print(*pip.create_command(sys.argv[1]).parse_args(sys.argv[2:])[1], sep='\\n')"
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    for package in shell(sys.executable, "-c", program, *arguments).splitlines():
        required = Requirement(re.sub(r"^\.", "dsclip", package))
        assert required.name != "dsclip" or required.extras <= set(extras)


def check_pytest(arguments):
    from _pytest.config import get_config

    assert all((ROOT / path).exists() for path in get_config()._parser.parse(arguments).file_or_dir)


def takes_only(*expected):
    def check(arguments):
        assert arguments == list(expected)

    return check


CHECKS = {
    "dsclip": check_dsclip,
    "deepspeed": check_deepspeed,
    "torchrun": check_torchrun,
    "mpirun": check_mpirun,
    "sbatch": check_sbatch,
    "python": check_python,
    "pip": check_pip,
    "ruff": lambda arguments: shell(sys.executable, "-m", "ruff", *arguments, "--help"),
    "mypy": takes_only(),
    ".": takes_only(".venv/bin/activate"),
    ".ci/run": takes_only(),
    "scripts/demo.sh": lambda flags: check_dsclip(["train", "--config", "recipes/demo.yaml", *flags]),
    "scripts/gpu_check.sh": check_gpu_check,
    "scripts/renew_constraints.sh": takes_only(),
    "scripts/test.sh": check_pytest,
}
"""For each program that a guide may name, a function that fails unless the program accepts these arguments."""


def check_command(words):
    program, *arguments = (word for word in words if word != "FLAGS")
    assert program in CHECKS, f"No test knows the program {program}. Add it to CHECKS."
    if "/" in program:
        assert os.access(ROOT / program, os.X_OK)
        shell("bash", "-n", program)
    CHECKS[program](arguments)


def check_python_example(source):
    """It compiles, its dsclip names are public, and its calls of them fit their signatures."""
    compile(source, "example", "exec")
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] == "dsclip":
            assert node.module == "dsclip" and {alias.name for alias in node.names} <= set(dsclip.__all__)
        elif isinstance(node, ast.Attribute) and ast.unparse(node.value) == "dsclip":
            assert node.attr in dsclip.__all__
        elif isinstance(node, ast.Call) and re.fullmatch(r"dsclip\.\w+", ast.unparse(node.func)):
            keywords = {keyword.arg: None for keyword in node.keywords if keyword.arg}
            inspect.signature(getattr(dsclip, node.func.attr)).bind_partial(*node.args, **keywords)


def check_span(span):
    """A code span in a sentence may hold a command, a flag or a Python name."""
    assert set(re.findall(r"(?<!\S)--(\w+\.\w+)", span)) <= FLAGS
    first, *rest = re.sub(r"^([A-Z_]+=\S* )+", "", span).split()
    if first in COMMANDS and rest:  # such as `embed --columns`
        assert set(re.findall(r"(?<!\S)--([\w.]+)", span)) <= {*flag_types(first), "json", "config"}
    elif first.startswith("dsclip.") and not dsclip_arguments([first]):
        assert re.split(r"\W", first)[1] in dsclip.__all__
    elif first.endswith(".sh") or (first in CHECKS and (rest or "/" in first)):
        for words in commands_in(span):
            check_command(words)


def check_page(page):
    for language, text in all_blocks(page):
        if language == "sh":
            for words in commands_in(text):
                check_command(words)
        elif language == "python":
            check_python_example(text)
        elif language == "json":
            json.loads(text)
        else:
            first_words = {line.split()[0] for line in text.splitlines() if line.strip()}
            is_code = first_words & {*CHECKS, "import", "from"} or "dsclip." in text
            assert language in ("text", "csv", "yaml") and not is_code, f"Mark this block as sh or python:\n{text}"
    for span in dict.fromkeys(inline_code(page)):
        check_span(span)


@pytest.mark.parametrize("page", GUIDES, ids=lambda page: page.stem)
def test_the_commands_and_examples_of_a_guide_are_valid(page, monkeypatch):
    monkeypatch.chdir(ROOT)
    check_page(page)


@pytest.mark.parametrize(
    "text",
    [
        "```sh\ndsclip train --queue.sise 8\n```",
        "```sh\ndsclip check a && curl b\n```",
        "```sh\ndeepspeed --num_gpus two dsclip/train.py\n```",
        "```bash\necho hello\n```",
        "```text\ndsclip train\n```",
        "```python\nimport dsclip\ndsclip.fit(config, losses=mine)\n```",
        "```python\nfrom dsclip.api import fit\n```",
        "Type `dsclip export run --format\ntflite`.",
        "Type `deepspeed --module dsclip evalute`.",
        "Type `embed --top 5`.",
        "Add `--queue.length 8`.",
        "Call `dsclip.train_model`.",
        "Run `pip install '.[nothing]'`.",
        "Run `scripts/gone.sh`.",
        "Run `scripts/gpu_check.sh everything`.",
        "Run `scripts/test.sh tests/gone`.",
        "Run `python -m scripts.benchmarks.targets --only speed`.",
    ],
)
def test_a_wrong_command_or_example_is_caught(tmp_path, text):
    (tmp_path / "page.md").write_text(text)
    with pytest.raises((AssertionError, SystemExit, TypeError, UserError)):
        check_page(tmp_path / "page.md")
