"""Causal attention as plain products in bf16, for training on a CPU that has them.

PyTorch's fused kernel is slower there in bf16 than in fp32, and these take half of the latter's time.
The price is that backward keeps the weights, and that scores are rounded as in transformers' eager attention.
"""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from snuglm.config.execution import ATTENTION_BAND as BAND

# Of the product of the two norms' gains. Rounded scores put the gradients 1% off here, and 4% at 16.
LARGEST_RMS_GAIN = 4.0


@torch.no_grad()
def has_small_scores(query_gain: Tensor, key_gain: Tensor) -> bool:
    return float((query_gain * key_gain).square().mean()) <= LARGEST_RMS_GAIN**2


def attend_by_products(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """All are (rows, heads, positions, head size)."""
    return _ByProducts.apply(queries, keys, values)


@functools.cache
def _future(dtype: torch.dtype) -> Tensor:
    with torch.inference_mode(False):
        return torch.full((BAND, BAND), -torch.inf, dtype=dtype, device="cpu").triu_(1)


def _banded(x: Tensor, kv_heads: int) -> Tensor:
    """A view of (rows, heads, positions, size) as (bands, rows, KV heads, heads of a group, band, size)."""
    return x.unflatten(2, (-1, BAND)).unflatten(1, (kv_heads, -1)).movedim(3, 0)


def _stacked(x: Tensor, kv_heads: int) -> Tensor:
    """For each band, the matrices that meet one head of keys."""
    bands = _banded(x, kv_heads)
    return bands.reshape(len(bands), len(x) * kv_heads, -1, x.shape[3]).contiguous()


def _weights(band: Tensor, keys: Tensor) -> Tensor:
    scores = torch.bmm(band, keys.mT)
    scores.view(-1, BAND, keys.shape[1])[:, :, -BAND:].add_(_future(band.dtype))
    return torch.softmax(scores, -1, out=scores)


def _like(shape: torch.Size, x: Tensor) -> Tensor:
    """With a position's heads side by side, as the projections around attention have them."""
    rows, heads, positions, size = shape
    return x.new_empty(rows, positions, heads, size).transpose(1, 2)


class _ByProducts(Function):
    @staticmethod
    def forward(ctx: Any, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        ctx.kv_shape, kv_heads = keys.shape, keys.shape[1]
        q, v = _stacked(queries, kv_heads), values.flatten(0, 1)
        k = keys.flatten(0, 1) * keys.shape[3] ** -0.5
        mixed, weights = _like(queries.shape, q), []
        for at, out in enumerate(_banded(mixed, kv_heads)):
            reach = (at + 1) * BAND
            weights.append(_weights(q[at], k[:, :reach]))
            out.copy_(torch.bmm(weights[at], v[:, :reach]).view(out.shape))
        ctx.save_for_backward(q, k, v, *weights)
        return mixed

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        (q, k, v, *weights), kv_heads = ctx.saved_tensors, ctx.kv_shape[1]
        grad_q = _like(grad.shape, q)
        grads, outs, totals = _stacked(grad, kv_heads), _banded(grad_q, kv_heads), list[Tensor]()
        for at in reversed(range(len(q))):  # The last band sees every key.
            reach = (at + 1) * BAND
            scores = torch.bmm(grads[at], v[:, :reach].mT)
            scores = torch._softmax_backward_data(scores, weights[at], -1, q.dtype)
            outs[at].copy_(torch.bmm(scores, k[:, :reach]).view(outs.shape[1:]))
            more = [torch.bmm(scores.mT, q[at]), torch.bmm(weights[at].mT, grads[at])]
            for total, each in zip(totals, more, strict=False):
                total[:, :reach].add_(each)
            totals = totals or more
        totals[0].mul_(q.shape[3] ** -0.5)
        return grad_q, *(each.view(ctx.kv_shape) for each in totals)
