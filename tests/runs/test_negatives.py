"""Hard negatives: reading them, and the losses with them."""

import math

import pytest
import torch
from support import reference
from support.harness import SLOW, dsclip, on_ranks, start
from support.losses import WIDTH, sigmoid_loss, unit
from support.reference import assert_same_update
from support.samples import ds_config, pairs, steps, write_model

from dsclip.dist.comm import join_ranks
from dsclip.objective.infonce import infonce
from dsclip.objective.tiles import HardNegatives


def _losses_on_this_rank():
    comm = join_ranks()
    torch.manual_seed(0)
    for tile, drop, has_groups in ((5, 0, False), (64, 0, True), (3, 0.4, True), (7, 0.4, False)):
        leaves = [unit(12, WIDTH), unit(12, WIDTH), unit(18, WIDTH), torch.tensor(math.log(20)), torch.tensor(-3.0)]
        images, texts, wrong, log_scale, bias = (leaf.requires_grad_() for leaf in leaves)
        groups, kept, counted = (
            torch.randint(4, (12,)) * 2**40 * has_groups,
            torch.rand(12) >= drop,
            torch.rand(18) > 0.3,
        )
        own = [comm.local_rows(images.detach()), comm.local_rows(texts.detach()), log_scale.detach().exp()]
        options = {"comm": comm, "relevant": comm.local_rows(kept) if drop else None, "tile": tile}
        options["groups"] = comm.local_rows(groups) if has_groups else None
        options["negatives"] = HardNegatives(comm.local_rows(wrong.detach()), comm.local_rows(counted))
        for found, added in ((infonce(*own, **options), None), (sigmoid_loss(*own, bias.detach(), **options), bias)):
            embeddings = images[kept], texts[kept], wrong[counted]
            dense = reference.loss_with_negatives(*embeddings, log_scale.exp(), added, groups[kept])
            *rows, of_scale, of_bias = torch.autograd.grad(dense, leaves, materialize_grads=True)
            scalars = [found.loss, found.log_scale_gradient, torch.as_tensor(found.bias_gradient)]
            torch.testing.assert_close(scalars, [dense, of_scale, of_bias], rtol=1e-4, atol=3e-5)
            expected = dict(zip(("image", "text", "negatives"), map(comm.local_rows, rows), strict=True))
            torch.testing.assert_close(found.gradients, expected, rtol=1e-4, atol=3e-5)


@pytest.mark.parametrize("world", [1, 2, 3])
def test_tiled_losses_with_hard_negatives_equal_dense_ones(world):
    on_ranks(world, _losses_on_this_rank)


@pytest.mark.parametrize("world", [1, 2, SLOW(3)])
@pytest.mark.cuda
def test_a_step_with_hard_negatives_equals_the_dense_reference(job, world):
    job.model = write_model(job.folder / "biased", init_logit_bias=-5.0)
    job.use_with_negatives(pairs(30))
    softmax = {"loss__kind": "softmax", "queue__size": 12, "filter__share": 0.25, "filter__after": 0}
    cases = [(softmax, {"queue": 12, "drop": 0.25}), ({}, {"sigmoid": True})]
    cases += [({"model__lock_text": True}, {"sigmoid": True, "locked": reference.TEXT})] * (world == 2)
    runs = [
        job.flags(ds_config(18, 3, (world + index) % 4, lr=0.05), data__negatives="wrong", steps=2, **flags)
        for index, (flags, _) in enumerate(cases)
    ]
    job.train_many(runs, world)
    for flags, (_, options) in zip(runs, cases, strict=True):
        expected, losses = reference.train(job, 18, steps=2, lr=0.05, negatives=True, **options)
        assert_same_update(job, flags["out"], expected)
        assert [row["loss"] for row in steps(flags["out"])] == pytest.approx(losses, rel=1e-4)


@pytest.mark.cuda
def test_the_commands_keep_count_and_verify_them(job):
    job.use_with_negatives(pairs(32))
    data = {"data.negatives": "wrong", "data.workers": 0}
    dsclip(f"pack {job.shard}", data | {"out": job.folder / "packed"})
    data["data.negatives"] = "negatives"
    checked = dsclip(f"check {job.folder / 'packed'} --json", data | {"model.name": job.model, "out": job.folder / "c"})
    assert checked.json["hard_negatives"] == 48
    out = job.train(data__negatives="wrong", data__max_negatives=1, data__val=job.val)
    assert steps(out)[0]["hard_negatives"] == 24
    assert dsclip("verify --json", job.flags(data__negatives="wrong")).json["passed"]
    start("train", job.flags(data__negatives="wrong", step__cache=False)).refused("--step.cache true")
