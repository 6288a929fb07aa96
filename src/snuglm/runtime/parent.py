"""Tying a child process to the one that started it. Imports no torch.

The child polls. On Windows, a thread that waits on standard input blocks the import of numpy and torch.
"""

import contextlib
import os
import signal
import threading
import time
from pathlib import Path

import psutil

PARENT = "SNUG_PARENT"
POLL_SECONDS = 0.1
KILLED = -getattr(signal, "SIGKILL", 9)  # The exit status of a child that the system killed for its memory.


def child_environment() -> dict[str, str]:
    """For a Python child that calls `follow_parent`, and whose output is read as UTF-8."""
    return os.environ | {PARENT: str(os.getpid()), "PYTHONIOENCODING": "utf-8"}


def follow_parent(stop_file: Path | None = None) -> None:
    """End when the parent does, however it dies, and take the appearance of `stop_file` for a SIGTERM.

    A file, because on Windows a SIGTERM from another process is a kill that no handler sees.
    """
    parent = _ancestor(int(os.environ[PARENT]))
    threading.Thread(target=_watch, args=(parent, stop_file), daemon=True).start()


def _ancestor(pid: int) -> psutil.Process | None:
    """On Windows a launcher stands between the two. A stranger that has been given the id is no ancestor."""
    with contextlib.suppress(psutil.Error):
        process = psutil.Process().parent()
        while process and process.pid != pid:
            process = process.parent()
        return process
    return None


def _watch(parent: psutil.Process | None, stop_file: Path | None) -> None:
    while parent and _lives(parent):
        if stop_file and stop_file.exists():
            stop_file = None
            signal.raise_signal(signal.SIGTERM)
        time.sleep(POLL_SECONDS)
    os._exit(1)


def _lives(process: psutil.Process) -> bool:
    """`is_running` compares the time of creation too, so a reused id does not pass."""
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
