import dataclasses
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from engines import load_model
from hypothesis import given, settings
from hypothesis import strategies as st

from snuglm.config.shape import Shape
from snuglm.config.spec import HEAD
from snuglm.model.counts import fit_bigrams, sparse_svd
from snuglm.model.priors import Priors
from snuglm.plan.pretraining import PRIORS_ROPE_THETA
from snuglm.runtime import policy
from snuglm.runtime.detect import detect

VOCABULARY = 300


def untrained(text, vocabulary=VOCABULARY, seed=0, **shape):
    spec = Shape(**{"layers": 2, "width": 96, "context": 256} | shape).resolve(vocabulary)
    spec = dataclasses.replace(spec, rope_theta=PRIORS_ROPE_THETA)
    kernels = policy.kernels(detect("cpu"), "fp32", vocabulary)
    return load_model(spec, Priors(spec, seed, lambda: [text]), kernels)


def losses(model, ids):
    tokens = torch.from_numpy(ids)
    return F.cross_entropy(model.logits(model.hidden(tokens[None, :-1])), tokens[1:], reduction="none")


@pytest.mark.parametrize(
    "shape", [{}, {"width": 64}, {"width": 256, "layers": 4, "kv_heads": 2}, {"window_pattern": "S"}]
)
def test_an_untrained_model_expects_a_passage_to_repeat(shape):
    draw = np.random.default_rng(0)
    model = untrained(draw.integers(VOCABULARY, size=200_000), **shape)
    passage = draw.permutation(VOCABULARY)[:100]
    found = losses(model, np.tile(passage, 2))
    assert found[:99].mean() == pytest.approx(math.log(VOCABULARY), abs=0.5)
    assert found[100:].mean() < found[:99].mean() - 0.8


def chain(tokens, branches, length):
    """A text in which each token is followed by one of a few others."""
    draw = np.random.default_rng(0)
    followers, text = draw.integers(tokens, size=(tokens, branches)), [0]
    for choice in draw.integers(branches, size=length):
        text.append(followers[text[-1], choice])
    return np.array(text)


def test_an_untrained_model_knows_what_follows_what():
    text = chain(40, 2, 50_000)
    shares = np.unique(text, return_counts=True)[1] / len(text)
    assert losses(untrained(text[:-200]), text[-200:]).mean() < -0.5 * shares @ np.log(shares)


def test_tokens_that_the_text_lacks_do_not_spoil_the_start():
    text = chain(400, 8, 100_000)
    snug, roomy = (losses(untrained(text[:-200], size), text[-200:]).mean() for size in (402, 16_000))
    assert roomy < snug + 0.5  # They are given some chance. Weighing as much as the others, they add 2.4.


def test_counts_do_not_depend_on_how_the_text_is_cut():
    text = np.random.default_rng(0).zipf(1.5, size=5001) % 50
    whole, cut = (
        fit_bigrams([text[start : start + size + 1] for start in range(0, 5000, size)], 50, 8, 0)
        for size in (5000, 250)
    )
    assert torch.equal(whole.frequencies, cut.frequencies) and torch.equal(whole.before, cut.before)


def test_the_sparse_factors_are_those_of_the_dense_matrix():
    draw = torch.Generator().manual_seed(0)
    left, right = (torch.randn(60, 5, generator=draw).sub(0.5).relu() for _ in range(2))
    matrix = left @ right.T
    rows, columns = matrix.nonzero().T
    left, values, right = sparse_svd(rows, columns, matrix[rows, columns], 60, 8, seed=0)
    torch.testing.assert_close(values, torch.linalg.svdvals(matrix)[:8], atol=1e-4, rtol=0)
    torch.testing.assert_close(left * values @ right.T, matrix, atol=1e-4, rtol=0)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(
    st.integers(3, 400),
    st.integers(2, 300),
    st.integers(1, 400),
    st.sampled_from([(32, 16), (40, 20), (48, 48), (128, 32), (192, 64)]),
)
def test_any_text_and_shape_give_finite_weights(vocabulary, length, distinct, sizes):
    text = np.random.default_rng(length).integers(min(distinct, vocabulary), size=length)
    model = untrained(text, vocabulary, width=sizes[0], head_dim=sizes[1])
    assert all(weight.isfinite().all() and weight.abs().max() < 100 for weight in model.parameters())


def test_the_seed_alone_decides_and_the_global_generator_is_left_alone():
    text, before = np.random.default_rng(0).integers(VOCABULARY, size=5000), torch.get_rng_state()
    first, again, other = (untrained(text, seed=seed).state_dict()[HEAD] for seed in (1, 1, 2))
    assert torch.equal(first, again) and not torch.equal(first, other)
    assert torch.equal(before, torch.get_rng_state())
