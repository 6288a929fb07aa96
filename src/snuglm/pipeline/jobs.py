"""What each command does. The command line and the Python API both come here. Imports no torch."""

import pkgutil
import time
from pathlib import Path
from typing import Any

from snuglm.config.command_line import Command
from snuglm.core.events import Reporter

# Each is a function of (settings, report), loaded when it is needed. The methods' commands are in `METHODS`.
JOBS = {
    "prepare": "snuglm.pipeline.prepare:prepare_data",
    "eval": "snuglm.evals.data:evaluate",
    "generate": "snuglm.infer.generate:generate",
    "chat": "snuglm.infer.chat:reply",
    "prompts": "snuglm.infer.prompts:answer_prompts",
    "serve": "snuglm.server.run:serve",
    "export": "snuglm.pipeline.export:export",
    "grow": "snuglm.pipeline.grow:grow",
    "info": "snuglm.pipeline.info:describe",
    "doctor": "snuglm.perf.doctor.examine:doctor",
    "bench": "snuglm.pipeline.measure:bench",
    "profile": "snuglm.pipeline.measure:profile",
    "plan": "snuglm.plan.workload:plan",
    "report": "snuglm.pipeline.report:report_runs",
}


def run_job(command: str, job: Any, report: Reporter) -> Any:
    started = time.time()  # Before the imports, which a time budget pays for too.
    from snuglm.pipeline.remedies import with_remedies
    from snuglm.store.protected import check_output

    asked = Command.of(command, job)
    with with_remedies(asked):
        for name in asked.values.keys() & {"out", "trace"}:
            check_output(name, Path(asked.values[name]), may_be_data=command == "prepare")
        if command in ("generate", "chat") and job.rows.prompts:
            command = "prompts"
        if command in JOBS:
            return pkgutil.resolve_name(JOBS[command])(job, report)
    from snuglm.pipeline.train import resolve, train

    resolved = resolve(command, job, started)
    if command == "tune":
        from snuglm.pipeline.tune import tune

        return tune(job, resolved, report)
    with with_remedies(asked, resolved.out):
        if command == "auto":
            from snuglm.pipeline.auto import auto

            return auto(job, resolved, report)
        return train(job, resolved, report)
