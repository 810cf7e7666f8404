"""A command that does not train takes a training recipe's model and data."""

import pytest
from support.harness import ROOT

from dsclip.cli.parsing import parse
from dsclip.errors import UserError

WORDS = {
    "check": ["a.csv"],
    "evaluate": ["--data.val", "a.csv"],
    "embed": ["a.csv", "--out", "index"],
    "filter": ["a.csv", "--out", "best", "--top", "0.5"],
}


@pytest.mark.parametrize("command", WORDS)
@pytest.mark.parametrize("recipe", ["finetune", "heads", "lora", str(ROOT / "recipes/large.yaml")])
def test_a_shipped_recipe_gives_its_model(command, recipe):
    assert (
        parse(command, [*WORDS[command], "--config", recipe])[0].model == parse("train", ["--config", recipe])[0].model
    )


def test_a_runs_own_recipe_gives_its_data_but_not_its_folder(tmp_path):
    recipe = tmp_path / "a.yaml"
    recipe.write_text("out: runs/a\nsteps: 9\ndata: {train: a.csv, val_fraction: 0.1, max_bad_share: 1e-3}\n")
    checked, packed = parse("check", [f"--config={recipe}"])[0], parse("pack", [f"--config={recipe}", "--out=b"])[0]
    assert (checked.out, checked.data.val_fraction, checked.data.max_bad_share) == ("runs/check", 0.1, 0.001)
    assert (packed.data.train, packed.data.val_fraction) == ("a.csv", 0)
    recipe.write_text("steps: 9\ndata: {trian: a.csv}\n")
    with pytest.raises(UserError, match="trian"):
        parse("check", [f"--config={recipe}"])
