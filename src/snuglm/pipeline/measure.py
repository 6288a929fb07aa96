"""Measuring a step, in this process or on several devices."""

from typing import TYPE_CHECKING, Any

from snuglm.config.perf_jobs import BenchJob, ProfileJob
from snuglm.core.events import Reporter
from snuglm.core.files import from_plain
from snuglm.pipeline.launch import launch, process_count, under_torchrun

if TYPE_CHECKING:
    from snuglm.perf.bench.run import Benchmark
    from snuglm.perf.profile.run import Profile


def bench(job: BenchJob, report: Reporter) -> "Benchmark":
    plain = _in_workers("bench", job, report) if job.kind == "step" else None
    from snuglm.perf.bench.run import StepBenchmark, run_benchmark

    return from_plain(StepBenchmark, plain) if plain else run_benchmark(job, report)


def profile(job: ProfileJob, report: Reporter) -> "Profile":
    plain = _in_workers("profile", job, report)
    from snuglm.perf.profile.run import Profile, run_profile

    return from_plain(Profile, plain) if plain else run_profile(job, report)


def _in_workers(command: str, job: BenchJob | ProfileJob, report: Reporter) -> dict[str, Any] | None:
    """None if the job is this process's own. The parent imports torch only afterwards, to take no memory."""
    processes = process_count(job.workload.execution)
    return launch(command, job, processes, report) if processes > 1 and not under_torchrun() else None
