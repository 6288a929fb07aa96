import dataclasses
import itertools
import random

import pytest
from engines import engine, examples, steps
from hypothesis import given, settings
from hypothesis import strategies as st
from support import snug
from torch.profiler import profile

from snuglm.config.adapter import AdapterFlags
from snuglm.config.execution import Execution, ExecutionFlags
from snuglm.config.recipe import Recipe, RecipeFlags
from snuglm.config.rules import in_backward_conflict
from snuglm.config.shape import PRESETS, Shape
from snuglm.core.units import GIB
from snuglm.engine.engine import Engine
from snuglm.plan import batching
from snuglm.plan.fitting import Machine
from snuglm.plan.memory import predict
from snuglm.plan.planner import Planner
from snuglm.plan.scoring import predict_scoring
from snuglm.plan.sizing import BaseTraits, pretraining_rates, regularisation
from snuglm.runtime import policy
from snuglm.runtime.cards import named
from snuglm.runtime.detect import detect
from snuglm.runtime.hardware import Hardware

LARGE = Shape(preset="1.5b").resolve(8192)
# Where the peaks of real runs were measured, under glibc 2.36.
EPYC = Hardware("cpu", "CPU", 1, 24 * GIB, 24 * GIB, native=("fp32", "bf16"), threads=2, slow_blas=True)


def planner(card, count=1, recipe=None, **flags):
    return Planner(
        RecipeFlags(**recipe or {}), ExecutionFlags(**flags), Machine(named(card, count), count, count)
    )


def most_alive(profiled):
    events = [event for event in profiled.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(itertools.accumulate(e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())))


@pytest.mark.parametrize(
    "options",
    [
        {"optimizer": "adamw"},
        {"optimizer": "adamw", "micro_batch": 2, "dropout": 0.1},
        {"optimizer": "adamw", "recompute_layers": 3},
        {"optimizer": "lion", "recompute_layers": 6, "in_backward": True, "clip": 0.0},
        {"optimizer": "muon", "weights_dtype": "bf16"},
    ],
)
def test_predicted_tensors_match_the_profilers_count(options):
    with profile(profile_memory=True) as profiled:
        trained = engine({"layers": 6, "width": 128, "context": 256}, memory_limit=GIB, **options)
        steps(trained, [examples(lengths=(257,) * 4)] * 2)
    memory = predict(trained.model.spec, trained.recipe, trained.execution, detect("cpu"))
    assert memory.peak - memory.runtime == pytest.approx(most_alive(profiled), rel=0.15, abs=10e6)


def test_a_card_that_is_not_here_is_an_estimate():
    arguments = ["plan", "--preset", "1.5b", "--gpu", "T4", "--gpus", 2, "--steps", 100]
    result = snug(*arguments, "--json").json
    assert result["fits"] and result["estimate"] and result["parameters"] == 1_523_202_304
    assert (result["execution"]["shard"], result["execution"]["precision"]) == (True, "fp16")
    assert sum(result["memory"].values()) == result["peak_memory_bytes"] < 15 * GIB
    assert "estimate" in snug(*arguments).out


def test_this_machine_is_measured_without_allocating_the_model():
    result = snug("plan", "--width", 64, "--layers", 1000, "--steps", 10, "--device", "cpu", "--json").json
    assert result["tokens_per_second"] > 0 and not result["estimate"]
    step_seconds = result["recipe"]["batch_size"] * 256 / result["tokens_per_second"]
    assert result["total_seconds"] == pytest.approx(10 * step_seconds)


def test_what_does_not_fit_says_by_how_much_and_its_advice_fits():
    line = [
        "plan",
        "--preset",
        "1.5b",
        "--gpu",
        "RTX 4060",
        "--optimizer",
        "adamw",
        "--weights-dtype",
        "fp32",
    ]
    result = snug(*line, "--json").json
    assert not result["fits"] and "GiB more than" in result["advice"]
    advised = result["advice"].split("would fit with ")[1].split(",")[0].split()
    assert snug(*line, *advised, "--json").json["fits"]


@settings(max_examples=30, deadline=None, derandomize=True)
@given(
    st.sampled_from(list(PRESETS)),
    st.sampled_from(["T4", "RTX 4090", "RX 7600"]),
    st.integers(1, 3),
    st.sampled_from([None, 1, 7, 64]),
    st.integers(1, 24),
)
def test_any_plan_obeys_the_flags_and_the_rules(preset, card, count, batch_size, gib):
    planning = planner(card, count, {"steps": 100, "batch_size": batch_size}, memory_limit=gib * GIB)
    plan = planning.pretraining(Shape(preset=preset), 8192)
    recipe, execution = plan.recipe, plan.execution
    assert batch_size in (None, recipe.batch_size) and plan.fits == (plan.memory.peak <= gib * GIB)
    assert not execution.in_backward or not in_backward_conflict(
        clip=recipe.clip,
        batch_size=recipe.batch_size,
        micro_batch=execution.micro_batch,
        nproc=count,
        shard=execution.shard,
    )


def test_a_cpu_takes_a_larger_small_batch_while_steps_are_ample(monkeypatch):
    def batch(hardware, minutes):
        machine, shape = Machine(hardware), Shape(layers=2, width=160, mlp=256, context=256)
        planning = Planner(RecipeFlags(minutes=minutes), ExecutionFlags(), machine, measuring_seconds=0)
        return planning.pretraining(shape, 4096).recipe.batch_tokens

    cpu, card = dataclasses.replace(EPYC, fused=True), named("RTX 4090")
    cases = (cpu, 2), (cpu, 0.2), (cpu, 60), (card, 0.1), (card, 2)
    now = [batch(*each) for each in cases]
    monkeypatch.setattr(batching, "SMALL_FIXED_SHARE", 1.0)
    assert now[0] == 4096 and now == [2 * batch(*cases[0]), *(batch(*each) for each in cases[1:])]


def test_only_as_many_blocks_are_recomputed_as_must_be():
    def recomputed(gib):
        planning = planner(
            "RTX 4090", 1, {"steps": 9, "batch_size": 8}, micro_batch=8, memory_limit=gib * GIB
        )
        return planning.pretraining(Shape(preset="385m"), 8192).execution.recompute_layers

    assert 0 == recomputed(24) < recomputed(10) < recomputed(8) < 34


def test_a_run_that_has_begun_keeps_what_it_learns():
    recipe = Recipe(1, 1024, steps=100, optimizer="adamw")
    plan = planner("RTX 4060").resumed(LARGE, recipe, 50)
    assert plan.recipe == recipe and not plan.fits and not plan.execution.in_backward
    assert planner("RTX 4060").pretraining(Shape(preset="1.5b"), 8192).fits


def test_tuning_takes_muon_where_adamw_would_not_fit():
    start = BaseTraits(LARGE, native=False, embedding_rms=0.02)
    chosen = [
        planner(card).tuning(start, 5000, 512, None, AdapterFlags()).recipe for card in ("A100", "RTX 4090")
    ]
    assert [recipe.optimizer for recipe in chosen] == ["adamw", "muon"] and chosen[1].clip == 1


def test_size_grows_with_the_budget_and_stops_at_the_text():
    def sized(minutes, tokens):
        return planner("RTX 3090", 1, {"minutes": minutes}).pretraining(Shape(), 8192, tokens)

    sizes = [sized(minutes, 10**11).spec.parameters for minutes in (1, 30, 1000)]
    assert sizes[0] < sizes[1] < sizes[2]
    small = sized(1000, 10**6)
    assert small.spec.parameters < sizes[1] and small.recipe.dropout > 0 == sized(30, 10**11).recipe.dropout


def test_a_gpu_sized_budget_lands_near_published_settings():
    """nanochat trains about 12 tokens per parameter, half a million a step at width 768."""
    plans = (planner("H100", 1, {"minutes": m}).pretraining(Shape(), 32768) for m in (25, 35, 45, 55, 65))
    plan = [plan for plan in plans if plan.spec.width == 768][-1]
    assert plan.spec.layers == 12 and 2**18 <= plan.recipe.batch_tokens <= 2**20
    assert 8 < plan.steps * plan.recipe.batch_tokens / plan.spec.matmul_parameters < 20


def test_after_running_out_the_micro_batch_goes_first_then_recomputation_then_sharding():
    ladder = [Execution(8, nproc=2)]
    while lighter := ladder[-1].lighter(16, 12):
        ladder.append(lighter)
    assert [(each.micro_batch, each.accumulation(16)) for each in ladder[:4]] == [
        (8, 1),
        (4, 2),
        (2, 4),
        (1, 8),
    ]
    assert ladder[4:] == [
        dataclasses.replace(ladder[3], recompute_layers=12, shard=shard) for shard in (False, True)
    ]


def test_regularisation_grows_with_repeats_and_with_room_to_memorise():
    small, large = (Shape(layers=3, width=width).resolve(1024) for width in (64, 256))

    def restraint(spec, epochs):
        return regularisation(spec, 400_000 * epochs, epochs)

    assert restraint(large, 0.5) == restraint(large, 2) == 0
    assert 0 < restraint(small, 4) < restraint(small, 8) < restraint(large, 8) < restraint(large, 1000) <= 0.3


def test_muon_decays_twice_as_hard_as_it_drops_out_and_only_repeated_text():
    spec = Shape(layers=3, width=192).resolve(1024)
    fresh, repeated = (
        pretraining_rates(spec, Recipe(16, 256, optimizer="muon"), 100 * epochs, epochs, None)
        for epochs in (2, 30)
    )
    assert (fresh["dropout"], fresh["weight_decay"]) == (0, 0)
    assert (repeated["dropout"], repeated["weight_decay"]) == (0.3, 0.6)


def test_a_large_head_in_bf16_takes_the_memory_that_is_counted():
    spec = Shape(layers=1, width=256, context=32).resolve(32768)
    step = (
        spec,
        Recipe(1, 32, optimizer="lion", weights_dtype="bf16"),
        Execution(1, precision="bf16", memory_limit=GIB),
    )
    with profile(profile_memory=True) as profiled:
        steps(Engine(*step, detect("cpu")), [examples(lengths=(9,))])
    memory = predict(*step, detect("cpu"))
    assert memory.peak - memory.runtime == pytest.approx(most_alive(profiled), rel=0.1)


def test_tables_that_go_back_to_the_system_leave_no_holes():
    cpu = Hardware("cpu", "CPU", 1, 2**36, 2**36, threads=1)

    def holes(vocabulary):
        step = Shape(layers=2, width=512).resolve(vocabulary), Recipe(2, 256)
        kept, returned = (predict(*step, Execution(2, memory_limit=limit), cpu) for limit in (None, GIB))
        return kept.peak - returned.peak

    assert holes(65536) < holes(16384) < holes(8192)


def test_freed_memory_is_kept_under_a_limit_only_where_the_peak_stays_far_below_it():
    pick, kept = random.Random(0), 0
    cpu = Hardware("cpu", "CPU", 1, 2**37, 2**37, ("fp32", "bf16"), threads=2)
    for _ in range(300):
        shape = Shape(layers=pick.randint(1, 24), width=64 * pick.randint(1, 24), context=1024)
        rows, limit = pick.choice([1, 2, 8, 32]), int(GIB * 2 ** pick.uniform(-1, 6))
        recipe = Recipe(rows, pick.choice([64, 256, 1024]), lora_rank=pick.choice([None, 16]))
        execution = Execution(rows, precision=pick.choice(cpu.native), memory_limit=limit)
        step = shape.resolve(pick.choice([512, 49152, 151936])), recipe, execution, cpu
        if policy.keeps_freed_memory(*step):
            kept += 1
            assert predict(*step).peak < 0.8 * limit, step
    assert 50 < kept < 250


def test_scoring_holds_a_cache_only_for_replies_and_a_cpu_only_what_is_used():
    cpu, card = Hardware("cpu", "CPU", 1, 2**36, 2**36), named("RTX 4090")

    def peak(hardware, lengths, reply_tokens, common=0):
        prompts = lengths if reply_tokens else []
        return predict_scoring(
            LARGE, hardware, "bf16", "bf16", lengths, prompts, reply_tokens, "none", common
        )

    even, uneven = [1000] * 20, [1000, *[100] * 19]
    assert peak(cpu, even, 0) == peak(cpu, even * 3, 0) < peak(cpu, uneven, 200) < peak(cpu, even, 200)
    assert peak(card, uneven, 1000) == peak(card, even, 1000)
    # On a CPU only the first row and the last to end hold a common beginning.
    assert peak(cpu, even, 200, 900) == peak(cpu, [1000, 1000, *[100] * 18], 200)
    assert peak(card, even, 200, 900) == peak(card, even, 200)
    # The decoder takes fewer rows at a time than would fill the card.
    assert peak(card, even * 10, 1000) < 0.6 * card.memory


@pytest.mark.parametrize(("rows", "measured_mib"), [(50, 1077), (68, 1127)])
def test_scoring_short_rows_is_predicted_as_it_was_measured(rows, measured_mib):
    """The peaks are of `snug tune` on tickets, with SmolLM2-135M."""
    shape = Shape(layers=30, width=576, heads=9, kv_heads=3, mlp=1536, tie=True, context=2048)
    cpu = Hardware("cpu", "CPU", 1, 23 * GIB, 23 * GIB, threads=2)
    peak = predict_scoring(
        shape.resolve(49152), cpu, "fp32", "bf16", [47] * rows, [44] * rows, 19, "none", 24
    )
    assert peak / 2**20 == pytest.approx(measured_mib, rel=0.03)


@pytest.mark.parametrize(
    ("shape", "recipe", "execution", "measured_mib"),
    [
        ((12, 384, 256, 8192, 5), {"batch_size": 16, "negatives": 1024, "dropout": 0.1}, (8, "bf16"), 1584),
        ((4, 768, 128, 8192, 8), {"batch_size": 2, "negatives": 1024}, (2, "bf16"), 1089),
        ((6, 512, 128, 4096, 10), {"batch_size": 4, "optimizer": "lion", "dropout": 0.1}, (1, "bf16"), 582),
        ((6, 384, 256, 1024, 5), {"batch_size": 8, "weights_dtype": "bf16"}, (8, "fp32"), 879),
    ],
)
def test_a_kept_heap_is_predicted_within_a_tenth_of_real_runs(shape, recipe, execution, measured_mib):
    """The peaks are of `snug train`."""
    (layers, width, context, vocabulary, count), (rows, precision) = shape, execution
    spec = Shape(layers=layers, width=width, context=context).resolve(vocabulary)
    memory = predict(
        spec, Recipe(context=context, steps=count, **recipe), Execution(rows, precision=precision), EPYC
    )
    assert memory.peak / 2**20 == pytest.approx(measured_mib, rel=0.1)


def test_the_buffers_of_blas_count_where_the_cores_share_one_pass():
    """The peak is of `snug train`, with AVX2."""
    hardware = Hardware("cpu", "CPU", 1, 24 * GIB, 24 * GIB, threads=2)
    spec = Shape(layers=4, width=256, context=512).resolve(8192)
    memory = predict(spec, Recipe(16, 512, steps=6, optimizer="lion"), Execution(1), hardware)
    assert memory.peak / 2**20 == pytest.approx(477, rel=0.1)


def test_a_long_run_is_predicted_with_the_growth_of_its_heap():
    """Three minutes of `snug auto` peaked at 487 MiB."""
    spec = Shape(layers=2, width=160, heads=2, mlp=256, context=256).resolve(4096)
    memory = predict(spec, Recipe(8, 256, minutes=3, negatives=512), Execution(8, precision="bf16"), EPYC)
    assert memory.peak / 2**20 == pytest.approx(487, rel=0.1)


def test_a_sampled_softmax_adds_nothing_where_freed_memory_is_returned():
    spec, lean = Shape(layers=2, width=128, context=256).resolve(4096), Execution(8, memory_limit=GIB)
    full, sampled = (predict(spec, Recipe(8, 256, negatives=count), lean, EPYC).peak for count in (0, 512))
    assert sampled == full


@pytest.mark.parametrize(
    ("width", "steps", "flags", "expected"),
    [(256, 9000, [], True), (384, 2000, [], True), (384, 9000, [], False), (384, 9000, ["--priors"], True)],
)
def test_a_wide_model_starts_from_priors_only_in_a_short_run(width, steps, flags, expected):
    shape = ["--layers", 4, "--width", width, "--context", 256, "--batch-size", 32, "--steps", steps]
    assert snug("plan", "--gpu", "T4", *shape, *flags, "--json").json["recipe"]["priors"] == expected
