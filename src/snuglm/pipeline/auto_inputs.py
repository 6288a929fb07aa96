"""The stages of `auto` before training: the data, and the model to start from."""

import contextlib
import math
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from snuglm.config.jobs import AutoJob
from snuglm.config.shape import Shape
from snuglm.core.errors import ELSEWHERE, SnugError, UserError
from snuglm.core.events import Notice, Reporter
from snuglm.core.files import Damaged, remove, written_aside
from snuglm.core.units import format_size
from snuglm.data.text.prepare import prepare, sources_available
from snuglm.data.text.reuse import OtherData
from snuglm.data.text.shards import MANIFEST, Dataset, damage_in
from snuglm.runtime.gpus import gpu_count
from snuglm.store.hub import Hub
from snuglm.store.run import RunFolder
from snuglm.training.job import ResolvedJob
from snuglm.training.mirror import fetch_data
from snuglm.weights.kept_base import files_in, link_or_copy
from snuglm.weights.locate import load_tokenizer, open_model


def prepare_inputs(job: AutoJob, run: RunFolder, resolved: ResolvedJob, report: Reporter) -> str | None:
    """Have the data in the run folder, and return the model that training starts from."""
    data, restored_from = run.folder / "data", None
    if job.run.hub:
        with contextlib.closing(Hub(job.run.hub, report)) as hub:
            try:
                restored_from = hub.location if fetch_data(hub, data, report) else None
            except Damaged as fault:
                report(Notice(f"{str(fault).partition('. ')[0]}, so the sources are read.", warning=True))
    prepared = (data / MANIFEST).is_file()
    try:
        _prepare(job, run, prepared, report)
    except OtherData as error:
        if restored_from and not run.checkpoints.steps():
            remove(data)
            raise UserError(
                f"The hub {restored_from} holds a different run: its data is not what these sources "
                "and flags "
                "give. Repeat that run's command, or give another --hub location."
            ).advising("train with no hub", hub=None) from error
        error.remedies = []
        if run.checkpoints.steps():
            raise error.advising(
                "go on from its model with the text as it is now", **resolved.extension(run.folder)
            ) from None
        raise error.advising("start a new run", out=ELSEWHERE) from None
    try:
        return _grown(job, run, report) if job.init else None
    except SnugError:
        if prepared and job.init and not os.path.exists(job.init):
            return job.init  # A checkpoint may make it needless; training says so if not.
        raise


def name_missing(sources: Sequence[str], flag: str, run: RunFolder, report: Reporter) -> None:
    """A run goes on without its sources, as on another machine. On a finished one, a new name is a slip."""
    for source in (source for source in sources if not sources_available([source])):
        if run.position().done and (named := run.record().named) is not None and source not in named:
            error = UserError(f"{source} does not exist. Check the name and the current folder.")
            raise error.advising("use what the run has already", **{flag: None})
        report(Notice(f"{source} does not exist here, so the run uses what it has already.", warning=True))


def _prepare(job: AutoJob, run: RunFolder, prepared: bool, report: Reporter) -> None:
    data, earlier = run.folder / "data", job.extend and job.extend / "data"
    is_here = sources_available([*job.sources, *job.preparing.val])
    # The standard library differs from machine to machine, so it is not compared.
    if prepared and not (is_here and (job.sources or damage_in(data, report))):
        name_missing(job.sources, "sources", run, report)
        name_missing(job.preparing.val, "val", run, report)
        report(Notice(f"Using the data already prepared in {data}."))
        return
    if earlier and not job.sources:
        if job.preparing.val:
            error = UserError("Other validation text must be left out of the sources. Name them again.")
            raise error.advising("keep the text that was held out", val=None)
        _copy_data(earlier, data, report)
        return
    source = job.preparing.tokenizer or job.init
    if source and not job.preparing.tokenizer:
        # Training checks it against --init, which need not be on this machine.
        is_sound = prepared and not damage_in(data)
        source = str(data) if is_sound else str(run.folder) if run.checkpoints.steps() else source
    tokenizer = load_tokenizer(source, report) if source else None
    holdout = None
    if earlier and not job.preparing.val:  # Once prepared, the run has the same held-out text itself.
        holdout = Dataset.open(data if prepared and not earlier.exists() else earlier)
    if earlier and not prepared:
        held = "the same as before, and none of it is trained on" if holdout else "that of --val"
        report(Notice(f"The held-out text is {held}."))
    result = prepare(job.sources, data, job.preparing, report, tokenizer, _largest_vocabulary(job), holdout)
    if not result.reused:
        for line in result.skipped_summary:
            report(Notice(f"Skipped {line}"))
    report(Notice(f"Data: {format_size(result.bytes)} of text, {result.tokens:,} tokens."))


def _copy_data(earlier: Path, data: Path, report: Reporter) -> None:
    Dataset(earlier).verify(report=report)
    with written_aside(data, folder=True) as folder:
        for path in files_in(earlier):
            link_or_copy(path, folder / path.relative_to(earlier))
    report(Notice("The text, and the part of it that is held out, are the same as before."))


def _largest_vocabulary(job: AutoJob) -> int | None:
    """In a small model the head is most of the work, so a short run on a CPU wants few tokens."""
    if job.recipe.steps or job.shape.sets_size or gpu_count(job.execution.device):
        return None
    core_minutes = job.minutes * min(16, os.cpu_count() or 1)
    return 2 ** max(10, round(math.log2(4096 * (core_minutes / 4) ** 0.3)))


def _grown(job: AutoJob, run: RunFolder, report: Reporter) -> str | None:
    if replace(job.shape, context=None) == Shape():
        return job.init
    from snuglm.pipeline.grow import grow_to

    stored = open_model(job.init or "", report)
    spec = job.shape.grown_from(stored.spec)
    if replace(spec, context=stored.spec.context) == stored.spec:
        return job.init
    return str(grow_to(stored, spec, run.folder / "grown", report).path)
