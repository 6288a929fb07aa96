"""A CPU's own matrix products, against PyTorch's in fp64."""

import random

import pytest
import torch

from snuglm.model import frozen, products
from snuglm.model.frozen import DenseWeight, FrozenWeight
from snuglm.model.fused.products import summed
from snuglm.model.projection import FIELDS, Weights, project, project_backward
from snuglm.runtime.detect import detect

pytestmark = pytest.mark.skipif(not detect("cpu").fused, reason="needs Linux, AVX2 and g++")
TYPES = torch.float32, torch.bfloat16
# Around the edges of a vector, a tile, a panel and a block.
SIZES = 0, 1, 2, 7, 16, 33, 48, 100, 193, 400, 801, 1100


def amid_nans(draw, rows, columns, by_rows=False):
    """A view in either type and order. Whatever is read beyond it spoils the result."""
    if not by_rows and draw.random() < 0.5:
        return amid_nans(draw, columns, rows, True).T
    left = draw.randint(0, 3)
    whole = torch.full((rows + 2, columns + left + draw.randint(0, 3)), torch.nan, dtype=draw.choice(TYPES))
    return whole[1:-1, left : left + columns].copy_(torch.randn(rows, columns))


def drawn(seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    rows, columns, *depths = (draw.choice(SIZES) for _ in range(draw.randint(2, 5)))
    terms = [
        (amid_nans(draw, rows, depth), amid_nans(draw, depth, columns), draw.choice([1.0, 0.3]))
        for depth in depths
    ]
    addend = draw.choice([None, torch.randn(columns), amid_nans(draw, rows, columns, True)])
    return amid_nans(draw, rows, columns, True), terms, draw.choice(TYPES), addend


@pytest.mark.parametrize("seed", range(60))
def test_a_sum_of_products_of_any_shape_type_and_order_is_rounded_once(compiled_for, seed):
    out, terms, dtype, addend = drawn(seed)
    wanted = torch.zeros(out.shape).double() + (0 if addend is None else addend)
    for a, b, scale in terms:
        wanted += a.to(dtype).double() @ (b.float() * scale).to(dtype).double()
    summed(out, terms, dtype, addend)
    torch.testing.assert_close(out.double(), wanted, atol=1e-3, rtol=2**-8 if out.dtype.itemsize == 2 else 0)
    assert out._base.isnan().sum() == out._base.numel() - out.numel()


@pytest.mark.parametrize("seed", range(15))
def test_no_bit_depends_on_the_threads_or_on_the_other_rows(seed):
    (out, terms, dtype, _), threads = drawn(seed), torch.get_num_threads()
    wanted = summed(out, terms, dtype).clone()
    try:
        for count in (1, 3, 7, 12):
            torch.set_num_threads(count)
            assert torch.equal(summed(out.fill_(torch.nan), terms, dtype), wanted)
    finally:
        torch.set_num_threads(threads)
    some = [(a[5:9], b, scale) for a, b, scale in terms]
    assert torch.equal(summed(out[5:9].fill_(torch.nan), some, dtype), wanted[5:9])


@pytest.mark.parametrize("dtype", TYPES)
def test_factors_with_gaps_or_repeats_and_what_is_not_finite(compiled_for, dtype):
    a, b = torch.randint(-4, 5, (9, 60)).float()[:, ::2], torch.tensor(2.0).expand(30, 20)
    a[0, 0], a[1, 0] = torch.nan, torch.inf
    found = summed(torch.empty(9, 20, dtype=dtype), [(a, b, 1.0)], dtype)
    torch.testing.assert_close(found.float(), a @ b, atol=0, rtol=0, equal_nan=True)


class InPieces(FrozenWeight):
    """As one that is streamed: each piece takes the place of the last."""

    def __init__(self, stored):
        super().__init__(tuple(stored.shape), stored.dtype, stored.device)
        self.stored = stored

    def rows(self, start, stop, dtype, use):
        room = frozen.scratch("piece", self.stored.numel(), dtype, self.device).view(self.shape)
        return room[: stop - start].copy_(self.stored[start:stop])


def projected(x, weights, grads):
    outs, low = project(x, weights)
    grad_x, found = project_backward(grads, x, low, weights, [True] * FIELDS * len(weights))
    return [*outs, grad_x, *(each for each in found if each is not None)]


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("rank", [3, 16])
def test_projections_equal_autograds_and_pieces_change_no_bit(monkeypatch, dtype, rank):
    monkeypatch.setattr(products, "_own", True)
    monkeypatch.setattr(frozen, "CPU_PIECE", 64 * 70)
    torch.manual_seed(0)
    x, sizes = torch.randn(21, 70).to(dtype), (200, 64, 131)
    weights = [
        Weights(torch.randn(n, 70).bfloat16(), torch.randn(n), torch.randn(rank, 70), torch.randn(n, rank), s)
        for n, s in zip(sizes, (0.3, 0.0, 0.3), strict=True)
    ]
    grads = [torch.randn(21, size).to(dtype) for size in sizes]
    whole, pieces = (
        projected(x, [each._replace(weight=kind(each.weight)) for each in weights], grads)
        for kind in (DenseWeight, InPieces)
    )
    assert all(torch.equal(*pair) for pair in zip(whole, pieces, strict=True))

    exact, outs = x.double().requires_grad_(), []
    leaves = [exact]
    for *tensors, scale in weights:
        weight, bias, down, up = (each.double().requires_grad_() for each in tensors)
        outs.append(exact @ (weight + scale * up @ down).T + bias)
        leaves += [bias, down, up] if scale else [bias]
    wanted = [*outs, *torch.autograd.grad(outs, leaves, [each.double() for each in grads])]
    for own, right in zip(whole, wanted, strict=True):
        assert (own - right).norm() < (1e-6 if dtype == torch.float32 else 5e-3) * right.norm()
