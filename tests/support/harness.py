"""Real ranks, started quickly: each is forked from a server that has already imported torch and DeepSpeed."""

import contextlib
import functools
import json
import multiprocessing
import os
import pickle
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
ON_CUDA = os.environ.get("DSCLIP_TEST_DEVICE") == "cuda"
PATIENCE = 240
SLOW = functools.partial(pytest.param, marks=pytest.mark.slow)

_context = multiprocessing.get_context("forkserver")
multiprocessing.set_forkserver_preload(["support.preloaded"])
started = []


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def words(flags):
    """{"a.b": 1, "c": [2, 3]} as --a.b 1 --c 2 3. None leaves a flag out."""
    pairs = (
        (name, value if isinstance(value, list) else [value]) for name, value in flags.items() if value is not None
    )
    return [str(word) for name, values in pairs for word in (f"--{name}", *values)]


def wait_until(condition, what="the condition"):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.005)


def _rank(folder, environment, function, arguments):
    os.setsid()
    os.environ.update(environment)
    for descriptor, name in ((1, "out"), (2, "err")):
        os.dup2(os.open(folder / name, os.O_WRONLY | os.O_CREAT | os.O_APPEND), descriptor)
    os.chdir(folder)
    function(*arguments)


class Ranks:
    def __init__(self, world, function, *arguments, environment=None):
        if ON_CUDA and world > 1:
            pytest.skip("the CUDA run has one GPU")
        self._scratch = tempfile.TemporaryDirectory()
        self.folders = [Path(self._scratch.name, str(rank)) for rank in range(world)]
        shared = {"WORLD_SIZE": world, "LOCAL_SIZE": world, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
        self.processes = []
        for rank, folder in enumerate(self.folders):
            folder.mkdir()
            own = shared | {"RANK": rank, "LOCAL_RANK": rank} if world > 1 else {}
            variables = {name: str(value) for name, value in (own | (environment or {})).items()}
            self.processes.append(_context.Process(target=_rank, args=(folder, variables, function, arguments)))
            self.processes[-1].start()
        started.append(self)

    def alive(self):
        return any(process.is_alive() for process in self.processes)

    def wait_for(self, phrase):
        wait_until(lambda: phrase in self.said() or not self.alive(), phrase)
        assert phrase in self.said(), self.text

    def signal(self, number, ranks=None):
        """To each rank and its workers, as a terminal or a scheduler sends it."""
        for rank in ranks or range(len(self.processes)):
            with contextlib.suppress(ProcessLookupError):
                if self.processes[rank].is_alive():
                    os.killpg(self.processes[rank].pid, number)

    def kill(self):
        self.signal(signal.SIGKILL)
        for process in self.processes:
            process.kill()
            process.join()

    def wait(self):
        deadline = time.monotonic() + PATIENCE
        for process in self.processes:
            process.join(max(0, deadline - time.monotonic()))
        assert not self.alive(), f"the ranks hang:\n{self.text}"
        return self

    @property
    def codes(self):
        return [process.exitcode for process in self.processes]

    def said(self, rank=0, streams=("out", "err")):
        paths = (self.folders[rank] / name for name in streams)
        return "".join(path.read_text(errors="replace") for path in paths if path.exists())

    @property
    def text(self):
        return "\n".join(map(self.said, range(len(self.folders))))

    @property
    def json(self):
        return json.loads(self.said(streams=["out"]))

    def succeeded(self):
        assert not any(self.wait().codes), self.text
        return self

    def refused(self, *phrases):
        """Every rank failed, named the cause, and showed no traceback."""
        assert all(self.wait().codes) and "Traceback" not in self.text, self.text
        for rank in range(len(self.folders)):
            assert all(phrase in self.said(rank) for phrase in phrases), self.text
        return self


def _call_and_leave_together(results, world, function, arguments):
    """The first rank hosts the store, so it must outlive the others' last message. Commands see to that themselves."""
    (results / os.environ.get("RANK", "0")).write_bytes(pickle.dumps(function(*arguments)))
    wait_until(lambda: len(os.listdir(results)) == world, "the other ranks")


def on_ranks(world, function, *arguments):
    """What `function` returns on each of `world` ranks."""
    with tempfile.TemporaryDirectory() as results:
        ranks = Ranks(world, _call_and_leave_together, Path(results), world, function, arguments)
        wait_until(lambda: any(ranks.codes) or not ranks.alive(), "the ranks")
        assert not any(ranks.codes), ranks.text
        return [pickle.loads(Path(results, str(rank)).read_bytes()) for rank in range(world)]


def run_command(arguments, before, cwd):
    from dsclip.cli.main import main

    os.chdir(cwd)

    if before:
        before()
    main(arguments)


def start(command, flags, world=1, before=None, environment=None, cwd="."):
    """A dsclip command on `world` ranks. Each calls `before` first, which may plant a fault."""
    return Ranks(world, run_command, [*map(str, command.split()), *words(flags)], before, cwd, environment=environment)


def dsclip(command, flags, **options):
    return start(command, flags, **options).succeeded()


def allow_fp16():
    from dsclip.engine.startup import deepspeed

    type(deepspeed().get_accelerator()).is_fp16_supported = lambda _: True


def simulate_gpu(gib=24.0, fails_above=None):
    """For `before`: this rank runs the CUDA path on a simulated GPU."""
    import pretend_cuda

    pretend_cuda.install(gib, fails_above)


def launcher(world):
    if ON_CUDA and world > 1:
        pytest.skip("the CUDA run has one GPU")
    return ["deepspeed", "--num_gpus", world, "--master_port", free_port()]


def shell(*command, cwd=ROOT, timeout=900, **environment):
    """A program's output, once it has succeeded."""
    done = subprocess.run(
        list(map(str, command)),
        cwd=cwd,
        env=os.environ | {name: str(value) for name, value in environment.items()},
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout + done.stderr
