"""The blocks below the first adapter are computed once for an example, and nothing learned changes."""

import numpy as np
import pytest
import torch
from engines import VOCABULARY, differing, engine, state, steps

from snuglm.data.batches import Example
from snuglm.model.transformer import Block, Transformer
from snuglm.runtime import policy

UPPER = {"optimizer": "adamw", "lora_rank": 4, "lora_layers": 1, "batch_size": 6}


def rows(seed, count=18):
    """Some begin alike, one begins another, and one comes twice."""
    draw = np.random.default_rng(seed)
    tokens = [
        np.array([*[5] * 9 * draw.integers(2), *draw.integers(VOCABULARY, size=draw.integers(4, 8))])
        for _ in range(count - 2)
    ]
    tokens += [tokens[0][:-1], tokens[1]]
    return [Example(row, np.arange(len(row)) > 1) for row in tokens]


def epochs(examples, seed, count=3):
    draw = np.random.default_rng(seed)
    order = [examples[at] for _ in range(count) for at in draw.permutation(len(examples))]
    return [order[start : start + 6] for start in range(0, len(order), 6)]


def expecting(batches, lanes=1, shape=None, **settings):
    trained = engine({"layers": 3} | (shape or {}), **UPPER | settings)
    trained.lanes = lanes
    trained.expect(batches)
    return trained


@pytest.fixture
def computed(monkeypatch):
    """The tokens of each pass through the first block."""
    tokens, compute = [], Block.compute

    def counting(block, x, *rest):
        tokens.extend([len(x)] * (block.index == 0))
        return compute(block, x, *rest)

    monkeypatch.setattr(Block, "compute", counting)
    return tokens


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("lanes", "micro_batch", "room"), [(1, 6, 999), (1, 1, 999), (2, 6, 999), (2, 6, 100)]
)
def test_losses_and_weights_are_those_of_whole_passes(seed, lanes, micro_batch, room, monkeypatch):
    monkeypatch.setattr(policy, "TRUNK_TOKENS", room)
    batches, shape = epochs(rows(seed), seed), {"window_pattern": "SL"} if seed else None
    whole, kept = (expecting(each, lanes, shape, micro_batch=micro_batch) for each in ([], batches[:3]))
    for ours, theirs in zip(steps(kept, batches), steps(whole, batches), strict=True):
        torch.testing.assert_close(vars(ours), vars(theirs), rtol=1e-3, atol=0)
    assert 0 < sum(len(each) for each in {each.of_pass for each in kept.trunk._kept.values()}) <= room
    for name, wanted in state(whole).items():
        assert (state(kept)[name] - wanted).norm() <= 2e-3 * wanted.norm(), name
    mixed = [*batches[0][:3], *rows(9)[:3]]
    assert kept.loss(mixed) == pytest.approx(whole.loss(mixed), rel=1e-4)
    np.testing.assert_allclose(*(np.concatenate(each.log_probs(mixed)) for each in (kept, whole)), atol=1e-3)


def test_only_the_first_epoch_computes_the_lower_blocks(computed):
    batches = epochs(rows(0), 0)
    trained = expecting(batches[:3])
    assert not computed
    steps(trained, batches[:3])
    once = sum(computed)
    steps(trained, batches[3:])
    trained.log_probs(rows(0))
    assert 0 < sum(computed) == once <= sum(len(each.tokens) - 1 for each in rows(0))


@pytest.mark.parametrize("lanes", [1, 2])
@pytest.mark.parametrize("stop", [1, 4])
def test_no_bit_depends_on_when_they_were_computed(lanes, stop):
    batches = epochs(rows(1), 1)
    whole, resumed = (expecting(batches[:3], lanes) for _ in range(2))
    for step, batch in enumerate(batches):
        if step == stop:
            resumed.expect(batches[:3])
            resumed.loss(batches[-1])
        for each in (whole, resumed):
            each.step(each.load(batch, step), step)
    assert not differing(state(whole), state(resumed))


@pytest.mark.parametrize(
    "settings",
    [
        {"lora_layers": None},
        {"lora_layers": 3},
        {"dropout": 0.1},
        {"lora_token_ids": (5,)},
        {"recompute_layers": 3},
    ],
)
def test_nothing_is_kept_where_the_lower_blocks_change_or_memory_is_short(settings):
    assert expecting([rows(0)], **settings).trunk is None


@pytest.mark.parametrize(("lanes", "pass_cost"), [(1, 0), (2, 0), (2, policy.WIDE_PASS_COST)])
@pytest.mark.parametrize("room", [999, 150, 60])
def test_the_beginning_of_all_rows_is_computed_once_in_a_run(computed, monkeypatch, lanes, pass_cost, room):
    """It takes 20 tokens' room, and 40 for its keys and values. The last batch has a row without it."""
    monkeypatch.setattr(policy, "trunk_tokens", lambda *_: room)
    monkeypatch.setattr(policy, "pass_cost", lambda *_: pass_cost)
    beginnings, below = [], Transformer.below

    def counting(model, block, tokens, *rest, **caches):
        beginnings.extend([tokens.numel()] * ("cache" in caches))
        return below(model, block, tokens, *rest, **caches)

    monkeypatch.setattr(Transformer, "below", counting)
    # Lanes would each compute again what only some rows share.
    in_lanes = lanes > 1 and not pass_cost
    ends = [[at, *each.tokens[-4:]] if in_lanes else each.tokens for at, each in enumerate(rows(0, 30))]
    tokens = [np.array([*range(20), *each]) for each in ends]
    batches = epochs([Example(row, np.arange(len(row)) > 21) for row in tokens], 0, 1)
    batches[-1][0] = rows(1)[0]
    whole, kept = (expecting(each, lanes, {"context": 40}, micro_batch=2) for each in ([], batches))
    ours = steps(kept, batches[:-1])
    assert beginnings == [20] * (room >= 120)
    again = sum(computed)
    ours += [kept.step(kept.load(batches[-1], 5), 5)]
    for found, wanted in zip(ours, steps(whole, batches), strict=True):
        torch.testing.assert_close(vars(found), vars(wanted), rtol=1e-3, atol=0)
    computed.clear()
    steps(expecting([], lanes, {"context": 40}, micro_batch=2), batches[:-1])
    assert sum(computed) - again >= (3 * 20 if room >= 120 else 0)
    late = expecting(batches, lanes, {"context": 40}, micro_batch=2)  # As after a resume.
    late.trunk.under(late.load(batches[0][::-2], 3).deal.lanes)
    assert late.trunk._kept
    for key, (_, of_pass, places) in late.trunk._kept.items():
        assert torch.equal(of_pass[places], kept.trunk._kept[key].of_pass[kept.trunk._kept[key].places])
