"""A process started by `launch`: it reads its order from standard input and answers in JSON lines."""

import json
import os
import sys
import threading
import time
import traceback
from pathlib import Path
from typing import Any

from snuglm.config.perf_jobs import BenchJob, ProfileJob
from snuglm.config.settings import build
from snuglm.core.errors import SnugError, described, first_line
from snuglm.core.events import Event, Reporter
from snuglm.core.files import from_plain, to_plain
from snuglm.runtime.host import prepare_environment
from snuglm.runtime.oom import is_out_of_memory
from snuglm.runtime.parent import follow_parent
from snuglm.training.job import ResolvedJob
from snuglm.training.stopping import leave_interrupts_to_parent


def _carry_out(order: dict[str, Any], report: Reporter) -> object:
    if order["command"] == "bench":
        from snuglm.perf.bench.run import run_benchmark

        return run_benchmark(build(BenchJob, order["job"]), report)
    if order["command"] == "profile":
        from snuglm.perf.profile.run import run_profile

        return run_profile(build(ProfileJob, order["job"]), report)
    from snuglm.methods import by_command
    from snuglm.training.run import run_training

    method, resolved = by_command()[order["command"]], from_plain(ResolvedJob, order["resolved"])
    return run_training(method, build(method.Settings, order["job"]), resolved, report)


def main() -> None:
    leave_interrupts_to_parent()
    prepare_environment()
    # Whatever a library prints must not get among the messages.
    channel, lock = os.fdopen(os.dup(1), "w", buffering=1, encoding="utf-8"), threading.Lock()
    os.dup2(2, 1)
    order = json.loads(sys.stdin.readline())
    # An orphan would keep the run's lock.
    follow_parent(Path(order["stop_file"]))

    def say(**message: object) -> None:
        with lock:
            channel.write(json.dumps(to_plain(message)) + "\n")

    def report(event: Event) -> None:
        say(event=type(event).__name__, **vars(event))

    try:
        say(result=_carry_out(order, report))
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
