"""The stages of `auto` before training: the data, and the model to start from."""

import contextlib
import math
import os
from dataclasses import replace
from pathlib import Path

from snuglm.config.jobs import AutoJob
from snuglm.config.shape import Shape
from snuglm.core.errors import SnugError, UserError
from snuglm.core.events import Notice, Reporter
from snuglm.core.files import remove
from snuglm.core.units import format_size
from snuglm.data.text.prepare import prepare, sources_available
from snuglm.data.text.shards import MANIFEST
from snuglm.runtime.gpus import gpu_count
from snuglm.store.hub import Hub
from snuglm.store.run import RunFolder
from snuglm.training.mirror import fetch_data
from snuglm.weights.locate import load_tokenizer, open_model


def prepare_inputs(job: AutoJob, run: RunFolder, report: Reporter) -> str | None:
    """Have the data in the run folder, and return the model that training starts from."""
    data, restored_from = run.folder / "data", None
    if job.run.hub:
        with contextlib.closing(Hub(job.run.hub, report)) as hub:
            restored_from = hub.location if fetch_data(hub, data, report) else None
    prepared = (data / MANIFEST).is_file()
    try:
        _prepare(job, data, prepared, report)
    except UserError as error:
        if not restored_from:
            raise
        remove(data)
        raise UserError(
            f"The hub {restored_from} holds a different run: its data is not what these sources and flags "
            "give. Repeat that run's command, or give another --hub location."
        ) from error
    try:
        return _grown(job, run, report) if job.init else None
    except SnugError:
        if prepared and job.init and not os.path.exists(job.init):
            return job.init  # A checkpoint may make it needless; training says so if not.
        raise


def _prepare(job: AutoJob, data: Path, prepared: bool, report: Reporter) -> None:
    # The standard library differs from machine to machine, so it is not compared.
    if prepared and not (job.sources and sources_available([*job.sources, *job.preparing.val])):
        report(Notice(f"Using the data already prepared in {data}."))
        return
    source = job.preparing.tokenizer or job.init
    if source and prepared and not job.preparing.tokenizer:
        source = str(data)  # Training checks it against --init, which need not be on this machine.
    tokenizer = load_tokenizer(source, report) if source else None
    result = prepare(job.sources, data, job.preparing, report, tokenizer, _largest_vocabulary(job))
    if not result.reused:
        for line in result.skipped_summary:
            report(Notice(f"Skipped {line}"))
    report(Notice(f"Data: {format_size(result.bytes)} of text, {result.tokens:,} tokens."))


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
    spec = job.shape.resolve(stored.spec.vocab_size, stored.spec)
    if replace(spec, context=stored.spec.context) == stored.spec:
        return job.init
    return str(grow_to(stored, spec, run.folder / "grown", report).path)
