"""A beginning that a batch shares is computed once in a step, however many passes it has."""

import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from engines import VOCABULARY, differing, engine, state, steps
from frozen_support import write_model

from snuglm.config.execution import Execution
from snuglm.config.recipe import Recipe
from snuglm.config.shape import Shape
from snuglm.data.batches import Example
from snuglm.engine.dealer import Dealer
from snuglm.engine.engine import Engine
from snuglm.engine.microbatch import PassLimits, keys_cost
from snuglm.model.transformer import Block
from snuglm.plan.memory import _saved_per_token
from snuglm.runtime import policy
from snuglm.runtime.cards import named
from snuglm.runtime.detect import detect
from snuglm.weights.locate import open_model

LIMITS = PassLimits(2, 100, shared_cost=1 / 16)
LORA = {"optimizer": "adamw", "lora_rank": 4, "batch_size": 8, "micro_batch": 2}


def rows(seed, shared=60, own=(25, 40), count=8):
    """Two go on alike for longer, and one comes twice."""
    draw = random.Random(seed)
    tokens = [[draw.randrange(VOCABULARY) for _ in range(draw.randint(*own))] for _ in range(count - 1)]
    tokens = [[at, *row[1:]] for at, row in enumerate(tokens)]
    tokens[1][:12] = tokens[0][:12]
    beginning = [7 * at % VOCABULARY for at in range(shared)]
    whole = [np.array(beginning + row) for row in [*tokens, tokens[2]]]
    return [Example(row, np.arange(len(row)) >= draw.randrange(shared + 1, len(row))) for row in whole]


def tiny(lanes=1, apart=True, **settings):
    trained = engine({"layers": 3, "context": 100}, **LORA | settings)
    trained.lanes, trained.prefix_cost = lanes, 0 if apart else None
    return trained


@pytest.mark.parametrize("seed", range(4))
def test_losses_and_gradients_are_those_of_transformers_on_each_example(tmp_path, seed):
    theirs = write_model(tmp_path, "qwen3-windowed" if seed < 2 else "llama", torch.float32).requires_grad_()
    stored, examples = open_model(str(tmp_path)), rows(seed)
    ours = Engine(stored.spec, Recipe(8, 100, 1), Execution(2), detect("cpu"), weights=stored.weight)
    ours.lanes, ours.prefix_cost = 1 + seed % 2, 0
    deal = ours.load(examples, 1).deal
    assert (deal.cached, len(deal.lanes)) == (60, ours.lanes) and len(deal.parts) > 1
    total, wanted = ours._gradients(deal, torch.ones(()))[0], 0.0
    for example, found in zip(examples, ours.log_probs(examples), strict=True):
        ids = torch.from_numpy(example.tokens)
        each = (
            theirs(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[example.trained[1:], 0]
        )
        each.sum().neg().backward()
        wanted -= each.sum().item()
        np.testing.assert_allclose(found, each.detach(), atol=1e-4)
    assert [total.item(), ours.loss(examples)] == pytest.approx([wanted] * 2, rel=1e-5)
    for name, parameter in ours.parameters.items():
        grad = theirs.get_parameter(name).grad
        assert (parameter.grad - grad).norm() < 1e-4 * grad.norm(), name


@pytest.mark.parametrize("lanes", [1, 2])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"lora_layers": 1},
        {"lora_targets": ("down_proj",)},
        {"lora_token_ids": (7,)},
        {"lora_layers": 1, "lora_targets": ("down_proj",)},  # No key or value has a gradient.
    ],
    ids=str,
)
def test_adapters_learn_what_they_do_from_whole_passes(lanes, settings):
    batches = [rows(0), rows(1), rows(2)]
    apart, whole = tiny(lanes, **settings), tiny(lanes, False, **settings)
    apart.expect([batches[0], batches[1][:3]])  # So the lower blocks are kept of all, of some and of none.
    assert all(apart.load(batch, 1).deal.cached == 60 for batch in batches)
    for ours, theirs in zip(steps(apart, batches), steps(whole, batches), strict=True):
        torch.testing.assert_close(vars(ours), vars(theirs), rtol=1e-3, atol=0)
    for name, wanted in state(whole).items():
        assert (state(apart)[name] - wanted).norm() <= 2e-3 * wanted.norm(), name


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_is_no_further_from_fp32_than_in_whole_passes(precision):
    def gradient(**settings):
        trained = tiny(lora_rank=0, **settings)
        trained._gradients(trained.load(rows(0), 1).deal, torch.ones(()))
        return torch.cat([each.grad.flatten() for each in trained.parameters.values()])

    exact = gradient(apart=False)
    apart, whole = ((gradient(apart=each, precision=precision) - exact).norm() for each in (True, False))
    assert apart < 1.2 * whole < 0.05 * exact.norm()


@pytest.mark.parametrize("settings", [{}, {"lora_layers": 1}], ids=str)
def test_each_block_meets_the_beginning_once_and_a_run_repeats_exactly(settings, monkeypatch):
    tokens, compute, examples = [0] * 3, Block.compute, rows(0)

    def counting(block, x, *rest):
        met.append((block.index, len(x)))
        return compute(block, x, *rest)

    first, second, met = tiny(2, **settings), tiny(2, **settings), []
    for each in (first, second):
        each.expect([examples])
    steps(first, [examples])
    monkeypatch.setattr(Block, "compute", counting)
    steps(second, [examples])
    for index, count in met:
        tokens[index] += count
    assert 60 < max(tokens) <= 60 + sum(len(each.tokens) - 61 for each in examples)
    assert not differing(state(first), state(second))


@pytest.mark.parametrize("seed", range(20))
def test_it_is_set_apart_within_the_room_of_a_pass_and_only_to_compute_less(seed):
    draw = random.Random(seed)
    examples = rows(seed, draw.choice((0, 7, 20, 60)), (15, draw.randint(15, 40)), draw.randint(4, 16))
    dealer = Dealer(replace(LIMITS, rows=draw.choice((2, 3, 16))), draw.choice((1, 2)), 10)
    deal, whole = dealer.deal(examples), replace(dealer, prefix_cost=None).deal(examples)
    assert sorted(id(each) for part in deal.parts for each in part.examples) == sorted(map(id, examples))
    assert sum(len(part.targets) for part in deal.parts) == sum(each.targets for each in examples)
    held = deal.cached + sum(max(part.tokens.numel() for part in lane) for lane in deal.lanes)
    assert held <= dealer.limits.rows * 100
    assert dealer._time(deal) <= dealer._time(whole)
    assert dealer.held(deal) <= max(dealer.limits.rows * 100, dealer.held(whole))
    if deal.prefix and dealer.lanes == 1:
        computed = [sum(part.tokens.numel() for part in each.parts) for each in (deal, whole)]
        assert deal.cached + computed[0] + 10 < computed[1]
    assert len(whole.parts) > 1 or not deal.prefix


def test_keys_take_their_share_of_what_a_block_keeps():
    for shape in ({"kv_heads": 8}, {"kv_heads": 2}):
        spec = Shape(layers=2, width=512, heads=8, **shape).resolve(VOCABULARY)
        for precision in ("fp32", "bf16"):
            step = Recipe(1, 64, lora_rank=4), Execution(1, precision=precision), detect("cpu")
            share = 2 * 4 * spec.kv_heads * spec.head_dim / _saved_per_token(spec, *step)
            assert share <= keys_cost(spec, precision) < 1.2 * share


def test_it_is_not_set_apart_if_its_keys_would_overfill_a_pass():
    limits = (replace(LIMITS, rows=1, context=110, keys_cost=cost) for cost in (0, 0.2))
    assert [Dealer(each, 1, 0).deal(rows(0)).cached for each in limits] == [60, 0]


def test_it_ends_before_the_first_target():
    examples = rows(0)
    examples[3].trained[51] = True  # As in a conversation whose first reply all share.
    assert Dealer(LIMITS, 1, 0).deal(examples).cached == 50
    examples[3].trained[5] = True
    assert not Dealer(LIMITS, 1, 0).deal(examples).prefix
    assert not Dealer(LIMITS, 1, 0).deal([Example(each.tokens) for each in rows(0)]).prefix


def test_it_must_spare_more_than_its_own_pass_and_the_masks_cost():
    assert Dealer(LIMITS, 1, 40).deal(rows(0, 60)).cached == 60
    assert not Dealer(LIMITS, 1, 40).deal(rows(0, 10)).prefix
    assert not Dealer(LIMITS, 1, 40).deal(rows(0, 60), noise_seed=1).prefix
    long = Dealer(replace(LIMITS, rows=1, context=1200), 1, 0)
    assert [long.deal(rows(0, shared, (900, 1000))).cached for shared in (30, 100)] == [0, 100]


def test_only_a_cpu_with_memory_to_spare_sets_it_apart():
    trained = tiny()
    spec, recipe, execution, cpu = trained.model.spec, trained.recipe, trained.execution, trained.hardware
    cost = policy.prefix_cost(spec, recipe, execution, cpu)
    assert 0 < cost < policy.prefix_cost(spec, replace(recipe, base_dtype="nf4"), execution, cpu)
    for change in ({"recompute_layers": 1}, {"offload": "disk"}, {"nproc": 2}, {"in_backward": True}):
        assert policy.prefix_cost(spec, recipe, replace(execution, **change), cpu) is None
    assert policy.prefix_cost(spec, replace(recipe, dropout=0.1), execution, cpu) is None
    assert policy.prefix_cost(spec, recipe, execution, named("RTX 3060")) is None
