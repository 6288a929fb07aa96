"""Summed cross-entropy, a few rows at a time, so that the full logits never exist."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from snuglm.model.frozen import FrozenWeight, dense


class _ChunkedLoss(Function):
    """Each chunk's gradients are taken while its logits are at hand; backward only scales them."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        head: Tensor | FrozenWeight,
        targets: Tensor,
        offsets: Tensor | None,
        counted: Tensor | None,
        dtype: torch.dtype,
        rows: int,
        learn: bool,
    ) -> Tensor:
        weight, inputs = dense(head, dtype), hidden.to(dtype)
        grad_hidden = torch.empty_like(inputs) if learn else None
        grad_head = (
            torch.zeros_like(weight, dtype=torch.float32) if learn and ctx.needs_input_grad[1] else None
        )
        picked = hidden.new_empty(len(hidden), 1)
        minus_one = hidden.new_full((1, 1), -1.0)
        buffer = inputs.new_empty(min(rows, len(inputs)), len(weight))
        for start in range(0, len(inputs), rows):
            chunk, wanted = inputs[start : start + rows], targets[start : start + rows, None]
            scores = torch.mm(chunk, weight.T, out=buffer[: len(chunk)]).float()
            if offsets is not None:
                scores.add_(offsets)
            (torch.softmax if learn else torch.log_softmax)(scores, dim=-1, out=scores)
            # Assigned, since on macOS 14 `out=` writes nothing to a view that starts inside its tensor.
            picked[start : start + rows] = scores.gather(1, wanted)
            if grad_hidden is None:
                continue
            # Unscaled, these lie in [-1, 1], which suits fp16 whatever the loss scale is.
            error = scores.scatter_add_(1, wanted, minus_one.expand_as(wanted)).to(dtype)
            if counted is not None:
                error.mul_(counted[start : start + rows, None])
            grad_hidden[start : start + rows] = error @ weight
            if grad_head is not None and dtype == torch.float32:
                grad_head.addmm_(error.T, chunk)
            elif grad_head is not None:
                grad_head.add_(error.T @ chunk)
        ctx.grads, ctx.head_dtype = (grad_hidden, grad_head), head.dtype if isinstance(head, Tensor) else None
        if learn:  # Saves a pass over the logits, and only caps the loss shown for a token at 87 nats.
            picked.clamp_(min=torch.finfo(picked.dtype).tiny).log_()
        if counted is not None:
            picked.mul_(counted[:, None])
        return -picked.sum()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        (grad_hidden, grad_head), ctx.grads = ctx.grads, None
        if grad_head is not None:
            grad_head = grad_head.mul_(grad).to(ctx.head_dtype)
        return grad_hidden.float().mul_(grad), grad_head, None, None, None, None, None, None


def summed_loss(
    hidden: Tensor,
    head: Tensor | FrozenWeight,
    targets: Tensor,
    dtype: torch.dtype,
    rows: int,
    offsets: Tensor | None = None,
    counted: Tensor | None = None,
) -> Tensor:
    """`hidden` is fp32 (targets, width), and `offsets` are added to the logits. No targets give zeros."""
    return _ChunkedLoss.apply(hidden, head, targets, offsets, counted, dtype, rows, torch.is_grad_enabled())
