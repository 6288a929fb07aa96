"""A new run that goes on from an earlier one's model, which stays as it is."""

import contextlib
from dataclasses import replace
from typing import Any, TypeVar

from snuglm.config.jobs import AutoJob
from snuglm.config.shape import Shape
from snuglm.core.errors import ELSEWHERE, UserError
from snuglm.core.events import Notice, Reporter
from snuglm.core.files import Damaged
from snuglm.methods.pretrain import Pretraining
from snuglm.methods.tune_job import TuneJob
from snuglm.store.run import RunFolder
from snuglm.training.job import ResolvedJob

Job = TypeVar("Job", AutoJob, TuneJob)


def extended(job: Job, resolved: ResolvedJob, report: Reporter) -> Job:
    """The job with the earlier run as its model, and with another order of the data."""
    if job.extend is None:
        return job
    earlier, run = RunFolder(job.extend, report), RunFolder(resolved.out)
    if earlier.folder.resolve() == run.folder.resolve():
        error = UserError(f"--extend keeps {run.folder} as it is, so it needs another --out.")
        raise error.advising("write the new run beside it", out=ELSEWHERE)
    seed = job.recipe.seed
    if run.checkpoints.steps():  # It has begun, and may have outlived the earlier one.
        with contextlib.suppress(Damaged):
            own = run.record().recipe.seed
            seed = own if seed in (None, own - 1) else seed
    elif not earlier.checkpoints.steps():
        if not job.run.hub:  # Which may have this run.
            error = UserError(f"--extend {job.extend} is no run with a checkpoint. Check its name.")
            raise error.advising("start a new run", extend=None)
    else:
        record = earlier.record()
        if isinstance(job, AutoJob) and not (
            record.method == Pretraining.name and (earlier.folder / "data").is_dir()
        ):
            error = UserError(f"{job.extend} is no run of `snug auto`, so its held-out text is not known.")
            raise error.advising("start from its weights", extend=None, init=job.extend)
        seed = record.recipe.seed + 1 if seed in (None, record.recipe.seed) else seed
        text = (
            f"Going on from {job.extend}, at step {earlier.position().step:,}, in {run.folder}; the "
            "earlier model stays "
            "as it is. The schedule begins anew: the rate warms up, and falls to zero over this "
            "run's own length."
        )
        report(Notice(text))
    changes: dict[str, Any] = {"init": str(job.extend), "recipe": replace(job.recipe, seed=seed, priors=None)}
    if isinstance(job, AutoJob):  # So that the command that made the earlier run serves as it is.
        changes["preparing"] = replace(job.preparing, vocab_size=None, tokenizer=None)
        changes["shape"] = Shape(context=job.shape.context)
    return replace(job, **changes)
