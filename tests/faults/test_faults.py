"""Whatever goes wrong, every rank ends, names the cause, and keeps what was whole."""

import contextlib
import os
import resource
import signal
import threading
import time
from datetime import timedelta
from functools import partial

import psutil
import pytest
import torch
from support.faults import before_each_step, running
from support.harness import Ranks, allow_fp16, dsclip, on_ranks, start, wait_until, words
from support.resuming import ADAM, checkpoints
from support.samples import ds_config, pairs, steps, weights, write_shard


@pytest.mark.parametrize(
    ("victim", "number"), [(0, signal.SIGKILL), (1, signal.SIGKILL), (0, signal.SIGSTOP), (1, signal.SIGSTOP)]
)
def test_a_dead_or_silent_rank_ends_the_other(job, victim, number):
    """A stopped process is as silent as one behind a cut link. The benchmark two_hosts.py cuts a real one."""
    _, ranks = running(job, timeout=5)
    ranks.signal(number, [victim])
    wait_until(lambda: not ranks.processes[1 - victim].is_alive(), "the survivor")
    assert ranks.codes[1 - victim] == 1 and "Contact with another rank was lost" in ranks.said(1 - victim)


def test_a_dead_worker_ends_every_rank_after_a_save(job):
    flags, ranks = running(job, data__workers=1)
    psutil.Process(ranks.processes[1].pid).children()[0].kill()
    ranks.refused("A loader worker died")
    assert checkpoints(flags["out"])


def _fail_in_third_step(fault, step, number):
    if number == 3 and step.comm.rank == 1:
        if fault == "bug":
            raise ZeroDivisionError("a bug")
        torch.distributed.distributed_c10d._set_pg_timeout(timedelta(seconds=1))
    elif number == 3 and fault == "stuck":
        time.sleep(1000)


@pytest.mark.parametrize(("fault", "cause"), [("bug", "Rank 1 failed with ZeroDivisionError"), ("stuck", "is stuck")])
def test_a_bug_or_a_stuck_rank_ends_every_rank_after_a_save(job, fault, cause):
    ranks = start("train", job.flags(steps=5), 2, partial(before_each_step, partial(_fail_in_third_step, fault)))
    assert ranks.wait().codes == [1, 1]
    assert all(cause in ranks.said(rank) and "Step 2 is saved" in ranks.said(rank) for rank in (0, 1)), ranks.text


def _fill_the_disk(step, number):
    if number == 3 and step.comm.rank == 1:
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))


def test_a_full_disk_loses_no_checkpoint(job):
    flags = job.flags(ds_config(stage=1, lr=0.01), steps=4, save__every=2, save__keep=1)
    start("train", flags, 2, partial(before_each_step, _fill_the_disk)).refused("could not be written", "Earlier")
    assert sorted(os.listdir(flags["out"] / "checkpoints")) == ["start", "step-000000002"]
    assert "resuming after step 2" in dsclip("train", flags, world=2).text


def _spoil(numbers, fault, step, number):
    """On the last rank alone: embeddings that are NaN, or a gradient that overflows."""
    from dsclip.engine.zero.runtime import Engine

    vars(step.engine).pop("backward", None)
    if number in numbers and step.comm.rank == step.comm.world - 1:
        if fault == "overflow":
            step.engine.backward = lambda pairs: Engine.backward(step.engine, ((e, 1e9 * g) for e, g in pairs))
        else:
            hook = step.towers.image.register_forward_hook(lambda _, __, output: hook.remove() or output * torch.nan)


def _spoiling(numbers, fault):
    allow_fp16()
    before_each_step(partial(_spoil, numbers, fault))


FP16 = {"fp16": {"enabled": True, "initial_scale_power": 8, "hysteresis": 1}}


@pytest.mark.parametrize(
    ("layout", "fault"),
    [
        ({"stage": 0}, "nan"),
        ({"stage": 1, "bf16": {"enabled": True}}, "nan"),
        ({"stage": 2}, "nan"),
        ({"stage": 3}, "nan"),
        ({"stage": 1} | FP16, "overflow"),
        ({"stage": 3} | FP16, "overflow"),
    ],
)
@pytest.mark.cuda
def test_a_step_that_is_not_finite_changes_nothing_on_any_rank(job, layout, fault):
    from dsclip.storage.checkpoint import Checkpoint

    options = {"steps": 3, "queue__size": 128, "save__every": 1, "save__keep": 3}
    out = job.train(ds_config(**ADAM, **layout), 2, partial(_spoiling, [2], fault), **options)
    assert [(row["skipped"], row["queue_fill"]) for row in steps(out)] == [(False, 0.25), (True, 0.25), (False, 0.5)]
    first, second, _ = map(Checkpoint, checkpoints(out))
    for kind in ("weights", "momentum", "optimizer-exp_avg"):
        torch.testing.assert_close(second.tensors(kind), first.tensors(kind), rtol=0, atol=0)
    assert all(tensor.isfinite().all() for tensor in weights(out / "model").values())


@pytest.mark.parametrize(("layout", "fault", "advice"), [({}, "nan", "--optim.lr"), (FP16, "overflow", "use bf16")])
def test_lasting_overflow_stops_with_advice(job, layout, fault, advice):
    flags = job.flags(ds_config(stage=1, **layout), steps=60)
    start("train", flags, 2, partial(_spoiling, range(60), fault)).refused("not finite", advice)


def _each_rank_its_own(flags):
    from dsclip.cli.main import main

    main(["train", *words(flags[int(os.environ["RANK"])])])


def test_ranks_that_disagree_are_refused(job):
    flags = job.flags()
    other = write_shard(job.folder / "elsewhere" / job.shard.name, pairs(32))
    for change, message in (
        ({"optim.weight_decay": 0.3}, "--optim.weight_decay"),
        ({"data.train": other}, "--data.train"),
    ):
        Ranks(2, _each_rank_its_own, [flags, flags | change]).refused("Rank 1 disagrees", message)


def _look_briefly():
    from dsclip.storage import run_folder

    run_folder.SHARED_WITHIN_SECONDS = 0.5


def test_an_out_that_is_not_shared_is_refused(job):
    """Each rank works in a folder of its own, so a relative path is another place for each."""
    start("train", job.flags(out="run"), 2, _look_briefly).refused("file system that all share")


def _as_under_srun():
    rank, world = os.environ.pop("RANK"), os.environ.pop("WORLD_SIZE")
    del os.environ["LOCAL_RANK"], os.environ["LOCAL_SIZE"]
    os.environ.update(
        SLURM_PROCID=rank, SLURM_LOCALID=rank, SLURM_STEP_NUM_TASKS=world, SLURM_STEP_TASKS_PER_NODE=world
    )


def test_sruns_variables_are_enough(job):
    job.train(world=2, before=_as_under_srun)
    assert "x 2 ranks" in job.last.text


def _fail_in_an_update(changed_nothing, enter_again):
    from dsclip.dist.supervisor import supervised
    from dsclip.errors import UserError

    error = UserError("The update failed.")
    error.changed_nothing = changed_nothing
    with supervised() as (_, supervisor):
        supervisor.enable_save_on_stop(4, lambda: "The state is saved.")
        with contextlib.suppress(UserError), supervisor.updating():
            raise error
        if enter_again:
            with supervisor.updating():
                print("Entered again.")
        raise error


@pytest.mark.parametrize(("changed_nothing", "enter_again"), [(True, True), (True, False), (False, False)])
def test_a_failed_update_is_saved_only_if_it_changed_nothing(changed_nothing, enter_again):
    text = Ranks(1, _fail_in_an_update, changed_nothing, enter_again).refused("The update failed.").text
    assert ("The state is saved." in text, "Entered again." in text) == (changed_nothing, enter_again)


def threads_left_in_the_store():
    from dsclip.dist.supervisor import supervised

    with supervised():
        pass
    return [thread.name for thread in threading.enumerate() if "_listen" in thread.name]


@pytest.mark.parametrize("world", [1, 2])
def test_no_thread_can_abort_a_finished_command(world):
    assert on_ranks(world, threads_left_in_the_store) == [[]] * world
