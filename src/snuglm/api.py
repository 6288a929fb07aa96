"""The commands as functions. Keyword arguments are the flags, with underscores: `batch_size=8`.

Progress goes to standard error, or to `report`, a function that is called with each event.
"""

import contextlib
from collections.abc import Iterator, Sequence
from os import PathLike
from typing import TYPE_CHECKING, Any

from snuglm.cli import prepare as preparing
from snuglm.cli.console import Reporter
from snuglm.config.errors import UserError
from snuglm.config.events import Report
from snuglm.config.jobs import AutoJob, SftJob, TrainJob
from snuglm.config.model_jobs import EvalJob, ExportJob
from snuglm.config.settings import build
from snuglm.runtime.host import prepare_environment
from snuglm.training.result import Conditions, TrainResult

if TYPE_CHECKING:
    from snuglm.data.text.prepare import PrepareResult
    from snuglm.exports.export import Exported
    from snuglm.infer.model import Model
    from snuglm.infer.score import Score
    from snuglm.pipeline.auto import AutoResult

Place = str | PathLike[str]
Places = Place | Sequence[Place]


@contextlib.contextmanager
def _reporting(report: Report | None) -> Iterator[Report]:
    prepare_environment()
    with contextlib.closing(Reporter(stream_text=False)) as default:
        yield report or default


def auto(sources: Places = (), *, report: Report | None = None, **flags: Any) -> "AutoResult":
    """Prepare, train, evaluate and export. The same call again continues the run."""
    conditions = Conditions()
    from snuglm.pipeline.auto import auto

    with _reporting(report) as report:
        return auto(build(AutoJob, flags | {"sources": sources}), conditions, report)


def prepare(
    sources: Places = (), *, out: Place, report: Report | None = None, **flags: Any
) -> "PrepareResult":
    """Turn files and folders into a tokenizer and token shards."""
    with _reporting(report) as report:
        return preparing.run(build(preparing.Settings, flags | {"sources": sources, "out": out}), report)


def train(data: Place, *, report: Report | None = None, **flags: Any) -> TrainResult:
    """Pretrain on prepared data. The same call again continues the run."""
    return _trained(build(TrainJob, flags | {"data": data}), report)


def sft(init: Place, data: Places, *, report: Report | None = None, **flags: Any) -> TrainResult:
    """Tune a model on conversations. The same call again continues the run."""
    job = build(SftJob, flags | {"init": init, "data": data})
    if job.preview:
        raise UserError("A preview is shown by the command line: `snug sft --preview`.")
    return _trained(job, report)


def _trained(job: TrainJob | SftJob, report: Report | None) -> TrainResult:
    conditions = Conditions()
    from snuglm.pipeline.train import train

    with _reporting(report) as report:
        return train(job, conditions, report)


def evaluate(model: Place, text: Places, *, report: Report | None = None, **flags: Any) -> "Score":
    """Loss, perplexity and bits per byte of a model on files or folders of text."""
    with _reporting(report) as report:
        from snuglm.infer.score import evaluate

        return evaluate(build(EvalJob, flags | {"model": model, "text": text}), report)


def export(model: Place, *, out: Place, report: Report | None = None, **flags: Any) -> "Exported":
    """Write a Hugging Face folder, a GGUF file or a PEFT adapter."""
    with _reporting(report) as report:
        from snuglm.exports.export import export

        return export(build(ExportJob, flags | {"model": model, "out": out}), report)


def load(model: Place, *, device: str = "auto", dtype: str = "auto", report: Report | None = None) -> "Model":
    """A run folder, a Hugging Face folder or a Hugging Face id, ready to generate and chat."""
    with _reporting(report) as report:
        from snuglm.infer.model import load

        return load(model, device, dtype, report)
