"""Turning SIGTERM and Ctrl-C into a request that is granted at the end of a step. Imports no torch."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from dataclasses import dataclass


@dataclass
class StopRequest:
    signal: int = 0


@contextlib.contextmanager
def deferred_signals() -> Iterator[StopRequest]:
    """A second Ctrl-C interrupts at once. SIGTERM may repeat, since launchers forward it."""
    request = StopRequest()

    def note(number: int, frame: object) -> None:
        if request.signal and number == signal.SIGINT:
            raise KeyboardInterrupt
        request.signal = request.signal or number

    earlier = {}
    if threading.current_thread() is threading.main_thread():
        for number in (signal.SIGINT, signal.SIGTERM):
            if signal.getsignal(number) is not _left_to_parent:
                earlier[number] = signal.signal(number, note)
    try:
        yield request
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)


def _left_to_parent(number: int, frame: object) -> None:
    """A terminal sends Ctrl-C to every process of the job."""


def leave_interrupts_to_parent() -> None:
    signal.signal(signal.SIGINT, _left_to_parent)
