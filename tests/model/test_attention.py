"""The paths that only a GPU takes, run here against the paths that a CPU takes."""

import dataclasses
import itertools

import numpy as np
import pytest
import torch
from engines import engine, examples, steps
from gpu_stand_ins import causal
from hypothesis import given, settings
from hypothesis import strategies as st

from snuglm.config.execution import Kernels
from snuglm.data.batches import Example
from snuglm.model.attention import KVCache, Packing, attend_packed
from snuglm.model.shapes import size_above, size_below

WINDOWED = {"context": 64, "window_pattern": "SL"}


@pytest.fixture
def gpu_kernels():
    """CPU stand-ins behind the real operators, so that PyTorch binds the arguments."""
    calls, spare = [], torch.empty(0)

    def flash(q, k, v, bounds, _, longest, __, dropout, is_causal, debug, **options):
        assert is_causal and not dropout and longest == bounds.diff().max()
        assert options.get("window_size_right", 0) == 0
        calls.append("flash")
        return causal(q, k, v, bounds, options.get("window_size_left", -1) + 1), spare, spare, spare, spare

    def efficient(q, k, v, bias, bounds, _, longest, __, dropout, mask_type, logsumexp=False):
        assert mask_type == 1 and not dropout and longest == bounds.diff().max() and q.shape == k.shape
        calls.append("efficient")
        return causal(q[0], k[0], v[0], bounds)[None], spare, spare, spare, longest, longest

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", flash, "CPU")
        library.impl("_efficient_attention_forward", efficient, "CPU")
        yield calls


@pytest.mark.parametrize(
    ("kernel", "window", "size", "called"),
    [
        ("flash", 0, 16, True),
        ("flash", 4, 16, True),
        ("flash", 0, 12, False),
        ("efficient", 0, 16, True),
        ("efficient", 11, 16, True),
        ("efficient", 4, 16, False),
    ],
)
def test_one_call_equals_a_call_for_each_example(gpu_kernels, kernel, window, size, called):
    generator, lengths = torch.Generator().manual_seed(0), [11, 1, 7]
    q, k, v = (torch.randn(1, 19, heads, size, generator=generator).transpose(1, 2) for heads in (4, 2, 2))
    results = [
        attend_packed(q, k, v, Packing.of(lengths, kernels, q.device), window, kernels)
        for kernels in (Kernels(packed_attention=kernel), Kernels())
    ]
    torch.testing.assert_close(*results)
    assert gpu_kernels == ([kernel] if called else [])


def with_few_shapes(trained):
    trained.model.kernels = dataclasses.replace(trained.model.kernels, few_shapes=True, loss_rows=16)
    return trained


@settings(max_examples=8, deadline=None, derandomize=True)
@given(st.lists(st.integers(3, 65), min_size=1, max_size=6), st.booleans())
def test_padding_to_few_shapes_changes_no_gradient(lengths, in_backward):
    batch = [Example(each.tokens, each.tokens % 3 > 0) for each in examples(1, lengths)]
    shared = {"optimizer": "adamw", "dropout": 0.1, "in_backward": in_backward, "clip": 0.0, "micro_batch": 6}
    pair = [engine(WINDOWED, **shared), with_few_shapes(engine(WINDOWED, **shared))]
    torch.testing.assert_close(*(steps(each, [batch])[0].loss for each in pair))
    means = [{name: state["mean"] for name, state in each.optimizers[0].state.items()} for each in pair]
    torch.testing.assert_close(*means, atol=1e-7, rtol=1e-3)


def test_a_cache_read_in_few_shapes_gives_the_same_logits():
    trained = engine(WINDOWED)
    steps(trained, [examples()] * 3)
    model, tokens = trained.model, torch.from_numpy(np.arange(60))[None]
    with torch.no_grad():
        whole = model.hidden(tokens)
        with_few_shapes(trained)
        cache = KVCache(model.spec, 62, torch.float32, tokens.device)
        for tensor in (*cache.keys, *cache.values):
            tensor.fill_(7.0)
        pieces = [
            model.hidden(tokens[:, a:b], cache=cache) for a, b in itertools.pairwise((0, 24, 25, 37, 60))
        ]
    torch.testing.assert_close(torch.cat(pieces), whole, atol=1e-5, rtol=1e-4)


def test_sizes_are_at_most_half_apart():
    assert [size_below(count) for count in (1, 2, 3, 5, 7, 8, 100)] == [1, 2, 3, 4, 6, 8, 96]
    assert all(count <= size_above(count) < 1.5 * count for count in range(32, 5000))
