"""Watches a rank from side threads, so that a signal or a lost rank ends the run whatever it is doing.

A step changes nothing until its update, so the last whole step can be saved while the next is being computed. The
ranks only have to agree which step that is. They do so through a step counter in the store, which holds the last
step whose update has begun on any rank. A rank advances the counter before it updates. A stop closes the counter,
after which no rank may begin an update.

The *store* is torch.distributed's key-value store, which rank 0 hosts and every rank can read and write.
"""

import itertools
import os
import select
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

import psutil
import torch.distributed as dist

from dsclip.dist.comm import COLLECTIVE_TIMEOUT, Comm, join_ranks
from dsclip.dist.stopping import STOP_SIGNALS, Countdown
from dsclip.errors import UserError, first_line
from dsclip.utils.console import notice
from dsclip.utils.files import explain_error

HEARTBEAT_SECONDS = 0.25
GRACE_SECONDS = 10
"""After another rank has raised, how long this rank has to leave `failing_together` by itself before it is ended."""
_STORE_TIMEOUT_SECONDS = 3
"""How long a failing rank waits for the store before it exits anyway."""
_STOP_EXIT_SECONDS = 5
"""During a stop, how long a rank that has lost contact waits for its own orderly exit."""
_SIGNAL_STATUS_BASE = 128
"""By the shell's convention, a process that a signal ended exits with this plus the signal's number."""
_FAILURE_STATUS = 1
_KEY_IS_UNSET = ""
"""As the expected value of the store's `compare_set`, this sets a key only if no rank has set it yet."""
_LAUNCHER_NAMES = ("deepspeed", "torchrun", "torch.distributed.run")
_run_numbers = itertools.count()


def _launcher_processes() -> list[psutil.Process]:
    """Returns the launcher processes above this one.

    There may be two: `deepspeed` starts a second process, which starts the ranks. Either may die without the other.
    """
    launchers = []
    with suppress(psutil.Error):
        for ancestor in psutil.Process().parents():
            first_words = ancestor.cmdline()[:4]  # as in: python -u -m deepspeed.launcher.launch
            if not any(os.path.basename(word).startswith(_LAUNCHER_NAMES) for word in first_words):
                break
            launchers.append(ancestor)
    return launchers


def _leave_to_the_listener(*_: object) -> None:
    """Handles a signal by doing nothing, since Python has already written the signal to the wakeup socket."""


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def _request_stop(store: dist.Store, reason: str, exit_status: int) -> None:
    """Asks every rank to save and exit with this status. Only the first request counts."""
    store.compare_set("stop", _KEY_IS_UNSET, f"{exit_status} {reason}")


class Supervisor:
    """Stops or fails all ranks together, and saves the last whole step where it can. Each rank has one.

    `timeout` is how many seconds another rank may go without a heartbeat before it counts as lost.
    """

    def __init__(self, comm: Comm, timeout: float) -> None:
        self._comm, self._timeout_seconds = comm, timeout
        self._store = comm.store.clone() if comm.world > 1 else comm.store
        self._step_counter_key = f"gate/{next(_run_numbers)}"  # a process may train several runs, all with one store
        self._state_lock = threading.Lock()
        """Held while the run's state is being updated or saved."""
        self._last_whole_step = 0
        self._save_callback: Callable[[], str] | None = None
        """The callback that saves the last whole step and returns a message. It is None while saving is unsafe."""
        self._neighbour_heartbeat_count = 0
        self._all_ranks_know_of_interrupt = False
        """Whether the ranks learnt of an interrupt after the same update, so that they can save it together."""
        self._finished_event, self._stopping_event = threading.Event(), threading.Event()
        self._exit_lock = threading.Lock()
        self._listener_thread: threading.Thread | None = None
        self._polls_ranks_for_interrupt = False
        """Whether each update ends by asking all ranks if one of them was interrupted."""
        self._is_interrupted = False

    @property
    def _is_updating_or_saving(self) -> bool:
        return self._state_lock.locked()

    def watch(self) -> None:
        """Takes over the stop signals, and starts the threads that end this process when the run cannot go on."""
        # Python runs a handler only between the main thread's instructions, but writes to the wakeup socket at once.
        self._signal_reader, self._signal_writer = socket.socketpair()
        self._signal_writer.setblocking(False)
        signal.set_wakeup_fd(self._signal_writer.fileno())
        for signal_number in STOP_SIGNALS:
            # A signal that is ignored, as SIGHUP is under nohup, or that has a handler, would not have ended us.
            if signal_number in (signal.SIGINT, signal.SIGTERM) or signal.getsignal(signal_number) == signal.SIG_DFL:
                signal.signal(signal_number, _leave_to_the_listener)
        self._listener_thread = threading.Thread(target=self._listen, args=(_launcher_processes(),), daemon=True)
        self._listener_thread.start()
        if self._comm.world > 1:
            threading.Thread(target=self._watch_heartbeats, daemon=True).start()

    @contextmanager
    def saving_on_interrupt(self) -> Iterator[None]:
        """During the block, Ctrl-C saves the last whole step and then raises `KeyboardInterrupt` as usual.

        The Python API uses this instead of `watch`, because a signal must not end the user's program.
        """

        def on_ctrl_c(*_: object) -> None:
            # An update must not be broken off, and several ranks must stop at the same one to save it.
            saves_with_other_ranks = self._save_callback is not None and self._comm.world > 1
            must_defer = self._is_updating_or_saving or saves_with_other_ranks
            if self._is_interrupted or not must_defer:  # a second Ctrl-C is never deferred
                raise KeyboardInterrupt
            self._is_interrupted = True

        is_main_thread = threading.current_thread() is threading.main_thread()
        # Only the main thread can set a handler, and one that the user's program has set stays.
        installs_sigint_handler = is_main_thread and signal.getsignal(signal.SIGINT) is signal.default_int_handler
        self._polls_ranks_for_interrupt, self._is_interrupted = True, False
        if installs_sigint_handler:
            signal.signal(signal.SIGINT, on_ctrl_c)
        try:
            yield
        except KeyboardInterrupt:
            all_ranks_stop_here = self._comm.world == 1 or self._all_ranks_know_of_interrupt
            if self._save_callback is not None and all_ranks_stop_here:
                save_message = self._save_callback()
                notice(save_message)
                self.finish()
            raise
        finally:
            if installs_sigint_handler:
                signal.signal(signal.SIGINT, signal.default_int_handler)

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        """During the block, an exception on one rank ends the other ranks, which would otherwise wait for it.

        The Python API uses this. A rank that leaves the block by itself within `GRACE_SECONDS`, as all ranks do
        when they raise the same `UserError`, is not ended and handles its own exception.
        """
        if self._comm.world == 1:
            yield
            return
        exception_key, left_block_event = f"{self._step_counter_key}/exception", threading.Event()

        def exit_if_another_rank_fails() -> None:
            """Waits for any rank's exception, and then ends this process if its main thread is still in the block."""
            try:
                while not self._store.check([exception_key]):
                    if left_block_event.wait(HEARTBEAT_SECONDS):
                        return
                cause = self._store.get(exception_key).decode()
            except RuntimeError:
                cause = "Contact with rank 0 was lost."
            if not left_block_event.wait(GRACE_SECONDS):
                self._exit(f"error: {cause}", _FAILURE_STATUS)

        listener_thread = threading.Thread(target=exit_if_another_rank_fails, daemon=True)
        listener_thread.start()
        try:
            yield
        except Exception as error:
            with suppress(RuntimeError):
                cause = f"Rank {self._comm.rank} failed with {type(error).__name__}: {first_line(error)}"
                self._comm.store.compare_set(exception_key, _KEY_IS_UNSET, cause)
                # Let the other ranks read the cause. The store is gone once rank 0 exits.
                time.sleep(2 * HEARTBEAT_SECONDS)
            raise
        finally:
            left_block_event.set()
            listener_thread.join(HEARTBEAT_SECONDS)

    def interrupt(self) -> None:
        """Within `saving_on_interrupt`, makes every rank stop after the current or next update, as Ctrl-C does."""
        self._polls_ranks_for_interrupt = self._is_interrupted = True

    def enable_save_on_stop(self, step: int, save: Callable[[], str]) -> None:
        """Registers `save` as the function to call at a stop. It returns a message. `step` is the last whole step."""
        with self._state_lock:
            self._comm.store.compare_set(self._step_counter_key, _KEY_IS_UNSET, str(step))
            self._last_whole_step, self._save_callback = step, save

    @contextmanager
    def updating(self) -> Iterator[None]:
        """Wraps everything that changes the run's state in one step, so that a stop never saves half an update.

        If a stop has closed the step counter, the block is not entered, and this waits for the process to exit.

        An exception from the block turns saving off, because the state may be inconsistent. It stays on only if the
        error's `changed_nothing` is true and the world has one rank, which may then also retry the update. With
        several ranks, the others may be halfway through theirs.
        """
        with self._state_lock:
            may_update = self._set_step_counter(self._comm.store, str(self._last_whole_step + 1))
            if may_update:
                save, self._save_callback = self._save_callback, None  # a half-updated state must not be saved
                try:
                    yield
                except Exception as error:
                    state_is_intact = getattr(error, "changed_nothing", False)
                    if state_is_intact and self._comm.world == 1:
                        self._comm.store.set(self._step_counter_key, str(self._last_whole_step))
                        self._save_callback = save
                    raise
                self._last_whole_step += 1
                self._save_callback = save
        if not may_update:
            threading.Event().wait()  # the stopping thread saves and exits
        if self._polls_ranks_for_interrupt:
            (is_any_rank_interrupted,) = self._comm.max_numbers([self._is_interrupted])
            if is_any_rank_interrupted:
                self._all_ranks_know_of_interrupt = True
                raise KeyboardInterrupt

    def finish(self) -> None:
        """Waits for all ranks and ends the listener thread. Rank 0 returns last, because it hosts the store."""
        self._comm.exchange("finish")
        self._finished_event.set()
        if self._listener_thread:  # a thread that is inside torch when Python ends aborts the process
            self._listener_thread.join(20 * HEARTBEAT_SECONDS)
        if self._comm.world > 1:
            with suppress(RuntimeError):
                departure_keys = [f"{self._step_counter_key}/left/{rank}" for rank in range(self._comm.world)]
                self._comm.store.set(departure_keys[self._comm.rank], "")  # only the key's presence matters
                if self._comm.rank == 0:
                    self._comm.store.wait(departure_keys)

    def give_up(self, message: str) -> NoReturn:
        """Ends every rank with this error message, after saving the last whole step if there is one."""
        if self._save_callback is None:
            self.fail(message)
        with suppress(RuntimeError):
            _request_stop(self._comm.store, f"error: {message}", _FAILURE_STATUS)
        while True:
            time.sleep(60)  # the stopping thread exits

    def fail(self, message: str) -> NoReturn:
        """Ends every rank without saving.

        If another rank has failed already, its message is printed instead, since this failure likely follows from
        it.
        """
        if self._comm.world > 1:
            # The store hangs if the network link is cut, so a timer exits in any case.
            threading.Timer(_STORE_TIMEOUT_SECONDS, self._exit, (f"error: {message}", _FAILURE_STATUS)).start()
            with suppress(RuntimeError):
                message = self._comm.store.compare_set("failure", _KEY_IS_UNSET, message).decode()
                time.sleep(4 * HEARTBEAT_SECONDS)  # let the other ranks read the message
        self._exit(f"error: {message}", _FAILURE_STATUS)

    def lost_contact(self, cause: str) -> NoReturn:
        """Ends the run because another rank cannot be reached."""
        if self._stopping_event.is_set():
            time.sleep(_STOP_EXIT_SECONDS)  # the other ranks may just have saved and left
        self.fail(
            f"Contact with another rank was lost: {cause}\n"
            "A rank died or its link is down. The same command resumes from the last checkpoint."
        )

    def _exit(self, message: str, exit_status: int) -> NoReturn:
        """Prints the message and ends the process at once, from any thread."""
        self._exit_lock.acquire()  # never released, so only one thread prints its message
        rank_prefix = f"[rank {self._comm.rank}] " if self._comm.world > 1 else ""
        # The terminal, or the other end of a pipe, may be gone.
        with suppress(OSError):
            sys.stdout.flush()
        with suppress(OSError):
            print(f"\n{rank_prefix}{message}", file=sys.stderr, flush=True)
        os._exit(exit_status)

    @property
    def _neighbour_rank(self) -> int:
        """The rank whose heartbeat this one watches."""
        return (self._comm.rank + 1) % self._comm.world

    def _listen(self, launchers: list[psutil.Process]) -> None:
        """Runs in a thread: turns a signal or a dead launcher into a stop request, and sends heartbeats."""
        try:
            while not self._finished_event.is_set():
                if stop_signal := self._wait_for_signal():
                    _request_stop(self._store, f"Stopped by {stop_signal.name}.", _SIGNAL_STATUS_BASE + stop_signal)
                elif not all(map(_is_alive, launchers)):
                    _request_stop(self._store, "Stopped, because the launcher is gone.", _FAILURE_STATUS)
                self._store.add(f"beat/{self._comm.rank}", 1)
                neighbour_key = f"beat/{self._neighbour_rank}"
                self._neighbour_heartbeat_count = self._store.add(neighbour_key, 0)  # adding 0 reads it
                self._handle_requests()
        except RuntimeError as error:
            if not self._finished_event.is_set():
                self.lost_contact(f"rank 0 does not answer ({first_line(error)}).")

    def _wait_for_signal(self) -> signal.Signals | None:
        """Returns a stop signal if one arrives within a heartbeat's time, and otherwise None.

        The socket also receives signals that a library handles for its own purposes. Those are ignored.
        """
        readable, _, _ = select.select([self._signal_reader], [], [], HEARTBEAT_SECONDS)
        if not readable:
            return None
        signal_number = self._signal_reader.recv(1)[0]  # Python writes each signal's number as one byte
        return signal.Signals(signal_number) if signal.getsignal(signal_number) is _leave_to_the_listener else None

    def _handle_requests(self) -> None:
        """Acts on a failure or a stop request that any rank has put in the store."""
        if self._store.check(["failure"]):
            self.fail(self._store.get("failure").decode())
        if not self._stopping_event.is_set() and self._store.check(["stop"]):
            self._stopping_event.set()
            exit_status, reason = self._store.get("stop").decode().split(" ", 1)
            threading.Thread(target=self._save_and_exit, args=(reason, int(exit_status)), daemon=True).start()

    def _watch_heartbeats(self) -> None:
        """Ends the run if the neighbour's heartbeats cease.

        This has a thread of its own, because `_listen` hangs when the link to the store is cut.
        """
        silence_countdown, last_heartbeat_count = Countdown(self._timeout_seconds), 0
        while not self._finished_event.wait(HEARTBEAT_SECONDS):
            if last_heartbeat_count != self._neighbour_heartbeat_count:
                last_heartbeat_count = self._neighbour_heartbeat_count
                silence_countdown.restart()
            elif silence_countdown.has_expired():
                cause = f"no sign of rank {self._neighbour_rank} for {self._timeout_seconds:g} s (--timeout)."
                self.lost_contact(cause)

    def _save_and_exit(self, reason: str, exit_status: int) -> None:
        """Runs in a thread: closes the step counter at a step that all ranks share, saves that step, and exits."""
        deadline = Countdown(self._timeout_seconds)
        try:
            while not deadline.has_expired():
                with self._state_lock:
                    if self._save_callback is None:
                        self._exit(reason, exit_status)
                    if self._set_step_counter(self._store, f"closed after {self._last_whole_step}"):
                        save_message = self._save_callback()
                        self.finish()
                        self._exit(f"{reason}\n{save_message}".rstrip(), exit_status)
                time.sleep(0.01)  # another rank has begun the next update, which this one must join
            self.fail(f"{reason}\nThe ranks did not reach a common step to save.")
        except Exception as error:  # whatever it is, the main thread is waiting for this one to end the process
            self.fail(f"{reason}\nThe last step could not be saved. {error}")

    def _set_step_counter(self, store: dist.Store, value: str) -> bool:
        """Changes the step counter from this rank's step to `value`.

        Returns whether the counter now holds `value`, whichever rank set it.
        """
        return store.compare_set(self._step_counter_key, str(self._last_whole_step), value) == value.encode()


@contextmanager
def supervised(timeout: float = 60) -> Iterator[tuple[Comm, Supervisor]]:
    """Joins the other ranks for a command, and yields the `Comm` and the `Supervisor`.

    Whatever goes wrong on one rank within the block ends them all, with a message that names the cause.
    """
    comm = join_ranks()
    supervisor = Supervisor(comm, timeout)
    supervisor.watch()
    try:
        yield comm, supervisor
        supervisor.finish()
    except (UserError, OSError) as error:
        supervisor.give_up(explain_error(error))
    except Exception as error:
        # This is gloo's timeout. The other ranks are alive, or the supervisor would have ended the run by now.
        if "Timed out waiting" in str(error):
            supervisor.give_up(
                f"Rank {comm.rank} waited {COLLECTIVE_TIMEOUT.seconds // 60} minutes for the others. "
                "One of them is stuck, or the run was paused for that long."
            )
        if isinstance(error, dist.DistError) or "gloo" in str(error):
            supervisor.lost_contact(first_line(error))
        traceback.print_exc()
        supervisor.give_up(f"Rank {comm.rank} failed with {type(error).__name__}: {first_line(error)}")
    dist.destroy_process_group()
