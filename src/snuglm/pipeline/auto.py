"""From text to an exported model. Each stage finds out for itself whether it is done already."""

import contextlib
import dataclasses
from dataclasses import dataclass, replace
from pathlib import Path

from snuglm.config.jobs import AutoJob
from snuglm.config.model_jobs import ExportJob
from snuglm.config.recipe import RecipeFlags
from snuglm.config.shape import Shape
from snuglm.core.errors import UserError
from snuglm.core.events import Notice, Reporter
from snuglm.data.chat.reading import check_conversations
from snuglm.data.text.prepare import sources_available
from snuglm.methods.pretrain import Pretraining, TrainJob
from snuglm.methods.sft import Sft, SftJob
from snuglm.pipeline.auto_inputs import name_missing, prepare_inputs
from snuglm.pipeline.extending import extended
from snuglm.pipeline.launch import under_torchrun
from snuglm.pipeline.train import train
from snuglm.store.hub import check_publish, publish
from snuglm.store.run import RunFolder
from snuglm.training.job import ResolvedJob
from snuglm.training.mirror import Mirror
from snuglm.training.result import TrainResult

CHAT_SHARE, SHORTEST_CHAT_CONTEXT = 0.08, 512
# Loading torch once more, exporting and sampling; a model's size goes with its budget.
ENDING_SECONDS, ENDING_SHARE, WORKER_START_SECONDS = 3.0, 0.005, 3.0


@dataclass(frozen=True)
class AutoResult(TrainResult):
    """The figures are those of pretraining."""

    export: Path | None = None
    report: Path | None = None
    published: str | None = None
    chat: TrainResult | None = None
    samples: list[dict[str, str]] = dataclasses.field(default_factory=list)


def auto(job: AutoJob, resolved: ResolvedJob, report: Reporter) -> AutoResult:
    run, resolved = RunFolder(resolved.out, report), replace(resolved, supervised=True)
    job = extended(job, resolved, report)
    if under_torchrun():
        return _under_torchrun(job, run, resolved, report)
    _check_inputs(job, run, report)
    with run.locked(".auto-lock"):
        init = prepare_inputs(job, run, resolved, report)
        return _finish(job, run, _train(job, run, init, resolved, report), report)


def _under_torchrun(job: AutoJob, run: RunFolder, resolved: ResolvedJob, report: Reporter) -> AutoResult:
    """The leader does the stages around training. No process is retried."""
    from snuglm.runtime.detect import detect
    from snuglm.runtime.group import joined

    def lead() -> str | None:
        _check_inputs(job, run, report)
        return prepare_inputs(job, run, resolved, report)

    with joined(detect(job.execution.device)) as group:
        result = _train(job, run, group.decide(lead), resolved, report)
    return _finish(job, run, result, report) if group.leads else result


def _check_inputs(job: AutoJob, run: RunFolder, report: Reporter) -> None:
    """What would only fail after training is tried first."""
    if job.run.hub:
        with contextlib.closing(Mirror(job.run.hub, run, "run", report).hub) as hub:
            hub.check_access()
    else:
        run.check_unclaimed()
        if job.run.resume and not run.checkpoints.steps():
            raise UserError(
                f"--resume found nothing to continue in {run.folder}. Check --out, or drop --resume."
            ).advising("start it", resume=None)
    if job.init and job.preparing.vocab_size:
        raise UserError("--init brings its own tokenizer. Drop --vocab-size.").advising(
            "use it", vocab_size=None
        )
    if "-" in job.chat:
        raise UserError("--chat cannot read standard input. Save the conversations to a file.")
    if job.chat and not run.chat.exists:
        # A tokenizer trained here gets ChatML, which has no tools.
        check_conversations(job.chat, job.chat_reading, bool(job.init or job.preparing.tokenizer))
    if job.extend and not job.chat and not run.exists and RunFolder(job.extend).chat.exists:
        report(
            Notice(f"The chat stage of {job.extend} is not carried over. To tune it again, add --chat.", True)
        )
    if job.publish:
        check_publish(job.publish, report)


def _train(
    job: AutoJob, run: RunFolder, init: str | None, resolved: ResolvedJob, report: Reporter
) -> AutoResult:
    budget = 0.0 if job.recipe.steps else 60 * job.minutes
    chat_seconds, reserved = CHAT_SHARE * budget, ENDING_SECONDS + ENDING_SHARE * budget
    if job.chat:
        reserved += chat_seconds + WORKER_START_SECONDS
    shape = Shape(context=job.shape.context) if init else job.shape
    pretraining = TrainJob(
        data=run.folder / "data",
        init=init,
        shape=shape,
        recipe=job.recipe,
        execution=job.execution,
        run=job.run,
    )
    first = train(
        pretraining, replace(resolved, command=Pretraining.command, reserved_seconds=reserved), report
    )
    if first.status != "done" or first.signal or not job.chat:
        return AutoResult(**vars(first))
    if run.chat.position().done and not sources_available(job.chat):
        name_missing(job.chat, "chat", run.chat, report)
        return AutoResult(**vars(first))
    chosen_context = job.init or job.shape.context or job.shape.preset
    tuning = SftJob(
        init=str(run.folder),
        data=job.chat,
        context=None if chosen_context else max(SHORTEST_CHAT_CONTEXT, run.record().spec.context),
        reading=job.chat_reading,
        recipe=RecipeFlags(seed=job.recipe.seed, weights_dtype=job.recipe.weights_dtype),
        execution=replace(job.execution, compile=None, in_backward=None),
        run=replace(job.run, until_step=None, resume=False),
    )
    second = replace(resolved, command=Sft.command, out=run.chat.folder, hub_part="chat")
    chat = train(tuning, replace(second, most_seconds=chat_seconds or None), report)
    return replace(
        AutoResult(**vars(first)),
        status=chat.status,
        signal=chat.signal,
        chat=chat,
        worse=first.worse or chat.worse,
    )


def _finish(job: AutoJob, run: RunFolder, result: AutoResult, report: Reporter) -> AutoResult:
    from snuglm.pipeline.report import write_report

    if result.status == "done" and not result.signal:
        from snuglm.pipeline.export import export
        from snuglm.pipeline.samples import draw_samples

        folder = export(ExportJob(str(run.folder), run.folder / "export"), report).path
        if not run.samples() or (result.chat and not run.chat.samples()):
            samples = draw_samples(run, job.execution.device, job.chat, job.chat_reading)
            for stage in (run, run.chat) if result.chat else (run,):
                stage.write_samples(samples)
        published = publish(folder, job.publish, report) if job.publish else None
        result = replace(result, export=folder, published=published, samples=run.samples())
    if result.signal:
        return result
    write_report([run.folder], run.folder / "report.html", report)
    return replace(result, report=run.folder / "report.html")
