"""What the first release saved under "round_robin_gradients" is repaired, or named as damaged.

stored/round-robin is a run of that release on 2 ranks, with the weights of the same run without the key.
"""

import json
import shutil

import pytest
import torch
from harness import ROOT, dsclip, start
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from samples import weights

from dsclip.errors import UserError
from dsclip.storage.checkpoint import Checkpoint, Damaged, write_manifest
from dsclip.storage.round_robin import RoundRobin
from dsclip.training.repair import repair_models

STEP_3 = "run/checkpoints/step-000000003"


@pytest.fixture
def stored(tmp_path):
    folder = shutil.copytree(ROOT / "tests/stored/round-robin", tmp_path / "stored")
    for name in ("data.tgz", "merges.txt.gz", "model.json"):
        shutil.copy(ROOT / "tests/stored/format-1" / name, folder)
    return folder


def is_right(found, stored, step=3):
    expected = load_file(stored / f"without-the-key-step-{step}.safetensors")
    return all(torch.allclose(found[name], tensor, atol=1e-5) for name, tensor in expected.items())


def record(stored, changes):
    """Make the checkpoint say that its run had these settings."""
    manifest = Checkpoint(stored / STEP_3).manifest
    manifest["identity"]["adjustable"] |= {f"ds_config.{path}": value for path, value in changes.items()}
    write_manifest(stored / STEP_3, manifest)
    return Checkpoint(stored / STEP_3)


@pytest.mark.quick
def test_a_scrambled_checkpoint_is_read_in_the_right_order(stored, capsys):
    checkpoint = Checkpoint(stored / STEP_3)
    checkpoint.verify()
    assert is_right(checkpoint.tensors("weights"), stored) and "repaired" in capsys.readouterr().err
    assert not is_right(record(stored, {"zero_optimization.round_robin_gradients": False}).tensors("weights"), stored)


@pytest.mark.quick
def test_its_models_are_repaired_once(stored, capsys):
    assert not is_right(weights(stored / "run/model"), stored)
    for notices in (2, 0):
        repair_models(stored / "run")
        assert capsys.readouterr().err.count("It is repaired") == notices
        assert is_right(weights(stored / "run/model"), stored) and is_right(weights(stored / "run/best"), stored)


def test_it_exports_and_resumes_as_the_run_without_the_key(stored):
    dsclip("export run/best", {"out": "exported"}, cwd=stored)
    assert is_right(weights(stored / "exported"), stored)
    assert "repaired" in dsclip("train", {"config": "recipe.yaml", "steps": 6}, world=2, cwd=stored).text
    assert is_right(weights(stored / "run/model"), stored, step=6)
    assert is_right(Checkpoint(stored / "run/checkpoints/step-000000006").tensors("weights"), stored, step=6)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("changes", "outcome"),
    [
        ({"zero_optimization.stage": 1, "torch_autocast.enabled": True}, "repaired"),
        ({"bf16.enabled": "auto"}, "repaired"),  # run.json says that it came to fp32
        ({"bf16.enabled": True}, "damaged"),
        ({"fp16.enabled": True, "zero_optimization.stage": 1}, "damaged"),
        ({"bf16.enabled": True, "zero_optimization.stage": 1}, "unharmed"),
        ({"zero_optimization.stage": 0}, "unharmed"),
        ({"zero_optimization.stage": 3}, "unharmed"),
    ],
)
def test_the_manifest_tells_what_the_key_did(stored, changes, outcome):
    checkpoint = record(stored, changes)
    if outcome == "damaged":
        with pytest.raises(Damaged, match=r"damaged.*round_robin_gradients"):
            checkpoint.verify()
    else:
        assert bool(checkpoint.scrambling) == (outcome == "repaired")


def test_a_run_that_was_ruined_in_training_is_named_and_left_as_it_is(stored):
    record(stored, {"bf16.enabled": True})
    start("train", {"config": "recipe.yaml", "steps": 6}, cwd=stored).refused("damaged", "round_robin_gradients")
    start("export run/model", {"out": "exported"}, cwd=stored).refused("damaged", "round_robin_gradients")
    assert (stored / STEP_3).is_dir() and not (stored / "exported").exists()


@pytest.mark.quick
def test_a_scrambled_model_without_a_checkpoint_is_named(stored):
    shutil.rmtree(stored / "run/checkpoints")
    assert json.loads((stored / "run/run.json").read_text())["finished"]
    with pytest.raises(UserError, match="kept no checkpoint to repair it by"):
        repair_models(stored / "run")


@pytest.mark.quick
@given(st.lists(st.lists(st.integers(8, 40), min_size=1, max_size=7), min_size=1, max_size=3), st.integers(2, 4))
def test_any_groups_on_any_ranks_are_put_in_order(groups, world):
    true, stored, places = {}, {}, set()
    for number, sizes in enumerate(groups):
        group = {f"{number}.{index}": torch.randn(size) for index, size in enumerate(sizes)}
        flat = torch.cat([values for rank in range(world) for values in list(group.values())[rank::world]])
        partition = -(-len(flat) // (2 * world)) * 2
        owners = (torch.arange(len(flat)) // partition).split(sizes)
        for name, values, ranks in zip(group, flat.split(sizes), owners, strict=True):
            stored[name] = values
            places |= {(name, ranks.tolist().index(rank), rank) for rank in set(ranks.tolist())}
        true |= group
    layout = RoundRobin({name: len(values) for name, values in true.items()}, places, world)
    read = layout.repaired(lambda name, first, size: stored[name][first : first + size])
    assert all(torch.equal(read(name, 3, len(values) - 4), values[3:-1]) for name, values in true.items())
