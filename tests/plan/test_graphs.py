"""Where CUDA graphs are used, and what the plan makes of them."""

from dataclasses import replace

import pytest

from snuglm.config.adapter import AdapterFlags
from snuglm.config.execution import Execution, ExecutionFlags
from snuglm.config.recipe import Recipe, RecipeFlags
from snuglm.config.shape import Shape
from snuglm.core.units import GIB
from snuglm.plan.fitting import Fitter, Machine
from snuglm.plan.memory import predict, stored_bytes
from snuglm.plan.planner import Planner
from snuglm.plan.sizing import BaseTraits
from snuglm.plan.speed import SpeedModel
from snuglm.runtime import policy
from snuglm.runtime.cards import named

SPEC, RECIPE = Shape(preset="135m").resolve(49152), Recipe(4, 256, steps=100, lora_rank=16)
EXECUTION = Execution(4, "cuda", "bf16", "bf16")
CARD = named("RTX 4090")
PLAIN = replace(CARD, graphs=False)


def test_a_faster_card_replays_longer_passes():
    slow, fast = (
        policy.replayed_tokens(SPEC, RECIPE, EXECUTION, named(card)) for card in ("RTX 3060", "H100")
    )
    assert policy.replayed_tokens(SPEC, RECIPE, EXECUTION, PLAIN) == 0 < slow < fast


@pytest.mark.parametrize(
    "change",
    [
        {"compile": True},
        {"recompute_layers": 1},
        {"in_backward": True},
        {"nproc": 2},
        {"offload": "host"},
        {"memory_limit": 2 * GIB},
    ],
)
def test_a_step_that_saves_memory_or_moves_its_weights_is_not_replayed(change):
    assert policy.replayed_tokens(SPEC, RECIPE, replace(EXECUTION, **change), CARD) == 0


def test_graphs_need_memory_that_is_free():
    assert policy.replayed_tokens(SPEC, RECIPE, EXECUTION, replace(CARD, memory=3 * GIB)) == 0


@pytest.mark.parametrize("adapter", [{}, {"lora_rank": 16}])
@pytest.mark.parametrize("context", [128, 512, 2048])
def test_a_retry_after_running_out_of_memory_has_no_graphs(adapter, context):
    recipe, execution = Recipe(8, context, steps=100, **adapter), replace(EXECUTION, micro_batch=8)
    while execution := execution.lighter(8, SPEC.layers, bool(adapter)):
        assert policy.replayed_tokens(SPEC, recipe, execution, CARD) == 0


@pytest.mark.parametrize(("context", "replays"), [(64, True), (2048, False)])
def test_the_upper_half_has_graphs_or_keeps_the_lower(context, replays):
    step = SPEC, replace(RECIPE, lora_layers=15, context=context), EXECUTION, named("L4")
    assert bool(policy.replayed_tokens(*step)) == replays != bool(policy.trunk_tokens(*step))


def test_the_plan_counts_what_graphs_keep_and_the_launches_that_they_spare():
    step = SPEC, RECIPE, EXECUTION
    plain = predict(*step, PLAIN)
    more = predict(*step, CARD).peak - plain.peak
    assert 0 < more < plain.activations / 10
    assert SpeedModel(CARD).passes_seconds(*step) < SpeedModel(PLAIN).passes_seconds(*step) / 2


def test_the_update_cannot_use_the_room_of_a_graphs_activations():
    recipe, execution = Recipe(1, 128, steps=100), replace(EXECUTION, micro_batch=1)
    plain, replayed = (predict(SPEC, recipe, execution, card) for card in (PLAIN, CARD))
    activations = predict(SPEC, replace(recipe, lora_rank=1), execution, PLAIN).activations
    assert plain.activations < activations / 10
    assert replayed.peak > plain.peak + max(stored_bytes(SPEC, recipe)[0], activations)


def test_training_every_weight_replays_all_passes_or_none():
    short, long = (Recipe(4, context, steps=100) for context in (256, 2048))
    assert policy.replayed_tokens(SPEC, short, EXECUTION, CARD) >= short.batch_tokens
    assert predict(SPEC, long, EXECUTION, CARD) == predict(SPEC, long, EXECUTION, PLAIN)


@pytest.mark.parametrize(("rows", "compiles"), [(2, False), (64, True)])
def test_a_long_run_compiles_only_if_that_beats_graphs(rows, compiles):
    planner = Planner(RecipeFlags(minutes=600, batch_size=rows), ExecutionFlags(), Machine(named("H100")))
    plan = planner.pretraining(Shape(preset="135m"), 32768)
    assert plan.execution.compile == compiles == ("graphs" not in plan.reasons["compile"])


def test_a_pass_too_long_to_replay_is_no_faster_and_runs_beside_the_graphs():
    step = SPEC, replace(RECIPE, context=2048), EXECUTION
    assert SpeedModel(CARD).passes_seconds(*step) == SpeedModel(PLAIN).passes_seconds(*step)
    assert predict(*step, CARD).peak > predict(*step, PLAIN).peak + GIB / 2


def tuning(hardware, mean, longest, spec=SPEC):
    flags = RecipeFlags(batch_size=8), ExecutionFlags(), Machine(hardware)
    planner = Planner(*flags, measuring_seconds=0, stored_dtype="bf16", usual_share=mean / longest)
    return planner.tuning(BaseTraits(spec, False, 0.02), 1000, longest, None, AdapterFlags(), full=False)


@pytest.mark.parametrize("card", ["T4", "RTX 3060", "RTX 4090"])
def test_one_long_row_does_not_cost_a_card_its_graphs(card):
    even, uneven = (tuning(named(card), mean, 2048) for mean in (2048, 60))
    assert not policy.replayed_tokens(SPEC, even.recipe, even.execution, named(card))
    assert policy.replayed_tokens(SPEC, uneven.recipe, uneven.execution, named(card)) >= 8 * 60
    assert "a usual batch in one pass" in uneven.reasons["micro_batch"]


@pytest.mark.parametrize("card", ["H100", "MI300X"])
@pytest.mark.parametrize("mean", [20, 60, 170, 340])
def test_a_pass_is_not_made_smaller_for_nothing(card, mean):
    assert tuning(named(card), mean, 512).execution.micro_batch == 8


@pytest.mark.parametrize("mean", [60, 250])
@pytest.mark.parametrize("card", ["T4", "RTX 4060", "RTX 3060"])
def test_short_rows_are_not_recomputed_or_streamed_so_that_long_ones_could_share_a_pass(card, mean):
    execution = tuning(named(card), mean, 2048, Shape(preset="385m").resolve(49152)).execution
    assert (execution.recompute_layers, execution.offload) == (0, "none")


@pytest.mark.parametrize("limit", [6, 7, 8, 9])
def test_uneven_rows_cost_full_tuning_no_part_of_its_recipe(limit):
    traits = BaseTraits(Shape(preset="385m").resolve(49152), False, 0.02)
    flags = RecipeFlags(batch_size=8), ExecutionFlags(memory_limit=limit * GIB), Machine(named("RTX 3060"))
    even, uneven = (
        Planner(*flags, usual_share=share).tuning(traits, 1000, 256, None, AdapterFlags(), full=True)
        for share in (1, 0.3)
    )
    assert even.recipe == uneven.recipe and uneven.fits


def test_a_device_that_does_not_pack_its_rows_plans_for_the_longest():
    assert tuning(named("M2 Max"), 60, 512).execution == tuning(named("M2 Max"), 512, 512).execution


def test_the_plan_leaves_a_rare_long_pass_out_of_the_graphs():
    step = SPEC, replace(RECIPE, context=4096), replace(EXECUTION, micro_batch=1)
    plain = predict(*step, PLAIN)
    more = [predict(*step, CARD, usual_share=share).peak - plain.peak for share in (1, 0.02)]
    assert more[0] < plain.activations / 4 < more[1] < plain.activations


def test_weights_that_fit_in_short_passes_are_not_streamed_however_fast_the_bus():
    spec = replace(Shape(layers=40, width=5120, heads=40, mlp=13824).resolve(32000), context=4096)
    card = replace(CARD, locks_pages=True)
    fitter = Fitter(
        spec, ExecutionFlags(), Machine(card), SpeedModel(card, upload_rate=50e9), stored_dtype="bf16"
    )
    plan = fitter.fit(Recipe(8, 512, steps=100, optimizer="adamw", lora_rank=16, base_dtype="nf4"))
    assert plan.execution.offload == "none" and plan.execution.recompute_layers
