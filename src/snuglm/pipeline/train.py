"""Starting a method: here, in several workers, or under a supervisor that survives out-of-memory."""

import gc
from dataclasses import replace
from pathlib import Path
from typing import Any

from snuglm.config.command_line import Command
from snuglm.config.jobs import AutoJob, TrainingJob
from snuglm.config.rules import check_together
from snuglm.core.errors import OutOfMemory, UserError
from snuglm.core.events import Notice, Reporter
from snuglm.core.files import from_plain
from snuglm.methods import METHODS, by_command
from snuglm.pipeline.launch import launch, process_count, under_torchrun
from snuglm.pipeline.tune_result import TuneResult
from snuglm.store.record import RunRecord
from snuglm.store.run import RunFolder
from snuglm.training.job import ResolvedJob
from snuglm.training.method import Method
from snuglm.training.result import TrainResult

# After running out with nothing left to lower, advice is for this share of what was predicted.
ADVISED_SHARE = 0.75


def resolve(command: str, job: TrainingJob | AutoJob, started: float) -> ResolvedJob:
    processes = process_count(job.execution)
    check_together(job.recipe, job.execution, processes)
    commands = {method.name: method.command for method in METHODS}
    usual = Path("runs", command)
    if earlier := getattr(job, "extend", None):
        usual = next(RunFolder(earlier).successors())
    return ResolvedJob(
        command, job.run.out or usual, processes, started, commands, asked=Command.of(command, job)
    )


def train(job: TrainingJob, resolved: ResolvedJob, report: Reporter) -> Any:
    """A `TrainResult`, unless the method has an early result."""
    method = by_command()[resolved.command](job, resolved, report)
    if early := method.early_result():
        return early
    here = under_torchrun() or (resolved.processes == 1 and not resolved.supervised)
    if not here and method.reads_standard_input():
        raise UserError(
            "Worker processes cannot read conversations from standard input. Save them to a file."
        )
    repeatable = not under_torchrun() and not method.reads_standard_input()
    while True:
        try:
            if here:
                from snuglm.training.run import run_training

                return run_training(type(method), job, resolved, report)
            result = launch(resolved.command, job, resolved.processes, report, resolved)
            if "verdict" in result:
                return from_plain(TuneResult, result)
            return replace(TrainResult(**result), path=resolved.out)
        except OutOfMemory:
            if not ((resolved.supervised or method.steps_down) and repeatable and method.run.exists):
                raise
        gc.collect()  # Until the error was dropped, its frames held the engine.
        _lower(method, report)


def _lower(method: Method, report: Reporter) -> None:
    """Write lighter settings into the run's record, where this worker and every later one finds them."""
    run = method.run
    with run.locked():
        record = run.record()
        batch_size = record.recipe.batch_size
        lighter = record.execution.lighter(
            batch_size, record.spec.layers, bool(record.recipe.adapter), method.can_shard
        )
        if lighter is None:
            raise OutOfMemory(
                f"Out of memory, with nothing left to lower ({record.execution.describe(batch_size)}). "
                + _what_would_fit(record, method)
            )
        changed = [name for name, value in vars(lighter).items() if value != getattr(record.execution, name)]
        reasons = dict.fromkeys(changed, "changed after running out of memory")
        run.write_record(replace(record, execution=lighter, reasons=record.reasons | reasons))
    report(Notice(f"Out of memory. Trying again with: {lighter.describe(batch_size)}.", warning=True))


def _what_would_fit(record: RunRecord, method: Method) -> str:
    from snuglm.plan.advice import what_would_fit
    from snuglm.plan.fitting import Fitter, Machine
    from snuglm.plan.memory import predict
    from snuglm.plan.speed import SpeedModel
    from snuglm.runtime.detect import detect

    job, recipe, stored_dtype = method.job, method.step_recipe(record), method.stored_dtype
    hardware, nproc = detect(job.execution.device), record.execution.nproc
    failed = predict(record.spec, recipe, record.execution, hardware, stored_dtype).peak
    flags = replace(job.execution, memory_limit=min(hardware.memory, int(ADVISED_SHARE * failed)))
    fitter = Fitter(
        record.spec, flags, Machine(hardware, nproc, nproc), SpeedModel(hardware), stored_dtype=stored_dtype
    )
    return f"For a new run in another --out: {what_would_fit(fitter, recipe)}"
