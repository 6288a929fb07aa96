"""Running a job in worker processes, and relaying what they say. Imports no torch."""

import contextlib
import json
import os
import queue
import sys
import tempfile
import threading
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from snuglm.config.execution import ExecutionFlags
from snuglm.config.settings import given_values
from snuglm.core import events
from snuglm.core.cores import usable_cores
from snuglm.core.errors import OutOfMemory, SnugError, Stopped, revived
from snuglm.core.events import Reporter
from snuglm.core.files import to_plain
from snuglm.pipeline.spawning import Spawned, spawn, usual_environment
from snuglm.runtime.gpus import gpu_count, has_lone_card
from snuglm.runtime.oom import mentions_out_of_memory
from snuglm.runtime.parent import KILLED
from snuglm.training.job import ResolvedJob
from snuglm.training.stopping import STOP_SIGNALS, deferred_signals

# After one worker fails, the time the others get to say why, in case theirs was the first fault.
GRACE_SECONDS = 0.5


def under_torchrun() -> bool:
    return "WORLD_SIZE" in os.environ and "RANK" in os.environ


def process_count(flags: ExecutionFlags) -> int:
    if under_torchrun():
        return int(os.environ["WORLD_SIZE"])
    return flags.nproc or (1 if has_lone_card() else max(1, gpu_count(flags.device)))


@dataclass
class _Worker:
    rank: int
    spawned: Spawned
    outcome: dict[str, Any] | None = None


def launch(
    command: str, job: Any, nproc: int, report: Reporter, resolved: ResolvedJob | None = None
) -> dict[str, Any]:
    """Run a method, `bench` or `profile` in `nproc` processes. The first one's result is plain data."""
    messages: queue.Queue[tuple[_Worker, dict[str, Any] | None]] = queue.Queue()
    with contextlib.ExitStack() as started:
        # On Windows a killed worker can hold a file a moment longer.
        folder = tempfile.TemporaryDirectory(prefix="snug-", ignore_cleanup_errors=True)
        scratch = Path(started.enter_context(folder))
        stop_file = scratch / "stop"
        order = {"command": command, "job": given_values(job), "resolved": resolved, "stop_file": stop_file}
        stop = started.enter_context(deferred_signals())
        workers = []
        for rank in range(nproc):
            workers.append(_start(rank, nproc, scratch, json.dumps(to_plain(order))))
            started.callback(workers[-1].spawned.end)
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
                    if "result" not in (worker.outcome or {}):
                        give_up = min(give_up, time.monotonic() + GRACE_SECONDS)
                elif "event" in message:
                    report(getattr(events, message.pop("event"))(**message))
                else:
                    worker.outcome = message
        if result := (workers[0].outcome or {}).get("result"):
            if stop.signal and "signal" in result:  # The workers take every request to stop for a SIGTERM.
                result["signal"] = stop.signal
            return result
        # When one worker dies the others fail too, a moment later, with only a broken connection to report.
        failed = [worker for worker in ended if "result" not in (worker.outcome or {})]
        raise _fault(min(failed, key=_blame_order), stop.signal)


def _start(rank: int, nproc: int, scratch: Path, order: str) -> _Worker:
    environment = usual_environment()
    if nproc > 1:
        threads = int(os.environ.get("OMP_NUM_THREADS") or 0) or usable_cores()
        environment |= {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(nproc)}
        environment |= {"SNUG_RENDEZVOUS": _file_url(scratch / "meeting"), "LOCAL_WORLD_SIZE": str(nproc)}
        environment["OMP_NUM_THREADS"] = str(max(1, threads // nproc))
        if sys.platform != "win32":  # The machine's own name need not resolve, and nothing need leave it.
            environment.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    process = (spawned := spawn(environment)).process
    assert process.stdin is not None
    with contextlib.suppress(OSError), process.stdin:  # If it is dead already, its log says why.
        process.stdin.write(order + "\n")
    return _Worker(rank, spawned)


def _file_url(path: Path) -> str:
    """PyTorch undoes a URL's escapes only on Windows."""
    return path.as_uri() if sys.platform == "win32" else f"file://{path}"


def _listen(worker: _Worker, messages: "queue.Queue[tuple[_Worker, dict[str, Any] | None]]") -> None:
    process = worker.spawned.process
    assert process.stdout is not None
    with process.stdout as lines:
        for line in lines:
            with contextlib.suppress(ValueError):  # A kill can leave half a line.
                messages.put((worker, json.loads(line)))
    process.wait()
    messages.put((worker, None))


def _blame_order(worker: _Worker) -> tuple[int, float]:
    """First a failure that the worker could explain, then a death, then the earliest other failure."""
    if worker.outcome is None:
        return 1, 0.0
    return 2 if worker.outcome["kind"] == "other" else 0, worker.outcome["time"]


def _fault(worker: _Worker, own_signal: int) -> BaseException:
    outcome, status = worker.outcome or {}, worker.spawned.process.returncode
    log = worker.spawned.logged()
    error: BaseException
    if outcome.get("kind", "other") != "other":
        error = revived(outcome)
    elif own_signal or -status in STOP_SIGNALS:
        error = Stopped(own_signal or -status)
    elif status == KILLED or (not outcome and mentions_out_of_memory(log)):
        text = f"Worker {worker.rank} was killed, most likely because the machine ran out of memory."
        error = OutOfMemory(f"{text} Run the command again, with a --memory-limit if so.")
    else:
        last_line = log.strip().rpartition("\n")[2]
        cause = outcome.get("error") or last_line or f"exit status {status}"
        error = SnugError(f"Worker {worker.rank} failed: {cause} (add --debug for the traceback)")
    error.add_note(log)
    return error
