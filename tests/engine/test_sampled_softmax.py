import numpy as np
import pytest
import torch
import torch.nn.functional as F
from engines import VOCABULARY, engine, examples, steps
from hypothesis import given, settings
from hypothesis import strategies as st

from snuglm.data.batches import Example
from snuglm.engine.sampled_softmax import draw


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.integers(2, 3000), st.integers(1, 600), st.integers(2, 400), st.integers(0, 2**32))
def test_a_shortlist_holds_every_target_and_stands_for_the_whole_vocabulary(size, negatives, length, seed):
    tokens = np.random.default_rng(seed).integers(size, size=length)
    listed = draw([Example(tokens)], size, negatives, seed)
    if listed is None:
        assert len(set(tokens[1:])) + negatives + 64 > size
        return
    assert len(set(tokens[1:])) + negatives <= len(listed.ids) < size and (np.diff(listed.ids) > 0).all()
    places = np.searchsorted(listed.ids, tokens[1:])
    assert (listed.ids[places] == tokens[1:]).all() and not listed.log_weights[places].any()
    assert np.exp(listed.log_weights).sum() == pytest.approx(size, rel=1e-4)


def test_the_denominator_is_right_on_average():
    scores, batch = np.exp(np.random.default_rng(0).normal(size=1000)), [Example(np.arange(50))]
    lists = [draw(batch, 1000, 60, seed) for seed in range(500)]
    estimates = [scores[each.ids] @ np.exp(each.log_weights) for each in lists]
    assert np.mean(estimates) == pytest.approx(scores.sum(), rel=0.02)


@pytest.mark.parametrize("tie", [False, True])
def test_loss_and_gradients_are_those_of_a_weighted_softmax(tie):
    trained = engine({"tie": tie})
    steps(trained, [examples()] * 2)
    (part,) = trained.load(examples(1), 3, negatives=4).parts
    (ids, log_weights), model = part.shortlist, trained.model
    assert len(ids) < VOCABULARY
    offsets = torch.full((VOCABULARY,), -torch.inf).index_copy(0, ids, log_weights)
    wanted = F.cross_entropy(model.logits(part.hidden(model)) + offsets, ids[part.targets], reduction="sum")
    found = trained.objective.loss(model, part)
    torch.testing.assert_close(found, wanted)
    ours, theirs = (torch.autograd.grad(loss, list(model.parameters())) for loss in (found, wanted))
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-3)
