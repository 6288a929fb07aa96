"""The operations of `plain` by the fused kernels. They keep for backward what those of `lean` do."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from snuglm.model import lean
from snuglm.model.fused import ops
from snuglm.model.lean import grouped, save, saved
from snuglm.model.projection import Weights, project, project_backward

linear = lean.linear


class _Norm(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: Tensor, eps: float) -> Tensor:
        save(ctx, x, gain, eps)
        return ops.normed(x, gain, eps, torch.float32)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        x, gain, eps = saved(ctx)
        return *ops.normed_backward(grad, x, gain, eps, ctx.needs_input_grad[1], None), None


class _NormedLinears(Function):
    """It hands the input on, so that backward's one pass adds the gradient that goes round the branch."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: Tensor, eps: float, dtype: torch.dtype, *flat: Any) -> Any:
        outs, low = project(ops.normed(x, gain, eps, dtype), grouped(flat))
        save(ctx, x, gain, eps, low, *flat)
        return *outs, x

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        x, gain, eps, low, *flat = saved(ctx)
        normed, needed = ops.normed(x, gain, eps, grads[0].dtype), ctx.needs_input_grad[-len(flat) :]
        grad_normed, weight_grads = project_backward(grads[:-1], normed, low, grouped(flat), needed)
        del normed
        own = ops.normed_backward(grad_normed, x, gain, eps, ctx.needs_input_grad[1], grads[-1])
        return *own, None, None, *weight_grads


class _GatedLinear(Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, *flat: Any) -> Tensor:
        (out,), low = project(ops.gated(gate, up), grouped(flat))
        save(ctx, gate, up, low, *flat)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        (gate, up, low, *flat), needed = saved(ctx), ctx.needs_input_grad[2:]
        grad_product, weight_grads = project_backward([grad], ops.gated(gate, up), low, grouped(flat), needed)
        return *ops.gated_backward(grad_product, gate, up), *weight_grads


class _NormAndRotate(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: Tensor | None, eps: float, cos: Tensor, sin: Tensor) -> Tensor:
        save(ctx, None if gain is None else x, gain, eps, cos, sin)
        return ops.rotated(x, gain, eps, cos, sin)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        x, gain, eps, cos, sin = saved(ctx)
        return *ops.rotated_backward(grad, x, gain, eps, cos, sin, ctx.needs_input_grad[1]), None, None, None


class _Added(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, branch: Tensor) -> Tensor:
        ctx.dtype = branch.dtype
        return ops.added(x, branch)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return grad, grad.to(ctx.dtype)


def rms_norm(x: Tensor, gain: Tensor, eps: float) -> Tensor:
    return _Norm.apply(x, gain, eps)


def normed_linears(
    x: Tensor, gain: Tensor, eps: float, dtype: torch.dtype, weights: Sequence[Weights]
) -> Sequence[Tensor]:
    return _NormedLinears.apply(x, gain, eps, dtype, *(part for each in weights for part in each))


def gated_linear(gate: Tensor, up: Tensor, weights: Weights) -> Tensor:
    return _GatedLinear.apply(gate, up, *weights)


def norm_and_rotate(x: Tensor, gain: Tensor | None, eps: float, cos: Tensor, sin: Tensor) -> Tensor:
    return _NormAndRotate.apply(x, gain, eps, cos, sin)


def added(x: Tensor, branch: Tensor) -> Tensor:
    """PyTorch would widen a narrow branch in a pass of its own."""
    return x + branch if branch.dtype == x.dtype else _Added.apply(x, branch)
