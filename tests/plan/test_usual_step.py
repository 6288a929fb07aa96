"""Predictions for rows of uneven length."""

import dataclasses
import itertools
import math

import numpy as np
import pytest
from engines import VOCABULARY, engine, steps
from torch.profiler import profile

from snuglm.config.execution import Execution
from snuglm.config.recipe import Recipe
from snuglm.config.shape import Shape
from snuglm.core.units import GIB
from snuglm.data import batches
from snuglm.data.batches import Example, heavy_and_usual, visited
from snuglm.plan.fitting import Plan
from snuglm.plan.memory import Load, predict
from snuglm.plan.speed import SpeedModel
from snuglm.plan.usual_step import at_usual_speed, loads
from snuglm.runtime.cards import named
from snuglm.runtime.detect import detect
from snuglm.runtime.hardware import Hardware

CPU = Hardware("cpu", "CPU", 1, 24 * GIB, 24 * GIB, threads=2)
SPEC = Shape(preset="135m").resolve(8192)


def rows(lengths, shared=0):
    draw = np.random.default_rng(0)
    tokens = [np.array([1] * shared + [*draw.integers(2, VOCABULARY, size=each + 1)]) for each in lengths]
    return [Example(each, np.arange(len(each)) > shared) for each in tokens]


@pytest.mark.parametrize("seed", range(10))
def test_the_heaviest_batch_of_the_run_is_found(seed):
    draw = np.random.default_rng(seed)
    lengths, size, count = draw.integers(1, 999, draw.integers(1, 200)), int(draw.integers(1, 20)), 30
    every = [visited(step, size, len(lengths), seed) for step in range(1, count + 1)]
    found = heavy_and_usual(lengths, size, count, seed)
    assert lengths[found[0]].sum() == max(lengths[each].sum() for each in every)
    assert every[0] in found and all(each in every for each in found)


def test_the_longest_row_counts_though_a_long_run_is_not_searched_to_its_end(monkeypatch):
    monkeypatch.setattr(batches, "MOST_VISITS", 40)
    lengths = np.full(5000, 10)
    lengths[visited(1000, 4, 5000, 0)[2]] = 900
    assert lengths[heavy_and_usual(lengths, 4, 1250, 0)[0]].sum() == 930


@pytest.mark.parametrize(
    ("lengths", "shared", "micro_batch", "wanted"),
    [
        ((500, 500, 500, 500), 0, 4, Load(2000, 2, 1)),
        ((500, 500, 500, 500), 0, 2, Load(1000, 2, 2, 1000)),
        ((500, 260, 250), 0, 2, Load(760, 2, 2, 260)),
        ((500, 20, 20, 20), 0, 4, Load(560, 1, 1)),
        ((20, 20, 20, 20), 480, 2, Load(480 + 80 + math.ceil(3 * 480 / 64), 1, 1)),
    ],
)
def test_a_load_is_what_the_passes_hold(lengths, shared, micro_batch, wanted):
    recipe = Recipe(4, 500, optimizer="adamw", lora_rank=16)
    assert loads([rows(lengths, shared)], SPEC, recipe, Execution(micro_batch), CPU) == [wanted]


def test_no_load_is_known_where_rows_are_padded_or_dealt_to_several_devices():
    batch, recipe = [rows((500, 20))], Recipe(2, 500)
    assert not loads(batch, SPEC, recipe, Execution(2, "mps"), named("M2"))
    assert not loads(batch, SPEC, recipe, Execution(1, nproc=2), CPU)


@pytest.mark.parametrize(("lengths", "shared"), [((512, 90, 60, 40), 0), ((112, 90, 60, 40), 400)])
def test_the_tensors_of_an_uneven_batch_match_the_profilers_count(lengths, shared):
    batch = rows(lengths, shared)
    with profile(profile_memory=True) as profiled:
        trained = engine({"layers": 8, "width": 128, "context": 512}, memory_limit=GIB, optimizer="adamw")
        steps(trained, [batch] * 2)
    events = [each for each in profiled.profiler.kineto_results.events() if each.name() == "[memory]"]
    alive = max(itertools.accumulate(each.nbytes() for each in sorted(events, key=lambda e: e.start_ns())))
    step = trained.model.spec, trained.recipe, trained.execution, detect("cpu")
    memory, full = predict(*step, load=loads([batch], *step)[0]), predict(*step)
    assert memory.peak - memory.runtime == pytest.approx(alive, rel=0.15)
    assert full.peak - full.runtime > 1.5 * alive


def test_short_rows_are_not_promised_the_kept_memory_that_one_long_row_rules_out():
    def seconds(total_memory):
        hardware = dataclasses.replace(CPU, total_memory=total_memory)
        step = SPEC, Recipe(8, 1000, steps=10, optimizer="adamw", lora_rank=16), Execution(8)
        plan = Plan(*step, predict(*step, hardware), total_memory, SpeedModel(hardware).step_seconds(*step))
        return at_usual_speed(plan, [rows([60] * 8)], 80, 1, hardware).step_seconds

    assert seconds(16 * GIB) == seconds(2 * GIB) > 1.2 * seconds(256 * GIB)


def usual_seconds(batches, speed, precision="fp32"):
    step = SPEC, Recipe(8, 200, steps=10, optimizer="adamw", lora_rank=16), Execution(8, precision=precision)
    plan = Plan(*step, predict(*step, speed.hardware), 24 * GIB, speed.step_seconds(*step), speed=speed)
    tokens = sum(len(row.tokens) - 1 for batch in batches for row in batch) / len(batches)
    return tokens / at_usual_speed(plan, batches, 80, 1, speed.hardware).tokens_per_second


def test_a_usual_step_faults_as_much_as_its_own_limit_makes_it():
    def seconds(limit):
        recipe = Recipe(8, 1000, steps=10, optimizer="adamw", lora_rank=16)
        step = SPEC, recipe, Execution(8, memory_limit=limit)
        plan = Plan(*step, predict(*step, CPU), limit, SpeedModel(CPU).step_seconds(*step))
        return at_usual_speed(plan, [rows([60] * 8)], 80, 1, CPU).step_seconds

    assert seconds(GIB // 2) > seconds(2 * GIB) > seconds(4 * GIB) == seconds(8 * GIB)


def test_short_rows_are_slowed_more_than_long_ones_where_all_but_the_products_is_slow():
    def slowdown(length):
        slow, quick = (SpeedModel(CPU, ratio, products=0.5) for ratio in (3.0, 0.5))
        return usual_seconds([rows([length] * 8)], slow) / usual_seconds([rows([length] * 8)], quick)

    assert slowdown(10) > 1.3 * slowdown(200)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_cpu_builds_kernels_for_each_new_length_in_bf16(precision):
    speed = SpeedModel(dataclasses.replace(CPU, native=("fp32", "bf16"), threads=8))
    even, uneven = (
        usual_seconds([rows([length] * 8) for length in lengths], speed, precision)
        for lengths in ((20, 20, 20, 20), (19, 21, 19, 21))
    )
    assert uneven - even == pytest.approx(0.018 if precision == "bf16" else 0, abs=0.002)


@pytest.mark.parametrize("graphs", [True, False])
def test_a_replayed_pass_takes_as_long_as_the_heaviest_that_was_replayed(graphs):
    card = dataclasses.replace(named("H100"), graphs=graphs)
    spec = Shape(preset="1.5b").resolve(8192)
    recipe = Recipe(8, 500, steps=10, optimizer="adamw", lora_rank=16, base_dtype="bf16")
    step = spec, recipe, Execution(8, "cuda", "bf16", "bf16")
    plan = Plan(*step, predict(*step, card), 80 * GIB, SpeedModel(card).step_seconds(*step))

    def seconds(usual, heavy):
        found = at_usual_speed(plan, [rows([usual] * 8)], 80, 1, card, [rows([heavy] * 8)], 0.3)
        return 8 * usual / found.tokens_per_second

    assert seconds(128, 500) == seconds(128, 128)  # That one is too long to be replayed.
    if graphs:
        assert seconds(128, 256) == pytest.approx(seconds(256, 256), rel=0.1)
        assert seconds(128, 256) > 1.4 * seconds(128, 128)
    else:
        assert seconds(128, 256) == seconds(128, 128)


def test_a_step_of_replayed_passes_costs_by_their_number():
    def seconds(batch_size):
        recipe = Recipe(batch_size, 520, steps=10, optimizer="adamw", lora_rank=16, base_dtype="bf16")
        step = Shape(preset="1.5b").resolve(8192), recipe, Execution(3, "cuda", "bf16", "bf16")
        card = named("H100")
        plan = Plan(*step, predict(*step, card), 80 * GIB, SpeedModel(card).step_seconds(*step))
        return at_usual_speed(plan, [rows([520] * batch_size)], 80, 1, card).step_seconds

    assert seconds(5) == pytest.approx(seconds(6), rel=0.02)
    assert seconds(7) == pytest.approx(1.5 * seconds(6), rel=0.1)


def test_attention_to_a_shared_beginning_is_counted():
    def seconds(batch):
        hardware = dataclasses.replace(CPU, threads=8)
        step = SPEC, Recipe(8, 1000, steps=10, optimizer="adamw", lora_rank=16), Execution(8)
        plan = Plan(*step, predict(*step, hardware), GIB, SpeedModel(hardware).step_seconds(*step))
        tokens = sum(len(row.tokens) - 1 for row in batch)
        return tokens / at_usual_speed(plan, [batch], 80, 1, hardware).tokens_per_second

    # Both compute 1,280 tokens, and the second has more targets.
    assert seconds(rows([40] * 8, shared=960)) > 1.1 * seconds(rows([160] * 8))
