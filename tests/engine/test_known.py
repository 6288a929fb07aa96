"""A batch that is known changes nothing, and a CPU spares it the backward."""

import numpy as np
import pytest
import torch
from engines import EXACT, VOCABULARY, differing, engine, state, steps

from snuglm.data.batches import Example

# The lanes, the rows of a pass, whether the shared beginning is set apart, and whether backward is spared.
DEALS = [
    (1, 8, False, True),
    (2, 8, False, True),
    (2, 8, True, True),
    (1, 1, False, False),
    (2, 2, True, False),
]


def rows(seed):
    draw = np.random.default_rng(seed)
    whole = [np.array([*range(20), at, *draw.integers(VOCABULARY, size=69)]) for at in range(8)]
    return [Example(row, np.arange(len(row)) > 80) for row in whole]


def dealt(lanes, micro_batch, apart, known_nats):
    trained = engine({"context": 90}, **EXACT, batch_size=8, micro_batch=micro_batch, known_nats=known_nats)
    trained.lanes, trained.prefix_cost = lanes, 0 if apart else None
    deal = trained.load(rows(0), 1).deal
    assert (len(deal.lanes), bool(deal.prefix)) == (lanes, apart)
    return trained


@pytest.mark.parametrize(("lanes", "micro_batch", "apart", "is_spared"), DEALS)
def test_only_a_batch_under_the_limit_is_passed_over(lanes, micro_batch, apart, is_spared):
    plain = dealt(lanes, micro_batch, apart, 0.0)
    easy, hard = sorted((rows(0), rows(1)), key=plain.loss)
    steps(plain, [hard], rate=1e-3)
    trained = dealt(lanes, micro_batch, apart, (plain.loss(easy) + plain.loss(hard)) / 2 / 8)
    backwards = []
    list(trained.parameters.values())[-1].register_hook(backwards.append)

    before, (known,) = state(trained), steps(trained, [easy])
    assert (known.known, known.grad_norm, known.applied) == (1, 0, 1)
    assert known.loss == pytest.approx(trained.loss(easy) / (8 * 9))
    assert differing(state(trained), before) == [] and bool(backwards) != is_spared

    (taken,) = steps(trained, [hard], rate=1e-3)
    assert not taken.known and taken.grad_norm > 0
    assert differing(state(trained), before) and differing(state(trained), state(plain)) == []


def test_a_device_that_is_not_waited_for_changes_nothing_either(monkeypatch):
    trained = dealt(1, 8, False, 1e3)
    monkeypatch.setattr(type(trained.hardware), "is_cpu", False)
    before, (known,) = state(trained), steps(trained, [rows(0)])
    assert (known.known, known.grad_norm, known.applied) == (1, 0, 1)
    assert differing(state(trained), before) == []


def test_a_loss_that_is_not_finite_is_not_known():
    trained = dealt(1, 8, False, 1e3)
    with torch.no_grad():
        list(trained.parameters.values())[-1].fill_(torch.nan)
    (found,) = steps(trained, [rows(0)])
    assert (found.known, found.applied) == (0, 0)
