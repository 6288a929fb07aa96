"""Running a task in worker processes, and relaying what they say. Imports no torch."""

import contextlib
import json
import os
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from snuglm.config import events
from snuglm.config.errors import OutOfMemory, SnugError, Stopped, UserError
from snuglm.config.events import Report
from snuglm.config.files import to_plain
from snuglm.config.settings import given_values
from snuglm.runtime.oom import mentions_out_of_memory
from snuglm.runtime.parent import child_environment
from snuglm.training.result import Conditions
from snuglm.training.stopping import deferred_signals

# After one worker fails, the time the others get to say why, in case theirs was the first fault.
GRACE_SECONDS = 0.5
KILLED = -getattr(signal, "SIGKILL", 9)


def under_torchrun() -> bool:
    return "WORLD_SIZE" in os.environ and "RANK" in os.environ


@dataclass
class _Worker:
    rank: int
    process: subprocess.Popen[str]
    log: Path
    last_word: dict[str, Any] | None = None


def launch(task: str, job: Any, nproc: int, conditions: Conditions, report: Report) -> dict[str, Any]:
    """Run one of `worker.TASKS` in `nproc` processes, and return the first one's result as plain data."""
    messages: queue.Queue[tuple[_Worker, dict[str, Any] | None]] = queue.Queue()
    with contextlib.ExitStack() as started:
        # On Windows a killed worker can hold its log a moment longer.
        folder = tempfile.TemporaryDirectory(prefix="snug-", ignore_cleanup_errors=True)
        scratch = Path(started.enter_context(folder))
        stop_file = scratch / "stop"
        order = {"task": task, "job": given_values(job), "conditions": conditions, "stop_file": stop_file}
        stop = started.enter_context(deferred_signals())
        workers = []
        for rank in range(nproc):
            workers.append(_start(rank, nproc, scratch, json.dumps(to_plain(order))))
            started.callback(_end, workers[-1].process)
            threading.Thread(target=_listen, args=(workers[-1], messages), daemon=True).start()
        ended: list[_Worker] = []
        give_up = float("inf")
        while len(ended) < nproc and time.monotonic() < give_up:
            if stop.signal:
                scratch.mkdir(0o700, exist_ok=True)  # In a long run, the system may have tidied it away.
                stop_file.touch()
            with contextlib.suppress(queue.Empty):
                worker, message = messages.get(timeout=0.1)
                if message is None:
                    ended.append(worker)
                    if "result" not in (worker.last_word or {}):
                        give_up = min(give_up, time.monotonic() + GRACE_SECONDS)
                elif "event" in message:
                    report(getattr(events, message.pop("event"))(**message))
                else:
                    worker.last_word = message
        if result := (workers[0].last_word or {}).get("result"):
            return result | ({"signal": stop.signal} if stop.signal and "signal" in result else {})
        faults = [_fault(worker, stop.signal) for worker in ended if "result" not in (worker.last_word or {})]
        raise min(faults, key=lambda fault: fault[0])[1]


def _start(rank: int, nproc: int, scratch: Path, order: str) -> _Worker:
    environment = child_environment()
    if nproc > 1:
        threads = int(os.environ.get("OMP_NUM_THREADS") or 0) or _cores()
        environment |= {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(nproc)}
        environment |= {"SNUG_RENDEZVOUS": _file_url(scratch / "meeting"), "LOCAL_WORLD_SIZE": str(nproc)}
        environment["OMP_NUM_THREADS"] = str(max(1, threads // nproc))
        if sys.platform != "win32":  # The machine's own name need not resolve, and nothing need leave it.
            environment.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    log = scratch / f"worker-{rank}.log"
    with log.open("wb") as errors:
        # -P: a file in the user's working folder must not stand in for a module.
        command = [sys.executable, "-P", "-m", "snuglm.pipeline.worker"]
        pipe = subprocess.PIPE
        process = subprocess.Popen(
            command, stdin=pipe, stdout=pipe, stderr=errors, env=environment, encoding="utf-8"
        )
    assert process.stdin is not None
    with contextlib.suppress(OSError), process.stdin:  # If it is dead already, its log says why.
        process.stdin.write(order + "\n")
    return _Worker(rank, process, log)


def _file_url(path: Path) -> str:
    """PyTorch undoes a URL's escapes only on Windows."""
    return path.as_uri() if sys.platform == "win32" else f"file://{path}"


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _listen(worker: _Worker, messages: "queue.Queue[tuple[_Worker, dict[str, Any] | None]]") -> None:
    assert worker.process.stdout is not None
    with worker.process.stdout as lines:
        for line in lines:
            with contextlib.suppress(ValueError):  # A kill can leave half a line.
                messages.put((worker, json.loads(line)))
    worker.process.wait()
    messages.put((worker, None))


def _end(process: subprocess.Popen[str]) -> None:
    process.kill()
    process.wait()


def _fault(worker: _Worker, own_signal: int) -> tuple[int, BaseException]:
    """A worker's failure, ranked: when one dies the others only report a broken connection."""
    word, status = worker.last_word or {}, worker.process.returncode
    log = worker.log.read_text(encoding="utf-8", errors="replace")
    error: BaseException
    if word.get("kind") in ("memory", "user", "known"):
        error = {"memory": OutOfMemory, "user": UserError, "known": SnugError}[word["kind"]](word["error"])
        rank = 0
    elif own_signal or status in (-signal.SIGTERM, -signal.SIGINT):
        error, rank = Stopped(own_signal or -status), 1
    elif status == KILLED or (not word and mentions_out_of_memory(log)):
        text = f"Worker {worker.rank} was killed, most likely because the machine ran out of memory."
        error, rank = OutOfMemory(f"{text} Run the command again, with a --memory-limit if so."), 1
    else:
        cause = word.get("error") or "".join(log.strip().splitlines()[-1:]) or f"exit status {status}"
        error = SnugError(f"Worker {worker.rank} failed: {cause} (add --debug for the traceback)")
        rank = 3 if "by peer" in cause else 2
    error.add_note(log)
    return rank, error
