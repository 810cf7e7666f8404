"""--help, mistakes that are refused at once, and every name that a release has made public."""

import inspect
import json
import shlex
import subprocess
import sys

import pytest
from harness import ROOT

import dsclip
from dsclip.commands import main, usage
from dsclip.commands.main import COMMANDS, flag_types, parse
from dsclip.errors import UserError

pytestmark = pytest.mark.quick
RELEASED = sorted((ROOT / "tests/stored").glob("surface-*.json"))


@pytest.mark.parametrize("command", COMMANDS)
def test_help_opens_with_an_example_and_describes_every_flag(command, capsys):
    main.main([command, "--help"])
    text = capsys.readouterr().out
    example = shlex.split(text.splitlines()[3])
    assert example[:2] == ["dsclip", command] and parse(command, example[2:])

    flags = [flag for group in usage.flag_groups(COMMANDS[command][0]).values() for flag in group]
    assert {flag.name for flag in flags} == dict(flag_types(COMMANDS[command][0])).keys()
    assert [flag.name for flag in flags if not flag.meaning] == []
    assert all(f"--{flag.name} {flag.value()} {flag.meaning}" in " ".join(text.split()) for flag in flags)


@pytest.mark.parametrize(
    ("typed", "advice"),
    [
        ("train --batch_size 256", "Use --step.batch"),
        ("train --batch-size=256", "Use --step.batch"),
        ("train --lr 1e-4", "--optim.lr?"),
        ("train --learning_rate 1e-4", "--optim.lr?"),
        ("train --train-data a.tar", "--data.train?"),
        ("train --deepspeed ds.json", "--ds_config?"),
        ("train --accum-freq 8", "accumulation steps follow"),
        ("train --resume latest", "same --out resumes"),
        ("evaluate --batch_size 8", "--chunk?"),
        ("train --queue.sise 8", "--queue.size"),
    ],
)
def test_other_trainers_flags_get_a_pointer(typed, advice):
    command, *words = typed.split()
    with pytest.raises(UserError) as refusal:
        parse(command, words)
    assert advice in str(refusal.value)


@pytest.mark.parametrize(
    ("typed", "cause"),
    [
        ("train --ds_config 24gb-bf61", "Did you mean 24gb-bf16"),
        ("train --ds_config cpu --model.name ViT-B32", "Did you mean ViT-B-32"),
        ("train --ds_config cpu --data.train shard/", "Data is missing: shard/"),
        ("evaluate ViT-B-32 --model.pretrained best.pt --data.val .", "no such file"),
    ],
)
def test_a_typo_is_refused_without_importing_torch(tmp_path, typed, cause):
    command = [sys.executable, "-X", "importtime", "-m", "dsclip", *typed.split()]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert done.returncode == 1 and cause in done.stderr and "| torch\n" not in done.stderr.replace("  ", "")


@pytest.mark.parametrize("path", RELEASED, ids=lambda path: path.stem)
def test_every_released_flag_and_name_still_works(path):
    """Each file lists a release's flags with a value for each, and its Python names with their arguments in order."""
    released = json.loads(path.read_text())
    for command, flags in released["flags"].items():
        types = dict(flag_types(COMMANDS[command][0]))
        assert flags.keys() <= types.keys()
        for flag, values in flags.items():
            for value in values:
                assert main._normalised([f"--{flag}", value], types, None)
                assert _accepts(types[flag], value), (command, flag, value)
    for name, arguments in released["python"].items():
        public = getattr(dsclip, name)
        if arguments is not None:
            parameters = list(inspect.signature(public).parameters.values())
            assert [parameter.name for parameter in parameters[: len(arguments)]] == arguments
            assert all(parameter.default is not parameter.empty for parameter in parameters[len(arguments) :])


def _accepts(kind, value):
    from jsonargparse import ArgumentParser

    parser = ArgumentParser(exit_on_error=False)
    parser.add_argument("--flag", type=kind)
    return parser.parse_args([f"--flag={value}"]).flag is not None
