"""A process started by `launch`: it reads its order from standard input and answers in JSON lines."""

import json
import os
import sys
import threading
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from snuglm.config.errors import SnugError, UserError, first_line
from snuglm.config.events import Event, Report
from snuglm.config.files import to_plain
from snuglm.config.jobs import SftJob, TrainJob
from snuglm.config.perf_jobs import BenchJob, ProfileJob
from snuglm.config.settings import build
from snuglm.runtime.host import prepare_environment
from snuglm.runtime.oom import is_out_of_memory
from snuglm.runtime.parent import follow_parent
from snuglm.training.result import Conditions
from snuglm.training.stopping import leave_interrupts_to_parent


def _train(job: TrainJob | SftJob, conditions: Conditions, report: Report) -> object:
    from snuglm.training.run import run_training

    return run_training(job, conditions, report)


def _bench(job: BenchJob, conditions: Conditions, report: Report) -> object:
    from snuglm.perf.bench.run import bench

    return bench(job, report)


def _profile(job: ProfileJob, conditions: Conditions, report: Report) -> object:
    from snuglm.perf.profile.run import profile

    return profile(job, report)


# By name: the type of the settings, and what to do with them.
TASKS: dict[str, tuple[type, Callable[[Any, Conditions, Report], object]]] = {
    "train": (TrainJob, _train),
    "sft": (SftJob, _train),
    "bench": (BenchJob, _bench),
    "profile": (ProfileJob, _profile),
}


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
        settings, task = TASKS[order["task"]]
        say(result=task(build(settings, order["job"]), Conditions(**order["conditions"]), report))
        status = 0
    except Exception as error:
        traceback.print_exc()
        kind = (
            "user" if isinstance(error, UserError) else "known" if isinstance(error, SnugError) else "other"
        )
        text = f"{type(error).__name__}: {first_line(error)}" if kind == "other" else str(error)
        say(error=text, kind="memory" if is_out_of_memory(error) else kind)
        status = 1
    # At once: after a failure, tidying up would wait for the other workers.
    sys.stderr.flush()
    os._exit(status)


if __name__ == "__main__":
    main()
