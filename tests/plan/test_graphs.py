"""Where CUDA graphs are used, and what the plan makes of them."""

from dataclasses import replace

import pytest

from snuglm.config.execution import Execution
from snuglm.config.recipe import Recipe
from snuglm.config.shape import Shape
from snuglm.core.units import GIB
from snuglm.plan.memory import predict, stored_bytes
from snuglm.plan.speed import SpeedModel
from snuglm.runtime import policy
from snuglm.runtime.cards import named

SPEC, RECIPE = Shape(preset="135m").resolve(49152), Recipe(4, 256, steps=100, lora_rank=16)
EXECUTION = Execution(4, "cuda", "bf16", "bf16")
PLAIN = named("RTX 4090")
CARD = replace(PLAIN, graphs=True)


def test_a_faster_card_replays_longer_passes():
    slow, fast = (
        policy.replayed_tokens(SPEC, RECIPE, EXECUTION, replace(named(card), graphs=True))
        for card in ("RTX 3060", "H100")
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


def test_the_plan_counts_what_graphs_keep_and_the_launches_that_they_spare():
    step = SPEC, RECIPE, EXECUTION
    plain = predict(*step, PLAIN)
    more = predict(*step, CARD).peak - plain.peak - stored_bytes(SPEC, RECIPE)[0]
    assert 0 < more < plain.activations / 10
    assert SpeedModel(CARD).passes_seconds(*step) < SpeedModel(PLAIN).passes_seconds(*step) / 2


def test_the_update_cannot_use_the_room_of_a_graphs_activations():
    recipe, execution = Recipe(1, 128, steps=100), replace(EXECUTION, micro_batch=1)
    plain, replayed = (predict(SPEC, recipe, execution, card) for card in (PLAIN, CARD))
    activations = predict(SPEC, replace(recipe, lora_rank=1), execution, PLAIN).activations
    assert plain.activations < activations / 10
    assert replayed.peak > plain.peak + stored_bytes(SPEC, recipe)[0] + activations


def test_a_pass_too_long_to_replay_is_no_faster_and_runs_beside_the_graphs():
    step = SPEC, replace(RECIPE, context=2048), EXECUTION
    assert SpeedModel(CARD).passes_seconds(*step) == SpeedModel(PLAIN).passes_seconds(*step)
    assert predict(*step, CARD).peak > predict(*step, PLAIN).peak + GIB / 2
