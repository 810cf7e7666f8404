"""A run that diverges goes back to its last healthy checkpoint, and one that learnt nothing is no success."""

import json
import os
import shutil
import signal
import time
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from support.faults import before_each_step
from support.harness import allow_fp16, dsclip, on_ranks, start, words
from support.resuming import assert_identical, checkpoints
from support.samples import ds_config, steps, weights

from dsclip import QueueConfig, TrainConfig
from dsclip.run.health import HealthMonitor
from dsclip.run.health_state import HealthState
from dsclip.run.resumption import newest_healthy

ADAM = {"optimizer": {"type": "AdamW", "params": {"lr": "auto"}}}
GOOD = {"optim.lr": 3e-3}


def saved(out):
    return [name.replace("step-0000000", "") for name in sorted(os.listdir(out / "checkpoints")) if name != "start"]


def _fit_each(runs):
    """What each run ends with: None, or its error."""
    from dsclip import UserError, fit
    from dsclip.cli.parsing import parse

    allow_fp16()
    outcomes = []
    for flags in runs:
        try:
            fit(parse("train", words(flags))[0])
            outcomes.append(None)
        except UserError as error:
            outcomes.append(str(error))
    return outcomes


def fit_each(*runs):
    return on_ranks(1, _fit_each, runs)[0]


def twenty_good_steps(job, world=1, stage=0, **options):
    flags = job.flags(ds_config(micro=32 // world, stage=stage, **ADAM), steps=20, **options) | GOOD
    dsclip("train", flags, world=world)
    return flags


@pytest.mark.parametrize(("world", "stage", "keep"), [(1, 0, 1), (2, 1, 2)])
@pytest.mark.cuda
def test_the_advice_goes_on_from_the_last_healthy_checkpoint(job, world, stage, keep):
    flags = twenty_good_steps(job, world, stage, save__keep=keep)
    out, twin = flags["out"], shutil.copytree(flags["out"], job.folder / "never diverged")
    ruinous = flags | {"steps": 99, "optim.lr": 1e30, "save.every": 1}
    start("train", ruinous, world).refused("diverged at step 22", "Lower --optim.lr", "goes on from step 20")
    assert saved(out) == [f"diverged-{step}" for step in (29, 30)[-keep:]] + ["20"]
    torch.testing.assert_close(weights(out / "model"), weights(twin / "model"), rtol=0, atol=0)
    job.train_many([flags | {"steps": 23}, flags | {"steps": 23, "out": twin}], world)
    assert_identical(out, twin)


def _wait_in_step_26(step, number):
    if number == 26:
        print("waiting", flush=True)
        time.sleep(1000)


def test_a_run_that_is_stopped_while_it_diverges_goes_back(job):
    flags = twenty_good_steps(job)
    ruinous = flags | {"steps": 99, "optim.lr": 1e30, "save.every": 1}
    ranks = start("train", ruinous, before=partial(before_each_step, _wait_in_step_26))
    ranks.wait_for("waiting")
    ranks.signal(signal.SIGINT)
    ranks.wait()
    # Without health.json, a run is judged by its metrics.
    stored = shutil.copytree(flags["out"], job.folder / "stored", ignore=shutil.ignore_patterns("health.json"))
    for out in (flags["out"], stored):
        assert saved(out) == ["20", "24", "25"]
        start("train", flags | {"out": out, "seed": 1}).refused("a different run")
        assert saved(out) == ["20", "24", "25"]
        assert "goes back to step 20" in dsclip("train", flags | {"out": out, "steps": 22}).text
        assert saved(out) == ["diverged-24", "diverged-25", "20", "22"]
        assert [row["skipped"] for row in steps(out)] == [False] * 22


def test_a_collapse_with_a_finite_loss_fails_and_only_a_remedy_goes_back(job):
    flags = twenty_good_steps(job)
    ruinous = flags | {"steps": 30, "optim.lr": 10, "save.every": 1}
    ranks = start("train", ruinous).refused("may recover", "all the same", "goes on from step 20")
    assert "Finished" not in ranks.text and not any(row["skipped"] for row in steps(flags["out"]))
    assert "resuming after step 30" in start("train", ruinous).refused("all the same").text
    assert saved(flags["out"]) == ["20", "29", "30"]
    exported = dsclip(f"export {flags['out']} --json", {"out": job.folder / "exported"})
    assert exported.json["step"] == 20 and "diverged at step 22" in exported.text
    assert "resuming after step 20" in dsclip("train", ruinous | GOOD).text
    assert steps(flags["out"])[-1]["loss"] < steps(flags["out"])[19]["loss"]


def _not_finite_from_step_21(step, number):
    if number == 21:
        step.towers.image.register_forward_hook(lambda _, __, output: output * torch.nan)


def test_a_checkpoint_that_was_healthy_survives_a_fault_right_after_resuming(job):
    flags = twenty_good_steps(job, save__keep=1)
    faulty = partial(before_each_step, _not_finite_from_step_21)
    start("train", flags | {"steps": 99, "save.every": 3}, before=faulty).refused("goes on from step 20")
    assert "resuming after step 20" in dsclip("train", flags | {"steps": 21}).text


def test_nine_steps_at_a_ruinous_learning_rate_fail_and_the_advice_starts_again(job):
    flags = job.flags(ds_config(**ADAM), steps=9, optim__lr=1e30)
    ranks = start("train", flags).refused("not finite for 8 steps", "starts again")
    assert "Finished" not in ranks.text and not (flags["out"] / "model").exists() and not checkpoints(flags["out"])
    dsclip("train", flags | GOOD)
    assert [row["skipped"] for row in steps(flags["out"])] == [False] * 9


def fp16(power):
    return ds_config(stage=1, lr=0.01, fp16={"enabled": True, "initial_scale_power": power})


def test_a_run_that_learnt_nothing_fails_with_its_cause(job):
    runs = {
        "last weights give no finite embeddings": job.flags(ds_config(**ADAM), optim__lr=1e30),
        'Lower "optimizer.params.lr"': job.flags(ds_config(lr=1e30), steps=5, save__keep=0),
        "the same command with --out runs/": job.flags(ds_config(lr=1e30), steps=5, out=None),
        '"fp16.initial_scale_power" to at most 28': job.flags(fp16(32), steps=5),
        "dropped almost every pair for 2 steps": job.flags(steps=2, filter__threshold=2, filter__after=0),
    }
    job.use([(job.pairs[0][0] + bytes(n), caption) for n, (_, caption) in enumerate(job.pairs)])  # alike, no copies
    runs["the embeddings have collapsed"] = job.flags(ds_config(8, lr=0.0), steps=20)
    for (cause, flags), error in zip(runs.items(), fit_each(*runs.values()), strict=True):
        assert cause in str(error)
        assert not flags["out"] or "finished" not in json.loads((flags["out"] / "run.json").read_text())


def test_captions_that_tell_nothing_about_their_images_fail(job):
    job.use([(image, caption) for image, _ in job.pairs[:4] for _, caption in job.pairs[:4]])
    (error,) = fit_each(job.flags(ds_config(16, 16, lr=1e-4), steps=100))
    assert "no nearer to its own caption" in error


def test_many_steps_that_fp16_skips_get_a_notice(job):
    out = job.train(fp16(32), before=allow_fp16, steps=30)
    skipped = next(row["step"] for row in steps(out) if not row["skipped"]) - 1
    assert f"{skipped} of the last {skipped + 1} steps were skipped" in job.last.text
    assert "initial_scale_power" in job.last.text and "of the run's 30 steps were skipped" in job.last.text


def test_an_export_of_a_failed_run_without_checkpoints_takes_its_best(job):
    flags = job.flags(ds_config(**ADAM), steps=20, save__keep=0, data__val=job.val) | GOOD
    dsclip("train", flags)
    record = json.loads((flags["out"] / "run.json").read_text())
    assert newest_healthy(flags["out"], needs_checkpoint=False).name == "model"
    del record["finished"]
    (flags["out"] / "run.json").write_text(json.dumps(record))
    assert newest_healthy(flags["out"], needs_checkpoint=False).name == "best"


def test_a_filter_that_keeps_almost_nothing_stops_the_run_where_it_began(job):
    flags = job.flags(ds_config(lr=0.01), steps=100, filter__threshold=0.99, filter__after=3, save__every=5)
    stopped = start("train", flags, world=2).refused("almost every pair for 10 steps", "from step 3, the last healthy")
    last = steps(flags["out"])[-1]
    assert last["step"] == 13 and f"the highest {last['filter_highest_similarity']:.2f}" in stopped.text
    assert last["positive_similarity"] < last["filter_highest_similarity"] < 0.99
    text = dsclip("train", flags | {"filter.threshold": None, "filter.share": 0.25, "steps": 6}).text
    assert "resuming after step 3" in text
    assert [row["filtered_pairs"] for row in steps(flags["out"])] == [0, 0, 0, 8, 8, 8]


@pytest.mark.parametrize(
    ("momentum", "age", "margin", "advice"),
    [
        (0.99, None, 0.05, None),  # the queue still holds the first steps' keys
        (0.99, 32, 0.3, None),
        (0.99, 32, 0.02, "Lower --queue.size"),
        (0.0, 32, 0.02, "Set --queue.momentum 0.99"),
    ],
)
def test_a_drifting_queue_is_an_alarm_only_if_nothing_is_learnt(capsys, momentum, age, margin, advice):
    """The figures are those of dsclip-small on Flickr8k, with queues of 65,536 and 4,096."""
    spec = SimpleNamespace(config=TrainConfig(queue=QueueConfig(4096, momentum)), settings=None)
    health = HealthMonitor(spec, HealthState(1.0, margin=margin), saver=None)
    for step in range(150, 400):
        health._warn_of_stale_queue({"step": step, "queue_drift": 0.4, "queue_age": age or step / 2})
    said = capsys.readouterr().err
    assert advice in said if advice else not said
