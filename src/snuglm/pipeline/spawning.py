"""Starting a worker's process. One can load PyTorch while this process reads its own flags."""

import contextlib
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO

from snuglm.runtime.host import tidy_heap_environment
from snuglm.runtime.parent import child_environment

EARLY = "--early"


@dataclass(frozen=True)
class Spawned:
    """It waits for its order on standard input, and ends if that is closed."""

    process: subprocess.Popen[str]
    log: IO[bytes]
    environment: dict[str, str]

    def logged(self) -> str:
        self.log.seek(0)
        return self.log.read().decode(errors="replace")

    def end(self) -> None:
        self.process.kill()
        self.process.wait()
        self.log.close()


_waiting: list[Spawned] = []


def usual_environment() -> dict[str, str]:
    return child_environment() | tidy_heap_environment()


def spawn(environment: dict[str, str]) -> Spawned:
    """The early one, if it is still there and was given this environment."""
    if _waiting and _waiting[0].environment == environment and _waiting[0].process.poll() is None:
        return _waiting.pop()
    _dismiss()
    return _started(environment)


@contextlib.contextmanager
def one_early() -> Iterator[None]:
    with contextlib.suppress(OSError):  # Starting one in earnest will say so.
        _waiting.append(_started(usual_environment(), EARLY))
    try:
        yield
    finally:
        _dismiss()


def _started(environment: dict[str, str], *flags: str) -> Spawned:
    # -P: a file in the user's working folder must not stand in for a module.
    command = [sys.executable, "-P", "-m", "snuglm.pipeline.worker", *flags]
    log, pipe = tempfile.TemporaryFile(), subprocess.PIPE  # noqa: SIM115
    process = subprocess.Popen(
        command, stdin=pipe, stdout=pipe, stderr=log, env=environment, encoding="utf-8"
    )
    return Spawned(process, log, environment)


def _dismiss() -> None:
    while _waiting:
        with (unused := _waiting.pop()).process:  # That closes its pipes.
            unused.end()
