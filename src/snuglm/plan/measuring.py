"""Correcting the counted speed by timing a small model of like shape."""

import dataclasses
import functools
import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import torch

from snuglm.config.execution import BYTES, Execution, Kernels
from snuglm.config.recipe import Recipe
from snuglm.config.shape import round_up
from snuglm.config.spec import ModelSpec
from snuglm.core.events import silent
from snuglm.data.batches import SyntheticBatches
from snuglm.engine.engine import Engine
from snuglm.model import nf4
from snuglm.model.fused.ops import runs_on
from snuglm.model.products import is_own, mm
from snuglm.plan.memory import Load, predict
from snuglm.plan.speed import SpeedModel
from snuglm.runtime import policy
from snuglm.runtime.ceiling import matmul_rates, timings, upload_rate
from snuglm.runtime.device import DTYPES, release_cache, synchronise
from snuglm.runtime.hardware import Hardware
from snuglm.runtime.host import release_freed_memory
from snuglm.runtime.rates import nominal_rates

CPU = torch.device("cpu")
# A GPU's stand-in grows until its step takes this many times as long as launching it does.
WORK_PER_LAUNCH = 3
# Of the square products that a CPU is timed on, in a native precision and in an emulated one.
TIMED_SIDE, EMULATED_SIDE = 768, 128
SECONDS_BETWEEN_PRODUCTS = 0.2
MOST_IN_PRODUCTS = 0.9  # Of a phase. A timing that says more is noise.


def measure(
    spec: ModelSpec,
    recipe: Recipe,
    execution: Execution,
    hardware: Hardware,
    seconds: float,
    usual_share: float = 1.0,
) -> SpeedModel:
    """Run real steps of a small stand-in for about so many seconds.

    The run's mean row has `usual_share` of the context.
    """
    memory = min(hardware.memory, execution.memory_limit or hardware.memory)
    # Or the measuring would be the run's peak. That is at least of a usual batch with the longest row.
    longest_rows = min(execution.rows(recipe.batch_size), 1 + (recipe.batch_size - 1) * usual_share)
    load = Load(int(longest_rows * recipe.context), 1, 1) if usual_share < 1 else None
    peak = predict(spec, recipe, execution, hardware, load=load, usual_share=usual_share).peak
    memory, abreast = min(memory // 2, peak), policy.lanes(spec, recipe, execution, hardware) > 1
    widest, most_tokens = (512, 1024) if hardware.is_cpu else (1024, 4096)
    whole, context = dataclasses.replace(recipe, lora_layers=None), min(recipe.context, most_tokens // 2)
    rows = max(1, min(execution.rows(recipe.batch_size), most_tokens // context))
    small = _stand_in(spec, widest, context)
    is_lean = not policy.keeps_freed_memory(spec, recipe, execution, hardware)
    recipe = dataclasses.replace(recipe, batch_size=rows, context=context, negatives=0, group_size=None)
    if recipe.adapter:  # Plain weights, and every matrix adapted.
        held = "fp32" if recipe.frozen_dtype == "fp32" else "bf16"
        plain: dict[str, Any] = {"lora_targets": (), "lora_token_ids": (), "lora_layers": None}
        plain |= {"base_dtype": None, "weights_dtype": held}
        recipe = dataclasses.replace(recipe, **plain)
    recomputed = round(small.layers * execution.recompute_layers / spec.layers)
    is_direct = execution.offload == "host" and hardware.locks_pages
    execution = Execution(rows, execution.device, execution.precision, execution.muon_precision, recomputed)
    if not hardware.is_cpu:
        found = _measure_gpu(small, recipe, execution, hardware, seconds, memory)
        return (
            dataclasses.replace(found, upload_rate=upload_rate(torch.device(hardware.device)))
            if is_direct
            else found
        )
    own, hardware = hardware, dataclasses.replace(hardware, side_by_side=abreast)
    # Page faults are counted apart, so it keeps freed memory, unless that would raise the run's peak.
    if is_lean and predict(small, recipe, execution, hardware).peak > peak:
        execution = dataclasses.replace(execution, memory_limit=policy.BESIDE_A_STEP)
    rates: list[float] = []
    side = TIMED_SIDE if execution.precision in hardware.native else EMULATED_SIDE

    def time_products() -> None:
        rates.extend(_product_rates(DTYPES[execution.precision], side))

    # Between the steps, since a CPU's speed changes from one second to the next.
    timed = _timed_steps(small, recipe, execution, hardware, seconds, time_products)
    decoding = None if whole.frozen_dtype in BYTES else _decoding_seconds(spec, execution.precision, hardware)
    release_freed_memory()
    expected = nominal_rates(hardware).products(execution.precision, side, side)
    found = _calibrated(small, recipe, execution, hardware, timed, expected / statistics.median(rates))
    found = dataclasses.replace(found, hardware=own, decoding=decoding)
    if spec.foreign:
        # A failure that would also stop training says so there.
        with suppress(RuntimeError):
            found = dataclasses.replace(found, own_work=_own_work(spec, whole, execution, found, seconds))
        release_freed_memory()
    return found


def _product_rates(dtype: torch.dtype, side: int) -> list[float]:
    """Of the kernel that the model which was built last multiplies by."""
    if not is_own(torch.empty(0, dtype=dtype, device=CPU)):
        return matmul_rates(CPU, dtype, side, 0)
    left, right, out = torch.ones(3, side, side, dtype=dtype, device=CPU)
    return [2 * side**3 / each for each in timings(lambda: mm(left, right.T, out), CPU, 0)]


def _decoding_seconds(spec: ModelSpec, precision: str, hardware: Hardware) -> float:
    """For a 4-bit weight on a CPU. The stand-in has none."""
    out = torch.randn(nf4.CACHED_BLOCKS, nf4.BLOCK, generator=torch.Generator()).to(DTYPES[precision])
    is_fused = policy.fused(spec, precision, hardware) and runs_on(out.device, silent)
    decode = functools.partial(nf4.dequantize_fused if is_fused else nf4.dequantize, nf4.quantize(out), out)
    return statistics.median(timings(decode, out.device, 0.03)) / out.numel()


def _own_work(
    spec: ModelSpec, recipe: Recipe, execution: Execution, model: SpeedModel, seconds: float
) -> float:
    """A stand-in lacks a family's recurrences, routing and unfused attention, so its blocks are timed."""
    from snuglm.weights.foreign_probe import block_seconds

    def timed(tokens: int) -> float:
        # Short rows share a pass, and with it the time of calling the operators.
        rows = max(1, min(execution.rows(recipe.batch_size), most // tokens)) if spec.packs else 1
        return block_seconds(spec, kernels, adapted, rows, tokens, seconds / 2) / tokens / rows

    def counted(rows: int) -> float:
        one_pass = dataclasses.replace(execution, micro_batch=rows, recompute_layers=0)
        return rest.passes_seconds(spec, dataclasses.replace(recipe, batch_size=rows), one_pass)

    assert spec.foreign is not None
    precision, hardware = execution.precision, model.hardware
    is_fused = policy.fused(spec, precision, hardware) and runs_on(CPU, silent)
    kernels = Kernels(precision)
    if is_fused:
        kernels = dataclasses.replace(policy.kernels(hardware, precision, spec.vocab_size), fused=True)
    # The own products sum an adapter in, at little cost.
    adapted = not (is_fused and policy.own_products(spec, precision, hardware))
    # So that `execution` alone says whether freed memory is kept, whatever the rows.
    roomy = dataclasses.replace(model.hardware, total_memory=2**60)
    rest = dataclasses.replace(model, hardware=roomy, products=0.0, targets=0.0)
    most = 512 if spec.foreign.attention_only else 256  # Recurrences are slow to time.
    tokens = min(recipe.context, most)
    each = timed(tokens)
    if spec.foreign.saved_per_pair and recipe.context > tokens:  # Unfused scores grow with the context.
        each += max(0.0, each - timed(tokens // 2)) * 2 * (recipe.context / tokens - 1)
        tokens = recipe.context
    # Attention was timed, and is also counted with the products.
    attention = model.attention_seconds(spec, dataclasses.replace(recipe, context=tokens), execution)
    each -= attention * (model.products or 0.0)
    # By what one more row adds, since no weights were read. The count may also have been too high.
    return max(0.0, each) - (counted(2) - counted(1)) / recipe.context / spec.layers


def _calibrated(
    spec: ModelSpec,
    recipe: Recipe,
    execution: Execution,
    hardware: Hardware,
    timed: Sequence[float],
    products: float,
) -> SpeedModel:
    """The ratios that give the `timed` passes and update, where products take the ratio given."""

    def counted(of_products: float, of_rest: float) -> np.ndarray:
        model = SpeedModel(hardware, of_rest, of_rest, products=of_products)
        return np.array(
            [each(spec, recipe, execution) for each in (model.passes_seconds, model.update_seconds)]
        )

    faults = counted(0, 0)
    left = np.maximum(timed - faults, np.divide(timed, 2))  # Faults may be far cheaper than counted.
    of_products, of_rest = counted(1, 0) - faults, counted(0, 1) - faults
    products = min(products, MOST_IN_PRODUCTS / float(max(of_products / left)))
    passes, update = ((left - products * of_products) / of_rest).tolist()
    return SpeedModel(hardware, passes, update, products=products)


def _measure_gpu(
    spec: ModelSpec, recipe: Recipe, execution: Execution, hardware: Hardware, seconds: float, memory: int
) -> SpeedModel:
    """A small step is all launches, which tell of the host. To tell of the device, the batch grows."""

    def sized(rows: int, context: int = recipe.context) -> tuple[ModelSpec, Recipe, Execution]:
        batch = dataclasses.replace(recipe, batch_size=rows, context=context)
        return spec, batch, dataclasses.replace(execution, micro_batch=rows)

    rows, eager = recipe.batch_size, dataclasses.replace(hardware, graphs=False)
    launching = _timed_steps(*sized(1, min(16, recipe.context)), eager, seconds / 5)[0]
    while True:
        passes = _timed_steps(*sized(rows), eager, seconds / 5)[0]
        if passes >= WORK_PER_LAUNCH * launching or predict(*sized(2 * rows), eager).peak > memory:
            break
        rows *= 2
    counted = SpeedModel(eager)
    launches = launching / counted.launch_seconds(*sized(1))
    # The stand-in's update stays all launches at any batch, so it takes the passes' ratio.
    ratio = passes / counted.work_seconds(*sized(rows)) if passes >= 2 * launching else 1.0
    return SpeedModel(hardware, ratio, ratio, launches=launches)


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
    spec: ModelSpec,
    recipe: Recipe,
    execution: Execution,
    hardware: Hardware,
    seconds: float,
    between: Callable[[], None] | None = None,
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
    due = 0.0
    while (spent := sum(step.total() for step in steps[1:])) < seconds or len(steps) < 2:
        if between and steps and spent >= due:
            between()
            due = spent + SECONDS_BETWEEN_PRODUCTS
        steps.append(Counter())
        engine.step(batch, len(steps), 0.01)
    del engine, batch
    release_cache(device)
    return (
        statistics.median(step["forward"] + step["backward"] for step in steps[1:]),
        statistics.median(step["optimizer"] for step in steps[1:]),
    )
