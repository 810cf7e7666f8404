"""The same command again goes on as if nothing had happened."""

import inspect
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from functools import partial

import pytest
import torch
from support.harness import ROOT, SLOW, dsclip, shell, start, wait_until, words
from support.resuming import ADAM, LIVELY, assert_identical, checkpoints, history, resize_with_pillow
from support.samples import (
    OFFLOAD,
    architecture,
    ds_config,
    pairs,
    steps,
    weights,
    write_model,
    write_shard,
    write_shards,
)

from dsclip.storage.checkpoint import Checkpoint

pytestmark = pytest.mark.cuda

# Unlike Adam, it would show a state of the wrong scale.
MOMENTUM_SGD = {"optimizer": {"type": "SGD", "params": {"lr": 0.01, "momentum": 0.9}}}


def interrupted(unbroken, step, out):
    """The folder as a kill after this step's checkpoint would have left it, later rows included."""
    shutil.copytree(unbroken, out, ignore=shutil.ignore_patterns("model", "run.json"))
    for folder in checkpoints(out):
        if int(folder.name[5:]) > step:
            shutil.rmtree(folder)
    return out


@pytest.mark.parametrize(
    ("world", "layout"),
    [
        (1, {"stage": 0}),
        (2, {"stage": 1, "bf16": {"enabled": True}}),
        (
            1,
            {"stage": 2, "zero": OFFLOAD, "fp16": {"enabled": True, "initial_scale_power": 17, "loss_scale_window": 3}},
        ),
        (
            2,
            {
                "stage": 3,
                "scheduler": {"type": "WarmupDecayLR", "params": {"total_num_steps": "auto", "warmup_num_steps": 9}},
            },
        ),
    ],
)
def test_seven_steps_and_thirteen_equal_twenty(job, world, layout):
    job.use(pairs(50))
    options = {
        "steps": 20,
        "optim__warmup": None if "scheduler" in layout else 0,
        "save__every": 7,
        "save__keep": 9,
        "data__workers": 2,
        "data__val": write_shard(job.folder / "val.tar", pairs(8, first=50)),
        "eval__every": 7,
    }
    flags = job.flags(ds_config(8, 4, **ADAM, **layout), **LIVELY, **options)
    job.train_many([flags], world)
    resumed = interrupted(flags["out"], 7, job.folder / "resumed")
    job.train_many([flags | {"out": resumed}], world)
    assert_identical(resumed, flags["out"])
    ours, theirs = (Checkpoint(checkpoints(out)[-1]) for out in (resumed, flags["out"]))
    torch.testing.assert_close(ours.queue_slice(0), theirs.queue_slice(0), rtol=0, atol=0)


@pytest.mark.parametrize("resumptions", [[(1, 2)], SLOW([(1, 0), (4, 0)])])
def test_two_ranks_resume_on_one_and_on_four_at_every_stage(job, resumptions):
    from support import reference

    def flags(stage, micro, out):
        options = {"steps": 5, "save__every": 2, "save__keep": 9, "queue__size": 27, "data__augment": True}
        return job.flags(ds_config(16, micro, stage, **MOMENTUM_SGD), out=out, **options)

    saved = [job.folder / f"stage{stage}" for stage in range(4)]
    job.train_many([flags(stage, 8, out) for stage, out in enumerate(saved)], world=2)
    for world, shift in resumptions:
        copies = [interrupted(out, 2, job.folder / f"{out.name}-{world}-{shift}") for out in saved]
        job.train_many([flags((stage + shift) % 4, 2, out) for stage, out in enumerate(copies)], world)
        for copy, out in zip(copies, saved, strict=True):
            print(copy.name, reference.assert_same_update(job, copy, weights(out / "model")))
            assert [row["loss"] for row in steps(copy)] == pytest.approx([row["loss"] for row in steps(out)], rel=1e-5)


def kill_at_random_moments(job, kills, seed):
    """Every other kill aims at a save. Returns how many found one half written."""
    job.use(pairs(50))
    flags = job.flags(ds_config(16, 4, stage=1, **ADAM), steps=4 * kills + 4, save__every=2, data__workers=1, **LIVELY)
    rng, out, during_saves = random.Random(seed), flags["out"], 0

    def drafts():
        return list(out.glob("checkpoints/.step-*/weights*"))

    for kill in range(kills):
        ranks = start("train", flags, world=2)
        ranks.wait_for("length")
        if kill % 2:
            wait_until(drafts, "a save")
        else:
            time.sleep(rng.uniform(0, 0.4))
        ranks.signal(signal.SIGKILL)
        assert ranks.wait().codes == [-signal.SIGKILL] * 2
        during_saves += bool(drafts())
    dsclip("train", flags, world=2)
    dsclip("train", flags | {"out": job.folder / "unbroken"}, world=2)
    assert_identical(out, job.folder / "unbroken")
    return during_saves


def test_kills_at_random_moments_change_no_bit(job):
    kills = int(os.environ.get("DSCLIP_KILLS", 4))
    during_saves = kill_at_random_moments(job, kills, seed=0)
    print(f"{kills} kills, {during_saves} during a save")
    assert during_saves


def test_a_damaged_checkpoint_is_named_and_the_one_before_is_used(job):
    flags = job.flags(ds_config(**ADAM), steps=5, save__every=1, save__keep=4)
    dsclip("train", flags)
    assert [folder.name[-1] for folder in checkpoints(flags["out"])] == list("2345")
    out = interrupted(flags["out"], 5, job.folder / "damaged")
    (checkpoints(out)[-1] / "manifest.json").write_text("{")
    os.truncate(checkpoints(out)[-2] / "optimizer-exp_avg.0.safetensors", 1000)
    with (checkpoints(out)[-3] / "weights.0.safetensors").open("r+b") as file:
        file.seek(-3, os.SEEK_END)
        file.write(b"\xff")
    shutil.copytree(out, job.folder / "hopeless", ignore=shutil.ignore_patterns("step-*2"))
    text = dsclip("train", flags | {"out": out}).text
    assert all(f"step-00000000{n} cannot be used" in text for n in (3, 4, 5)) and "resuming after step 2" in text
    assert_identical(out, flags["out"])
    start("train", flags | {"out": job.folder / "hopeless"}).refused("No checkpoint")


def test_changes_are_refused_or_announced_and_a_finished_run_says_so(job):
    flags = job.flags(ds_config(lr=0.01), steps=3, save__minutes=1e-9)
    dsclip("train", flags)
    before = history(flags["out"])
    assert len(checkpoints(flags["out"])) == 2 and "is finished" in dsclip("train", flags).text
    job.use(pairs(33))
    for change, named in (
        ({"ds_config": job.flags(ds_config(16))["ds_config"]}, "batch: 32 -> 16"),
        ({"data.train": job.shard}, "data: 32 samples"),
        (
            {"model.name": write_model(job.folder / "wider", embed_dim=24)},
            "model.image.architecture.embed_dim: 16 -> 24",
        ),
        ({"seed": 1}, "--seed"),
    ):
        start("train", flags | change).refused(named)
    assert history(flags["out"]) == before
    assert "schedule.steps: 3 -> 6" in dsclip("train", flags | {"steps": 6}).text
    assert [row["step"] for row in steps(flags["out"])] == [1, 2, 3, 4, 5, 6]


def test_a_newer_format_is_refused_and_left_alone(job):
    flags = job.flags()
    dsclip("train", flags)
    manifest = checkpoints(flags["out"])[0] / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format": 99}))
    start("train", flags | {"steps": 2}).refused("newer dsclip")
    assert manifest.exists()


def _register_a_tag(model):
    """A published model whose name has the wrong activation, as OpenAI's have. It must stand alone as source text."""
    import open_clip

    open_clip.add_model_config(f"{model}/ViT-S-32.json")
    tag = {"file": f"{model}/open_clip_model.safetensors", "quick_gelu": True, "resize_mode": "squash"}
    open_clip.pretrained._PRETRAINED["ViT-S-32"] = {"openai": tag}


def _as_the_release(model):
    _register_a_tag(model)
    resize_with_pillow()


@pytest.mark.parametrize(("release", "main"), [("cee0b84", "dsclip.cli"), ("7e8674d", "dsclip.commands.main")])
def test_a_run_that_a_release_left_halfway_ends_bit_for_bit_as_it_would_have(job, release, main):
    """The release's own code runs here, since another machine or torch rounds otherwise than a stored result."""
    archive = job.folder / "release.tar"
    if subprocess.run(["git", "archive", "--output", archive, release, "dsclip"], cwd=ROOT).returncode:
        pytest.skip("this checkout has no history")
    shutil.unpack_archive(archive, job.folder / "release")
    model = write_model(job.folder / "published")
    (model / "ViT-S-32.json").write_text(json.dumps(architecture()))
    config, shards = ds_config(16, 4, stage=2, **ADAM), write_shards(job.folder / "shards", [9, 18, 5])
    flags = job.flags(config, steps=6, save__every=3, data__train=shards, **LIVELY)
    flags |= {"model.name": "ViT-S-32", "model.pretrained": "openai"}
    plain = {"step.shortcuts": False}  # they round otherwise in each release, and cee0b84 has none
    program = f"{inspect.getsource(_register_a_tag)}\n_register_a_tag('{model}')\nfrom {main} import main\nmain()"
    typed = words(flags if release == "cee0b84" else flags | plain)
    shell(sys.executable, "-c", program, "train", *typed, cwd=job.folder / "release", PYTHONPATH="")
    assert json.loads((flags["out"] / "run.json").read_text())["format"] == 1  # so it was the old code

    out, resumed = flags["out"], partial(_as_the_release, model)
    for step in (3, 4):  # the second time from today's own checkpoint
        out = interrupted(out, step, job.folder / f"resumed-{step}")
        changes = plain | {"out": out, "save.every": 1, "save.keep": 9}
        assert f"resuming after step {step}" in dsclip("train", flags | changes, before=resumed).text
        torch.testing.assert_close(weights(out / "model"), weights(flags["out"] / "model"), rtol=0, atol=0)
        for then, now in zip(history(flags["out"]), history(out), strict=True):
            assert now["embedding_spread"] == pytest.approx(then.pop("embedding_spread"), rel=1e-4)
            assert then.items() <= now.items()
    written = json.loads((out / "model/open_clip_config.json").read_text())
    assert written["model_cfg"].get("quick_gelu", False) == (release != "cee0b84")
