"""Preparing data with a new tokenizer or with a model's."""

from snuglm.config.jobs import PrepareJob
from snuglm.core.events import Reporter
from snuglm.data.text.prepare import PrepareResult, prepare
from snuglm.weights.locate import load_tokenizer


def prepare_data(job: PrepareJob, report: Reporter) -> PrepareResult:
    model = job.preparing.tokenizer
    return prepare(
        job.sources, job.out, job.preparing, report, None if model is None else load_tokenizer(model)
    )
