"""What the first release saved under "round_robin_gradients" is repaired, or named as damaged.

stored/round-robin is a run of that release on 2 ranks, with the weights of the same run without the key.
"""

import itertools
import json
import os
import shutil
import time

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from support import many_runs
from support.harness import ROOT, Ranks, dsclip, on_ranks, start, words
from support.resuming import resize_with_pillow
from support.samples import OFFLOAD, WEIGHTS, contents, ds_config, weights

from dsclip.dist.comm import Comm
from dsclip.errors import UserError
from dsclip.migrate.repair import harm_to_checkpoint, repair_before_reading
from dsclip.migrate.round_robin import Harm, RoundRobin, harm_to_run
from dsclip.migrate.runs import repair_for_resuming, upgrade_checkpoints
from dsclip.models.loading.weights import read_weights
from dsclip.storage.checkpoint import Checkpoint, DamagedCheckpoint, write_manifest
from dsclip.storage.run_folder import RunFolder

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
    write_manifest(stored / STEP_3, manifest, version=1)
    return Checkpoint(stored / STEP_3)


def is_repaired(stored):
    checkpoint = Checkpoint(stored / STEP_3)
    checkpoint.verify()
    found = [checkpoint.tensors("weights"), weights(stored / "run/model"), weights(stored / "run/best")]
    return [is_right(each, stored) for each in found] == [True] * 3


@pytest.mark.parametrize("opened", ["run", "run/checkpoints", STEP_3, "run/best"])
def test_a_run_is_repaired_once_whichever_part_is_opened(stored, opened, capsys):
    assert not is_right(Checkpoint(stored / STEP_3).tensors("weights"), stored)
    assert not is_right(weights(stored / "run/model"), stored)
    repair_before_reading(stored / opened)
    assert is_repaired(stored) and capsys.readouterr().err.count("had scrambled") == 3
    before = contents(stored)
    assert is_right(read_weights(stored / "run/best" / WEIGHTS), stored)
    assert contents(stored) == before and not capsys.readouterr().err


def upgrade(run):
    repair_for_resuming(run)
    upgrade_checkpoints(run)


def _upgrade_until_killed(run, changes):
    """Dies at once after so many files have been written, renamed or removed."""
    left = itertools.count(changes, -1)

    def dying(action):
        return lambda *given, **named: (action(*given, **named), next(left) or os._exit(9))[0]

    os.replace, os.unlink, os.chmod = map(dying, (os.replace, os.unlink, os.chmod))
    upgrade(run)


def test_a_kill_at_any_point_of_the_upgrade_loses_nothing(stored):
    def state(run):
        checkpoint = Checkpoint(run / "checkpoints/step-000000003")
        checkpoint.verify()
        tensors = [checkpoint.tensors(kind) for kind in ("weights", "momentum", "optimizer-momentum_buffer")]
        return [*tensors, weights(run / "model"), weights(run / "best")], checkpoint.manifest["identity"]

    whole = shutil.copytree(stored / "run", stored / "whole")
    upgrade(whole)
    for changes in itertools.count():
        run = shutil.copytree(stored / "run", stored / f"killed-{changes}")
        (code,) = Ranks(1, _upgrade_until_killed, run, changes).wait().codes
        state(run)  # it opens as it was left
        upgrade(run)
        torch.testing.assert_close(state(run)[0], state(whole)[0], rtol=0, atol=0)
        assert state(run)[1] == state(whole)[1]
        if code != 9:
            break
    assert code == 0 and changes > 10


def test_a_damaged_checkpoint_gets_no_new_checksums(stored):
    shutil.rmtree(stored / "run/model"), shutil.rmtree(stored / "run/best")
    file = stored / STEP_3 / "weights.1.safetensors"
    whole = file.read_bytes()
    file.write_bytes(whole[:-1] + b"?")
    upgrade(stored / "run")
    with pytest.raises(DamagedCheckpoint):
        Checkpoint(stored / STEP_3).verify()
    file.write_bytes(whole)
    upgrade(stored / "run")
    assert is_right(Checkpoint(stored / STEP_3).tensors("weights"), stored)


def test_it_exports_and_resumes_as_the_run_without_the_key(stored):
    copy = shutil.copytree(stored / "run", stored / "copy")
    dsclip(f"export {copy}/best", {"out": "exported"}, cwd=stored)
    assert is_right(weights(stored / "exported"), stored)
    assert (
        "repaired"
        in dsclip("train", {"config": "recipe.yaml", "steps": 6}, world=2, cwd=stored, before=resize_with_pillow).text
    )
    assert is_right(weights(stored / "run/model"), stored, step=6)
    assert is_right(Checkpoint(stored / "run/checkpoints/step-000000006").tensors("weights"), stored, step=6)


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
    assert {None: "unharmed", Harm.SAVES: "repaired", Harm.TRAINING: "damaged"}[
        harm_to_checkpoint(record(stored, changes))
    ] == outcome


def test_a_run_that_was_ruined_in_training_is_named_and_left_as_it_is(stored):
    record(stored, {"bf16.enabled": True})
    before = (stored / "run/model" / WEIGHTS).read_bytes()
    ranks = start("train", {"config": "recipe.yaml", "steps": 6}, world=2, cwd=stored)
    ranks.refused("damaged", "round_robin_gradients", "dsclip export")
    assert (stored / STEP_3).is_dir() and (stored / "run/model" / WEIGHTS).read_bytes() == before
    assert "is damaged" in dsclip("export run/model", {"out": "exported"}, cwd=stored).text
    start("train", {"config": "recipe.yaml", "steps": 6}, cwd=stored).refused("damaged")  # also once it is repaired


def _train_as_the_first_release(runs):
    """With the key passed on, and no check. Returns the weights that each run's towers end with."""
    from dsclip.engine.json import keys
    from dsclip.run.loop import Run
    from dsclip.run.scoring import Scoring
    from dsclip.storage import checkpoint, run_folder
    from dsclip.verify.self_check import SelfCheck

    keys.VERDICTS["zero_optimization.round_robin_gradients"] = keys.PassedOn(bool)
    checkpoint.write_manifest.__defaults__, run_folder.FORMATS, live = (1,), {}, []
    SelfCheck._require_equal_to_towers = lambda *_: None
    Scoring.is_due = lambda self, step: step == 0  # so that best/ is the starting model
    Run.finish = lambda run: live.append({n: p.data.clone() for n, p in run.step.engine.masters._parameters.items()})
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
    runs = [job.flags(config, data__val=job.val) for config, _ in cases]
    live = on_ranks(3, _train_as_the_first_release, [words(flags) for flags in runs])[0]
    for (config, expected), flags, held in zip(cases, runs, live, strict=True):
        checkpoint = Checkpoint(flags["out"] / "checkpoints/step-000000001")
        assert harm_to_run(checkpoint.manifest["identity"], flags["out"]) == expected, config
        repair_before_reading(flags["out"])
        found = Checkpoint(checkpoint.folder).tensors("weights")
        assert all(torch.equal(found[name].to(tensor.dtype), tensor) for name, tensor in held.items()), config
        best = read_weights(flags["out"] / "best" / WEIGHTS)
        assert all(torch.equal(best[name], tensor) for name, tensor in weights(job.model).items()), config


def test_a_scrambled_model_without_a_checkpoint_is_named(stored):
    shutil.rmtree(stored / "run/checkpoints")
    assert json.loads((stored / "run/run.json").read_text())["finished"]
    with pytest.raises(UserError, match="kept no checkpoint to repair it by"):
        repair_before_reading(stored / "run/model")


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


def _hold(run):
    RunFolder(run, Comm()).claim()
    print("holding", flush=True)
    time.sleep(1000)


def test_a_live_run_is_not_repaired_under_its_writer(stored):
    Ranks(1, _hold, stored / "run").wait_for("holding")
    with pytest.raises(UserError, match="Another live run"):
        read_weights(stored / "run/best" / WEIGHTS)
    assert harm_to_checkpoint(Checkpoint(stored / STEP_3))


def test_a_copied_checkpoint_is_repaired_without_touching_its_neighbours(stored):
    copy = shutil.copytree(stored / STEP_3, stored / "home/project/copy")
    repair_before_reading(copy)
    assert is_right(Checkpoint(copy).tensors("weights"), stored)
    assert all(path.is_relative_to(copy) for path in contents(stored / "home"))
