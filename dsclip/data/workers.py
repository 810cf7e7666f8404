"""Forked worker processes that end with their parent, and whose death is an error and not a hang."""

import multiprocessing
import os
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import BrokenExecutor, Future, ProcessPoolExecutor, wait
from contextlib import contextmanager
from functools import partial
from typing import Any, Generic, TypeVar

import torch

from dsclip.dist.machine import cores_per_rank
from dsclip.dist.stopping import POLL_SECONDS, STOP_SIGNALS, Countdown
from dsclip.errors import UserError

Result = TypeVar("Result")
STALL_SECONDS = 1500  # below the collectives' own limit, so that this cause is the one reported
MAX_DEFAULT_WORKERS = 32
_job: Callable[..., Any]
"""In a worker process, the function that it runs for each task."""


def default_workers() -> int:
    """Returns the default number of workers: one for each of the rank's cores but one, up to a limit."""
    return min(MAX_DEFAULT_WORKERS, cores_per_rank() - 1)


def worker_count(requested: int | None) -> int:
    """Returns the `requested` value of --data.workers or, if that is None, the default."""
    return default_workers() if requested is None else requested


def _init_worker(job: Callable[..., Any], parent_pid: int) -> None:
    """Sets up a newly forked worker, so that it ignores stop signals and exits when its parent does."""
    global _job
    _job = job
    torch.set_num_threads(1)
    # Launchers, terminals and schedulers signal the whole tree. The parent decides when to stop.
    signal.set_wakeup_fd(-1)
    for signal_number in STOP_SIGNALS:
        signal.signal(signal_number, signal.SIG_IGN)

    def exit_with_parent() -> None:
        while os.getppid() == parent_pid:
            time.sleep(0.5)
        os._exit(1)

    threading.Thread(target=exit_with_parent, daemon=True).start()


def _run_job(*task: Any) -> Any:
    return _job(*task)


@contextmanager
def _explaining_deaths() -> Iterator[None]:
    """Turns the pool's error about a dead worker into a message for the user."""
    try:
        yield
    except BrokenExecutor:
        raise UserError(
            "A loader worker died, most often because the host ran out of memory. Lower --data.workers."
        ) from None


def _wait_for_result(future: Future[Result]) -> Result:
    """Returns a task's result. Raises `UserError` if its worker dies or stalls."""
    stall_countdown = Countdown(STALL_SECONDS)
    while not wait([future], POLL_SECONDS).done and not future.cancelled():
        if stall_countdown.has_expired():
            raise UserError(f"A loader worker gave nothing for {STALL_SECONDS} s. Is the disk stuck?")
    with _explaining_deaths():
        return future.result()


class Workers(Generic[Result]):
    """A pool of forked processes that run `job`. They inherit it, so it need not be picklable.

    With a `count` of 0, the job runs in the calling process. With None, there are `default_workers()` processes.
    """

    def __init__(self, job: Callable[..., Result], count: int | None) -> None:
        self._job, self.count = job, worker_count(count)
        self._pool = None
        if self.count:
            fork_context = multiprocessing.get_context("fork")
            self._pool = ProcessPoolExecutor(self.count, fork_context, _init_worker, initargs=(job, os.getpid()))
            self._pool.submit(int).result()  # an empty task, which makes the pool fork now
            # While the parent's end is open, the pool would wait for ever for the rest of a killed worker's result.
            self._pool._result_queue._writer.close()  # type: ignore[attr-defined]

    def start(self, *task: Any) -> Callable[[], Result]:
        """Starts `job(*task)`, and returns a function that waits for its result and returns it."""
        if self._pool is None:
            return partial(self._job, *task)
        with _explaining_deaths():
            return partial(_wait_for_result, self._pool.submit(_run_job, *task))

    def map(self, tasks: Iterable[Any]) -> Iterator[Result]:
        """Yields `job(task)` for each task, in order. Only a few tasks are started ahead, which bounds the memory."""
        pending: deque[Callable[[], Result]] = deque()

        def wait_for_oldest() -> Result:
            wait_for_result = pending.popleft()
            return wait_for_result()

        for task in tasks:
            pending.append(self.start(task))
            if len(pending) > 2 * self.count:
                yield wait_for_oldest()
        while pending:
            yield wait_for_oldest()

    def close(self) -> None:
        """Kills the workers at once, whatever they are doing."""
        if self._pool:
            processes = list((self._pool._processes or {}).values())
            self._pool.shutdown(wait=False, cancel_futures=True)
            for process in processes:
                process.kill()
            self._pool = None

    def __enter__(self) -> "Workers[Result]":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
