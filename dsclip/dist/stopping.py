"""The signals that ask a process to stop, and a countdown that does not run while the process is suspended."""

import signal
import time

_SIGNAL_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGXCPU", "SIGALRM", "SIGPWR")
STOP_SIGNALS = tuple(signal.Signals[name] for name in _SIGNAL_NAMES if hasattr(signal, name))
"""The signals that terminals, schedulers and resource limits send to a job that should end."""

POLL_SECONDS = 1.0
_MAX_COUNTED_GAP_SECONDS = 1.5 * POLL_SECONDS


class Countdown:
    """A time limit that runs only while the process does, so Ctrl-Z or a suspended job does not use it up.

    Call `has_expired` at least every `POLL_SECONDS`. A much longer gap between two calls counts as a suspension.
    """

    def __init__(self, seconds: float) -> None:
        self._full_seconds = seconds
        self.restart()

    def restart(self) -> None:
        """Starts the countdown again from its full time."""
        self._remaining_seconds, self._last_poll_time = self._full_seconds, time.monotonic()

    def has_expired(self) -> bool:
        """Returns whether the time is used up."""
        now = time.monotonic()
        gap_seconds = now - self._last_poll_time
        self._last_poll_time = now
        self._remaining_seconds -= min(gap_seconds, _MAX_COUNTED_GAP_SECONDS)
        return self._remaining_seconds < 0
