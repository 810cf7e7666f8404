"""Watches a rank from side threads, so that a signal or a lost rank ends the run whatever it is doing.

A step changes nothing until its update, so the last whole step can be saved while the next is being
computed. The ranks only have to agree which step that is. One value in the store, the gate, holds the
last step whose update has begun anywhere: a rank moves it on before it updates, and a stop closes it.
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

from dsclip.dist.comm import COLLECTIVE_TIMEOUT, Comm, join
from dsclip.dist.stopping import STOP_SIGNALS, Countdown
from dsclip.errors import UserError, first_line
from dsclip.utils.console import notice
from dsclip.utils.files import explained

BEAT_SECONDS = 0.25
GRACE_SECONDS = 10
"""In which a rank may meet the same exception as another, before it is ended."""
_LAUNCHERS = ("deepspeed", "torchrun", "torch.distributed.run")
_runs = itertools.count()


def _launchers() -> list[psutil.Process]:
    """`deepspeed` starts a second process, which starts the ranks. Either may die alone."""
    found = []
    with suppress(psutil.Error):
        for ancestor in psutil.Process().parents():
            if not any(os.path.basename(word).startswith(_LAUNCHERS) for word in ancestor.cmdline()[:4]):
                break
            found.append(ancestor)
    return found


def _wake_the_listener(*_: object) -> None:
    """A signal's handler. It has nothing to do, since Python has already written the signal to the wakeup socket."""


def _alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def _ask_to_stop(store: dist.Store, reason: str, status: int) -> None:
    """Have every rank save and exit with this status. The first request stands."""
    store.compare_set("stop", "", f"{status} {reason}")


class Supervisor:
    """One on each rank. `timeout` is how long another rank may give no sign of life."""

    def __init__(self, comm: Comm, timeout: float) -> None:
        self._comm, self._timeout = comm, timeout
        self._store = comm.store.clone() if comm.world > 1 else comm.store
        self._gate = f"gate/{next(_runs)}"  # a process may train several runs, all with one store
        self._state = threading.Lock()
        self._step = 0
        self._save: Callable[[], str] | None = None
        self._heartbeats_heard = 0
        self._has_agreed_to_stop = False
        self._finished, self._stopping = threading.Event(), threading.Event()
        self._exiting = threading.Lock()
        self._listener: threading.Thread | None = None
        self._is_interrupted: bool | None = None
        """None outside `saving_on_interrupt`."""

    def watch(self) -> None:
        """Take over the signals that ask for a stop, and end this process when the run cannot go on."""
        # Python runs a handler only between the main thread's instructions. The socket hears at once.
        self._signals, self._wakeup = socket.socketpair()
        self._wakeup.setblocking(False)
        signal.set_wakeup_fd(self._wakeup.fileno())
        for number in STOP_SIGNALS:
            # A signal that is ignored, as SIGHUP is under nohup, or that has a handler, would not have ended us.
            if number in (signal.SIGINT, signal.SIGTERM) or signal.getsignal(number) == signal.SIG_DFL:
                signal.signal(number, _wake_the_listener)
        self._listener = threading.Thread(target=self._listen, args=(_launchers(),), daemon=True)
        self._listener.start()
        if self._comm.world > 1:
            threading.Thread(target=self._time_silence, daemon=True).start()

    @contextmanager
    def saving_on_interrupt(self) -> Iterator[None]:
        """For a program that is not ours to end: Ctrl-C saves the last whole step, and then raises as usual."""

        def interrupt(*_: object) -> None:
            # An update must not be broken off, and several ranks must stop at the same one.
            if self._is_interrupted or not (self._state.locked() or (self._save and self._comm.world > 1)):
                raise KeyboardInterrupt
            self._is_interrupted = True

        is_main = threading.current_thread() is threading.main_thread()
        takes_over = is_main and signal.getsignal(signal.SIGINT) is signal.default_int_handler
        self._is_interrupted = False
        if takes_over:
            signal.signal(signal.SIGINT, interrupt)
        try:
            yield
        except KeyboardInterrupt:
            if self._save and (self._comm.world == 1 or self._has_agreed_to_stop):
                notice(self._save())
                self.finish()
            raise
        finally:
            if takes_over:
                signal.signal(signal.SIGINT, signal.default_int_handler)

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        """For a program that is not ours to end: an exception on one rank ends the ranks that would wait for it.

        A rank that leaves the block by itself, as all do at a refusal, is left to handle its own exception.
        """
        if self._comm.world == 1:
            yield
            return
        key, has_left = f"{self._gate}/exception", threading.Event()

        def listen() -> None:
            try:
                while not self._store.check([key]):
                    if has_left.wait(BEAT_SECONDS):
                        return
                cause = self._store.get(key).decode()
            except RuntimeError:
                cause = "Contact with rank 0 was lost."
            if not has_left.wait(GRACE_SECONDS):
                self._exit(f"error: {cause}", 1)

        listener = threading.Thread(target=listen, daemon=True)
        listener.start()
        try:
            yield
        except Exception as error:
            with suppress(RuntimeError):
                cause = f"Rank {self._comm.rank} failed with {type(error).__name__}: {first_line(error)}"
                self._comm.store.compare_set(key, "", cause)
                time.sleep(2 * BEAT_SECONDS)  # for the others to read it, since the first rank takes the store with it
            raise
        finally:
            has_left.set()
            listener.join(BEAT_SECONDS)

    def interrupt(self) -> None:
        """Within `saving_on_interrupt`: have every rank stop after the present or the next update, as at Ctrl-C."""
        self._is_interrupted = True

    def protect(self, step: int, save: Callable[[], str]) -> None:
        """From now on a stop calls `save`, which returns what to tell the user."""
        with self._state:
            self._comm.store.compare_set(self._gate, "", str(step))
            self._step, self._save = step, save

    @contextmanager
    def updating(self) -> Iterator[None]:
        """Wraps all that changes the run's state in one step.

        After an exception the state is not one to keep, unless the exception's `changed_nothing` is true. Then a rank
        on its own can still save the last whole step, or enter again. Other ranks may be halfway through the update.
        """
        with self._state:
            admitted = self._move_gate(self._comm.store, str(self._step + 1))
            if admitted:
                save, self._save = self._save, None
                try:
                    yield
                except Exception as error:
                    if getattr(error, "changed_nothing", False) and self._comm.world == 1:
                        self._comm.store.set(self._gate, str(self._step))
                        self._save = save
                    raise
                self._step, self._save = self._step + 1, save
        if not admitted:
            threading.Event().wait()  # the stopping thread saves and exits
        if self._is_interrupted is not None and self._comm.largest([self._is_interrupted])[0]:
            self._has_agreed_to_stop = True
            raise KeyboardInterrupt

    def finish(self) -> None:
        """Part in order, since the first rank takes the store with it."""
        self._comm.exchange("finish")
        self._finished.set()
        if self._listener:  # a thread that is inside torch when Python ends aborts the process
            self._listener.join(20 * BEAT_SECONDS)
        if self._comm.world > 1:
            with suppress(RuntimeError):
                self._comm.store.set(f"{self._gate}/left/{self._comm.rank}", "")
                if self._comm.rank == 0:
                    self._comm.store.wait([f"{self._gate}/left/{rank}" for rank in range(self._comm.world)])

    def give_up(self, message: str) -> NoReturn:
        """End every rank with this cause, after saving the last whole step if there is one."""
        if self._save is None:
            self.fail(message)
        with suppress(RuntimeError):
            _ask_to_stop(self._comm.store, f"error: {message}", 1)
        while True:
            time.sleep(60)  # the stopping thread exits

    def fail(self, message: str) -> NoReturn:
        """End every rank with this cause, or with an earlier one, of which this is likely an echo."""
        if self._comm.world > 1:
            threading.Timer(3, self._exit, (f"error: {message}", 1)).start()  # the store hangs on a cut link
            with suppress(RuntimeError):
                message = self._comm.store.compare_set("failure", "", message).decode()
                time.sleep(4 * BEAT_SECONDS)  # for the others to read it
        self._exit(f"error: {message}", 1)

    def lost_contact(self, cause: str) -> NoReturn:
        """End this rank, because another cannot be reached."""
        if self._stopping.is_set():
            time.sleep(5)  # ranks that have saved and left are no fault
        self.fail(
            f"Contact with another rank was lost: {cause}\n"
            "A rank died or its link is down. The same command resumes from the last checkpoint."
        )

    def _exit(self, message: str, status: int) -> NoReturn:
        self._exiting.acquire()
        speaker = f"[rank {self._comm.rank}] " if self._comm.world > 1 else ""
        # The terminal, or the other end of a pipe, may be gone.
        with suppress(OSError):
            sys.stdout.flush()
        with suppress(OSError):
            print(f"\n{speaker}{message}", file=sys.stderr, flush=True)
        os._exit(status)

    @property
    def _neighbour(self) -> int:
        """The rank whose heartbeat this one watches."""
        return (self._comm.rank + 1) % self._comm.world

    def _listen(self, launchers: list[psutil.Process]) -> None:
        try:
            while not self._finished.is_set():
                if received := self._wait_for_signal():
                    _ask_to_stop(self._store, f"Stopped by {received.name}.", 128 + received)
                elif not all(map(_alive, launchers)):
                    _ask_to_stop(self._store, "Stopped, because the launcher is gone.", 1)
                self._store.add(f"beat/{self._comm.rank}", 1)
                self._heartbeats_heard = self._store.add(f"beat/{self._neighbour}", 0)
                self._follow_requests()
        except RuntimeError as error:
            if not self._finished.is_set():
                self.lost_contact(f"rank 0 does not answer ({first_line(error)}).")

    def _wait_for_signal(self) -> signal.Signals | None:
        """Wait for one heartbeat's time. The socket also hears signals that a library handles for its own ends."""
        readable, _, _ = select.select([self._signals], [], [], BEAT_SECONDS)
        if not readable:
            return None
        number = self._signals.recv(1)[0]
        return signal.Signals(number) if signal.getsignal(number) is _wake_the_listener else None

    def _follow_requests(self) -> None:
        """Act on a failure or a stop that any rank has put in the store."""
        if self._store.check(["failure"]):
            self.fail(self._store.get("failure").decode())
        if not self._stopping.is_set() and self._store.check(["stop"]):
            self._stopping.set()
            status, reason = self._store.get("stop").decode().split(" ", 1)
            threading.Thread(target=self._stop, args=(reason, int(status)), daemon=True).start()

    def _time_silence(self) -> None:
        """Apart from `_listen`, which itself hangs when the link to the store is cut."""
        silence, heartbeats = Countdown(self._timeout), 0
        while not self._finished.wait(BEAT_SECONDS):
            if heartbeats != self._heartbeats_heard:
                heartbeats = self._heartbeats_heard
                silence.restart()
            elif silence.has_expired():
                self.lost_contact(f"no sign of rank {self._neighbour} for {self._timeout:g} s (--timeout).")

    def _stop(self, reason: str, status: int) -> None:
        patience = Countdown(self._timeout)
        try:
            while not patience.has_expired():
                with self._state:
                    if self._save is None:
                        self._exit(reason, status)
                    if self._move_gate(self._store, f"closed after {self._step}"):
                        outcome = self._save()
                        self.finish()
                        self._exit(f"{reason}\n{outcome}".rstrip(), status)
                time.sleep(0.01)  # another rank has begun the next update, which this one must join
            self.fail(f"{reason}\nThe ranks did not reach a common step to save.")
        except Exception as error:  # whatever it is, the main thread is waiting for this one to end the process
            self.fail(f"{reason}\nThe last step could not be saved. {error}")

    def _move_gate(self, store: dist.Store, value: str) -> bool:
        """Move the gate from this rank's step to `value`. True if it is now there, whichever rank moved it."""
        return store.compare_set(self._gate, str(self._step), value) == value.encode()


@contextmanager
def supervised(timeout: float = 60) -> Iterator[tuple[Comm, Supervisor]]:
    """Join the other ranks. Whatever goes wrong on one then ends them all, with its cause. It is for commands."""
    comm = join()
    supervisor = Supervisor(comm, timeout)
    supervisor.watch()
    try:
        yield comm, supervisor
        supervisor.finish()
    except (UserError, OSError) as error:
        supervisor.give_up(explained(error))
    except Exception as error:
        if "Timed out waiting" in str(error):  # gloo's words. The other ranks live, or the supervisor would have said
            supervisor.give_up(
                f"Rank {comm.rank} waited {COLLECTIVE_TIMEOUT.seconds // 60} minutes for the others. "
                "One of them is stuck, or the run was paused for that long."
            )
        if isinstance(error, dist.DistError) or "gloo" in str(error):
            supervisor.lost_contact(first_line(error))
        traceback.print_exc()
        supervisor.give_up(f"Rank {comm.rank} failed with {type(error).__name__}: {first_line(error)}")
    dist.destroy_process_group()
