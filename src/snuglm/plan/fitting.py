"""Choosing the fastest execution settings that fit in memory."""

import bisect
import dataclasses
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field

from snuglm.config.execution import Execution, ExecutionFlags
from snuglm.config.recipe import Recipe
from snuglm.config.rules import in_backward_conflict
from snuglm.config.spec import ModelSpec
from snuglm.plan.memory import Memory, predict
from snuglm.plan.speed import SpeedModel
from snuglm.runtime import policy
from snuglm.runtime.cards import APPLE_GPU_SHARE
from snuglm.runtime.hardware import Hardware

# Predictions err by a few percent, so settings that leave this much free are preferred.
HEADROOM = 0.05
# Recipe settings that may be changed to save memory, unless they were given or the run has begun.
SAVERS = frozenset({"optimizer", "weights_dtype", "clip", "batch_size"})


@dataclass(frozen=True)
class Machine:
    hardware: Hardware
    nproc: int = 1
    local_nproc: int = 1

    def limit(self, flags: ExecutionFlags) -> int:
        """Bytes for each process. CPU workers share the one memory, and a Mac's GPU gets part of it."""
        hardware = self.hardware
        if flags.memory_limit and hardware.kind == "mps":
            return min(flags.memory_limit, max(hardware.memory, int(APPLE_GPU_SHARE * hardware.total_memory)))
        return flags.memory_limit or hardware.memory // (self.local_nproc if hardware.is_cpu else 1)


@dataclass(frozen=True)
class Plan:
    spec: ModelSpec
    recipe: Recipe
    execution: Execution
    memory: Memory
    limit: int
    step_seconds: float
    steps: int = 0  # Under a time budget, an estimate.
    reasons: dict[str, str] = field(default_factory=dict)  # One line for each automatic choice.

    @property
    def fits(self) -> bool:
        return self.memory.peak <= self.limit

    @property
    def tokens_per_second(self) -> float:
        return self.recipe.batch_tokens / self.step_seconds


@dataclass(frozen=True)
class Fitter:
    spec: ModelSpec
    flags: ExecutionFlags
    machine: Machine
    speed: SpeedModel
    worth_compiling: bool = False

    def fit(self, recipe: Recipe, changeable: frozenset[str] = frozenset()) -> Plan:
        """The plan that changes the least about what is learned, or if none fits, the smallest."""
        tried = []
        for variant, in_backward in self._variants(recipe, changeable):
            for headroom in (HEADROOM, 0.0):
                for plan in self._plans(variant, in_backward, changeable, headroom):
                    if plan.memory.peak <= plan.limit * (1 - headroom):
                        return plan
                    tried.append(plan)
        return min(tried, key=lambda plan: plan.memory.peak)

    @staticmethod
    def _choices(given: bool | None) -> tuple[bool, ...]:
        return (False, True) if given is None else (given,)

    def _variants(self, recipe: Recipe, changeable: frozenset[str]) -> Iterator[tuple[Recipe, bool]]:
        """Each recipe, and whether to update in backward, ordered by what they cost in quality.

        Muon and bf16 weights cost next to nothing. Updating in backward costs the clipping and often a
        smaller batch, and Lion costs the most.
        """
        free_optimizer = "optimizer" in changeable and not recipe.adapter
        recipes = [recipe]
        if free_optimizer and recipe.optimizer == "adamw":
            recipes.append(dataclasses.replace(recipes[-1], optimizer="muon"))
        if "weights_dtype" in changeable and recipe.weights_dtype != "bf16":
            recipes.append(dataclasses.replace(recipes[-1], weights_dtype="bf16"))
        choices = self._choices(self.flags.in_backward)
        yield from ((each, in_backward) for in_backward in choices for each in recipes)
        if free_optimizer:
            lion = dataclasses.replace(recipes[-1], optimizer="lion")
            yield from ((lion, in_backward) for in_backward in choices)

    def _plans(
        self, recipe: Recipe, in_backward: bool, changeable: frozenset[str], headroom: float
    ) -> Iterator[Plan]:
        """In order of preference: whole copies before shards, and within each, by speed."""
        nproc, flags = self.machine.nproc, self.flags
        if in_backward and "clip" in changeable:
            recipe = dataclasses.replace(recipe, clip=0.0)
        can_shard = nproc > 1 and self.machine.hardware.collectives
        compiles = (True, False) if flags.compile is None and self.worth_compiling else (bool(flags.compile),)
        for shard, compile in itertools.product(self._choices(flags.shard if can_shard else False), compiles):
            plans = []
            for batch_size, rows in self._cuts(recipe, in_backward, "batch_size" in changeable):
                if in_backward and in_backward_conflict(
                    clip=recipe.clip, batch_size=batch_size, micro_batch=rows, nproc=nproc, shard=shard
                ):
                    continue
                execution = dataclasses.replace(
                    self.plain(rows), compile=compile, in_backward=in_backward, shard=shard
                )
                sized = dataclasses.replace(recipe, batch_size=batch_size)
                plans.append(self._least_recomputed(sized, execution, headroom))
            yield from sorted(plans, key=lambda plan: (-plan.recipe.batch_size, plan.step_seconds))

    def plain(self, rows: int) -> Execution:
        """Execution with nothing done to save memory."""
        hardware, flags = self.machine.hardware, self.flags
        return Execution(
            micro_batch=rows,
            device=hardware.device,
            precision=policy.precision(hardware, flags.precision)[0],
            muon_precision=policy.muon_precision(hardware, flags.muon_precision),
            nproc=self.machine.nproc,
            memory_limit=flags.memory_limit,
        )

    def _cuts(self, recipe: Recipe, in_backward: bool, free_batch: bool) -> Iterator[tuple[int, int]]:
        """Pairs of batch size and micro-batch."""
        nproc, given = self.machine.nproc, self.flags.micro_batch
        share = math.ceil(recipe.batch_size / nproc)
        if in_backward and free_batch:
            yield from ((rows * nproc, rows) for rows in ([given] if given else _halvings(share)))
        elif given or in_backward:
            yield recipe.batch_size, min(given or share, share)
        else:
            most = max(1, policy.micro_batch_tokens(self.machine.hardware) // recipe.context)
            # Evened out, so that the last pass is not a small one.
            even = (math.ceil(share / math.ceil(share / rows)) for rows in _halvings(min(share, most)))
            yield from ((recipe.batch_size, rows) for rows in even)

    def _least_recomputed(self, recipe: Recipe, execution: Execution, headroom: float) -> Plan:
        layers, flags, limit = self.spec.layers, self.flags, self.machine.limit(self.flags)
        counts = list(range(layers + 1))
        if flags.recompute_layers is not None:
            counts = [min(layers, flags.recompute_layers)]
        elif flags.grad_checkpoint is not None:
            counts = [layers if flags.grad_checkpoint else 0]

        def peak(count: int) -> int:
            trial = dataclasses.replace(execution, recompute_layers=count)
            return predict(self.spec, recipe, trial, self.machine.hardware).peak

        enough = max(limit * (1 - headroom), peak(counts[-1]))
        count = counts[bisect.bisect_left(counts, True, key=lambda count: peak(count) <= enough)]
        return self.plan(recipe, dataclasses.replace(execution, recompute_layers=count))

    def plan(self, recipe: Recipe, execution: Execution) -> Plan:
        memory = predict(self.spec, recipe, execution, self.machine.hardware)
        seconds = self.speed.step_seconds(self.spec, recipe, execution)
        return Plan(self.spec, recipe, execution, memory, self.machine.limit(self.flags), seconds)


def _halvings(number: int) -> Iterator[int]:
    yield number
    while number > 1:
        yield (number := math.ceil(number / 2))
