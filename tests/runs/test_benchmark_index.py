"""The benchmarks' index and docs/benchmarks.md agree with the scripts."""

import argparse
import importlib
import inspect
import re
import shlex
import sys

import pytest
from support.harness import ROOT

from dsclip.cli.parsing import parse

FOLDER = ROOT / "scripts/benchmarks"
INDEX, FIGURES = FOLDER / "README.md", ROOT / "docs/benchmarks.md"
SCRIPTS = sorted(
    path.relative_to(FOLDER)
    for path in FOLDER.rglob("*.py")
    if path.name != "__init__.py" and path.parent.name != "shared"
)
COMMANDS = [
    command
    for page in (INDEX, FIGURES, ROOT / "docs/memory-table.md")
    for command in re.findall(r"python -m scripts\.benchmarks\.([^`\n]+)", page.read_text())
]


class Parsed(Exception):
    """Ends a script as soon as it has parsed its flags."""


def module_name(script):
    return ".".join(script.with_suffix("").parts)


def test_the_index_lists_every_script_once():
    listed = re.findall(r"^\| \[(\S+\.py)\]", INDEX.read_text(), re.MULTILINE)
    assert sorted(listed) == sorted(map(str, SCRIPTS))


def test_the_links_of_the_index_lead_somewhere():
    links = re.findall(r"\]\(([^)#]+)#?([^)]*)\)", INDEX.read_text())
    assert links
    for name, anchor in links:
        headings = re.findall(r"^#+ (.*)", (FOLDER / name).read_text(), re.MULTILINE)
        anchors = [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
        assert not anchor or anchor in anchors, (name, anchor)


def test_every_script_has_its_command_in_the_docs_but_those_of_the_gpu_check():
    without_command = set(map(module_name, SCRIPTS)) - {command.split()[0] for command in COMMANDS}
    assert without_command == {"gpu_check", "speed.throughput", "memory.recovery"}


@pytest.mark.parametrize("command", [*COMMANDS, "gpu_check", "speed.throughput", "memory.recovery"])
def test_the_script_accepts_the_command(command, monkeypatch):
    name, *flags = shlex.split(command)
    main = importlib.import_module(f"scripts.benchmarks.{name}").main
    source = inspect.getsource(main)
    assert re.search(r"\.parse_(known_)?args\(\)", source), "Without a parser, main() would run the benchmark."
    parse_known_args = argparse.ArgumentParser.parse_known_args

    def parse_and_stop(*arguments):
        _, unknown_flags = parse_known_args(*arguments)
        raise Parsed(unknown_flags)

    with monkeypatch.context() as patch, pytest.raises(Parsed) as stop:
        patch.setattr(sys, "argv", [name, *flags])
        patch.setattr(argparse.ArgumentParser, "parse_known_args", parse_and_stop)
        main()
    (unknown_flags,) = stop.value.args
    if unknown_flags:
        assert "parse_known_args" in source  # such a script passes them on to `dsclip train`
        parse("train", unknown_flags)
