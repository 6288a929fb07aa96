"""The real training step on random tokens, planned and warmed up: what `bench step` and `profile` measure."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

from snuglm.config.jobs import DEFAULT_MINUTES, Workload
from snuglm.core.errors import OutOfMemory
from snuglm.core.events import Notice, Progress, Reporter
from snuglm.core.files import from_plain, to_plain
from snuglm.core.units import counted
from snuglm.data.batches import SyntheticBatches
from snuglm.engine.engine import Engine
from snuglm.plan.fitting import Machine, Plan
from snuglm.plan.workload import plan_workload
from snuglm.runtime.detect import detect
from snuglm.runtime.device import activate
from snuglm.runtime.group import Group, joined
from snuglm.runtime.hardware import Hardware
from snuglm.runtime.meter import StepMeter
from snuglm.runtime.oom import is_out_of_memory

FEWEST_STEPS, MOST_STEPS, ENOUGH_SECONDS = 3, 50, 3.0
# Low, so that no length of measuring can diverge; a step's cost does not depend on it.
RATE = 0.01


class SyntheticRun:
    def __init__(self, plan: Plan, hardware: Hardware, group: Group, report: Reporter) -> None:
        recipe = dataclasses.replace(plan.recipe, draws_errors=False)  # MFU counts all the head's products.
        self.engine = Engine(plan.spec, recipe, plan.execution, hardware, group, report=report)
        # The engine has the last word, since compiling can fail.
        self.plan = dataclasses.replace(plan, execution=self.engine.execution)
        self.hardware, self.group, self.report = hardware, group, report
        self.meter = StepMeter(self.engine.device)
        self._batches = SyntheticBatches(plan.spec.vocab_size, recipe.batch_size, recipe.context, recipe.seed)
        self._taken = 0

    def step(self) -> float:
        """Take one step, and return its milliseconds on the slowest process."""
        self._taken += 1
        batch = self.engine.load(self._batches.batch(self._taken), self._taken)
        with self.meter.step() as reading:
            self.engine.step(batch, self._taken, RATE)
        return self.group.largest(reading.step_ms)[0]

    def warm_up(self) -> None:
        """The first step compiles and allocates. Allocators settle in the second."""
        self.report(Progress("Warming up", None))
        if self.step() < 1000 * ENOUGH_SECONDS or not self.hardware.is_cpu:
            self.step()
        self.report(Progress("Warming up", 1))

    def more(self, timed_ms: list[float], wanted: int | None) -> bool:
        """Whether to time another step: until `wanted`, or else for a few seconds."""
        count = len(timed_ms)
        by_time = min(count / FEWEST_STEPS, max(count / MOST_STEPS, sum(timed_ms) / 1000 / ENOUGH_SECONDS))
        share = min(1, count / wanted if wanted else by_time)
        self.report(Progress("Timing", share, f"{count} steps" if count else ""))
        return share < 1

    @property
    def peak_memory_bytes(self) -> int:
        return self.engine.peak_memory(self.meter)

    @property
    def facts(self) -> dict[str, Any]:
        """What a result says of the thing measured."""
        recipe, execution = self.plan.recipe, self.plan.execution
        batch = f"batch {recipe.batch_size} x {recipe.context} tokens"
        return {
            "device": device_label(self.hardware, self.group.size),
            "model": self.plan.spec.describe(),
            "parameters": self.plan.spec.parameters,
            "execution": execution.by_flag(recipe) | {"batch_size": recipe.batch_size},
            "summary": f"{recipe.optimizer}, {batch}, {execution.describe(recipe.batch_size)}",
        }


def device_label(hardware: Hardware, processes: int = 1) -> str:
    threads = f", {counted(hardware.threads, 'thread')}" if hardware.is_cpu else ""
    return (f"{processes} x " if processes > 1 else "") + hardware.name + threads


@contextlib.contextmanager
def synthetic_run(workload: Workload, report: Reporter, graphs: bool = True) -> Iterator[SyntheticRun]:
    """Under torchrun or our launcher every process must enter this and make the same calls."""
    hardware = detect(workload.execution.device)
    hardware = dataclasses.replace(hardware, graphs=hardware.graphs and graphs)
    activate(hardware)
    with joined(hardware) as group, explained_out_of_memory("Lower --micro-batch, or add --grad-checkpoint."):
        plan = _agreed_plan(workload, hardware, group)
        budget = f"{workload.recipe.minutes or DEFAULT_MINUTES:g}-minute"
        for name, why in plan.reasons.items():
            if name == "batch_size":
                why = f"{plan.recipe.batch_size}: what a {budget} run would use"
            if name not in ("negatives", "draws_errors"):  # These steps have neither.
                report(Notice(f"{name.replace('_', '-')}: {why}"))
        run = SyntheticRun(plan, hardware, group, report)
        run.warm_up()
        yield run


@contextlib.contextmanager
def explained_out_of_memory(remedy: str) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if is_out_of_memory(error):
            raise OutOfMemory(f"The device ran out of memory. {remedy}") from error
        raise


def _agreed_plan(workload: Workload, hardware: Hardware, group: Group) -> Plan:
    """The leader's, since processes see different free memory."""
    # Here --steps counts the steps timed, and must not change the step that the planner chooses.
    workload = dataclasses.replace(workload, recipe=dataclasses.replace(workload.recipe, steps=None))

    def planned() -> Any:
        planner, plan = plan_workload(workload, Machine(hardware, group.size, group.local_size))
        planner.require_fit(plan)
        return to_plain(plan)

    return from_plain(Plan, group.decide(planned))
