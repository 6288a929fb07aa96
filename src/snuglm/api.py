"""The commands as functions. Keyword arguments are the flags, with underscores: `batch_size=8`.

Progress goes to standard error, or to `report`, a function that is called with each event.
"""

import contextlib
from collections.abc import Iterator, Sequence
from os import PathLike
from typing import TYPE_CHECKING, Any

from snuglm.config.jobs import AutoJob, PrepareJob
from snuglm.config.model_jobs import ChatJob, EvalJob, ExportJob, GenerateJob
from snuglm.config.serving import ServeJob
from snuglm.config.settings import build
from snuglm.core.errors import UserError
from snuglm.core.events import Reporter
from snuglm.methods.pretrain import TrainJob
from snuglm.methods.sft import SftJob
from snuglm.methods.tune_job import TuneJob
from snuglm.pipeline.jobs import run_job
from snuglm.progress import ConsoleReporter
from snuglm.runtime.host import prepare_environment
from snuglm.training.result import TrainResult

if TYPE_CHECKING:
    from snuglm.data.text.prepare import PrepareResult
    from snuglm.infer.model import Model
    from snuglm.pipeline.auto import AutoResult
    from snuglm.pipeline.export import Exported
    from snuglm.pipeline.tune_result import TuneResult

Place = str | PathLike[str]
Places = Place | Sequence[Place]


@contextlib.contextmanager
def _reporting(report: Reporter | None) -> Iterator[Reporter]:
    prepare_environment()
    with contextlib.closing(ConsoleReporter(stream_text=False)) as default:
        yield report or default


def _run(command: str, job: object, report: Reporter | None) -> Any:
    with _reporting(report) as report:
        return run_job(command, job, report)


def auto(sources: Places = (), *, report: Reporter | None = None, **flags: Any) -> "AutoResult":
    """Prepare, train, evaluate and export. The same call again continues the run."""
    return _run("auto", build(AutoJob, flags | {"sources": sources}), report)


def prepare(
    sources: Places = (), *, out: Place, report: Reporter | None = None, **flags: Any
) -> "PrepareResult":
    """Turn files and folders into a tokenizer and token shards."""
    return _run("prepare", build(PrepareJob, flags | {"sources": sources, "out": out}), report)


def train(data: Place, *, report: Reporter | None = None, **flags: Any) -> TrainResult:
    """Pretrain on prepared data. The same call again continues the run."""
    return _run("train", build(TrainJob, flags | {"data": data}), report)


def sft(init: Place, data: Places, *, report: Reporter | None = None, **flags: Any) -> TrainResult:
    """Tune a model on conversations. The same call again continues the run."""
    job = build(SftJob, flags | {"init": init, "data": data})
    if job.preview:
        raise UserError("A preview is shown by the command line: `snug sft --preview`.")
    return _run("sft", job, report)


def tune(model: Place, sources: Places, *, report: Reporter | None = None, **flags: Any) -> "TuneResult":
    """Tune a model, judge the result and export it. The same call again continues the run."""
    job = build(TuneJob, flags | {"init": model, "data": sources})
    if job.preview:
        raise UserError("A preview is shown by the command line: `snug tune --preview`.")
    return _run("tune", job, report)


def evaluate(model: Place, text: Places = (), *, report: Reporter | None = None, **flags: Any) -> Any:
    """Loss, perplexity and bits per byte of a model on text; or with `data=`, the scores of its replies."""
    return _run("eval", build(EvalJob, flags | {"model": model, "text": text}), report)


def export(model: Place, *, out: Place, report: Reporter | None = None, **flags: Any) -> "Exported":
    """Write a Hugging Face folder, a GGUF file or a PEFT adapter."""
    return _run("export", build(ExportJob, flags | {"model": model, "out": out}), report)


def generate(model: Place, *, report: Reporter | None = None, **flags: Any) -> Any:
    """Continue `prompt`, or every row of the file `prompts` into `out`. The same call continues that."""
    return _run("generate", build(GenerateJob, flags | {"model": model}), report)


def chat(model: Place, *, report: Reporter | None = None, **flags: Any) -> Any:
    """Reply to `prompt`, or to every row of the file `prompts` into `out`. The same call continues that."""
    return _run("chat", build(ChatJob, flags | {"model": model}), report)


def serve(model: Place, *, report: Reporter | None = None, **flags: Any) -> None:
    """Answer the OpenAI API until interrupted."""
    _run("serve", build(ServeJob, flags | {"model": model}), report)


def load(
    model: Place, *, device: str = "auto", dtype: str = "auto", report: Reporter | None = None, **flags: Any
) -> "Model":
    """A run folder, a Hugging Face folder or a Hugging Face id, ready to generate and chat."""
    with _reporting(report) as report:
        from snuglm.infer.model import load

        return load(model, device, dtype, report, **flags)
