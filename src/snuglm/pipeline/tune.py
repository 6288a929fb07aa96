"""From a model and some rows to a tuned model, judged and exported. Each stage knows whether it is done."""

import contextlib
import os
from dataclasses import replace
from pathlib import Path

from snuglm.core.errors import Stopped
from snuglm.core.events import Notice, Reporter
from snuglm.core.files import Damaged
from snuglm.data.chat.pairs import are_pairs
from snuglm.data.chat.passages import text_kind
from snuglm.data.chat.preview import Preview
from snuglm.methods.dpo import Dpo
from snuglm.methods.grpo import Grpo
from snuglm.methods.tune import TuneSft
from snuglm.methods.tune_job import TuneJob
from snuglm.methods.tune_text import TuneText
from snuglm.pipeline.extending import extended
from snuglm.pipeline.launch import under_torchrun
from snuglm.pipeline.remedies import with_remedies
from snuglm.pipeline.report import write_report
from snuglm.pipeline.train import train
from snuglm.pipeline.tune_result import TuneResult
from snuglm.store.hub import check_publish, publish
from snuglm.store.run import RunFolder
from snuglm.training.job import ResolvedJob
from snuglm.training.mirror import Mirror

BY_FLAG: dict[str, type[TuneSft]] = {"sft": TuneSft, "text": TuneText, "dpo": Dpo, "grpo": Grpo}
WHY = {
    "text": "The data is plain text, so the model learns to continue it.",
    "dpo": "The rows are pairs, so the model learns to prefer the chosen replies. See --method.",
}


def tune(job: TuneJob, resolved: ResolvedJob, report: Reporter) -> TuneResult | Preview:
    run = RunFolder(_out_for(job, resolved.out), report)
    with with_remedies(resolved.asked, run.folder):
        return _tune(extended(job, resolved, report), run, resolved, report)


def _tune(job: TuneJob, run: RunFolder, resolved: ResolvedJob, report: Reporter) -> TuneResult | Preview:
    name = _method_for(job, run)
    resolved = replace(resolved, command=BY_FLAG[name].command, out=run.folder, supervised=True)
    # It loads the rewards now, so the verdict is by those that training began with.
    method = BY_FLAG[name](job, resolved, report)
    method.check()
    if job.preview:
        return train(job, resolved, report)
    leads = not under_torchrun() or os.environ["RANK"] == "0"
    if leads:
        _check_inputs(job, name, run, report)
    with run.locked(".tune-lock") if leads else contextlib.nullcontext():
        result = replace(TuneResult(**vars(train(job, resolved, report))), method=name)
        if leads and result.signal and result.status == "done":  # While it was scored or exported.
            raise Stopped(result.signal)
        if not leads or result.signal:
            return result
        if result.status == "done" and not result.export:  # The worker has not done it.
            from snuglm.pipeline.tune_outcome import finish

            result = finish(method, result)
        if result.export and job.publish:
            result = replace(result, published=publish(result.export, job.publish, report))
        return replace(result, report=write_report([run.folder], run.folder / "report.html", report).path)


def _method_for(job: TuneJob, run: RunFolder | None) -> str:
    if job.method or job.feedback.reward:
        return job.method or "grpo"
    with contextlib.suppress(Damaged):  # Opening the run mends that, or says so.
        begun = run.record().method if run and run.checkpoints.steps() and not job.preview else None
        if name := next((name for name, method in BY_FLAG.items() if method.name == begun), None):
            return name
    if text_kind(job.data, job.reading, job.fields):
        return "text"
    return "dpo" if are_pairs(job.data, job.reading, job.fields) else "sft"


def _out_for(job: TuneJob, usual: Path) -> Path:
    """A run that goes on from another is named after it, so that stages follow each other with no --out."""
    earlier = RunFolder(Path(job.init).expanduser())
    if job.run.out or job.extend or not earlier.exists:
        return usual
    name, folder = (
        _method_for(job, None),
        earlier.folder.resolve() if earlier.folder.name in ("", "..") else earlier.folder,
    )
    follows = name in ("dpo", "grpo") or folder.resolve() == usual.resolve()
    return folder.with_name(f"{folder.name}-{name}") if follows else usual


def _check_inputs(job: TuneJob, name: str, run: RunFolder, report: Reporter) -> None:
    """What would only fail after a download or after training is tried first."""
    if job.run.hub:
        with contextlib.closing(Mirror(job.run.hub, run, "run", report).hub) as hub:
            hub.check_access()
    else:
        run.check_unclaimed()
    if job.publish:
        check_publish(job.publish, report)
    if name in WHY and not job.method and not run.exists:
        report(Notice(WHY[name]))
