"""A pair's copy is never its negative, and the health checks know it."""

import random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from support import reference
from support.losses import unit
from support.samples import ds_config, encoded, pairs, steps, write_model
from support.sources import lay_out

from dsclip.dist.comm import Comm
from dsclip.objective import similarity
from dsclip.objective.groups import positive_groups

KEYS = st.lists(st.tuples(st.integers(0, 12), st.integers(0, 12)), min_size=2, max_size=12)


@given(KEYS)
def test_groups_and_their_similarities_equal_the_dense_ones(keys):
    columns = torch.tensor(keys).T
    expected = reference.linked(*([key or object() for key in column.tolist()] for column in columns))
    same, groups = expected[:, None] == expected, positive_groups(list(columns), Comm())
    found = torch.zeros(len(keys)) if groups is None else groups
    assert torch.equal(((found[:, None] == found) & (found != 0)).fill_diagonal_(True), same)
    images, texts = unit(len(keys), 4), unit(len(keys), 4)
    measured = similarity.measure(images, texts, Comm(), groups=groups)
    assert measured.positives_per_pair == pytest.approx(float(same.sum(1).float().mean()))
    if not same.all():
        assert measured.negative == pytest.approx(float((images @ texts.T)[~same].mean()), abs=1e-5)


@pytest.mark.parametrize("world", [1, 2])
def test_steps_with_copies_equal_the_dense_twin(job, world):
    made = pairs(20)
    made[3], made[4], made[5] = made[0], (made[1][0], "another caption"), (made[5][0], made[2][1])
    job.use(made)  # so a batch of 32 also holds most pairs twice
    job.model = write_model(job.folder / "biased", init_logit_bias=-3)
    softmax = {"loss__kind": "softmax"}
    cases = [
        (softmax, {}),
        (softmax | {"loss__equal_captions": False}, {"equal_captions": False}),
        (softmax | {"queue__size": 40}, {"queue": 40}),
        (softmax | {"step__cache": False}, {"cache": False, "micro": 8}),
        ({}, {"sigmoid": True}),
        ({"step__shortcuts": False}, {"sigmoid": True}),
    ]
    runs = [job.flags(ds_config(lr=0.1), steps=2, **flags) for flags, _ in cases]
    job.train_many(runs, world)
    for flags, (_, options) in zip(runs, cases, strict=True):
        expected, losses = reference.train(job, steps=2, lr=0.1, **options)
        reference.assert_same_update(job, flags["out"], expected, bound=1e-3)
        assert [row["loss"] for row in steps(flags["out"])] == pytest.approx(losses, rel=1e-4)


def test_from_scratch_only_copies_of_an_image_are_positives(job):
    made, scratch = pairs(32), {"model__name": job.model / "open_clip_config.json"}
    job.use([(png, ("a dog", "two cats")[n % 2]) for n, (png, _) in enumerate(made)])
    assert "positives_per_pair" not in steps(job.train(**scratch))[0]
    job.use([(made[n // 2][0], caption) for n, (_, caption) in enumerate(made)])
    assert steps(job.train(**scratch))[0]["positives_per_pair"] == 2


@pytest.mark.parametrize(("loss", "sizes"), [("softmax", (194, 6)), ("sigmoid", (194, 6)), ("sigmoid", (90, 60, 50))])
def test_labels_and_uneven_classes_are_no_collapse(job, loss, sizes):
    rng, files = random.Random(0), {}
    for channel, (name, size) in enumerate(zip(("red", "green", "blue"), sizes, strict=False)):
        for number in range(size):
            colour = tuple(rng.randrange(90) + 150 * (each == channel) for each in range(3))
            files[f"{name}/{number}.png"] = encoded(Image.new("RGB", (16, 16), colour))
    options = {"data__train": lay_out(job.folder / "classes", files), "loss__kind": loss, "optim__lr": 1e-3}
    out = job.train(ds_config(16, 16, optimizer=None), steps=200, save__keep=0, **options)
    assert (out / "model").is_dir() and "diverged" not in job.last.text and "collapsed" not in job.last.text
