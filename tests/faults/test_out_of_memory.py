"""When the simulated GPU runs out of memory, the run goes on with the same gradient, or ends saved with the cause."""

import json
import os
from functools import partial

import pytest
import torch
from support import reference
from support.harness import SLOW, dsclip, simulate_gpu, start
from support.reference import assert_same_update
from support.samples import OFFLOAD, RESNET, ds_config, pairs, rows, steps, weights, write_model

BATCH, LR = 8, 0.05
# A point that ends the run costs a new launch, so those cases take fewer. This variable gives all cases so many.
ALL_POINTS = int(os.environ.get("DSCLIP_TEST_OOM_POINTS", 0))


def _fail_once_in_each_step(folder, points, failing_rank):
    """Steps 1 and 2 go well. Each later one fails at one of its allocations, further on each time.

    The points reach up to the first change of a weight, or with several ranks up to the reservation for the update.
    """
    simulate_gpu()
    from pretend_cuda import Gpu

    from dsclip.run.loop import Run
    from dsclip.step.step import Step

    take_step, build, update = Run._take_step, Step.__post_init__, Step.update
    count_file, marks = folder / "allocations", {}

    def built(step):
        build(step)
        marks["chunking"] = step.chunking
        step.engine.masters.optimizer.register_step_pre_hook(lambda *_: note_the_end())

    def note_the_end():
        marks.setdefault("end", Gpu.allocations)

    def updating(step, pending):
        if step.comm.world > 1:
            note_the_end()
        return update(step, pending)

    def failing_step(run, batches, number):
        run.step.set_chunking(marks["chunking"])  # so that there is always a leaner one
        marks.pop("end", None)
        first, tried = Gpu.allocations + 1, folder / f"tried-{number}"
        if number > 2 and run.step.comm.rank == failing_rank and not tried.exists():
            tried.touch()
            Gpu.failing_allocation = first + int(count_file.read_text()) * (number - 3) // (points - 1)
        row = take_step(run, batches, number)
        if number == 2 and run.step.comm.rank == failing_rank:
            count_file.write_text(str(marks["end"] - first))
        return row

    Step.__post_init__, Step.update, Run._take_step = built, updating, failing_step


def _train_through_failures(job, config, points, world=1, **changes):
    """Give the same command again until the run is finished. Returns its folder, and how often it ended early."""
    # Every step has the same captions, and so as many allocations as the second.
    job.use(pairs(BATCH))
    flags = job.flags(config, steps=points + 2, **changes)
    before = partial(_fail_once_in_each_step, job.folder, points, world - 1)
    ended = recovered = 0
    while any((ranks := start("train", flags, world, before).wait()).codes):
        ranks.refused("The GPU ran out of memory", "is saved", "The same command goes on")
        (flags["out"] / "chunking.json").unlink()
        ended += 1
        recovered += ranks.text.count("Doing it again")
        assert ended <= points
    assert ended + recovered + ranks.text.count("Doing it again") == points
    assert [row["step"] for row in steps(flags["out"])] == list(range(1, points + 3))
    return flags["out"], ended


@pytest.mark.parametrize(
    ("stage", "zero", "points", "options"),
    [
        (0, {}, 5, {"cache": False, "queue": 8}),
        (0, {}, 5, {"queue": 8, "sides": "text"}),
        (1, OFFLOAD, 20, {}),
        (2, {}, 5, {}),
        SLOW(2, OFFLOAD, 5, {}),
    ],
)
def test_one_rank_always_recovers_below_stage_three(job, stage, zero, points, options):
    points = ALL_POINTS or points
    flags = {
        "step__cache": options.get("cache"),
        "queue__size": options.get("queue"),
        "queue__sides": options.get("sides"),
    }
    out, ended = _train_through_failures(job, ds_config(BATCH, 4, stage, zero, LR), points, **flags)
    assert not ended
    assert_same_update(job, out, reference.train(job, BATCH, points + 2, LR, **options)[0])


@pytest.mark.parametrize("precision", [SLOW("bf16"), "fp16"])
def test_a_16_bit_run_with_a_queue_recovers_to_the_same_weights(job, precision):
    points, block = ALL_POINTS or 5, {"enabled": True} | ({"initial_scale_power": 8} if precision == "fp16" else {})
    config = ds_config(BATCH, 4, 1, lr=LR, **{precision: block})
    out, ended = _train_through_failures(job, config, points, queue__size=BATCH)
    undisturbed = job.train(config, before=simulate_gpu, steps=points + 2, queue__size=BATCH)
    assert not ended
    assert_same_update(job, out, weights(undisturbed / "model"), 2e-2)


@pytest.mark.parametrize(("world", "stage", "points"), [(2, 1, 5), SLOW(2, 2, 5), (1, 3, 2)])
def test_other_runs_recover_together_or_end_saved(job, world, stage, points):
    points = ALL_POINTS or points
    out, ended = _train_through_failures(job, ds_config(BATCH, 2, stage, lr=LR), points, world)
    assert ended == points if stage == 3 else ended < points
    assert_same_update(job, out, reference.train(job, BATCH, points + 2, LR)[0])


def _fail_halfway_through_the_second_update():
    simulate_gpu()
    from dsclip.engine.zero.runtime import Engine

    step = Engine.step

    def failing(engine):
        update = step(engine)
        if engine.updates == 2:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return update

    Engine.step = failing


def test_half_an_update_is_never_saved(job):
    flags = job.flags(ds_config(BATCH, 4, 1, lr=LR), steps=2, save__every=1)
    start("train", flags, before=_fail_halfway_through_the_second_update).refused("update phase", "last checkpoint")
    assert "resuming after step 1" in dsclip("train", flags).text
    assert_same_update(job, flags["out"], reference.train(job, BATCH, 2, LR)[0])


def _chunks_fail_above(images, when):
    """Memory runs out in any chunk of more images: "always", "from step 2" or "in evaluation"."""
    simulate_gpu()
    from dsclip.engine.zero.runtime import Engine
    from dsclip.memory.retry import OutOfMemoryRetry

    encode, rehearse, rehearsed = Engine.encode, OutOfMemoryRetry.rehearse, []

    def failing(engine, side, inputs):
        evaluating = rehearsed and not engine.deepspeed.module.training
        applies = {"always": True, "from step 2": engine.updates, "in evaluation": evaluating}[when]
        if applies and side == "image" and len(inputs) > images:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return encode(engine, side, inputs)

    Engine.encode, OutOfMemoryRetry.rehearse = failing, lambda fitting: rehearsed.append(rehearse(fitting))


def test_the_rehearsal_finds_the_fit_and_a_later_start_tries_the_plan_again(job):
    flags = job.flags(ds_config(BATCH, 8, 1))
    first = dsclip("train", flags, before=partial(_chunks_fail_above, 4, "always")).said(streams=["err"])
    assert "Doing it again in chunks of 4 images" in first.partition("step 0.00")[0]
    assert_same_update(job, flags["out"], reference.train(job, BATCH)[0])
    second = dsclip("train", flags | {"steps": 2}, before=simulate_gpu).text
    assert "out of memory" not in second and not (flags["out"] / "chunking.json").exists()


def _starts(job, when):
    """At ZeRO 3, where a shortage ends the process. Returns the flags, and what starts the run again."""
    flags = job.flags(ds_config(BATCH, 8, 3, activation_checkpointing={}))
    start("train", flags | {"steps": 2}, before=partial(_chunks_fail_above, 4, when)).refused("same command goes on")
    assert json.loads((flags["out"] / "chunking.json").read_text())["chunking"]["image_chunk"] == 4
    return flags, lambda steps, before: dsclip("train", flags | {"steps": steps}, before=before).text


def test_a_passing_shortage_that_ends_the_process_costs_one_start_in_leaner_chunks(job):
    _, again = _starts(job, "from step 2")
    assert "this start uses chunks of 4 images" in again(2, partial(_chunks_fail_above, 4, "always"))
    assert "out of memory" not in again(3, simulate_gpu)


def _runs_out_in_the_step():
    simulate_gpu()
    from dsclip.step.step import Step

    def failing(step, *_):
        with step.phase("embed"):
            raise torch.OutOfMemoryError

    Step.gradient = failing


def test_what_failed_in_the_rehearsal_is_tried_again_only_with_more_room(job):
    flags, again = _starts(job, "always")
    for length in (1, 2):
        assert "this start uses chunks of 4 images" in again(length, partial(_chunks_fail_above, 4, "always"))
    # A passing shortage on top of it is forgotten, and the lasting one is not.
    start("train", flags | {"steps": 3}, before=_runs_out_in_the_step).refused("goes on in chunks of 2 images")
    assert "this start uses chunks of 2 images" in again(3, simulate_gpu)
    assert "this start uses chunks of 4 images" in again(4, simulate_gpu)
    assert "out of memory" not in again(5, partial(simulate_gpu, 25))


def test_what_cannot_fit_is_refused_before_the_first_step(job):
    # The weights, their master copy and gradients fit, and Adam's state does not.
    flags = job.flags(ds_config(BATCH, 4, 1, optimizer=None))
    ranks = start("train", flags, before=partial(simulate_gpu, fails_above=14 / 1024))
    ranks.refused("The GPU ran out of memory", "offload_optimizer")
    assert "step 0" not in ranks.text


@pytest.mark.parametrize("cause", ["BatchNorm", "plain accumulation"])
def test_where_chunks_change_the_result_the_run_ends_saved_with_the_change_to_make(job, cause):
    if cause == "BatchNorm":
        job.model = write_model(job.folder / "resnet", **RESNET)
    flags = job.flags(ds_config(BATCH, 8), steps=2, step__cache=cause == "BatchNorm", model__update_batch_norm=True)
    ranks = start("train", flags, before=partial(_chunks_fail_above, 4, "from step 2"))
    ranks.refused(cause, '"train_micro_batch_size_per_gpu" to 4', "Step 1 is saved")
    # Without the queue or a failure, each step moves the statistics once.
    flags["ds_config"].write_text(json.dumps(ds_config(BATCH, 4)))
    dsclip("train", flags)
    counts = {int(count) for name, count in weights(flags["out"] / "model").items() if "num_batches" in name}
    assert counts == ({3} if cause == "BatchNorm" else set())


def test_an_evaluation_is_done_again_in_smaller_chunks(job):
    options = {"config": ds_config(BATCH, 8), "data__val": job.val, "steps": 2, "eval__every": 1}
    out = job.train(before=partial(_chunks_fail_above, 2, "in evaluation"), **options)
    assert "in the evaluation phase. Doing it again in chunks of 2 images" in job.last.text
    scores = [[row for row in rows(run) if "loss" not in row] for run in (out, job.train(**options))]
    assert scores[0] == scores[1] != []
    assert_same_update(job, out, reference.train(job, BATCH, steps=2)[0])
