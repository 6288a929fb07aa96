"""The operations of `plain` with hand-written backward passes, for running uncompiled.

They save about half of what autograd would: the normed input and the gated product are one cheap pass each
to recompute. They also make fewer passes over memory, which is most of a small model's time.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd import Function

from snuglm.model.projection import FIELDS, Weights, project, project_backward


def grouped(flat: Sequence[Any]) -> list[Weights]:
    return [Weights(*flat[at : at + FIELDS]) for at in range(0, len(flat), FIELDS)]


def save(ctx: Any, *values: Any) -> None:
    """`save_for_backward`, which also keeps what is not a tensor, such as a frozen weight's handle."""
    ctx.others = [None if isinstance(each, Tensor) else each for each in values]
    ctx.save_for_backward(*(each if isinstance(each, Tensor) else None for each in values))


def saved(ctx: Any) -> list[Any]:
    return [
        other if each is None else each for each, other in zip(ctx.saved_tensors, ctx.others, strict=True)
    ]


def _normed(x: Tensor, gain: Tensor, eps: float, inverse_rms: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Of fp32 rows, with the inverse of their RMS, which may be known already."""
    if x.is_cuda:
        return torch.ops.aten._fused_rms_norm.default(x, [x.shape[-1]], gain.float(), eps)
    if inverse_rms is None:
        length = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
        inverse_rms = torch.addcmul(length.new_full((), eps), length, length, value=1 / x.shape[-1]).rsqrt_()
    return (x * inverse_rms).mul_(gain), inverse_rms


def _norm_backward(
    grad: Tensor, x: Tensor, inverse_rms: Tensor, gain: Tensor, gain_needed: bool
) -> tuple[Tensor, Tensor | None]:
    size, gain32, wanted = x.shape[-1], gain.float(), [True, gain_needed]
    if x.is_cuda:
        backward = torch.ops.aten._fused_rms_norm_backward.default
        grad_x, grad_gain = backward(grad, x, [size], inverse_rms, gain32, wanted)
    else:  # LayerNorm's, with a mean of zero, differs by one term, which is added back.
        grad_x, grad_gain, _ = torch.ops.aten.native_layer_norm_backward.default(
            grad, x, [size], torch.zeros_like(inverse_rms), inverse_rms, gain32, None, [*wanted, False]
        )
        grad_x.add_((grad @ gain32).unsqueeze_(-1).mul_(inverse_rms), alpha=1 / size)
    return grad_x, grad_gain.to(gain.dtype) if gain_needed else None


def _rotate(x: Tensor, cos: Tensor, sin: Tensor, direction: int, dtype: torch.dtype) -> Tensor:
    half = x.shape[-1] // 2
    swapped = torch.cat((x[..., half:], x[..., :half]), dim=-1)
    straight = x * cos
    if x.is_cuda and straight.dtype != dtype:  # A GPU rounds as it writes, and saves a pass.
        return torch.addcmul(straight, swapped, sin, value=direction, out=x.new_empty(x.shape, dtype=dtype))
    return straight.addcmul_(swapped, sin, value=direction).to(dtype)


class _Norm(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: Tensor, eps: float) -> Tensor:
        normed, inverse_rms = _normed(x, gain, eps)
        ctx.save_for_backward(x, inverse_rms, gain)
        return normed

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        x, inverse_rms, gain = ctx.saved_tensors
        return *_norm_backward(grad.contiguous(), x, inverse_rms, gain, ctx.needs_input_grad[1]), None


class _NormedLinears(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: Tensor, eps: float, dtype: torch.dtype, *flat: Any) -> Any:
        normed, inverse_rms = _normed(x, gain, eps)
        normed = normed.to(dtype)
        outs, low = project(normed, grouped(flat))
        save(ctx, x, inverse_rms, gain, eps, low, *flat)
        return tuple(outs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        x, inverse_rms, gain, eps, low, *flat = saved(ctx)
        normed = _normed(x, gain, eps, inverse_rms)[0].to(grads[0].dtype)
        needed = ctx.needs_input_grad[-len(flat) :]
        grad_normed, weight_grads = project_backward(grads, normed, low, grouped(flat), needed)
        grad_x, grad_gain = _norm_backward(grad_normed.float(), x, inverse_rms, gain, ctx.needs_input_grad[1])
        return grad_x, grad_gain, None, None, *weight_grads


class _Linear(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, *flat: Any) -> Tensor:
        (out,), low = project(x, grouped(flat))
        save(ctx, x, low, *flat)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        x, low, *flat = saved(ctx)
        grad_x, weight_grads = project_backward([grad], x, low, grouped(flat), ctx.needs_input_grad[1:])
        return grad_x, *weight_grads


class _GatedLinear(Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, *flat: Any) -> Tensor:
        (out,), low = project(F.silu(gate).mul_(up), grouped(flat))
        save(ctx, gate, up, low, *flat)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        gate, up, low, *flat = saved(ctx)
        # An exponential costs a CPU five passes over memory, so one serves the value and the slope.
        sigmoid = gate.sigmoid() if gate.is_cpu and gate.dtype == torch.float32 else None
        opened = F.silu(gate) if sigmoid is None else gate * sigmoid
        product = opened * up
        slope = None if sigmoid is None else torch.lerp(product, up, sigmoid, out=sigmoid)
        grad_product, weight_grads = project_backward(
            [grad], product, low, grouped(flat), ctx.needs_input_grad[2:]
        )
        del product
        grad_up = opened.mul_(grad_product)
        if slope is not None:
            return slope.mul_(grad_product), grad_up, *weight_grads
        return torch.ops.aten.silu_backward.default(grad_product.mul_(up), gate), grad_up, *weight_grads


class _NormAndRotate(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: Tensor | None, eps: float, cos: Tensor, sin: Tensor) -> Tensor:
        if gain is None:
            ctx.save_for_backward(cos, sin)
            return _rotate(x, cos, sin, 1, x.dtype)
        normed, inverse_rms = _normed(x.float(), gain, eps)
        ctx.save_for_backward(cos, sin, x, inverse_rms, gain)
        return _rotate(normed, cos, sin, 1, x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        cos, sin, *normed = ctx.saved_tensors
        if not normed:
            return _rotate(grad, cos, sin, -1, grad.dtype).contiguous(), *[None] * 4
        x, inverse_rms, gain = normed
        grad_x = _rotate(grad, cos, sin, -1, torch.float32).contiguous()
        grad_x, grad_gain = _norm_backward(grad_x, x.float(), inverse_rms, gain, ctx.needs_input_grad[1])
        return grad_x.to(grad.dtype), grad_gain, None, None, None


def rms_norm(x: Tensor, gain: Tensor, eps: float) -> Tensor:
    return _Norm.apply(x, gain, eps)


def linear(x: Tensor, weights: Weights) -> Tensor:
    return _Linear.apply(x, *weights)


def normed_linears(
    x: Tensor, gain: Tensor, eps: float, dtype: torch.dtype, weights: Sequence[Weights]
) -> Sequence[Tensor]:
    return *_NormedLinears.apply(x, gain, eps, dtype, *(part for each in weights for part in each)), x


def gated_linear(gate: Tensor, up: Tensor, weights: Weights) -> Tensor:
    return _GatedLinear.apply(gate, up, *weights)


def norm_and_rotate(x: Tensor, gain: Tensor | None, eps: float, cos: Tensor, sin: Tensor) -> Tensor:
    return _NormAndRotate.apply(x, gain, eps, cos, sin)


added = torch.add
