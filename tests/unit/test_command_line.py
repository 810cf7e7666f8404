"""--help, mistakes that are refused at once, and every name that a release has made public."""

import inspect
import json
import os
import re
import shlex
import subprocess
import sys

import pytest
from support.harness import ROOT
from support.manual import meanings

import dsclip
from dsclip.cli import main
from dsclip.cli.parsing import COMMANDS, _normalise_flags, flag_types, parse
from dsclip.errors import UserError
from dsclip.models.names import check_model_flags

UPGRADING = (ROOT / "CHANGELOG.md").read_text()
RELEASED = sorted((ROOT / "tests/stored").glob("surface-*.json"))


@pytest.mark.parametrize("command", COMMANDS)
def test_help_opens_with_an_example_and_describes_every_flag(command, capsys):
    main.main([command, "--help"])
    text = capsys.readouterr().out
    example = shlex.split(text.splitlines()[3])
    assert example[:2] == ["dsclip", command] and parse(command, example[2:])

    described = " ".join(text.split())
    assert set(re.findall(r"(?m)^  --([\w.]+)", text)) == {*flag_types(command), "config", "json", "print_config"}
    assert [name for name, meaning in meanings(command) if meaning not in described] == []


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
        ("train --data.picture file", "--data.image?"),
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
def test_every_released_flag_and_name_works_or_has_its_upgrade_step(path):
    """Each file lists a release's flags with a value for each, and its Python names with their arguments in order."""
    released = json.loads(path.read_text())
    for command, flags in released["flags"].items():
        types = flag_types(command)
        for gone in flags.keys() - types.keys():
            assert f"`--{gone}`" in UPGRADING
            del flags[gone]
        for flag, values in flags.items():
            for value in values:
                assert _normalise_flags([f"--{flag}", value], types, None)
                assert _accepts(types[flag], value), (command, flag, value)
    for name, arguments in released["python"].items():
        public = getattr(dsclip, name)
        if arguments is not None:
            parameters = list(inspect.signature(public).parameters.values())
            is_same = [parameter.name for parameter in parameters[: len(arguments)]] == arguments
            assert is_same or f"`{name}`" in UPGRADING
            assert all(f"`{gone}=`" in UPGRADING for gone in set(arguments) - {each.name for each in parameters})
            assert all(parameter.default is not parameter.empty for parameter in parameters[len(arguments) :])


def _accepts(kind, value):
    from jsonargparse import ArgumentParser

    parser = ArgumentParser(exit_on_error=False)
    parser.add_argument("--flag", type=kind)
    return parser.parse_args([f"--flag={value}"]).flag is not None


def test_a_recipe_that_a_release_printed_is_read_and_left_as_it_is(tmp_path):
    printed = (ROOT / "tests/stored/printed-7e8674d.yaml").read_text()
    assert "picture: file" in printed
    (tmp_path / "recipe.yaml").write_text(printed)
    config, _ = parse("train", ["--config", str(tmp_path / "recipe.yaml"), "--seed", "3"])
    assert (config.data.image, config.optim.lr, config.seed) == ("file", 1e-5, 3)
    assert (tmp_path / "recipe.yaml").read_text() == printed


def test_a_fault_in_the_teachers_name_is_told_by_the_teachers_flag():
    with pytest.raises(UserError, match=r"^--distill.teacher --model.name is not an open_clip model"):
        check_model_flags(dsclip.DistillConfig("--model.name").model)


def test_a_recipe_can_come_through_a_pipe():
    reader, writer = os.pipe()
    os.write(writer, b"seed: 7\n")
    os.close(writer)
    assert parse("train", ["--config", f"/dev/fd/{reader}"])[0].seed == 7
