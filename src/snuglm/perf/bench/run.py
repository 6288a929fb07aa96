"""Running the benchmark that was asked for."""

import dataclasses
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from snuglm.config.execution import BYTES
from snuglm.config.perf_jobs import BenchJob
from snuglm.config.settings import given_values
from snuglm.core.errors import UserError, first_line
from snuglm.core.events import Notice, Progress, Reporter, silent
from snuglm.core.files import to_plain
from snuglm.core.units import format_size
from snuglm.perf.bench.compare import Comparison, compare, read_saved
from snuglm.perf.bench.matmul import run_bandwidth, run_matmul
from snuglm.perf.bench.mlp import Problem, run_mlp
from snuglm.perf.bench.step import StepCase, run_step
from snuglm.perf.synthetic_run import device_label, explained_out_of_memory
from snuglm.runtime.ceiling import matmul_bytes
from snuglm.runtime.detect import detect
from snuglm.runtime.device import DTYPES, activate
from snuglm.runtime.hardware import Hardware


@dataclass(frozen=True, kw_only=True)
class Benchmark:
    kind: str
    device: str
    pytorch: str = str(torch.__version__)
    settings: dict[str, Any]
    results: list[Any]  # One dataclass for each case.
    comparison: Comparison | None = None


@dataclass(frozen=True, kw_only=True)
class StepBenchmark(Benchmark):
    model: str
    parameters: int
    execution: dict[str, Any]
    summary: str
    tokens_per_second: float
    mfu: float
    peak_memory_bytes: int
    results: list[StepCase]


def run_benchmark(job: BenchJob, report: Reporter = silent) -> Benchmark:
    saved = read_saved(job.compare, job.kind) if job.compare else None
    result = {"matmul": _matmul, "mlp": _mlp, "step": _step}[job.kind](job, report)
    if job.compare and saved:
        return dataclasses.replace(result, comparison=compare(job.compare, saved, to_plain(result)))
    return result


def _matmul(job: BenchJob, report: Reporter) -> Benchmark:
    hardware, size = detect(job.workload.execution.device), job.matmul.size
    _require_room(hardware, matmul_bytes(size or 0), "--size")
    device = activate(hardware)
    with explained_out_of_memory("Lower --size."):
        cases: list[Any] = [
            run_matmul(hardware, device, each, size) for each in _precisions(job, hardware, report)
        ]
        cases.append(run_bandwidth(hardware, device))
    return Benchmark(kind="matmul", device=device_label(hardware), settings={"size": size}, results=cases)


def _mlp(job: BenchJob, report: Reporter) -> Benchmark:
    hardware = detect(job.workload.execution.device)
    given = given_values(job.mlp) | given_values(job.workload.recipe)
    repeats = given.pop("repeats", None)
    problem, remedy = Problem(**given), "--batch-size, --inputs, --hidden or --outputs"
    _require_room(hardware, problem.bytes, remedy)
    # Wholly fp32 means without TF32, whose fewer digits would look like a device that disagrees.
    device = activate(dataclasses.replace(hardware, tf32=False))
    with explained_out_of_memory(f"Lower {remedy}."):
        cases = [
            run_mlp(problem, device, each, each in hardware.native, repeats)
            for each in _precisions(job, hardware, report)
        ]
    for case in cases:
        if not math.isfinite(case.loss):
            text = f"The loss overflowed in {case.precision}. It is a sum, so lower --lr or the sizes."
            report(Notice(text, warning=True))
    return Benchmark(kind="mlp", device=device_label(hardware), settings=to_plain(problem), results=cases)


def _step(job: BenchJob, report: Reporter) -> Benchmark:
    case, facts = run_step(job.workload, report)
    headline = {name: getattr(case, name) for name in ("tokens_per_second", "mfu", "peak_memory_bytes")}
    settings = {"model": facts["model"]} | facts["execution"]
    return StepBenchmark(kind="step", settings=settings, results=[case], **facts, **headline)


def _precisions(job: BenchJob, hardware: Hardware, report: Reporter) -> Iterator[str]:
    """The one asked for, or all that the device can run."""
    asked = job.workload.execution.precision
    names = list(BYTES) if asked == "auto" else [asked]
    for done, name in enumerate(names):
        report(Progress("Timing", done / len(names), name))
        if refusal := _refusal(hardware, name):
            if asked != "auto":
                raise UserError(f"{refusal} Choose --precision from: {', '.join(hardware.native)}.")
            report(Notice(refusal, warning=True))
        else:
            yield name
    report(Progress("Timing", 1))


def _refusal(hardware: Hardware, precision: str) -> str | None:
    try:
        square = torch.ones(8, 8, dtype=DTYPES[precision], device=hardware.device)
        square @ square
    except (RuntimeError, TypeError) as error:
        if precision in hardware.native:
            raise
        return f"{hardware.name} cannot run {precision} ({first_line(error)})."
    return None


def _require_room(hardware: Hardware, needed: int, flags: str) -> None:
    if needed > hardware.memory:
        raise UserError(
            f"This needs {format_size(needed)} of memory, and {format_size(hardware.memory)} is free. "
            f"Lower {flags}."
        )
