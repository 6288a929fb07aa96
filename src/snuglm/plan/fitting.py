"""Choosing the fastest execution settings that fit in memory."""

import bisect
import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from snuglm.config.execution import BYTES, Execution, ExecutionFlags, OffloadName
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
# Frozen weights are rounded only if every way that keeps them exact takes so many times as long.
SLOWDOWN_WORTH_ROUNDING = 3
# Among rows of uneven length, a batch of the longest stands for the heavy ones, and counts as so many steps.
HEAVY_STEPS = 0.02
# What a process takes of the host beside the weights that wait there: kernels, buffers and checkpoints.
BESIDE_HOST_WEIGHTS = 2**29


@dataclass(frozen=True)
class Machine:
    hardware: Hardware
    nproc: int = 1
    local_nproc: int = 1

    def limit(self, flags: ExecutionFlags | Execution) -> int:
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
    speed: SpeedModel | None = None  # What gave `step_seconds`, once the device has been timed.
    host_shortfall: int = 0  # By how much the weights that wait in host memory exceed what is free there.

    @property
    def fits_device(self) -> bool:
        return self.memory.peak <= self.limit

    @property
    def fits(self) -> bool:
        return self.fits_device and not self.host_shortfall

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
    stored_dtype: str = "fp32"  # Of the weights that the run begins from.
    mostly_shared: bool = False
    usual_share: float = 1.0

    def fit(self, recipe: Recipe, changeable: frozenset[str] = frozenset()) -> Plan:
        """The plan that changes the least about what is learned, or if none fits, the smallest."""
        if not recipe.adapter:
            return self._first_that_fits(recipe, changeable)
        free_dtype = "weights_dtype" in changeable and recipe.base_dtype is None
        exact = self.fastest_holding(recipe, changeable, self._exact_dtypes() if free_dtype else None)
        best = exact
        for dtype in self._rounded_dtypes() if free_dtype else ():
            rounded = self.fastest_holding(recipe, changeable, [dtype])
            if best.fits:
                better = rounded.fits and SLOWDOWN_WORTH_ROUNDING * self.cost(rounded) < self.cost(best)
            else:
                better = _need(rounded) < _need(best)
            best = rounded if better else best
        return best

    def cost(self, plan: Plan) -> float:
        """The seconds that plans are ranked by. On a GPU they are a usual step's.

        Room for a batch of the longest rows would not speed that, and can cost graphs or bring recomputation.
        """
        spec, recipe, execution, hardware = self.spec, plan.recipe, plan.execution, self.machine.hardware
        if self.usual_share == 1 or not policy.packs_on_gpu(spec, execution.precision, hardware):
            return plan.step_seconds
        graphs = bool(policy.replayed_tokens(spec, recipe, execution, hardware))
        speed = dataclasses.replace(self.speed, hardware=dataclasses.replace(hardware, graphs=graphs))
        usual = (
            dataclasses.replace(recipe, context=math.ceil(recipe.context * self.usual_share)),
            dataclasses.replace(
                execution, micro_batch=policy.usual_rows(recipe, execution, self.usual_share)
            ),
        )
        return speed.step_seconds(spec, *usual) + HEAVY_STEPS * plan.step_seconds

    def _exact_dtypes(self) -> list[str | None]:
        return [None] if self.stored_dtype == "fp32" else [None, self.stored_dtype]

    def _rounded_dtypes(self) -> list[str]:
        return ["bf16", "nf4"] if self.stored_dtype == "fp32" else ["nf4"]

    def fastest_holding(
        self, recipe: Recipe, changeable: frozenset[str], dtypes: Sequence[str | None] | None
    ) -> Plan:
        """Of frozen weights in any of these types, or in the recipe's, wherever they may wait."""
        plans = []
        for dtype in dtypes or [recipe.base_dtype]:
            held = dataclasses.replace(recipe, base_dtype=dtype)
            for offload in self._offloads(held):
                # An adapter's gradients are small, so updating in backward would gain nothing for its cost.
                flags = dataclasses.replace(
                    self.flags, offload=offload, in_backward=bool(self.flags.in_backward)
                )
                plain = offload == "none" and held.frozen_dtype in BYTES
                fitter = dataclasses.replace(
                    self, flags=flags, worth_compiling=self.worth_compiling and plain
                )
                plans.append(fitter._first_that_fits(held, changeable - {"weights_dtype"}))
        roomy = [plan for plan in plans if plan.fits and plan.memory.peak <= plan.limit * (1 - HEADROOM)]
        # Longer passes do not repay a CPU's copying, nor the host's memory and a bus that may be slow.
        resident = [plan for plan in roomy if plan.execution.offload == "none"]
        if at_ease := [plan for plan in resident if not plan.execution.recompute_layers]:
            roomy = at_ease
        elif any(map(self._could_keep_activations, resident)):
            roomy = resident
        if fitting := roomy or [plan for plan in plans if plan.fits]:
            return min(fitting, key=self.cost)
        return min(plans, key=_need)

    def _could_keep_activations(self, plan: Plan) -> bool:
        """Whether a plan recomputes only for the sake of longer passes."""
        if self.flags.grad_checkpoint or self.flags.recompute_layers or self.flags.micro_batch:
            return False
        shortest = dataclasses.replace(plan.execution, micro_batch=1, recompute_layers=0)
        return self._memory(plan.recipe, shortest).peak <= plan.limit * (1 - HEADROOM)

    def _offloads(self, recipe: Recipe) -> list[OffloadName]:
        if self.flags.offload:
            return [self.flags.offload]
        hardware = self.machine.hardware
        host_has_room = not hardware.unified and self._on_host(recipe) < 0.8 * hardware.host_memory
        return ["none", "host", "disk"] if host_has_room else ["none", "disk"]

    def _on_host(self, recipe: Recipe) -> int:
        """Each process has its own copy."""
        size = policy.streamed_bytes(self.spec, recipe.frozen_dtype, self.stored_dtype)
        return size * self.machine.local_nproc

    def _first_that_fits(self, recipe: Recipe, changeable: frozenset[str]) -> Plan:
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
        for shard in self._choices(flags.shard if can_shard else False):
            plans, cuts = [], self._cuts(recipe, in_backward, "batch_size" in changeable)
            for compile, (batch_size, rows) in itertools.product(compiles, cuts):
                if in_backward and in_backward_conflict(
                    clip=recipe.clip, batch_size=batch_size, micro_batch=rows, nproc=nproc, shard=shard
                ):
                    continue
                execution = dataclasses.replace(
                    self.plain(rows), compile=compile, in_backward=in_backward, shard=shard
                )
                sized = dataclasses.replace(recipe, batch_size=batch_size)
                plans.append(self._least_recomputed(sized, execution, headroom))
            yield from sorted(plans, key=lambda plan: (-plan.recipe.batch_size, self.cost(plan)))

    def plain(self, rows: int) -> Execution:
        """Execution with nothing done to save memory."""
        hardware, flags = self.machine.hardware, self.flags
        return Execution(
            micro_batch=rows,
            device=hardware.device,
            precision=policy.precision(hardware, flags.precision, self.spec.unsuited_precisions)[0],
            muon_precision=policy.muon_precision(hardware, flags.muon_precision),
            nproc=self.machine.nproc,
            memory_limit=flags.memory_limit,
            offload=flags.offload or "none",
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
            ready = bool(recipe.adapter) and recipe.frozen_dtype in BYTES and self.flags.offload == "none"
            most = policy.pass_tokens(self.spec, self.machine.hardware, ready) // recipe.context
            # A pass that one row fills would compute the shared beginning again for each.
            cost = policy.shared_cost(self.spec, recipe, self.plain(1), self.machine.hardware)
            most = max(most, 2 if self.mostly_shared and cost is not None else 1)
            lanes = policy.most_lanes(self.machine.hardware)
            if most < lanes == policy.lanes(self.spec, recipe, self.plain(lanes), self.machine.hardware):
                most = lanes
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
            return self._memory(recipe, trial).peak

        enough = max(limit * (1 - headroom), peak(counts[-1]))
        count = counts[bisect.bisect_left(counts, True, key=lambda count: peak(count) <= enough)]
        return self.plan(recipe, dataclasses.replace(execution, recompute_layers=count))

    def _memory(self, recipe: Recipe, execution: Execution) -> Memory:
        hardware = self.machine.hardware
        return predict(self.spec, recipe, execution, hardware, self.stored_dtype, None, self.usual_share)

    def plan(self, recipe: Recipe, execution: Execution) -> Plan:
        memory = self._memory(recipe, execution)
        seconds = self.speed.step_seconds(self.spec, recipe, execution)
        hardware, limit = self.machine.hardware, self.machine.limit(self.flags)
        # Of a card that is only named, the host is not known.
        counts = execution.offload == "host" and not (hardware.unified or hardware.rated_flops)
        need = self._on_host(recipe) + BESIDE_HOST_WEIGHTS * self.machine.local_nproc if counts else 0
        short = max(0, need - hardware.host_memory)
        return Plan(self.spec, recipe, execution, memory, limit, seconds, host_shortfall=short)


def _need(plan: Plan) -> tuple[int, int]:
    return plan.host_shortfall, plan.memory.peak


def _halvings(number: int) -> Iterator[int]:
    yield number
    while number > 1:
        yield (number := math.ceil(number / 2))
