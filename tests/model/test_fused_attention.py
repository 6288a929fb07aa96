"""A CPU's fused attention, against PyTorch's in fp64 on one example at a time."""

import itertools
import random

import pytest
import torch
import torch.nn.functional as F

from snuglm.config.execution import Kernels
from snuglm.model.attention import Packing, attend, attend_packed
from snuglm.model.fused import attention
from snuglm.model.prefixes import Prefixes, branches_of
from snuglm.runtime.detect import detect

pytestmark = pytest.mark.skipif(not detect("cpu").fused, reason="needs Linux, AVX2 and g++")
KERNELS, CPU = Kernels(fused=True, fused_keys=4096), torch.device("cpu")


def plainly(q, k, v, window):
    behind = torch.arange(k.shape[2] - q.shape[2], k.shape[2])[:, None] - torch.arange(k.shape[2])
    seen = (behind >= 0) & (behind < (window or k.shape[2]))
    return F.scaled_dot_product_attention(q, k, v, attn_mask=seen, enable_gqa=True)


def drawn(draw, rows, queries, keys):
    torch.manual_seed(draw.randrange(1000))
    kv_heads, group, size = draw.randint(1, 3), draw.randint(1, 5), draw.choice([2, 8, 20, 48, 64, 80, 128])
    dtype = draw.choice([torch.float32, torch.bfloat16])
    shapes = (queries, kv_heads * group), (keys, kv_heads), (keys, kv_heads)
    return [(2 * torch.randn(rows, *each, size)).to(dtype).transpose(1, 2) for each in shapes]


def with_gradients(function, inputs):
    leaves = [each.detach().requires_grad_() for each in inputs]
    mixed = function(*leaves)
    grad = torch.randn(mixed.shape, generator=torch.Generator().manual_seed(0)).bfloat16().to(mixed)
    return mixed, *torch.autograd.grad(mixed, leaves, grad)


def assert_same(ours, reference, inputs):
    found, wanted = (
        with_gradients(ours, inputs),
        with_gradients(reference, [each.double() for each in inputs]),
    )
    assert "_Attended" in found[0].grad_fn.name()
    for own, right in zip(found, wanted, strict=True):
        tolerance = 1e-5 if own.dtype == torch.float32 else 3e-3
        assert (own - right).norm() <= tolerance * max(1, right.norm())


@pytest.mark.parametrize("seed", range(12))
def test_rows_and_a_caches_last_queries(compiled_for, seed):
    draw = random.Random(seed)
    queries, window = draw.choice([2, 7, 33, 300]), draw.choice([0, 0, 1, 5, 70])
    inputs = drawn(draw, draw.randint(1, 3), queries, queries + draw.choice([0, 0, 1, 50]))
    if seed % 3 == 0:  # As a cache holds them.
        inputs[1:] = (each.contiguous() for each in inputs[1:])
    assert_same(lambda *all: attend(*all, window, KERNELS), lambda *all: plainly(*all, window), inputs)


@pytest.mark.parametrize("seed", range(12))
def test_examples_that_are_packed_or_share_their_beginnings(compiled_for, seed):
    draw = random.Random(seed)
    lengths, window = (
        [draw.choice([1, 9, 40, 270]) for _ in range(draw.randint(1, 5))],
        draw.choice([0, 0, 12]),
    )
    cached = draw.choice([0, 6]) * (seed % 3 > 0)
    lengths = [each + cached for each in lengths]
    shared = [draw.randint(cached, min(pair)) * (seed % 3 > 0) for pair in itertools.pairwise(lengths)]
    branches = [each for each in branches_of(lengths, [cached, *shared]) if each.own]
    tokens = sum(each.own for each in branches)

    def ours(q, k, v):
        if seed % 3 == 0:
            return attend_packed(q, k, v, Packing(lengths, None), window, KERNELS)
        return Prefixes(branches, KERNELS, CPU).attend(q, k, v, window, KERNELS)

    def reference(q, k, v):
        own = (q[:, :, path[-count:] - cached] for path, count in branches)
        paths = zip(own, (each.path for each in branches), strict=True)
        return torch.cat([plainly(q, k[:, :, path], v[:, :, path], window) for q, path in paths], dim=2)

    assert_same(ours, reference, drawn(draw, 1, tokens, cached + tokens))


def test_the_threads_change_no_bit(monkeypatch):
    layout, found = attention.layout_of(branches_of([300, 90, 200, 70], [0, 50, 60, 50]), 0), []
    inputs = drawn(random.Random(1), 1, 500, 500)
    for threads in (1, 3):
        monkeypatch.setattr(torch, "get_num_threads", lambda count=threads: count)
        found.append(with_gradients(lambda *all: attention.attend(*all, layout), inputs))
    assert all(map(torch.equal, *found))


def test_an_example_that_is_not_finite_spoils_only_itself():
    q, k, v = drawn(random.Random(0), 1, 30, 30)
    k[:, :, 10] = torch.nan
    mixed = attend_packed(q, k, v, Packing([10, 7, 13], None), 0, KERNELS)
    assert mixed.isfinite().all(dim=(0, 1, 3)).tolist() == [True] * 10 + [False] * 7 + [True] * 13


def test_too_many_keys_go_to_pytorchs_kernel_unless_a_window_hides_them():
    kernels, inputs = Kernels(fused=True, fused_keys=300), drawn(random.Random(0), 1, 400, 400)
    found = [with_gradients(lambda *all, w=window: attend(*all, w, kernels), inputs)[0] for window in (0, 20)]
    assert ["_Attended" in each.grad_fn.name() for each in found] == [False, True]


@pytest.mark.parametrize("seed", range(20))
def test_decoding_stores_each_rows_token_and_reads_only_what_that_row_holds(compiled_for, seed):
    draw = random.Random(seed)
    length, window = draw.choice([1, 17, 64, 300]), draw.choice([0, 0, 1, 20])
    q, k, v = drawn(draw, 7, 1, length)
    rows = sorted(draw.sample(range(7), draw.randint(1, 7)))
    positions = [draw.choice([0, length - 1, draw.randrange(length)]) for _ in rows]
    cache = [torch.full(k.shape, torch.nan, dtype=k.dtype) for _ in "kv"]
    for (row, at), (held, whole) in itertools.product(
        zip(rows, positions, strict=True), zip(cache, (k, v), strict=True)
    ):
        held[row, :, :at] = whole[row, :, :at]
    new = q[rows, :, 0], k[rows, :, positions], v[rows, :, positions]
    mixed = attention.decode(new, *cache, torch.tensor(rows), torch.tensor(positions), window)
    for own, row, at in zip(mixed, rows, positions, strict=True):
        wanted = plainly(*(each[row, None, :, : at + 1].double() for each in (q, k, v)), window)[0, :, 0]
        torch.testing.assert_close(own.double(), wanted, atol=2e-5, rtol=2**-8 if own.itemsize == 2 else 0)
    for held, whole in zip(cache, (k, v), strict=True):
        assert (
            (held == whole).sum()
            == held.isfinite().sum()
            == sum(at + 1 for at in positions) * k[0, :, 0].numel()
        )
