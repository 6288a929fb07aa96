"""From text to an exported model. Each stage finds out for itself whether it is done already."""

import contextlib
import dataclasses
import math
import os
import time
from dataclasses import dataclass, replace
from pathlib import Path

from snuglm.config.errors import SnugError, UserError
from snuglm.config.events import Notice, Report, silent
from snuglm.config.jobs import AutoJob, SftJob, TrainJob
from snuglm.config.model_jobs import ExportJob
from snuglm.config.recipe import RecipeFlags
from snuglm.config.shape import Shape
from snuglm.config.units import format_size
from snuglm.data.conversations import read_conversations
from snuglm.data.prepare import prepare, sources_available
from snuglm.data.shards import MANIFEST
from snuglm.infer.locate import load_tokenizer, open_model
from snuglm.pipeline.launch import under_torchrun
from snuglm.pipeline.train import train
from snuglm.runtime.count import gpu_count
from snuglm.store.hub import Hub, check_publish, publish
from snuglm.store.run import RunFolder
from snuglm.training.mirror import check_location, fetch_data
from snuglm.training.result import Conditions, TrainResult

CHAT_SHARE = 0.08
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


def auto(job: AutoJob, conditions: Conditions, report: Report = silent) -> AutoResult:
    run = RunFolder(job.run.out or Path("runs", "auto"), report)
    job = replace(job, run=replace(job.run, out=run.folder))
    conditions = replace(conditions, supervised=True)
    if under_torchrun():
        return _under_torchrun(job, run, conditions, report)
    _check_inputs(job, run, report)
    with run.locked(".auto-lock"):
        init = _prepare(job, run, report)
        return _finish(job, run, _train(job, run, init, conditions, report), report)


def _under_torchrun(job: AutoJob, run: RunFolder, conditions: Conditions, report: Report) -> AutoResult:
    """The leader does the stages around training. No process is supervised."""
    from snuglm.runtime.detect import detect
    from snuglm.runtime.group import joined

    def lead() -> str | None:
        _check_inputs(job, run, report)
        return _prepare(job, run, report)

    with joined(detect(job.execution.device)) as group:
        result = _train(job, run, group.decide(lead), conditions, report)
    return _finish(job, run, result, report) if group.leads else result


def _check_inputs(job: AutoJob, run: RunFolder, report: Report) -> None:
    """What would only fail after training is tried first."""
    if job.run.hub:
        check_location(job.run.hub, run)
        with contextlib.closing(Hub(job.run.hub, report)) as hub:
            hub.check_access()
    else:
        run.check_unclaimed()
        if job.run.resume and not run.shelf.steps():
            raise UserError(
                f"--resume found nothing to continue in {run.folder}. Check --out, or drop --resume."
            )
    if job.init and job.preparing.vocab_size:
        raise UserError("--init brings its own tokenizer. Drop --vocab-size.")
    if "-" in job.chat:
        raise UserError("--chat cannot read standard input. Save the conversations to a file.")
    if (
        job.chat
        and not run.chat.exists
        and not sum(1 for _ in read_conversations(job.chat, job.chat_reading, silent))
    ):
        raise UserError(f"Found no conversation in {', '.join(job.chat)}. Give prompts with their replies.")
    if job.publish:
        check_publish(job.publish, report)


def _prepare(job: AutoJob, run: RunFolder, report: Report) -> str | None:
    """Have the data ready, and return the model that training starts from."""
    data = run.folder / "data"
    if job.run.hub:
        with contextlib.closing(Hub(job.run.hub, report)) as hub:
            fetch_data(hub, data, report)
    prepared = (data / MANIFEST).is_file()
    if prepared and not (job.sources and sources_available([*job.sources, *job.preparing.val])):
        report(Notice(f"Using the data already prepared in {data}."))
    else:
        source = job.preparing.tokenizer or job.init
        if source and prepared and not job.preparing.tokenizer:
            source = str(data)  # Training checks it against --init, which need not be on this machine.
        tokenizer = load_tokenizer(source, report) if source else None
        result = prepare(job.sources, data, job.preparing, report, tokenizer, _largest_vocabulary(job))
        for line in () if result.reused else result.skipped_summary:
            report(Notice(f"Skipped {line}"))
        report(Notice(f"Data: {format_size(result.bytes)} of text, {result.tokens:,} tokens."))
    try:
        return _grown(job, run, report) if job.init else None
    except SnugError:
        if prepared and job.init and not os.path.exists(job.init):
            return job.init  # A checkpoint may make it needless; training says so if not.
        raise


def _largest_vocabulary(job: AutoJob) -> int | None:
    """In a small model the head is most of the work, so a short run on a CPU wants few tokens."""
    if job.recipe.steps or job.shape.sets_size or gpu_count(job.execution.device):
        return None
    core_minutes = job.minutes * min(16, os.cpu_count() or 1)
    return 2 ** max(10, round(math.log2(4096 * (core_minutes / 4) ** 0.3)))


def _grown(job: AutoJob, run: RunFolder, report: Report) -> str | None:
    if replace(job.shape, context=None) == Shape():
        return job.init
    from snuglm.exports.grow import grow_to

    stored = open_model(job.init or "", report)
    spec = job.shape.resolve(stored.spec.vocab_size, stored.spec)
    if replace(spec, context=stored.spec.context) == stored.spec:
        return job.init
    return str(grow_to(stored, spec, run.folder / "grown", report).path)


def _train(
    job: AutoJob, run: RunFolder, init: str | None, conditions: Conditions, report: Report
) -> AutoResult:
    budget = 0.0 if job.recipe.steps else 60 * job.minutes
    chat_seconds = CHAT_SHARE * budget if job.chat else 0.0
    reserved = ENDING_SECONDS + ENDING_SHARE * budget + (chat_seconds + WORKER_START_SECONDS) * bool(job.chat)
    shape = Shape(context=job.shape.context) if init else job.shape
    pretraining = TrainJob(run.folder / "data", init, shape, job.recipe, job.execution, job.run)
    first = train(pretraining, replace(conditions, reserved_seconds=reserved), report)
    if first.status != "done" or first.signal or not job.chat:
        return AutoResult(**vars(first))
    if run.chat.position().done and not sources_available(job.chat):
        return AutoResult(**vars(first))
    if _out_of_time(job, conditions, WORKER_START_SECONDS):
        return replace(AutoResult(**vars(first)), status="paused")
    tuning = SftJob(
        init=str(run.folder),
        data=job.chat,
        reading=job.chat_reading,
        recipe=RecipeFlags(seed=job.recipe.seed, weights_dtype=job.recipe.weights_dtype),
        execution=replace(job.execution, compile=None, in_backward=None),
        run=replace(job.run, out=run.chat.folder, until_step=None, resume=False),
    )
    chat = train(tuning, replace(conditions, most_seconds=chat_seconds or None, hub_part="chat"), report)
    return replace(AutoResult(**vars(first)), status=chat.status, signal=chat.signal, chat=chat)


def _out_of_time(job: AutoJob, conditions: Conditions, needed: float) -> bool:
    """Only if this invocation has done something, or a short --stop-after would never get further."""
    spent = time.time() - conditions.started
    trained = RunFolder(job.run.out or Path()).metrics.stat().st_mtime > conditions.started
    return job.run.stop_after is not None and trained and spent + needed > 60 * job.run.stop_after


def _finish(job: AutoJob, run: RunFolder, result: AutoResult, report: Report) -> AutoResult:
    from snuglm.perf.report import write_report

    if result.status == "done" and not result.signal:
        from snuglm.exports.export import export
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
