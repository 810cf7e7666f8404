"""Runs with the queue equal a plain loop with a second model and a list."""

import pytest
from support import reference
from support.harness import ROOT, on_ranks, start, words
from support.reference import assert_same_update
from support.samples import OFFLOAD, ds_config, pairs, steps, weights

from dsclip.cli.parsing import parse

pytestmark = pytest.mark.cuda


PARTITIONED = {"stage3_param_persistence_threshold": 0}


@pytest.mark.parametrize(
    ("world", "layout", "cache"),
    [
        (1, {"stage": 0}, True),
        (2, {"stage": 1}, True),
        (3, {"stage": 2}, True),
        (2, {"stage": 3}, True),
        (1, {"stage": 1, "zero": OFFLOAD}, False),
        (2, {"stage": 3, "zero": OFFLOAD | PARTITIONED}, False),
        (3, {"stage": 0}, False),
    ],
)
def test_steps_before_and_after_the_queue_wraps(job, world, layout, cache):
    flags = {"queue__size": 29, "queue__momentum": 0.7, "step__cache": cache, "filter__share": 0.2, "filter__after": 0}
    out = job.train(ds_config(12, 2, lr=0.02, **layout), world, steps=5, **flags)
    expected, losses = reference.train(job, 12, 5, 0.02, queue=29, momentum=0.7, cache=cache, drop=0.2)
    assert [row["loss"] for row in steps(out)] == pytest.approx(losses, rel=1e-4)
    assert_same_update(job, out, expected)
    assert [row["queue_fill"] for row in steps(out)] == pytest.approx([10 / 29, 20 / 29, 1, 1, 1])
    assert {row["filtered_pairs"] for row in steps(out)} == {2}


@pytest.mark.parametrize("layout", [{"stage": 1}, {"stage": 2, "zero": OFFLOAD}, {"stage": 3}])
def test_momentum_keys_in_bf16(job, layout):
    config = ds_config(16, 4, lr=0.02, bf16={"enabled": True}, **layout)
    out = job.train(config, world=2, steps=4, queue__size=24, queue__momentum_on_host=True)
    expected, losses = reference.train(job, 16, 4, 0.02, queue=24)
    assert [row["loss"] for row in steps(out)] == pytest.approx(losses, rel=2e-2)
    assert_same_update(job, out, expected, 1e-1)


def test_momentum_zero_queues_the_towers_own_embeddings_with_a_warning(job):
    out = job.train(ds_config(16, lr=0.02), steps=3, queue__size=8, queue__momentum=0)
    assert "--queue.momentum 0" in job.last.text
    assert_same_update(job, out, reference.train(job, 16, 3, 0.02, queue=8, momentum=0)[0])


def test_a_sample_that_comes_again_is_masked(job):
    job.use(pairs(64))
    rows = steps(job.train(ds_config(16, lr=0.01), steps=None, epochs=3, queue__size=256))
    assert [row["masked_pairs"] for row in rows] == [0] * 4 + [16] * 4 + [32] * 4
    assert rows[-1]["queue_age"] == pytest.approx(5.5)


def test_sampling_does_not_depend_on_the_ranks(job):
    flags = {"steps": 4, "queue__size": 40, "temperature__mode": "adaptive"}
    one, two = (job.train(ds_config(16, 4, lr=0.02), world, queue__sample=7, **flags) for world in (1, 2))
    assert_same_update(job, two, weights(one / "model"))
    assert steps(one)[-1]["loss"] < steps(job.train(ds_config(16, 4, lr=0.02), **flags))[-1]["loss"]
    assert len({row["logit_scale"] for row in steps(two)}) == 4


def test_a_fixed_temperature_stays(job):
    rows = steps(job.train(steps=3, temperature__mode="fixed", temperature__start=0.05))
    assert [row["logit_scale"] for row in rows] == pytest.approx([20] * 3)


@pytest.mark.parametrize("cache", [True, False])
def test_the_filter_may_drop_every_pair(job, cache):
    flags = {"filter__threshold": 2, "filter__after": 1, "queue__size": 64, "step__cache": cache}
    rows = steps(job.train(ds_config(stage=2), world=2, steps=3, **flags))
    assert [(row["filtered_pairs"], row["queue_fill"]) for row in rows] == [(0, 0.5), (32, 0.5), (32, 0.5)]
    assert rows[-1]["loss"] == 0


def test_keys_that_show_their_age_are_noticed_and_momentum_keys_do_not(job):
    job.use(pairs(512))
    adam = ds_config(16, 16, optimizer={"type": "Adam", "params": {"lr": 3e-3}})
    for momentum in (0, 0.99):
        flags = job.flags(adam, steps=120, queue__size=256, queue__momentum=momentum, step__cache=False)
        text = start("train", flags).wait().text
        assert ("by their age" in text) == ("Set --queue.momentum 0.99" in text) == (momentum == 0)


def _passes_and_averages(flags):
    from dsclip import fit
    from dsclip.models.towers.pair import Towers
    from dsclip.step.step import Step
    from dsclip.step.terms.ema import EmaEncoders

    rows, averaged, forward, follow = {"image": 0, "text": 0}, [], Towers.forward, EmaEncoders.update

    def counting(self, side, inputs):
        rows[side] += len(inputs) * bool(stepping)
        return forward(self, side, inputs)

    def measuring(self, updates):
        averaged.append(sum(vector.numel() for vector in self.weights))
        follow(self, updates)

    def in_step(step, *given):
        stepping.append(True)
        pending = gradient(step, *given)
        stepping.clear()
        return pending

    stepping, gradient = [], Step.gradient
    Towers.forward, EmaEncoders.update, Step.gradient = counting, measuring, in_step
    fit(parse("train", words(flags))[0])
    return rows, averaged


@pytest.mark.parametrize(
    ("cache", "sides", "image_forwards", "text_forwards"),
    [
        (True, None, 2, 2),
        (True, "both", 3, 3),
        (True, "text", 2, 3),
        (False, None, 1, 1),
        (False, "both", 2, 2),
        (False, "text", 1, 2),
    ],
)
def test_each_mode_costs_what_the_table_says(job, cache, sides, image_forwards, text_forwards):
    """The backward pass adds two forwards' worth. With the cache, the last chunk of 8 is not replayed."""
    flags = job.flags(step__cache=cache, queue__size=8 if sides else 0, queue__sides=sides)
    ((rows, _),) = on_ranks(1, _passes_and_averages, flags)
    assert rows == {"image": 32 * image_forwards - 8 * cache, "text": 32 * text_forwards}


def test_a_locked_tower_runs_once_and_has_no_average(job):
    ((rows, averaged),) = on_ranks(1, _passes_and_averages, job.flags(queue__size=8, model__lock_text=True))
    assert rows["text"] == 32
    assert averaged == [sum(t.numel() for name, t in weights(job.model).items() if name.startswith("visual."))]


def test_the_main_recipe_is_the_headline():
    config, _ = parse("train", ["--config", str(ROOT / "recipes/main.yaml")])
    assert (config.model.name, config.ds_config, config.queue.size) == ("ViT-B-32", "24gb-bf16", 65536)
    assert config.queue.sides == "text"


def test_two_locked_towers_are_refused_with_a_queue_too(job):
    flags = job.flags(queue__size=8, model__lock_image=True, model__lock_text=True)
    start("train", flags).refused("Both towers are locked")
