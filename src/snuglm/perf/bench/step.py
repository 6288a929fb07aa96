"""The speed, MFU and memory of a real training step."""

import dataclasses
import gc
from dataclasses import dataclass
from typing import Any

import torch

from snuglm.config.jobs import Workload
from snuglm.core.events import Progress, Reporter
from snuglm.perf.bench.matmul import run_matmul
from snuglm.perf.spread import median_and_spread
from snuglm.perf.synthetic_run import synthetic_run
from snuglm.runtime.device import release_cache
from snuglm.runtime.host import release_freed_memory


@dataclass(frozen=True)
class StepCase:
    case: str
    steps: int
    step_ms: float
    spread: float
    tokens_per_second: float
    flops_per_second: float  # The model's own, forward and backward: not recomputation, not the optimizer.
    ceiling_flops_per_second: float  # Of all the devices together.
    mfu: float
    peak_memory_bytes: int
    predicted_memory_bytes: int


def run_step(workload: Workload, report: Reporter) -> tuple[StepCase, dict[str, Any]]:
    """The measurement, and the facts of what was measured."""
    with synthetic_run(workload, report) as run:
        timed: list[float] = []
        while run.more(timed, workload.recipe.steps):
            timed.append(run.step())
        plan, device, peak = run.plan, run.engine.device, run.peak_memory_bytes
        # The ceiling comes last and takes the model's place, so that it adds nothing to the peak.
        del run.engine
        gc.collect()
        release_cache(device)
        release_freed_memory()
        report(Progress("Measuring the ceiling", None))
        room = dataclasses.replace(run.hardware, memory=plan.limit - plan.memory.runtime)
        own = run_matmul(room, device, plan.execution.precision).flops_per_second
        ceiling = float(run.group.sum(torch.tensor(own, dtype=torch.float64)))
        report(Progress("Measuring the ceiling", 1))
    step_ms, spread = median_and_spread(timed)
    speed = 1000 * plan.recipe.batch_tokens / step_ms
    flops = speed * plan.spec.flops_per_token(plan.recipe.context)
    figures = (step_ms, spread, speed, flops, ceiling, flops / ceiling, peak, plan.memory.peak)
    return StepCase("step", len(timed), *figures), run.facts
