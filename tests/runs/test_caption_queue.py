"""A queue of captions equals a plain loop with a second model and a list, wherever it runs and resumes."""

import json

import pytest
import torch
from support import reference
from support.harness import SLOW, dsclip, start
from support.reference import assert_same_update
from support.samples import OFFLOAD, ds_config, pairs, steps, weights

from dsclip import load_recipe
from dsclip.storage.checkpoint import Checkpoint

pytestmark = pytest.mark.cuda


BATCH, MICRO, STEPS, LR = 12, 3, 5, 0.02
CAPTIONS = {"steps": STEPS, "queue__size": 29, "queue__momentum": 0.7, "queue__sides": "text"}
PARTITIONED = {"stage3_param_persistence_threshold": 0}


def plain_twin(job, cache, **options):
    options = {"queue": 29, "momentum": 0.7, "sides": "text"} | options
    return reference.train(job, BATCH, STEPS, LR, None if cache else MICRO, cache=cache, **options)


def assert_as_the_twin(job, out, twin):
    expected, losses = twin
    assert [row["loss"] for row in steps(out)] == pytest.approx(losses, rel=1e-4), out.name
    assert_same_update(job, out, expected)


@pytest.mark.parametrize(("world", "resumed_on"), [(2, 1), (1, 2), SLOW(1, 1), SLOW(2, 2)])
def test_every_stage_equals_the_twin_also_across_a_resume(job, world, resumed_on):
    """The queue wraps after the resume, and samples come again. Each run resumes at the next stage."""
    twins = {cache: plain_twin(job, cache) for cache in (True, False)}
    cases = [(stage, cache) for stage in range(4) for cache in twins]

    def flags(stage, cache, **more):
        config = ds_config(BATCH, MICRO, stage, PARTITIONED if stage == 3 else None, LR)
        return job.flags(config, step__cache=cache, save__every=1, save__keep=9, **CAPTIONS, **more)

    unbroken = [flags(*case) for case in cases]
    job.train_many(unbroken, world)
    copies = [job.copy_up_to(run["out"], 2) for run in unbroken]
    resumed = [flags((stage + 1) % 4, cache, out=out) for (stage, cache), out in zip(cases, copies, strict=True)]
    job.train_many(resumed, resumed_on)
    for run in unbroken + resumed:
        assert_as_the_twin(job, run["out"], twins[run["step.cache"]])


def test_offload_the_filter_locked_towers_and_no_momentum(job):
    """With a locked image tower, queued captions alone would teach nothing, so both sides are queued."""
    variants = [
        ({"filter__share": 0.34, "filter__after": 0}, {"drop": 0.34}),
        ({"queue__momentum": 0}, {"momentum": 0}),
        ({"queue__balance": False}, {"balance": False}),
        ({"model__lock_text": True}, {"locked": reference.TEXT}),
        ({"model__lock_image": True}, {"locked": "visual.", "sides": "both"}),
    ]
    cases = [(cache, *variant) for cache in (True, False) for variant in variants]
    config = ds_config(BATCH, MICRO, 1, OFFLOAD, LR)
    runs = [job.flags(config, step__cache=cache, **CAPTIONS | changes) for cache, changes, _ in cases]
    job.train_many(runs, world=2)
    for run, (cache, _, options) in zip(runs, cases, strict=True):
        assert_as_the_twin(job, run["out"], plain_twin(job, cache, **options))


@pytest.mark.parametrize("cache", [True, False])
def test_a_sample_that_comes_again_is_masked_once(job, cache):
    job.use(pairs(32))
    flags = CAPTIONS | {"steps": 6, "queue__size": 256, "step__cache": cache}
    rows = steps(job.train(ds_config(16, 4, lr=0.01), world=2, **flags))
    assert [row["masked_pairs"] for row in rows] == [0, 0, 16, 16, 32, 32]


def test_only_captions_are_stored_and_the_ema_still_exports_as_a_whole_model(job):
    out, averages = job.train(ds_config(BATCH, MICRO, 2, lr=LR), world=2, **CAPTIONS), {}
    assert "a queue of 29 captions" in job.last.text
    (saved,) = out.glob("checkpoints/step-*")
    assert json.loads((saved / "manifest.json").read_text())["format"] == 5
    assert Checkpoint(saved).queue_slice(0).keys() == {"text", "sample", "caption", "step"}
    assert not any(b"visual." in path.read_bytes() for path in saved.glob("momentum.*"))

    dsclip(f"export {out}", {"momentum": True, "out": job.folder / "averaged"})
    plain_twin(job, cache=True, averages=averages)
    text_tower = {name: tensor for name, tensor in averages.items() if name.startswith(reference.TEXT)}
    exported = reference.load(job.folder / "averaged")[0].state_dict()
    torch.testing.assert_close(exported, weights(out / "model") | text_tower, rtol=0, atol=1e-5)


def test_a_run_cannot_change_its_sides(job):
    flags = job.flags(**CAPTIONS | {"steps": 1})
    dsclip("train", flags)
    start("train", flags | {"steps": 2, "queue.sides": "both"}).refused("--queue.sides: text -> both")


@pytest.mark.parametrize("cache", [True, False])
def test_verify_covers_it(job, cache):
    flags = job.flags(ds_config(stage=1), step__cache=cache, pairs=8, **CAPTIONS)
    verdict = dsclip("verify --json", flags).json
    assert verdict["passed"] and "ema" in verdict["errors"]


@pytest.mark.parametrize("world", [1, 2])
def test_the_dynamic_recipe_equals_the_twin(job, world):
    """The recipe's own settings at a tiny size. The queue wraps, and the filter starts after the second step."""
    recipe = load_recipe("dynamic")
    micro, batch = 8, 64  # so that the filter drops a pair on each rank
    job.use(pairs(STEPS * batch))
    sizes = {"step__batch": batch, "queue__size": 100, "queue__sample": 75, "filter__after": 2, "steps": STEPS}
    flags = job.flags(ds_config(batch, micro, 1, lr=LR), **sizes) | {"config": "dynamic"}
    job.train_many([flags], world)
    out = flags["out"]
    twin = reference.train(
        job,
        *(batch, STEPS, LR, micro),
        queue=100,
        ranks=world,
        cache=False,
        drop=recipe.filter.share,
        sides="text",
        sample=75,
        filter_after=2,
        adaptive=True,
    )
    assert_as_the_twin(job, out, twin)
    assert [row["filtered_pairs"] for row in steps(out)] == [0, 0, 2, 2, 2]
