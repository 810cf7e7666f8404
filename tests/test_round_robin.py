"""What the first release saved under "round_robin_gradients" is repaired, or named as damaged.

stored/round-robin is a run of that release on 2 ranks, with the weights of the same run without the key.
"""

import dataclasses
import json
import shutil

import many_runs
import pytest
import torch
from harness import ROOT, dsclip, on_ranks, start, words
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from samples import OFFLOAD, WEIGHTS, ds_config, weights

from dsclip.errors import UserError
from dsclip.models.weights import read_weights
from dsclip.storage.checkpoint import Checkpoint, write_manifest
from dsclip.storage.repair import repair_run
from dsclip.storage.round_robin import Harm, RoundRobin, harm
from dsclip.utils.comm import Comm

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
    assert is_right(read_weights(stored / "run/best" / WEIGHTS), stored) and "as it is read" in capsys.readouterr().err
    for notices in (2, 0):
        repair_run(stored / "run", Comm())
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
    scrambling = record(stored, changes).scrambling
    assert ("unharmed" if not scrambling else "damaged" if scrambling.ruined_training else "repaired") == outcome


def test_a_run_that_was_ruined_in_training_is_named_and_left_as_it_is(stored):
    record(stored, {"bf16.enabled": True})
    before = (stored / "run/model" / WEIGHTS).read_bytes()
    ranks = start("train", {"config": "recipe.yaml", "steps": 6}, world=2, cwd=stored)
    ranks.refused("damaged", "round_robin_gradients", "dsclip export")
    assert (stored / STEP_3).is_dir() and (stored / "run/model" / WEIGHTS).read_bytes() == before
    assert "is damaged" in dsclip("export run/model", {"out": "exported"}, cwd=stored).text


def _train_as_the_first_release(runs):
    """With the key passed on and recorded, and no check. Returns the weights that each run's towers end with."""
    from dsclip.engine import keys
    from dsclip.training import self_check, trainer

    keys.VERDICTS["zero_optimization.round_robin_gradients"] = keys.Passed(bool)
    resolve, live = trainer.resolve, []
    trainer.resolve = lambda written, *more: dataclasses.replace(resolve(written, *more), written=written)
    self_check.SelfCheck._compare = lambda *_: None
    trainer.Evaluation.is_due = lambda self, step, records: step == 0  # so that best/ is the starting model
    trainer.Run.finish = lambda run: live.append({n: p.data.clone() for n, p in run.state.masters._parameters.items()})
    many_runs.fit_all(runs)
    return live


def test_what_real_deepspeed_scrambles_is_read_as_the_towers_held_it(job):
    key, on = {"round_robin_gradients": True}, {"enabled": True}
    cases = [
        (ds_config(6, 2, 1, key), Harm.SAVES),
        (ds_config(6, 2, 1, key, bf16=on), None),
        (ds_config(6, 2, 1, key | OFFLOAD, bf16=on), Harm.TRAINING),
        (ds_config(6, 2, 2, key, fp16=on | {"loss_scale": 1}), Harm.TRAINING),
    ]
    runs = [job.flags(config, data__val=job.shard) for config, _ in cases]
    live = on_ranks(3, _train_as_the_first_release, [words(flags) for flags in runs])[0]
    for (config, expected), flags, held in zip(cases, runs, live, strict=True):
        checkpoint = Checkpoint(flags["out"] / "checkpoints/step-000000001")
        assert harm(checkpoint.manifest["identity"], flags["out"]) == expected, config
        found = checkpoint.tensors("weights")
        assert all(torch.equal(found[name].to(tensor.dtype), tensor) for name, tensor in held.items()), config
        best = read_weights(flags["out"] / "best" / WEIGHTS)
        assert all(torch.equal(best[name], tensor) for name, tensor in weights(job.model).items()), config


@pytest.mark.quick
def test_a_scrambled_model_without_a_checkpoint_is_named(stored):
    shutil.rmtree(stored / "run/checkpoints")
    assert json.loads((stored / "run/run.json").read_text())["finished"]
    with pytest.raises(UserError, match="kept no checkpoint to repair it by"):
        repair_run(stored / "run", Comm())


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
