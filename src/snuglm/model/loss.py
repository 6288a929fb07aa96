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


class _RunningSoftmax:
    """The softmax of some tokens, taken as the pieces of the head pass.

    The gradient is the rows' mean under the softmax, less the target's row. Like the softmax's own sum,
    the first is gathered against the largest logit so far, and rescaled when that grows.
    """

    def __init__(self, hidden: Tensor, targets: Tensor, head: Head, dtype: torch.dtype, learn: bool) -> None:
        self.inputs, self.targets = hidden.to(dtype), targets[:, None]
        self.head, self.learn, count = head, learn, len(hidden)
        self.largest = hidden.new_full((count, 1), -torch.inf)
        self.total, self.picked = hidden.new_zeros(count, 1), hidden.new_zeros(count, 1)
        if learn:
            self.mean_row, self.target_row = torch.zeros_like(hidden), torch.zeros_like(hidden)
        if head.token_rows is not None:
            self.token_scores = hidden @ head.token_rows.T

    def add(self, span: slice, piece: Tensor) -> None:
        room = scratch("logits", len(self.inputs) * len(piece), piece.dtype, piece.device)
        scores = torch.mm(self.inputs, piece.T, out=room.view(-1, len(piece))).float()
        if self.head.bias is not None:
            scores.add_(self.head.bias[span])
        for at, id in enumerate(self.head.token_ids):
            if span.start <= id < span.stop:
                self.token_scores[:, at] = scores[:, id - span.start].add_(self.token_scores[:, at])
        slope = _cap(scores, self.head.cap)
        places = self.targets - span.start
        here = ((places >= 0) & (places < len(piece))).float()
        places.clamp_(0, len(piece) - 1)
        self.picked.addcmul_(scores.gather(1, places), here)
        raised = torch.maximum(self.largest, scores.amax(1, keepdim=True))
        shrink, self.largest = (self.largest - raised).exp_(), raised
        self.total.mul_(shrink).add_(scores.sub_(raised).exp_().sum(1, keepdim=True))
        if not self.learn:
            return
        if slope is not None:
            here.mul_(slope.gather(1, places))
            scores.mul_(slope)
        self.target_row.addcmul_(piece.index_select(0, places[:, 0]), here)
        # Over the sum so far, the product is a mean of rows, which fp16 can hold.
        mixed = scores.div_(self.total).to(piece.dtype) @ piece
        self.mean_row.mul_(shrink).addcmul_(mixed, self.total)

    def losses(self) -> Tensor:
        return self.largest + self.total.log() - self.picked

    def grad_hidden(self) -> Tensor:
        """Without what the learned rows add."""
        return self.mean_row.div_(self.total).sub_(self.target_row)

    def grad_token_scores(self) -> Tensor:
        slope = _cap(self.token_scores, self.head.cap)
        is_target = torch.cat([self.targets == id for id in self.head.token_ids], dim=1)
        error = (self.token_scores - self.largest).exp_().div_(self.total).sub_(is_target.float())
        return error if slope is None else error.mul_(slope)


class _ByVocabulary(Function):
    """For a frozen head that comes in pieces: each is fetched once, and used for all the tokens."""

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
        weight = head.weight
        assert isinstance(weight, FrozenWeight)
        # A CPU is as fast with a quarter of the logits that are allowed. A GPU would wait for launches.
        allowed = rows * weight.shape[0] // (4 if hidden.is_cpu else 1)
        step = max(rows, allowed // weight.rows_per_piece)
        chunks = zip(hidden.split(step), targets.split(step), strict=True)
        softmaxes = [_RunningSoftmax(*chunk, head, dtype, learn) for chunk in chunks]
        for span, piece in weight.pieces(dtype, "loss") if len(hidden) else ():
            for each in softmaxes:
                each.add(span, piece)
        shares = hidden.new_ones(len(hidden), 1) if counted is None else counted[:, None].float()
        if learn:
            grad_hidden, grad_rows = torch.cat([each.grad_hidden() for each in softmaxes]).mul_(shares), None
            if token_rows is not None:
                error = torch.cat([each.grad_token_scores() for each in softmaxes]).mul_(shares)
                grad_hidden.addmm_(error, token_rows)
                grad_rows = error.T @ hidden
            ctx.grads = grad_hidden, grad_rows
        return torch.cat([each.losses() for each in softmaxes]).mul_(shares).sum()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        grads, ctx.grads = ctx.grads, None
        return *(None if each is None else each.mul_(grad) for each in grads), *[None] * 6


def summed_loss(
    hidden: Tensor, head: Head, targets: Tensor, dtype: torch.dtype, rows: int, counted: Tensor | None = None
) -> Tensor:
    """`hidden` is fp32 (targets, width). `rows` of the logits may exist at once. No targets give zeros."""
    rest = (targets, counted, dtype, rows, torch.is_grad_enabled())
    if isinstance(head.weight, FrozenWeight) and (head.token_ids or not head.weight.is_one_piece):
        return _ByVocabulary.apply(hidden, head.token_rows, head, *rest)
    return _ByTokens.apply(hidden, head.weight, head.bias, head.cap, *rest)
