"""Every ordinary way to stop a run saves its last step, and a pause is no stop."""

import fcntl
import os
import signal
import termios
import threading
import time
from functools import partial

import psutil
import pytest
import torch
from support.faults import ENDLESS, before_each_step, running
from support.harness import ON_CUDA, ROOT, SLOW, Ranks, free_port, launcher, simulate_gpu, start, wait_until, words
from support.resuming import ADAM, LIVELY, assert_identical, checkpoints
from support.samples import ds_config, steps

from dsclip.dist.stopping import STOP_SIGNALS
from dsclip.dist.supervisor import _is_alive
from dsclip.storage.run_folder import stream_rows


def _stick_in_third_replay(step, number):
    if number == 3 and step.comm.rank == 0:
        backward = step.engine.backward
        step.engine.backward = lambda pairs: (backward(pairs), print("stuck", flush=True), time.sleep(1000))


@pytest.mark.parametrize(("number", "world", "stage"), [(signal.SIGTERM, 2, 3), (signal.SIGINT, 1, 1)])
@pytest.mark.cuda
def test_a_signal_in_the_middle_of_a_step_saves_the_last_whole_one(job, number, world, stage):
    flags = job.flags(ds_config(stage=stage, **ADAM), steps=5, data__workers=1, **LIVELY)
    ranks = start("train", flags, world, before=partial(before_each_step, _stick_in_third_replay))
    ranks.wait_for("stuck")
    ranks.signal(number)
    assert ranks.refused(number.name, "Step 2 is saved").codes == [128 + number] * world
    job.train_many([flags, flags | {"out": job.folder / "unbroken"}], world)
    assert_identical(flags["out"], job.folder / "unbroken")


def _as_from_a_terminal(ignored=()):
    """The tests themselves may run under nohup, or in the background."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN if number in ignored else signal.SIG_DFL)


def _idle_with_a_worker(ignored):
    from dsclip.data.workers import Workers
    from dsclip.dist.supervisor import supervised

    _as_from_a_terminal(ignored)
    signal.signal(signal.SIGWINCH, lambda *_: None)  # as a library might
    with supervised() as (_, supervisor), Workers(lambda: "The worker lives, and the state is saved.", 1) as workers:
        workers.start()()
        supervisor.enable_save_on_stop(0, lambda: workers.start()())
        print("ready", flush=True)
        time.sleep(1000)


@pytest.mark.parametrize("name", ["SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGXCPU", "SIGALRM"])
def test_every_ordinary_signal_to_the_process_group_saves(name):
    ranks = Ranks(1, _idle_with_a_worker, ())
    ranks.wait_for("ready")
    ranks.signal(signal.Signals[name])
    assert ranks.refused(f"Stopped by {name}", "The worker lives").codes == [128 + signal.Signals[name]]


def test_nohup_is_respected_and_other_signals_are_no_stop():
    ranks = Ranks(1, _idle_with_a_worker, [signal.SIGHUP])
    ranks.wait_for("ready")
    for number in (signal.SIGHUP, signal.SIGWINCH, signal.SIGTERM):
        ranks.signal(number)
        time.sleep(0.1)
    ranks.refused("Stopped by SIGTERM", "is saved")


def _on_a_terminal(name):
    _as_from_a_terminal()
    terminal = os.open(name, os.O_RDWR)
    fcntl.ioctl(terminal, termios.TIOCSCTTY)
    for descriptor in (1, 2):
        os.dup2(terminal, descriptor)


def test_a_dropped_terminal_saves(job):
    ours, theirs = os.openpty()
    flags, ranks = running(job, 1, partial(_on_a_terminal, os.ttyname(theirs)), data__workers=1)
    os.close(theirs)
    os.close(ours)
    assert ranks.wait().codes == [128 + signal.SIGHUP]
    assert int(checkpoints(flags["out"])[-1].name[5:]) == len(steps(flags["out"]))


def test_a_signal_to_one_rank_stops_all_and_a_second_run_is_refused_until_then(job):
    flags, ranks = running(job)
    start("train", flags).refused("Another live run")
    ranks.signal(signal.SIGTERM, [1])
    ranks.refused("is saved")
    assert int(checkpoints(flags["out"])[-1].name[5:]) == len(steps(flags["out"]))


def _stall_soon():
    from dsclip.data import workers

    workers.STALL_SECONDS = 4


def test_ranks_that_are_all_paused_past_the_timeout_go_on(job):
    flags, ranks = running(job, timeout=4, data__workers=1, before=_stall_soon)
    ranks.signal(signal.SIGSTOP)
    time.sleep(6)
    paused_at = len(steps(flags["out"]))
    ranks.signal(signal.SIGCONT)
    time.sleep(1.5)  # for every clock to be looked at
    wait_until(lambda: len(list(stream_rows(flags["out"] / "metrics.jsonl"))) > paused_at + 2 or not ranks.alive())
    ranks.signal(signal.SIGTERM)
    assert ranks.refused("SIGTERM", "is saved").codes == [143, 143]


def _wait_for_a_worker(file):
    from dsclip.data.workers import Workers

    def wait_for_file():
        print("working", flush=True)
        wait_until(file.exists)
        time.sleep(0.2)

    _stall_soon()
    with Workers(wait_for_file, 1) as workers:
        workers.start()()


def test_a_pause_is_no_stall_of_a_worker_and_a_stall_is(tmp_path):
    paused, stalled = (Ranks(1, _wait_for_a_worker, tmp_path / name) for name in ("soon", "never"))
    paused.wait_for("working")
    paused.signal(signal.SIGSTOP)
    time.sleep(5)
    (tmp_path / "soon").touch()
    paused.signal(signal.SIGCONT)
    paused.succeeded()
    assert "gave nothing for 4 s" in stalled.wait().text


@pytest.mark.parametrize(
    ("name", "world", "number", "send"),
    [
        SLOW("deepspeed", 1, signal.SIGKILL, os.kill),
        ("deepspeed", 2, signal.SIGHUP, os.killpg),
        SLOW("torchrun", 2, signal.SIGUSR1, os.killpg),  # it dies of this one, and its ranks have groups of their own
    ],
)
def test_a_signal_to_the_launcher_saves(job, name, world, number, send):
    if ON_CUDA and world > 1:
        pytest.skip("the CUDA run has one GPU")
    flags = job.flags(ds_config(lr=0.01), steps=ENDLESS, data__workers=1)
    torchrun = ["torchrun", "--nproc_per_node", world, "--master_port", free_port()]
    command = [*map(str, torchrun if name == "torchrun" else launcher(world)), ROOT / "dsclip/train.py", *words(flags)]
    top = psutil.Popen(command, start_new_session=True, preexec_fn=_as_from_a_terminal)
    family = [top]
    try:
        wait_until(lambda: (flags["out"] / "metrics.jsonl").exists() or top.poll() is not None, "a step")
        family += top.children(recursive=True)
        send(top.pid, number)
        wait_until(lambda: not any(map(_is_alive, family)), "the ranks")
        assert len(family) > 2 * world and int(checkpoints(flags["out"])[-1].name[5:]) == len(steps(flags["out"]))
    finally:
        for process in filter(_is_alive, family + (top.children(recursive=True) if _is_alive(top) else [])):
            process.kill()
        top.wait()


def _note_each_threads_gpu():
    simulate_gpu()
    chosen, stream = threading.local(), torch.cuda.stream
    torch.cuda.set_device = lambda device: setattr(chosen, "device", device)

    def use_stream(*arguments, **options):
        if threading.current_thread() is not threading.main_thread():
            print(f"A side thread works on {getattr(chosen, 'device', 'the default GPU')}.", flush=True)
        return stream(*arguments, **options)

    torch.cuda.stream = use_stream


@pytest.mark.skipif(ON_CUDA, reason="it simulates a GPU")
def test_the_thread_that_saves_on_a_stop_chooses_its_ranks_gpu(job):
    _, ranks = running(job, 1, _note_each_threads_gpu)
    ranks.signal(signal.SIGTERM)
    assert "default GPU" not in ranks.refused("A side thread works on", "is saved").text
