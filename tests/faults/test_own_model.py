"""A run's model is its own, is whole, and is never withheld."""

import json
import os
import shutil
import signal

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from support import harness
from support.harness import dsclip, start
from support.layouts import TRAIN, images
from support.samples import WEIGHTS, ds_config, pairs, steps, weights, write_model, write_shard
from support.sources import lay_out

from dsclip.storage.embedding_store import EmbeddingStore
from dsclip.utils import files


def other_weights(job):
    other = shutil.copytree(job.model, job.folder / "other")
    save_file({name: tensor * 1.001 for name, tensor in weights(other).items()}, job.folder / WEIGHTS)
    os.replace(job.folder / WEIGHTS, other / WEIGHTS)
    return other


@pytest.mark.parametrize("keep", [2, 0])
def test_a_resume_refuses_other_starting_weights_of_the_same_shape(job, keep):
    out = job.train(save__keep=keep)
    start("train", job.flags(out=out, save__keep=keep, model__name=other_weights(job))).refused("other weights")
    if keep:
        job.train(out=out, steps=2, model__name=shutil.copytree(job.model, job.folder / "moved"))
        assert "resuming" in job.last.text


def _die_at_step_3():
    from dsclip.run.loop import Run

    take = Run._take_step
    Run._take_step = lambda run, batch, number: os._exit(9) if number == 3 else take(run, batch, number)


def test_an_abandoned_runs_best_is_not_the_next_runs(job):
    job.use(pairs(32))
    flags = job.flags(ds_config(lr=0.02), steps=5, data__val=job.val, eval__every=1)
    start("train", flags, before=_die_at_step_3).wait()
    assert (flags["out"] / "best").is_dir()
    job.train(out=flags["out"], model__name=write_model(job.folder / "narrow", embed_dim=8))
    assert not (flags["out"] / "best").exists() and not (flags["out"] / "examples.json").exists()


def test_the_last_line_says_which_step_best_is(job):
    out = job.train(ds_config(lr=0.0), steps=2, data__val=job.val)
    assert job.last.said(streams=["out"]).splitlines()[-1].startswith(f"{out}/best holds step 0, the untuned model")


def _replace_and_die(folder, calls):
    def count(*_):
        calls[0] -= 1
        if calls[0] < 0:
            os._exit(0)

    files.flush_to_disk = count
    with files.atomic_write(folder) as draft:
        draft.mkdir()
        lay_out(draft, dict.fromkeys("abc", "new"))


def test_a_kill_leaves_the_old_folder_or_the_new_with_the_users_notes(tmp_path):
    seen = set()
    for calls in range(9):
        folder = lay_out(tmp_path / f"{calls}/best", dict.fromkeys("abc", "old") | {"notes/mine": "kept"})
        harness.Ranks(1, _replace_and_die, folder, [calls]).wait()
        seen.add(tuple((folder / name).read_text() for name in ("a", "b", "c", "notes/mine")))
    assert seen == {("old", "old", "old", "kept"), ("new", "new", "new", "kept")}


def test_an_export_takes_the_newest_weights(job):
    out = job.train()
    job.train(out=out, steps=3, save__keep=0)
    dsclip(f"export {out}", {"out": job.folder / "exported"})
    torch.testing.assert_close(weights(job.folder / "exported"), weights(out / "model"), rtol=0, atol=0)


def _fit_until_interrupted(words, where):
    import dsclip
    from dsclip.cli.parsing import parse
    from dsclip.step.step import Step

    signal.signal(signal.SIGINT, signal.default_int_handler)
    original, calls = getattr(Step, where), []

    def interrupted(*arguments):
        calls.append(where)
        if len(calls) == 3 and os.environ["RANK"] == "0":
            signal.raise_signal(signal.SIGINT)
        return original(*arguments)

    setattr(Step, where, interrupted)
    with pytest.raises(KeyboardInterrupt):
        dsclip.fit(parse("train", words)[0])
    return signal.getsignal(signal.SIGINT) is signal.default_int_handler


@pytest.mark.parametrize(("world", "where", "saved"), [(1, "gradient", 2), (1, "update", 3), (2, "gradient", 3)])
def test_ctrl_c_in_fit_saves_the_last_whole_step(job, world, where, saved):
    flags = job.flags(steps=5)
    assert all(harness.on_ranks(world, _fit_until_interrupted, harness.words(flags), where))
    assert f"resuming after step {saved}" in dsclip("train", flags, world=world).text
    assert steps(flags["out"])[-1]["loss"] == steps(job.train(world=world, steps=5))[-1]["loss"]


def _as_under_mpirun():
    for ours, theirs in (("RANK", "RANK"), ("WORLD_SIZE", "SIZE"), ("LOCAL_RANK", "LOCAL_RANK"), ("LOCAL_SIZE",) * 2):
        os.environ[f"OMPI_COMM_WORLD_{theirs}"] = os.environ.pop(ours)
    del os.environ["MASTER_ADDR"]


def test_mpirun_starts_one_job(job):
    job.train(world=2, before=_as_under_mpirun)
    assert "x 2 ranks" in job.last.text


def _add_an_idle_parameter():
    from dsclip.models.loading import load

    create = load._create_clip

    def with_idle(*arguments):
        clip = create(*arguments)
        clip.visual.transformer.resblocks[0].ln_1.idle = torch.nn.Parameter(torch.zeros(3))
        return clip

    load._create_clip = with_idle


@pytest.mark.parametrize("stage", [0, 3])
def test_a_parameter_that_no_gradient_reaches_stops_the_run(job, stage):
    flags = job.flags(ds_config(stage=stage), model__name=job.model / "open_clip_config.json")
    start("train", flags, before=_add_an_idle_parameter).refused(
        "No gradient reaches 1 parameter", "resblocks.0.ln_1.idle"
    )


def test_a_store_holds_each_prompt_once_and_follows_its_data(job):
    source = lay_out(job.folder / "set", images(lambda photo: f"{photo.name}/{photo.n}.png", TRAIN))
    shelf = job.folder / "shelf"
    options = {"model__lock_text": True, "data__templates": "imagenet", "data__embeddings_dir": shelf, "steps": 3}
    first = job.train(ds_config(12, 12), data__train=source, **options)
    (texts,) = shelf.glob("*/texts.npy")
    made, store = texts.stat().st_mtime_ns, EmbeddingStore(texts.parent)
    assert len(store.vectors["text"]) <= 3 * 80 and store.caption_starts[-1] == 12 * 80
    live = job.train(ds_config(12, 12), data__train=source, step__shortcuts=False, **options)
    assert [row["loss"] for row in steps(first)] == pytest.approx([row["loss"] for row in steps(live)], rel=1e-4)

    moved = shutil.copytree(source, job.folder / "moved", copy_function=shutil.copy)
    job.train(ds_config(12, 12), data__train=moved, **options)
    assert list(shelf.glob("*/texts.npy")) == [texts] and texts.stat().st_mtime_ns == made


def test_old_stores_are_removed_past_the_bound_unless_an_unfinished_run_needs_them(job):
    shelf = job.folder / "shelf"
    options = {"model__lock_text": True, "data__embeddings_dir": shelf, "data__cache_size": "1KiB", "steps": 4}
    shards = [write_shard(job.folder / f"{count}.tar", pairs(count)) for count in (33, 34, 35)]
    start("train", job.flags(data__train=shards[0], **options), before=_die_at_step_3).wait()
    for shard in shards[1:]:
        job.train(data__train=shard, **options)
    assert sorted(len(np.load(path)) for path in shelf.glob("*/checksums.npy")) == [33, 35]


def test_a_fine_tune_sizes_itself_and_resumes_as_it_was_sized(job):
    job.use(pairs(281))
    typed = {"config": harness.ROOT / "recipes/finetune.yaml", "model.name": job.model, "out": job.folder / "tuned"}
    typed |= {"data.train": job.shard, "data.val": job.val, "data.workers": 0, "save.every": 2}
    start("train", typed, before=_die_at_step_3).wait()
    assert "resuming after step 2" in dsclip("train", typed, world=2).text
    record = json.loads((typed["out"] / "run.json").read_text())
    planned = dsclip("plan --json", typed | {"out": job.folder / "plan.json"}).json
    assert (record["identity"]["essential"]["batch"], record["finished"]) == (16, 70)
    assert (planned["ds_config"]["train_batch_size"], planned["steps"]) == (16, 70)
