"""Starting `train` and `sft`: here, in several workers, or under a supervisor that survives out-of-memory."""

import os
from dataclasses import replace
from pathlib import Path

from snuglm.config.errors import OutOfMemory, UserError
from snuglm.config.events import Notice, Report, silent
from snuglm.config.execution import ExecutionFlags
from snuglm.config.jobs import SftJob, TrainJob
from snuglm.config.recipe import RecipeFlags
from snuglm.config.rules import check_together
from snuglm.pipeline.launch import launch, under_torchrun
from snuglm.runtime.gpus import gpu_count
from snuglm.store.record import RunRecord
from snuglm.store.run import RunFolder
from snuglm.training.result import Conditions, TrainResult

# After running out with nothing left to lower, advice is for this share of what was predicted.
ADVISED_SHARE = 0.75


def process_count(recipe: RecipeFlags, flags: ExecutionFlags) -> int:
    """Also refuses the settings that do not go together at that count."""
    if under_torchrun():
        nproc = int(os.environ["WORLD_SIZE"])
    else:
        nproc = flags.nproc or max(1, gpu_count(flags.device))
    check_together(recipe, flags, nproc)
    return nproc


def train(job: TrainJob | SftJob, conditions: Conditions, report: Report = silent) -> TrainResult:
    task = "train" if isinstance(job, TrainJob) else "sft"
    out = job.run.out or Path("runs", task)
    job = replace(job, run=replace(job.run, out=out))
    nproc = process_count(job.recipe, job.execution)
    if under_torchrun() or (nproc == 1 and not conditions.supervised):
        from snuglm.training.run import run_training

        return run_training(job, conditions, report)
    if isinstance(job, SftJob) and "-" in (*job.data, *job.val):
        raise UserError(
            "Worker processes cannot read conversations from standard input. Save them to a file."
        )
    while True:
        try:
            result = launch(task, job, nproc, conditions, report)
        except OutOfMemory:
            if not (conditions.supervised and RunFolder(out).exists):
                raise
            _lower(RunFolder(out), job, report)
        else:
            return replace(TrainResult(**result), path=out)


def _lower(run: RunFolder, job: TrainJob | SftJob, report: Report) -> None:
    """Write lighter settings into the run's record, where this worker and every later one finds them."""
    with run.locked():
        record = run.record()
        batch_size = record.recipe.batch_size
        lighter = record.execution.lighter(batch_size, record.spec.layers)
        if lighter is None:
            raise OutOfMemory(
                f"Out of memory, with nothing left to lower ({record.execution.describe(batch_size)}). "
                + _what_would_fit(record, job)
            )
        changed = [name for name, value in vars(lighter).items() if value != getattr(record.execution, name)]
        reasons = dict.fromkeys(changed, "changed after running out of memory")
        run.write_record(replace(record, execution=lighter, reasons=record.reasons | reasons))
    report(Notice(f"Out of memory. Trying again with: {lighter.describe(batch_size)}.", warning=True))


def _what_would_fit(record: RunRecord, job: TrainJob | SftJob) -> str:
    from snuglm.plan.advice import what_would_fit
    from snuglm.plan.fitting import Fitter, Machine
    from snuglm.plan.memory import predict
    from snuglm.plan.speed import Speed
    from snuglm.runtime.detect import detect

    hardware, nproc = detect(job.execution.device), record.execution.nproc
    failed = predict(record.spec, record.recipe, record.execution, hardware).peak
    flags = replace(job.execution, memory_limit=min(hardware.memory, int(ADVISED_SHARE * failed)))
    fitter = Fitter(record.spec, flags, Machine(hardware, nproc, nproc), Speed(hardware))
    return f"For a new run in another --out: {what_would_fit(fitter, record.recipe)}"
