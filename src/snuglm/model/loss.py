"""Summed cross-entropy, without the full logits ever existing."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import Function

from snuglm.model.frozen import FrozenWeight, dense, scratch


class Head(NamedTuple):
    """The logits are `hidden @ weight.T + bias`, and with a cap, `cap * tanh(logits / cap)`."""

    weight: Tensor | FrozenWeight
    bias: Tensor | None = None
    cap: float | None = None
    # What is learned for a few tokens of a frozen head: their ids, and what is added to their rows.
    token_ids: tuple[int, ...] = ()
    token_rows: Tensor | None = None


def _cap(scores: Tensor, cap: float | None) -> Tensor | None:
    """Cap the scores in place, and return the slope of doing so."""
    if cap is None:
        return None
    slope = 1 - scores.div_(cap).tanh_().square()
    scores.mul_(cap)
    return slope


class _ByTokens(Function):
    """A few tokens at a time. Gradients are taken while the logits are at hand; backward scales them."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        head: Tensor | FrozenWeight,
        bias: Tensor | None,
        cap: float | None,
        targets: Tensor,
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
        grad_bias = hidden.new_zeros(len(weight)) if learn and ctx.needs_input_grad[2] else None
        picked = hidden.new_empty(len(hidden), 1)
        minus_one = hidden.new_full((1, 1), -1.0)
        buffer = inputs.new_empty(min(rows, len(inputs)), len(weight))
        for start in range(0, len(inputs), rows):
            chunk, wanted = inputs[start : start + rows], targets[start : start + rows, None]
            scores = torch.mm(chunk, weight.T, out=buffer[: len(chunk)]).float()
            if bias is not None:
                scores.add_(bias)
            slope = _cap(scores, cap)
            (torch.softmax if learn else torch.log_softmax)(scores, dim=-1, out=scores)
            # Assigned, since on macOS 14 `out=` writes nothing to a view that starts inside its tensor.
            picked[start : start + rows] = scores.gather(1, wanted)
            if grad_hidden is None:
                continue
            scores.scatter_add_(1, wanted, minus_one.expand_as(wanted))
            if slope is not None:
                scores.mul_(slope)
            if counted is not None:
                scores.mul_(counted[start : start + rows, None])
            if grad_bias is not None:
                grad_bias += scores.sum(0)
            # Unscaled, these lie in [-1, 1], which suits fp16 whatever the loss scale is.
            error = scores.to(dtype)
            grad_hidden[start : start + rows] = error @ weight
            if grad_head is not None and dtype == torch.float32:
                grad_head.addmm_(error.T, chunk)
            elif grad_head is not None:
                grad_head.add_(error.T @ chunk)
        ctx.grads = grad_hidden, grad_head, grad_bias
        if learn:  # Saves a pass over the logits, and only caps the loss shown for a token at 87 nats.
            picked.clamp_(min=torch.finfo(picked.dtype).tiny).log_()
        if counted is not None:
            picked.mul_(counted[:, None])
        return -picked.sum()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        grads, ctx.grads = ctx.grads, None
        return *(None if each is None else each.float().mul_(grad) for each in grads), *[None] * 6


class _ByVocabulary(Function):
    """For a frozen head that comes in pieces: each is fetched once, and the softmax is taken as they pass.

    The gradient is the rows' mean under the softmax, less the target's row. Like the softmax's own sum,
    the first is gathered against the largest logit so far, and rescaled when that grows.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        token_rows: Tensor | None,
        head: Head,
        targets: Tensor,
        counted: Tensor | None,
        dtype: torch.dtype,
        rows: int,
        learn: bool,
    ) -> Tensor:
        assert isinstance(head.weight, FrozenWeight)
        inputs, count = hidden.to(dtype), len(hidden)
        largest = hidden.new_full((count, 1), -torch.inf)
        total, picked = hidden.new_zeros(count, 1), hidden.new_zeros(count, 1)
        mean_row, target_row = (hidden.new_zeros(count, hidden.shape[1] if learn else 0) for _ in range(2))
        token_scores, token_slopes = (hidden.new_ones(count, len(head.token_ids)) for _ in range(2))
        for span, piece in head.weight.pieces(dtype, "loss"):
            learned = [
                (at, id - span.start) for at, id in enumerate(head.token_ids) if span.start <= id < span.stop
            ]
            if learned and token_rows is not None:
                piece = piece.clone()
                for at, row in learned:
                    piece[row] += token_rows[at]
            step = max(1, rows * head.weight.shape[0] // 4 // len(piece))
            for start in range(0, count, step):
                part = slice(start, start + step)
                room = scratch("logits", len(inputs[part]) * len(piece), dtype, hidden.device)
                scores = torch.mm(inputs[part], piece.T, out=room.view(-1, len(piece))).float()
                if head.bias is not None:
                    scores.add_(head.bias[span])
                slope = _cap(scores, head.cap)
                for at, row in learned:
                    token_scores[part, at] = scores[:, row]
                    token_slopes[part, at] = 1 if slope is None else slope[:, row]
                places = targets[part, None] - span.start
                here = (places >= 0) & (places < len(piece))
                places = places.clamp(0, len(piece) - 1)
                picked[part] += scores.gather(1, places) * here
                raised = torch.maximum(largest[part], scores.amax(1, keepdim=True))
                shrink = (largest[part] - raised).exp()
                largest[part] = raised
                total[part] = total[part] * shrink + scores.sub_(raised).exp_().sum(1, keepdim=True)
                if not learn:
                    continue
                share = here if slope is None else here * slope.gather(1, places)
                target_row[part].addcmul_(piece.index_select(0, places[:, 0]), share.float())
                if slope is not None:
                    scores.mul_(slope)
                # Over the sum so far, the product is a mean of rows, which fp16 can hold.
                mixed = scores.div_(total[part]).to(dtype) @ piece
                mean_row[part].mul_(shrink).addcmul_(mixed, total[part])
        weights = hidden.new_ones(count, 1) if counted is None else counted[:, None].float()
        log_total = largest + total.log()
        if learn:
            grad_rows = None
            if token_rows is not None:
                is_target = torch.stack([targets == id for id in head.token_ids], dim=1)
                error = ((token_scores - log_total).exp() - is_target.float()) * token_slopes * weights
                grad_rows = error.T @ hidden
            ctx.grads = mean_row.div_(total).sub_(target_row).mul_(weights), grad_rows
        return ((log_total - picked) * weights).sum()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        grads, ctx.grads = ctx.grads, None
        return *(None if each is None else each.mul_(grad) for each in grads), *[None] * 6


def summed_loss(
    hidden: Tensor, head: Head, targets: Tensor, dtype: torch.dtype, rows: int, counted: Tensor | None = None
) -> Tensor:
    """`hidden` is fp32 (targets, width). `rows` of the logits may exist at once. No targets give zeros."""
    rest = (targets, counted, dtype, rows, torch.is_grad_enabled())
    if isinstance(head.weight, FrozenWeight) and (head.token_ids or not head.weight.is_one_piece(dtype)):
        return _ByVocabulary.apply(hidden, head.token_rows, head, *rest)
    return _ByTokens.apply(hidden, head.weight, head.bias, head.cap, *rest)
