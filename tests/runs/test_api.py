"""The public names, used as a user's own loop would."""

import io
import os
import sys

import numpy as np
import pytest
import torch
from open_clip.loss import ClipLoss
from PIL import Image
from support import reference
from support.faults import SlowStore
from support.harness import Ranks, on_ranks, shell, words
from support.samples import ds_config, rows, steps
from support.towers import gradients
from torchvision import transforms

import dsclip


def test_the_cache_and_the_tiled_loss_in_ones_own_loop(model):
    clip, _, tokenizer = reference.load(model)
    pixels, tokens = torch.randn(32, 3, 16, 16), tokenizer([f"dog {number}" for number in range(32)])
    expected = ClipLoss()(*reference.embed(clip, pixels, tokens), clip.logit_scale.exp())
    expected.backward()
    scale_gradient, plain = clip.logit_scale.grad.item(), gradients(clip)
    for chunk in (32, 8, 5):
        towers = [
            (lambda part: clip.encode_image(part, normalize=True), pixels.split(chunk)),
            (lambda part: clip.encode_text(part, normalize=True), tokens.split(chunk + 1)),
        ]
        loss = dsclip.cached_backward(clip, towers, lambda a, b: dsclip.clip_loss(a, b, clip.logit_scale.exp()))
        assert (loss.item(), clip.logit_scale.grad.item()) == pytest.approx((expected.item(), scale_gradient), rel=1e-4)
        assert (gradients(clip) - plain).norm() < 1e-5 * plain.norm()


def test_the_loss_and_the_cache_come_without_the_trainer():
    program = "import dsclip, sys; dsclip.clip_loss, dsclip.cached_backward; print(*sys.modules)"
    imported = set(shell(sys.executable, "-c", program).split())
    assert "dsclip.api" in imported
    assert not imported & {"dsclip.run", "dsclip.data", "PIL", "open_clip", "deepspeed"}


def _fit(out):
    with pytest.raises(dsclip.UserError, match="ds_config"):
        dsclip.fit(dsclip.TrainConfig())
    return dsclip.fit(dsclip.TrainConfig("cpu", str(out), steps=2, queue=dsclip.QueueConfig(size=64)))


def test_fit_from_a_config(tmp_path):
    assert on_ranks(1, _fit, tmp_path) == [tmp_path] and len(steps(tmp_path)) == 2


def _fit_with_a_slow_second_rank(flags):
    from dsclip.cli.parsing import parse
    from dsclip.dist.comm import join_ranks
    from dsclip.run.model_writer import ModelWriter

    def check(writer, stock=ModelWriter.check):
        join_ranks().store = SlowStore(join_ranks().store, 0.3)
        stock(writer)

    if join_ranks().rank:
        ModelWriter.check = check
    dsclip.fit(parse("train", words(flags))[0])
    os._exit(0)


def test_the_first_rank_does_not_leave_fit_while_another_still_needs_its_store(job):
    Ranks(2, _fit_with_a_slow_second_rank, job.flags(ds_config(), steps=1)).succeeded()


def _fit_until_told_to_stop(flags):
    seen = []

    def stop_at_two(row):
        if row["step"] == 2:
            raise LookupError("enough")

    config = dsclip.load_recipe("recipes/finetune.yaml", flags)
    assert (config.model.pretrained, config.data.augment, config.steps) == (None, False, 4)
    with pytest.raises(LookupError, match="enough"):
        dsclip.fit(config, on_metrics=stop_at_two)
    dsclip.fit(config, on_metrics=seen.append)
    return seen


def test_a_recipe_runs_from_python_and_a_failing_callback_loses_nothing(job):
    flags = job.flags(ds_config(lr=0.01), steps=4, data__val=job.val, eval__every=0)
    (seen,) = on_ranks(1, _fit_until_told_to_stop, flags)
    assert seen == rows(flags["out"])[-3:] and [row["step"] for row in seen] == [3, 4, 4]


class _Transformed(torch.utils.data.Dataset):
    def __init__(self, pairs, transform):
        self.pairs, self.transform = pairs, transform

    def __len__(self):
        return len(self.pairs)

    def __getitem__(self, number):
        png, caption = self.pairs[number]
        return self.transform(Image.open(io.BytesIO(png))), caption


def _first_losses(pairs, flags):
    import datasets

    as_for_a_model = transforms.Compose([transforms.ToTensor(), transforms.Normalize(0.5, 0.5)])
    columns = {"image": [png for png, _ in pairs], "caption": [caption for _, caption in pairs]}
    table = datasets.Dataset.from_dict(columns).cast_column("image", datasets.Image())
    sources = [pairs, _Transformed(pairs, as_for_a_model), _Transformed(pairs, np.asarray), table.with_format("torch")]
    sources.append(table.with_transform(lambda some: some | {"image": list(map(as_for_a_model, some["image"]))}))
    configs = [dsclip.load_recipe("finetune", own | {"data.train": None}) for own in flags]
    return [steps(dsclip.fit(config, train=source))[0]["loss"] for config, source in zip(configs, sources, strict=True)]


def test_a_data_set_with_a_transform_trains_on_the_same_images(job):
    (losses,) = on_ranks(1, _first_losses, job.pairs, [job.flags() for _ in range(5)])
    assert losses == pytest.approx(losses[:1] * 5, rel=1e-6)
