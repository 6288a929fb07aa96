"""A CPU attends in bands of queries, and must equal the formula."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from snuglm.config.execution import Kernels
from snuglm.model.attention import Packing, attend, attend_packed
from snuglm.model.product_attention import attend_by_products


@pytest.mark.parametrize("seed", range(12))
def test_outputs_and_gradients_are_the_formulas(seed):
    draw, _ = random.Random(seed), torch.manual_seed(seed)
    count, earlier, window = draw.randint(100, 400), draw.choice((0, 0, 37)), draw.choice((0, 0, 150))
    dtype, tolerance = draw.choice(((torch.float32, 1e-5), (torch.bfloat16, 1e-2)))
    shapes = (count, 4), (count + earlier, 2), (count + earlier, 2)
    parts = [torch.randn(2, *shape, 8).to(dtype).transpose(1, 2).requires_grad_() for shape in shapes]
    behind = earlier + torch.arange(count)[:, None] - torch.arange(count + earlier)
    with sdpa_kernel(SDPBackend.MATH):
        seen = (behind >= 0) & (behind < (window or 10**6))
        wanted = F.scaled_dot_product_attention(*(part.double() for part in parts), seen, enable_gqa=True)
    found, weights = attend(*parts, window, Kernels()), torch.randn_like(wanted)
    ours, theirs = ([out, *torch.autograd.grad((out * weights).sum(), parts)] for out in (found, wanted))
    for own, right in zip(ours, theirs, strict=True):
        assert (own - right).norm() < tolerance * right.norm()


@pytest.mark.parametrize("seed", range(8))
def test_plain_products_in_bf16_give_the_formulas_too(seed):
    draw, _ = random.Random(seed), torch.manual_seed(seed)
    rows, count, size = draw.randint(1, 3), 128 * draw.choice((1, 2, 3, 8)), draw.choice((8, 16))
    shapes = draw.choice(((1, 1, 1), (2, 2, 2), (3, 1, 1), (4, 2, 2)))
    parts = [torch.randn(rows, count, heads, size).bfloat16().transpose(1, 2) for heads in shapes]
    before, parts = [part.clone() for part in parts], [part.requires_grad_() for part in parts]
    wide = (part.double() for part in parts)
    wanted = F.scaled_dot_product_attention(*wide, is_causal=True, enable_gqa=True)
    found, weights = attend_by_products(*parts), torch.randn_like(wanted)
    assert found.transpose(1, 2).is_contiguous()
    ours, theirs = ([out, *torch.autograd.grad((out * weights).sum(), parts)] for out in (found, wanted))
    for own, right in zip(ours, theirs, strict=True):
        assert (own - right).norm() < 1e-2 * right.norm()
    assert all(map(torch.equal, before, parts))


@pytest.mark.parametrize("seed", range(4))
def test_packed_examples_attend_as_they_do_alone_and_their_result_is_kept_once(seed):
    draw, _ = random.Random(seed), torch.manual_seed(seed)
    lengths = [draw.choice((1, 9, 64, 130, 257)) for _ in range(4)]
    parts = [torch.randn(1, sum(lengths), heads, 8).transpose(1, 2).requires_grad_() for heads in (4, 2, 2)]
    alone = zip(*(part.double().split(lengths, dim=2) for part in parts), strict=True)
    wanted = torch.cat(
        [F.scaled_dot_product_attention(*each, is_causal=True, enable_gqa=True) for each in alone], dim=2
    )
    found, weights = attend_packed(*parts, Packing(lengths, None), 0, Kernels()), torch.randn_like(wanted)
    assert found.transpose(1, 2).is_contiguous()
    assert found.data_ptr() in [each.data_ptr() for each in found.grad_fn.saved_tensors]
    ours, theirs = ([out, *torch.autograd.grad((out * weights).sum(), parts)] for out in (found, wanted))
    for own, right in zip(ours, theirs, strict=True):
        assert (own - right).norm() < 1e-5 * right.norm()
