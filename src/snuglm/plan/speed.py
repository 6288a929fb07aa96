"""A step's time: counted work over the device's rates, corrected by timing a small model of like shape."""

import dataclasses
import math
import statistics
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from snuglm.config.execution import BYTES, FROZEN_BYTES, Execution
from snuglm.config.recipe import Recipe
from snuglm.config.shape import round_up
from snuglm.config.spec import ModelSpec
from snuglm.data.batches import SyntheticBatches
from snuglm.engine.engine import Engine
from snuglm.optim import orthogonal
from snuglm.plan.memory import predict, stored_bytes
from snuglm.plan.pretraining import scored_tokens
from snuglm.runtime.device import release_cache, synchronise
from snuglm.runtime.hardware import Hardware
from snuglm.runtime.host import release_freed_memory
from snuglm.runtime.policy import keeps_freed_memory, lanes, rollouts_at_once
from snuglm.runtime.rates import nominal_rates

OPERATORS_PER_BLOCK, OPERATORS_PER_BUCKETED_UPDATE = 200, 1000
# A GPU's stand-in grows until its step takes this many times as long as launching it does.
WORK_PER_LAUNCH = 4
# Bytes per second between cards with no link of their own.
BUS_BANDWIDTH = 8e9
# Bytes of activations per second, where freed memory goes back to the system and is faulted in again.
PAGE_FAULT_RATE = 1e9
# Bytes per second from a file: out of the page cache, and off an ordinary SSD.
CACHED_READ_RATE, DISK_RATE = 4e9, 1e9
# Bytes that are moved to decode one 4-bit weight.
DECODING_TRAFFIC = 12
# Of the time that the same passes take in turn, when every operator is divided among the cores.
TIME_IN_LANES = 0.8


@dataclass(frozen=True)
class SpeedModel:
    """How many times longer than the count says the passes and the update take on this device.

    On a GPU that is of the device's own work. Launches are counted at one rate, whatever the host.
    """

    hardware: Hardware
    passes: float = 1.0
    update: float = 1.0
    targets: float = 1.0  # For each token that is computed.

    def passes_seconds(self, spec: ModelSpec, recipe: Recipe, execution: Execution) -> float:
        abreast = lanes(spec, recipe, execution, self.hardware)
        count = execution.accumulation(recipe.batch_size) * abreast
        operators = count * (spec.layers + execution.recompute_layers / 3) * OPERATORS_PER_BLOCK
        launches = (
            operators * nominal_rates(self.hardware).operator_seconds * (0.3 if execution.compile else 1)
        )
        work, exchange = self.work_seconds(spec, recipe, execution), 0.0
        if execution.nproc > 1:
            gathered = spec.parameters * (2 * BYTES[execution.precision] + 4) * count
            exchange = (gathered if execution.shard else stored_bytes(spec, recipe)[0]) / BUS_BANDWIDTH / 2
        copying, waiting = self.streaming_seconds(spec, recipe, execution)
        if self.hardware.is_cpu:  # The cores that compute also copy, but need not wait for the disk.
            share = TIME_IN_LANES if abreast > 1 else 1
            return math.hypot((work + launches + exchange) * share * self.passes + copying, waiting)
        # A GPU works while the host launches and fetches.
        return math.hypot(work * self.passes, launches, max(copying, waiting)) + exchange

    def streaming_seconds(self, spec: ModelSpec, recipe: Recipe, execution: Execution) -> tuple[float, float]:
        """Copying a step's streamed weights, and reading them if the page cache cannot hold them."""
        hardware = self.hardware
        if execution.offload == "none" or (execution.offload == "host" and hardware.unified):
            return 0.0, 0.0
        size = spec.parameters * FROZEN_BYTES[recipe.frozen_dtype]
        fetched = size * execution.accumulation(recipe.batch_size) * _uses(spec, execution)
        if execution.offload == "host":
            return fetched / BUS_BANDWIDTH, 0.0
        cached = size <= (hardware.memory if hardware.unified else hardware.host_memory)
        return fetched / CACHED_READ_RATE, 0.0 if cached else fetched / DISK_RATE

    def work_seconds(self, spec: ModelSpec, recipe: Recipe, execution: Execution) -> float:
        """The passes' arithmetic and memory traffic, as counted."""
        rates, product = nominal_rates(self.hardware), BYTES[execution.precision]
        count = execution.accumulation(recipe.batch_size) * lanes(spec, recipe, execution, self.hardware)
        tokens = math.ceil(recipe.batch_size / execution.nproc) * recipe.context
        blocks = spec.layers + execution.recompute_layers / 3
        share = 2 / 3 if recipe.adapter else 1
        multiplied = (spec.matmul_parameters - spec.vocab_size * spec.width) / spec.layers
        dense = 6 * (blocks - (1 - share) * spec.layers) * multiplied
        scored = scored_tokens(spec, recipe) * self.targets
        dense += 6 * share * scored * spec.width
        attention = (spec.flops_per_token(recipe.context) - 6 * spec.matmul_parameters) * blocks / spec.layers
        flops = rates.products(execution.precision, spec.width, tokens // count)
        seconds = tokens * (dense + attention * rates.attention_cost) / flops

        heads = (spec.heads + spec.kv_heads) * spec.head_dim
        moved = blocks * (160 * spec.width + 100 * heads + 18 * product * spec.mlp)
        moved = moved * (0.4 if execution.compile else 1) + 28 * scored
        casts = 2 * (execution.precision != recipe.frozen_dtype)
        weights = spec.matmul_parameters * 4.0 * (count * (3 + casts) + 2 * (count - 1))
        if recipe.frozen_dtype not in BYTES:
            weights += spec.matmul_parameters * DECODING_TRAFFIC * count * _uses(spec, execution)
        seconds += (tokens * moved + weights) / rates.bandwidth
        if self.hardware.is_cpu and not keeps_freed_memory(spec, recipe, execution, self.hardware):
            seconds += tokens * blocks * 4 * (8 * spec.width + 2 * spec.mlp) / PAGE_FAULT_RATE
        return seconds

    def update_seconds(self, spec: ModelSpec, recipe: Recipe, execution: Execution) -> float:
        rates = nominal_rates(self.hardware)
        trained = stored_bytes(spec, recipe)[0] / (4 if recipe.adapter else BYTES[recipe.weights_dtype])
        passes = {"adamw": 9, "muon": 20, "lion": 18}[recipe.optimizer] + 8 * (recipe.weights_dtype == "bf16")
        seconds = 4 * trained * passes / rates.bandwidth / (execution.nproc if execution.shard else 1)
        if recipe.optimizer == "muon" and not recipe.adapter:
            for rows, columns in spec.block_matrices().values():
                work = orthogonal.flops(rows, columns, execution.muon_precision == "fp32")
                short = min(rows, columns)
                rate = rates.products(execution.muon_precision, short, 8 * short)
                seconds += spec.layers * work / rate / execution.nproc
        per_weight = {"adamw": 4, "muon": 10, "lion": 16}[recipe.optimizer] + 12 * execution.in_backward
        operators = 11 * spec.layers * per_weight
        if self.hardware.is_cpu:
            return (seconds + operators * rates.operator_seconds) * self.update
        if not execution.in_backward:
            operators = min(operators, OPERATORS_PER_BUCKETED_UPDATE)
        return seconds * self.update + operators * rates.operator_seconds

    def step_seconds(self, spec: ModelSpec, recipe: Recipe, execution: Execution) -> float:
        parts = (self.rollout_seconds, self.passes_seconds, self.update_seconds)
        return sum(part(spec, recipe, execution) for part in parts)

    def rollout_seconds(self, spec: ModelSpec, recipe: Recipe, execution: Execution) -> float:
        """Drawing a batch from the model, if every reply takes all its tokens."""
        if not recipe.max_tokens:
            return 0.0
        rates, rows = nominal_rates(self.hardware), rollouts_at_once(self.hardware, recipe, execution)
        size = spec.matmul_parameters * FROZEN_BYTES[recipe.frozen_dtype]
        moved = (
            size
            if recipe.frozen_dtype == execution.precision
            else size + spec.matmul_parameters * DECODING_TRAFFIC
        )
        work = 2 * rows * spec.matmul_parameters / rates.products(execution.precision, spec.width, rows)
        token = (
            work + moved / rates.bandwidth
        ) * self.passes + spec.layers * OPERATORS_PER_BLOCK / 2 * rates.operator_seconds
        token += 0 if execution.offload == "none" else size / CACHED_READ_RATE
        return token * recipe.max_tokens * math.ceil(recipe.batch_size / execution.nproc / rows)


def _uses(spec: ModelSpec, execution: Execution) -> float:
    """How often a pass needs each frozen weight."""
    return 2 + execution.recompute_layers / spec.layers


def measure(
    spec: ModelSpec, recipe: Recipe, execution: Execution, hardware: Hardware, seconds: float
) -> SpeedModel:
    """Run real steps of a small stand-in for about so many seconds."""
    memory = min(hardware.memory, execution.memory_limit or hardware.memory)
    widest, most_tokens = (512, 1024) if hardware.is_cpu else (1024, 4096)
    context = min(recipe.context, most_tokens // 2)
    rows = max(1, min(execution.rows(recipe.batch_size), most_tokens // context))
    small = _stand_in(spec, widest, context)
    # Any limit makes the stand-in return freed memory, as the model itself will.
    limit = None if keeps_freed_memory(spec, recipe, execution, hardware) else hardware.total_memory
    recipe = dataclasses.replace(recipe, batch_size=rows, context=context, negatives=0, group_size=None)
    if recipe.adapter:  # Plain weights, and every matrix adapted.
        held = "fp32" if recipe.frozen_dtype == "fp32" else "bf16"
        plain = {"lora_targets": (), "lora_token_ids": (), "base_dtype": None, "weights_dtype": held}
        recipe = dataclasses.replace(recipe, **plain)  # type: ignore[arg-type]
    recomputed = round(small.layers * execution.recompute_layers / spec.layers)
    execution = Execution(rows, execution.device, execution.precision, execution.muon_precision, recomputed)
    execution = dataclasses.replace(execution, memory_limit=limit)
    if not hardware.is_cpu:
        return _measure_gpu(small, recipe, execution, hardware, seconds, memory)
    passes, update = _timed_steps(small, recipe, execution, hardware, seconds)
    release_freed_memory()
    counted = SpeedModel(hardware)
    return SpeedModel(
        hardware,
        passes / counted.passes_seconds(small, recipe, execution),
        update / counted.update_seconds(small, recipe, execution),
    )


def _measure_gpu(
    spec: ModelSpec, recipe: Recipe, execution: Execution, hardware: Hardware, seconds: float, memory: int
) -> SpeedModel:
    """A small step is all launches, which say nothing of the device, so the batch is made to grow."""

    def sized(rows: int, context: int = recipe.context) -> tuple[ModelSpec, Recipe, Execution]:
        batch = dataclasses.replace(recipe, batch_size=rows, context=context)
        return spec, batch, dataclasses.replace(execution, micro_batch=rows)

    rows = recipe.batch_size
    launching = _timed_steps(*sized(1, min(16, recipe.context)), hardware, seconds / 5)[0]
    while True:
        passes = _timed_steps(*sized(rows), hardware, seconds / 5)[0]
        if passes >= WORK_PER_LAUNCH * launching or predict(*sized(2 * rows), hardware).peak > memory / 2:
            break
        rows *= 2
    if passes < 2 * launching:
        return SpeedModel(hardware)
    ratio = math.sqrt(passes**2 - launching**2) / SpeedModel(hardware).work_seconds(*sized(rows))
    # The stand-in's update stays all launches at any batch, so it takes the passes' ratio.
    return SpeedModel(hardware, ratio, ratio)


def _stand_in(spec: ModelSpec, widest: int, context: int) -> ModelSpec:
    """Fewer and narrower layers, with the head shrunk to keep its share of the work."""
    scale = min(1.0, widest / spec.width)
    layers = min(spec.layers, 3 if spec.width <= widest / 2 else 1 if widest <= 512 else 2)
    kv_heads = max(1, round(spec.kv_heads * scale))
    return dataclasses.replace(
        spec,
        layers=layers,
        width=min(spec.width, widest),
        heads=kv_heads * (spec.heads // spec.kv_heads),
        kv_heads=kv_heads,
        mlp=round_up(spec.mlp * scale, 8),
        vocab_size=min(16384, round_up(spec.vocab_size * scale * layers / spec.layers, 64)),
        context=context,
        head_dim=min(spec.head_dim, 256),
        foreign=None,
    )


def _timed_steps(
    spec: ModelSpec, recipe: Recipe, execution: Execution, hardware: Hardware, seconds: float
) -> tuple[float, float]:
    engine = Engine(spec, recipe, execution, hardware)
    batch = engine.load(SyntheticBatches(spec.vocab_size, recipe.batch_size, recipe.context).batch(1), 1)
    steps: list[Counter[str]] = []

    @contextmanager
    def timed(phase: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        synchronise(device)
        steps[-1][phase] += time.perf_counter() - started  # type: ignore[assignment]

    device, engine.phase = engine.device, timed
    while len(steps) < 2 or sum(step.total() for step in steps[1:]) < seconds:
        steps.append(Counter())
        engine.step(batch, len(steps), 0.01)
    del engine, batch
    release_cache(device)
    return (
        statistics.median(step["forward"] + step["backward"] for step in steps[1:]),
        statistics.median(step["optimizer"] for step in steps[1:]),
    )
