"""A process started by `launch`: it reads its order from standard input and answers in JSON lines."""

import contextlib
import json
import os
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from snuglm.config.perf_jobs import BenchJob, ProfileJob
from snuglm.config.settings import build
from snuglm.core.errors import SnugError, Stopped, UserError, described, first_line
from snuglm.core.events import Event, Notice, Reporter
from snuglm.core.files import from_plain, to_plain
from snuglm.core.imports import import_for_good, own_the_process
from snuglm.pipeline.spawning import EARLY
from snuglm.runtime.host import may_run_lanes, prepare_environment, share_one_heap
from snuglm.runtime.oom import is_out_of_memory
from snuglm.runtime.parent import follow_parent
from snuglm.training.job import ResolvedJob
from snuglm.training.result import TrainResult
from snuglm.training.stopping import leave_interrupts_to_parent, stop_on_signals


def _results(order: dict[str, Any], report: Reporter) -> Iterator[object]:
    """The parent takes the last one that arrives."""
    if order["command"] == "bench":
        from snuglm.perf.bench.run import run_benchmark

        yield run_benchmark(build(BenchJob, order["job"]), report)
    elif order["command"] == "profile":
        from snuglm.perf.profile.run import run_profile

        yield run_profile(build(ProfileJob, order["job"]), report)
    else:
        yield from _trained(order, report)


def _import_training() -> None:
    own_the_process()
    import_for_good("snuglm.methods")
    import_for_good("snuglm.training.run")


def _trained(order: dict[str, Any], report: Reporter) -> Iterator[TrainResult]:
    """`tune` ends here too where it can, which spares the parent from loading PyTorch.

    The parent does it if that fails, and where training's leftovers could matter: under a memory limit,
    and with several processes.
    """
    _import_training()
    from snuglm.methods import by_command
    from snuglm.methods.tune import TuneSft
    from snuglm.training.run import run_training

    kind, resolved = by_command()[order["command"]], from_plain(ResolvedJob, order["resolved"])
    job: Any = build(kind.Settings, order["job"])
    if not issubclass(kind, TuneSft) or resolved.processes > 1 or job.execution.memory_limit:
        yield run_training(kind, job, resolved, report)
        return
    from snuglm.pipeline.tune_outcome import finish
    from snuglm.pipeline.tune_result import TuneResult

    method = kind(job, resolved, report)
    yield (result := run_training(lambda *_: method, job, resolved, report))
    if result.status != "done" or result.signal:
        return
    try:
        stop_on_signals()
        yield from_plain(TuneResult, to_plain(finish(method, result)))
    except (Stopped, UserError):
        return
    except Exception as error:
        report(Notice(f"Scoring and exporting failed ({first_line(error)}), and are tried again.", True))


def main() -> None:
    leave_interrupts_to_parent()
    prepare_environment()
    # Whatever a library prints must not get among the messages.
    channel, lock = os.fdopen(os.dup(1), "w", buffering=1, encoding="utf-8"), threading.Lock()
    os.dup2(2, 1)
    if EARLY in sys.argv:
        if may_run_lanes(None):
            share_one_heap()
        with contextlib.suppress(Exception):  # It is met again, and told, once there is an order.
            _import_training()
    order = json.loads(sys.stdin.readline())
    if may_run_lanes(order["job"].get("device")):  # Or a lane would be given the next thread's heap.
        share_one_heap()
    # An orphan would keep the run's lock.
    follow_parent(Path(order["stop_file"]))

    def say(**message: object) -> None:
        with lock:
            channel.write(json.dumps(to_plain(message)) + "\n")

    def report(event: Event) -> None:
        say(event=type(event).__name__, **vars(event))

    try:
        for result in _results(order, report):
            say(result=result)
        status = 0
    except Exception as error:
        traceback.print_exc()
        fault = {"kind": "other", "error": f"{type(error).__name__}: {first_line(error)}"}
        if isinstance(error, SnugError):
            fault = described(error)
        say(**fault | ({"kind": "memory"} if is_out_of_memory(error) else {}), time=time.time())
        status = 1
    # At once: after a failure, tidying up would wait for the other workers.
    sys.stderr.flush()
    os._exit(status)


if __name__ == "__main__":
    main()
