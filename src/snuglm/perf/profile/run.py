"""Profiling a step. The times come from steps outside PyTorch's profiler, which slows small operators."""

import statistics
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from snuglm.config.perf_jobs import ProfileJob
from snuglm.core.events import Notice, Progress, Reporter, silent
from snuglm.perf.profile.advice import Figures, advise
from snuglm.perf.profile.phases import PHASES, Watched, activation_bytes, resting_bytes, watch_step
from snuglm.perf.profile.recording import Operator, Recording, check_trace_path
from snuglm.perf.spread import median_and_spread
from snuglm.perf.synthetic_run import synthetic_run
from snuglm.runtime import tracing


@dataclass(frozen=True)
class PhaseCost:
    ms: float  # Over all the micro-batches.
    peak_bytes: int  # Of tensors on the device.


@dataclass(frozen=True)
class Profile:
    device: str
    model: str
    parameters: int
    execution: dict[str, Any]
    summary: str
    steps: int
    step_ms: float  # Of steps that nothing watched.
    spread: float
    tokens_per_second: float
    peak_memory_bytes: int
    phases: dict[str, PhaseCost]
    memory: dict[str, int]  # Each kind at its own largest.
    phase: str  # The one that `ops` are of, or "all".
    ops: list[Operator]
    advice: list[str]
    trace: Path | None


def run_profile(job: ProfileJob, report: Reporter = silent) -> Profile:
    if job.trace:
        check_trace_path(job.trace, job.overwrite)
    # A CUDA graph would hide its operators and its activations.
    with synthetic_run(job.workload, report, graphs=False) as run:
        engine, device, only = run.engine, run.engine.device, PHASES.get(job.phase)
        if engine.lanes > 1:  # Forward and backward would overlap, and the profiler would see neither.
            report(
                Notice("Training runs passes side by side. Here they run in turn, which is a little slower.")
            )
            engine.lanes = 1
        plain: list[float] = []
        watched: list[Watched] = []
        # In turns, so that a machine that changes its pace slows both alike.
        while run.more(plain, job.workload.recipe.steps):
            plain.append(run.step())
            watched.append(watch_step(run))
        peak = run.peak_memory_bytes
        if tracing.has_counters(device):
            watch_step(run, capture=only or "all")

        with_ops = bool(job.trace) or (not tracing.nsight_attached(device) if job.ops is None else job.ops)
        resting, spans = resting_bytes(engine), watched[-1].spans
        whole: list[Operator] = []
        listed: list[Operator] = []
        if with_ops or not spans:
            report(Progress("Recording", None))
            recording = Recording(run)
            spans = spans or recording.spans(sum(resting.values()))
            if with_ops:
                whole, listed = recording.operators(), recording.operators(only)
            if job.trace and run.group.leads:
                recording.write_trace(job.trace)
            report(Progress("Recording", 1))

    if with_ops and not whole:
        report(Notice("The profiler saw no kernel; another profiler may hold the GPU.", warning=True))
    if whole and not tracing.times_operators(device):
        report(
            Notice(
                "On this device an operator's time is that of queueing it, not of running it.", warning=True
            )
        )
        whole = []
    phase_ms = {name: statistics.median(each.ms[name] for each in watched) for name in PHASES.values()}
    memory = {
        "weights": resting["weights"],
        "gradients": watched[-1].gradient_bytes,
        "optimizer": resting["optimizer"],
        "activations": activation_bytes(engine, spans),
    }
    step_ms, spread = median_and_spread(plain)
    return Profile(
        **run.facts,
        steps=len(plain),
        step_ms=step_ms,
        spread=spread,
        tokens_per_second=1000 * run.plan.recipe.batch_tokens / step_ms,
        peak_memory_bytes=peak,
        phases={
            name: PhaseCost(ms, max(span.peak for span in spans if span.phase == name))
            for name, ms in phase_ms.items()
        },
        memory=memory,
        phase=only or "all",
        ops=listed[: job.top],
        advice=advise(Figures(run.plan, run.hardware, phase_ms, memory, {op.name: op.ms for op in whole})),
        trace=job.trace,
    )
