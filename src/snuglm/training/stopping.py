"""Turning a signal to end into a request that is granted at the end of a step. Imports no torch."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from dataclasses import dataclass

from snuglm.core.errors import Stopped

# A terminal that closes, a scheduler's warning before its time limit, and Ctrl-Break are among them.
_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGXCPU", "SIGBREAK")
STOP_SIGNALS = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]


@dataclass
class StopRequest:
    signal: int = 0  # This process's, or that of another in its group.


@contextlib.contextmanager
def deferred_signals() -> Iterator[StopRequest]:
    """A second Ctrl-C interrupts at once. SIGTERM may repeat, since launchers forward it.

    A worker that was asked to stop goes on deferring: its parent's request can come after it has saved.
    """
    request, was_signalled = StopRequest(), False

    def note(number: int, frame: object) -> None:
        nonlocal was_signalled
        if was_signalled and number == signal.SIGINT:
            raise KeyboardInterrupt
        request.signal, was_signalled = request.signal or number, True

    earlier = {}
    if threading.current_thread() is threading.main_thread():
        for number in STOP_SIGNALS:
            handler = signal.getsignal(number)
            # What nohup ignores stays ignored, and a program that calls us keeps its own handlers.
            is_free = number in (signal.SIGINT, signal.SIGTERM) or handler in (signal.SIG_DFL, stop_at_once)
            if is_free and handler is not _left_to_parent:
                earlier[number] = signal.signal(number, note)
    try:
        yield request
    finally:
        if not (request.signal and signal.getsignal(signal.SIGINT) is _left_to_parent):
            for number, handler in earlier.items():
                signal.signal(number, handler)


def stop_at_once(number: int, frame: object) -> None:
    raise Stopped(number)


def stop_on_signals() -> None:
    """Outside training there is nothing to save, only files half written to clear away."""
    for number in STOP_SIGNALS:
        if number == signal.SIGTERM or signal.getsignal(number) is signal.SIG_DFL:
            signal.signal(number, stop_at_once)


def _left_to_parent(number: int, frame: object) -> None:
    """A terminal sends Ctrl-C to every process of the job."""


def leave_interrupts_to_parent() -> None:
    signal.signal(signal.SIGINT, _left_to_parent)
