"""A user's own towers, loss and augmentation get all that the built-in ones get."""

import os
import re
import signal
import sys
import time
import traceback
from functools import partial

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from support import own, reference
from support.faults import before_each_step
from support.harness import ROOT, SLOW, Ranks, dsclip, launcher, on_ranks, shell, simulate_gpu, start, words
from support.samples import OFFLOAD, ds_config, encoded, image, pairs, rows, steps, write_shard, write_shards
from torch import nn
from torchvision.transforms import RandAugment, RandomHorizontalFlip

from dsclip import UserError, fit, load
from dsclip.cli.parsing import parse
from dsclip.dist import supervisor

BATCH, MICRO, LR = 12, 3, 0.02
TOWERS, LOSS = {"towers": own.towers}, {"loss": own.matryoshka}
PARTITIONED = {"stage3_param_persistence_threshold": 0}


@pytest.fixture
def job(job):
    """With no sample twice in a batch, which the twin would not count as a copy."""
    job.use(pairs(3 * BATCH))
    return job


def run(job, parts, stage=0, config=None, **changes):
    """The flags and the parts of one run."""
    config = config or ds_config(BATCH, MICRO, stage, PARTITIONED if stage == 3 else None, LR)
    named = {"model__name": None} if "towers" in parts else {}
    return job.flags(config, **{"steps": 3, "loss__equal_captions": False} | named | changes), parts


def train(runs, world=1):
    assert on_ranks(world, own.fit_each, runs) == [[None] * len(runs)] * world


def saved(out, name="model"):
    (path,) = (out / name).glob("*model.safetensors")
    return load_file(path)


def assert_as_the_twin(job, out, parts, ranks_by_step, bound=1e-4):
    first, expected, losses = own.plain_twin(job, parts, ranks_by_step, BATCH, MICRO, LR)
    assert [row["loss"] for row in steps(out)] == pytest.approx(losses, rel=bound), out.name
    errors = reference.update_errors(first, saved(out), expected)
    assert max(errors.values()) < bound, (out.name, errors)


@pytest.mark.parametrize(("world", "resumed_on"), [(2, 1), SLOW(1, 2)])
def test_every_stage_equals_plain_pytorch_also_across_a_resume_on_other_ranks(job, world, resumed_on):
    cases = [(parts, stage) for parts in (TOWERS, LOSS, TOWERS | LOSS) for stage in range(4)]
    unbroken = [run(job, *case, save__every=1, save__keep=9) for case in cases]
    train(unbroken, world)
    copies = [job.copy_up_to(flags["out"], 1) for flags, _ in unbroken]
    resumed = [run(job, parts, (stage + 1) % 4, out=out) for (parts, stage), out in zip(cases, copies, strict=True)]
    train(resumed, resumed_on)
    for runs, ranks_by_step in ((unbroken, [world] * 3), (resumed, [world, resumed_on, resumed_on])):
        for flags, parts in runs:
            assert_as_the_twin(job, flags["out"], parts, ranks_by_step)


def _killed_in_step_3(runs):
    before_each_step(lambda _, number: number == 3 and os.kill(os.getpid(), signal.SIGKILL))
    own.fit_each(runs)


def test_a_killed_run_loads_and_goes_on_only_with_the_same_parts(job):
    flags, parts = run(job, TOWERS | LOSS, 2, save__every=2, data__val=job.val, eval__every=2)
    out = flags["out"]
    assert Ranks(1, _killed_in_step_3, [(flags, parts)]).wait().codes == [-signal.SIGKILL]
    of_checkpoint = load(out / "checkpoints/step-000000002", towers=own.towers).encode_texts("a dog")
    assert torch.equal(of_checkpoint, load(out / "best", towers=own.towers).encode_texts("a dog"))

    changes = {
        "the image tower computed otherwise": LOSS | {"towers": partial(own.towers, _WithSine)},
        "the loss computed otherwise": TOWERS | {"loss": own.dense_clip_loss},
        "with loss= of its own": TOWERS,
        "with towers= of its own": LOSS,
    }
    (refusals,) = on_ranks(1, own.fit_each, [(flags, each) for each in changes.values()])
    assert all(cause in str(refusal) for cause, refusal in zip(changes, refusals, strict=True)), refusals
    train([(flags, parts)], world=2)
    assert_as_the_twin(job, out, parts, [1, 1, 2])

    with pytest.raises(UserError, match=r"The image tower has the tensors .* but computes otherwise"):
        load(out / "model", towers=partial(own.towers, _WithSine))
    with pytest.raises(UserError, match=r"visual\.extra: absent -> \[3\]"):
        load(out / "model", towers=partial(own.towers, _WithUnusedParameter))
    for command in (f"export {out} --out x", f"evaluate {out}/best --data.val {job.val}"):
        start(command, {}, cwd=job.folder).refused("dsclip.load(", "towers=")
    dsclip(f"report {out}", {})
    assert {path.suffix for path in out.rglob("*.*") if path.name != ".lock"} == {
        ".json",
        ".jsonl",
        ".safetensors",
        ".md",
        ".html",
    }


class _WithSine(own.ImageTower):
    def features(self, pixels):
        return super().features(pixels).sin()


class _WithUnusedParameter(own.ImageTower):
    def __init__(self, head):
        super().__init__(head)
        self.extra = nn.Parameter(torch.ones(3))


def test_16_bits_and_offload_are_near_the_twin(job):
    blocks = {
        "bf16": ({"bf16": {"enabled": True}}, 0.1),
        "fp16": ({"fp16": {"enabled": True, "initial_scale_power": 4}}, 0.02),
        "autocast": ({"torch_autocast": {"enabled": True, "dtype": "bfloat16"}}, 0.1),
    }
    # In 16 bits, torch draws other masks for attention's dropout.
    parts = LOSS | {"towers": partial(own.towers, text=_WithoutDropout)}
    runs = [
        run(job, parts, config=ds_config(BATCH, MICRO, 1, OFFLOAD, LR, **block), steps=1)
        for block, _ in blocks.values()
    ]
    train(runs)
    for (flags, _), (_, bound) in zip(runs, blocks.values(), strict=True):
        assert_as_the_twin(job, flags["out"], parts, [1], bound)


class _WithoutDropout(own.TextTower):
    def __init__(self, head):
        super().__init__(head)
        self.block = nn.TransformerEncoderLayer(own.WIDTH, 2, 32, dropout=0, batch_first=True)


def test_they_take_a_queue_a_teacher_muon_the_filter_and_a_second_stage(job):
    adam = ds_config(BATCH, MICRO, 1, optimizer=None)
    everything = {"queue__size": 20, "queue__sides": "text", "distill__teacher": job.model, "optim__kind": "muon"}
    everything |= {"filter__share": 0.25, "filter__after": 1, "data__val": job.val, "save__every": 1, "save__keep": 9}
    whole = run(job, TOWERS | LOSS, config=adam, **everything)
    second = run(job, TOWERS, config=adam, model__name=whole[0]["out"] / "model", loss__kind="sigmoid", optim__lr=0)
    train([whole, second])
    out = whole[0]["out"]
    resumed = run(job, TOWERS | LOSS, config=adam, out=job.copy_up_to(out, 1), **everything)
    train([resumed])
    torch.testing.assert_close(saved(resumed[0]["out"]), saved(out), rtol=0, atol=0)
    last = steps(out)[-1]
    assert (last["filtered_pairs"], last["queue_fill"]) == (3, 1) and last["distill_loss"] > 0
    assert "text_to_image_R@1" in rows(out)[-1] and saved(out, "best").keys() == saved(out).keys()
    # The layer that both towers share belongs to the text tower's EMA too.
    assert b"visual.head.weight" in next(out.glob("checkpoints/*3/momentum.*")).read_bytes()
    assert torch.equal(saved(second[0]["out"])["text.words.weight"], saved(out)["text.words.weight"])


class _WithItem(own.TextTower):
    """It reads a value, which no trace on fake tensors can do."""

    def forward(self, tokens):
        assert (tokens != 0).sum(1).max().item() >= 0
        return super().forward(tokens)


def _on_a_gpu(runs):
    simulate_gpu()
    assert own.fit_each(runs) == [None]


def test_on_a_gpu_the_chunks_are_planned_also_for_code_that_cannot_be_traced(job):
    flags, parts = run(
        job, LOSS | {"towers": partial(own.towers, text=_WithItem)}, config=ds_config(BATCH, "auto", 1, lr=LR), steps=1
    )
    ranks = Ranks(1, _on_a_gpu, [(flags | {"data.augment": True}, parts | {"augment": RandAugment()})]).succeeded()
    assert "chunks of 12 images" in ranks.text and "on cuda" in ranks.text and "Finished" in ranks.text


class _Branching(own.ImageTower):
    """It takes a further layer for the images that are `chosen`."""

    def __init__(self, head, chosen):
        super().__init__(head)
        self.further, self.chosen = nn.Linear(own.WIDTH, own.WIDTH), chosen

    def features(self, pixels):
        features, is_chosen = super().features(pixels), self.chosen(pixels)
        return features.where(~is_chosen[:, None], self.further(features)) if is_chosen.any() else features


def _is_black(pixels):
    return (pixels == -1).flatten(1).all(1)


def _fit(flags, parts):
    supervisor.GRACE_SECONDS = 0.5
    try:
        fit(parse("train", words(flags))[0], **parts)
    except Exception:
        traceback.print_exc()
        time.sleep(3)  # as a program that goes on with something else, so that no closed link tells the others
        sys.exit(1)


def test_a_branch_that_only_one_rank_takes_ends_all_ranks(job):
    job.use([(encoded(Image.new("RGB", (16, 16))), "night"), *pairs(11)])
    flags, parts = run(job, {"towers": partial(own.towers, partial(_Branching, chosen=_is_black))}, 3)
    ranks = Ranks(2, _fit, flags, parts).wait()
    assert all(ranks.codes) and all("does not always run the same layers" in ranks.said(rank) for rank in (0, 1))


def _failing_augmentation(picture):
    if os.environ["RANK"] == "1" and picture.size == (24, 20):
        raise ZeroDivisionError("in my own code")
    return picture


def test_an_exception_in_a_users_code_shows_its_traceback_and_ends_every_rank(job):
    flags, parts = run(job, {"augment": _failing_augmentation}, data__augment=True, data__workers=1)
    ranks = Ranks(2, _fit, flags, parts).wait()
    assert all(ranks.codes) and "in _failing_augmentation" in ranks.said(1)
    assert "Rank 1 failed with ZeroDivisionError: in my own code" in ranks.said(0)


def _seeded_by_the_rank():
    torch.manual_seed(int(os.environ["RANK"]))
    return own.towers()


def test_ranks_that_differ_and_a_parameter_without_a_gradient_are_refused(job):
    unused = {"towers": partial(own.towers, _WithUnusedParameter)}
    for first, second in on_ranks(2, own.fit_each, [run(job, {"towers": _seeded_by_the_rank}), run(job, unused, 2)]):
        assert "Rank 1 built other towers than rank 0" in first
        assert "No gradient reaches 1 parameter that should train: visual.extra" in second


def test_an_augmentation_is_the_same_after_a_resume_and_with_any_workers(job):
    augmented = {"data__augment": True, "steps": 4, "save__every": 1, "save__keep": 9}
    parts = {"augment": RandAugment()}
    runs = [run(job, parts, **augmented), run(job, parts, data__workers=2, **augmented), run(job, {}, **augmented)]
    train(runs)
    resumed = run(job, parts, out=job.copy_up_to(runs[0][0]["out"], 2), data__workers=1, **augmented)
    train([resumed])
    expected, with_workers, without, after_resume = (saved(flags["out"]) for flags, _ in [*runs, resumed])
    torch.testing.assert_close([with_workers, after_resume], [expected, expected], rtol=0, atol=0)
    assert not torch.equal(without["visual.proj"], expected["visual.proj"])


class _Flipped:
    def __len__(self):
        return BATCH

    def __getitem__(self, row):
        return RandomHorizontalFlip()(image(row)), f"number {row}"


def test_a_dataset_with_a_random_transform_trains_for_one_epoch_and_no_more(job):
    runs = [run(job, {"train": _Flipped()}, data__train=None, steps=count) for count in (1, 2)]
    ((one_epoch, two_epochs),) = on_ranks(1, own.fit_each, runs)
    assert one_epoch is None and "augment=" in two_epochs


SCRIPTS = re.findall(r"```python\n(.*?)```", (ROOT / "docs/own-parts.md").read_text(), re.DOTALL)


def lay_out_the_scripts(folder):
    write_shards(folder / "shards", [32, 32])
    write_shard(folder / "val/0.tar", pairs(16, 1000))
    for number, script in enumerate(SCRIPTS):
        (folder / f"{number}.py").write_text(script)


def _run_the_scripts(folder):
    os.chdir(folder)
    for script in SCRIPTS:
        exec(script, {"__name__": "__main__"})


def test_the_manuals_scripts_run(tmp_path):
    lay_out_the_scripts(tmp_path)
    text = Ranks(1, _run_the_scripts, tmp_path).succeeded().text
    assert len(SCRIPTS) == text.count("Finished") == 3 and all(script.count("\n") < 40 for script in SCRIPTS)
    assert "torch.Size([1, 64])" in text


@pytest.mark.slow
def test_the_manuals_scripts_run_from_a_wheel_under_the_launcher(tmp_path):
    pip, site, folder = [sys.executable, "-m", "pip"], tmp_path / "site", tmp_path / "user"
    shell(*pip, "wheel", "--no-deps", "--no-build-isolation", "--wheel-dir", tmp_path, ROOT)
    shell(*pip, "install", "--no-deps", "--target", site, next(tmp_path.glob("*.whl")))
    lay_out_the_scripts(folder)
    assert str(site) in shell(
        sys.executable, "-c", "import dsclip; print(dsclip.__file__)", cwd=folder, PYTHONPATH=site
    )
    for number in range(len(SCRIPTS)):
        text = shell(*launcher(2), f"{number}.py", cwd=folder, PYTHONPATH=site)
        assert "x 2 ranks" in text and "Finished" in text
