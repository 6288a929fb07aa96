"""Measuring a step on several devices."""

from typing import Any

from snuglm.config.events import Report
from snuglm.config.perf_jobs import BenchJob, ProfileJob
from snuglm.pipeline.launch import launch, under_torchrun
from snuglm.runtime.gpus import gpu_count
from snuglm.training.result import Conditions


def in_workers(task: str, job: BenchJob | ProfileJob, report: Report) -> dict[str, Any] | None:
    """The result as plain data, or None if the task is this process's own."""
    flags = job.workload.execution
    nproc = 1 if under_torchrun() else flags.nproc or gpu_count(flags.device)
    return launch(task, job, nproc, Conditions(), report) if nproc > 1 else None
