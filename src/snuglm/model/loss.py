"""Cross-entropy, without the full logits ever existing."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd import Function

from snuglm.model.frozen import FrozenWeight, dense, scratch
from snuglm.model.fused import ops as fused
from snuglm.model.products import add_outer, is_own, mm

# For each core. So many logits in fp32 stay in its cache.
WIDENED_LOGITS = 2**18


class Head(NamedTuple):
    """The logits are `hidden @ weight.T + bias`, and with a cap, `cap * tanh(logits / cap)`."""

    weight: Tensor | FrozenWeight
    bias: Tensor | None = None
    cap: float | None = None
    # What is learned for a few tokens of a frozen head: their ids, and what is added to their rows.
    token_ids: tuple[int, ...] = ()
    token_rows: Tensor | None = None
    fused: bool = False  # As in `Kernels`.


def _cap(scores: Tensor, cap: float | None) -> Tensor | None:
    """Cap the scores in place, and return the slope of doing so."""
    if cap is None:
        return None
    slope = 1 - scores.div_(cap).tanh_().square()
    scores.mul_(cap)
    return slope


def _by_tokens(
    hidden: Tensor,
    head: Head,
    targets: Tensor,
    shares: Tensor | None,
    dtype: torch.dtype,
    rows: int,
    wanted: Sequence[bool],
) -> tuple[Tensor, list[Tensor | None]]:
    """Each token's loss, a few tokens at a time, and while the logits are at hand the gradients of their sum.

    Those are of the hidden states, the weight and the bias, where `wanted`. `shares` weigh their tokens.
    """
    weight, inputs, learn = dense(head.weight, dtype), hidden.to(dtype), any(wanted)
    grad_hidden = torch.empty_like(inputs) if learn else None
    grad_head = torch.zeros_like(weight, dtype=torch.float32) if wanted[1] else None
    grad_bias = hidden.new_zeros(len(weight)) if wanted[2] else None
    picked = hidden.new_empty(len(hidden), 1)
    minus_one = hidden.new_full((1, 1), -1.0)
    is_fused = head.fused and head.cap is None and grad_bias is None
    buffer = inputs.new_empty(min(rows, len(inputs)), len(weight))

    def to_errors(logits: Tensor, start: int) -> None:
        """Note the targets' scores, and if there is a gradient to take, leave that in the logits' place."""
        span = slice(start, start + len(logits))
        if is_fused:
            own_shares = None if shares is None else shares[span]
            picked[span] = fused.to_errors(logits, head.bias, targets[span], own_shares, learn)
            return
        scores, places = logits.float(), targets[span, None]
        if head.bias is not None:
            scores.add_(head.bias)
        slope = _cap(scores, head.cap)
        (torch.softmax if learn else torch.log_softmax)(scores, dim=-1, out=scores)
        # Assigned, since on macOS 14 `out=` writes nothing to a view that starts inside its tensor.
        picked[span] = scores.gather(1, places)
        if not learn:
            return
        scores.scatter_add_(1, places, minus_one.expand_as(places))
        if slope is not None:
            scores.mul_(slope)
        if shares is not None:
            scores.mul_(shares[span, None])
        if grad_bias is not None:
            grad_bias.add_(scores.sum(0))
        if scores is not logits:
            # Unscaled, these lie in [-1, 1], which suits fp16 whatever the loss scale is.
            logits.copy_(scores)

    band = rows
    if hidden.is_cpu and dtype != torch.float32 and not is_fused:
        band = max(1, WIDENED_LOGITS // len(weight)) * torch.get_num_threads()
    for start in range(0, len(inputs), rows):
        chunk = inputs[start : start + rows]
        error = mm(chunk, weight.T, buffer[: len(chunk)])
        for first in range(0, len(chunk), band):
            to_errors(error[first : first + band], start + first)
        if grad_hidden is None:
            continue
        span = slice(start, start + rows)
        grad_hidden[span] = mm(error, weight, grad_hidden[span] if is_own(error) else None)
        if grad_head is not None:
            add_outer(grad_head, error, chunk)
    if learn and not is_fused:
        # Saves a pass over the logits, and only caps the loss shown for a token at 87 nats.
        picked.clamp_(min=torch.finfo(picked.dtype).tiny).log_()
    return -picked[:, 0], [grad_hidden, grad_head, grad_bias]


class _Summed(Function):
    """All tokens weigh the same, so the gradients are taken in forward, and backward scales them."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor | FrozenWeight,
        bias: Tensor | None,
        head: Head,
        targets: Tensor,
        counted: Tensor | None,
        dtype: torch.dtype,
        rows: int,
        learn: bool,
    ) -> Tensor:
        wanted = [learn, *(learn and each for each in ctx.needs_input_grad[1:3])]
        losses, ctx.grads = _by_tokens(hidden, head, targets, counted, dtype, rows, wanted)
        return losses.sum() if counted is None else losses.mul_(counted).sum()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        grads, ctx.grads = ctx.grads, None
        return *(None if each is None else each.float().mul_(grad) for each in grads), *[None] * 6


class _EachToken(Function):
    """A token's weight is known only in backward. That scales its row of the hidden states' gradient.

    A head that is trained sums over the tokens, so for it the logits are made again.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor | FrozenWeight,
        bias: Tensor | None,
        head: Head,
        targets: Tensor,
        dtype: torch.dtype,
        rows: int,
        learn: bool,
    ) -> Tensor:
        again = learn and any(ctx.needs_input_grad[1:3])
        losses, grads = _by_tokens(
            hidden, head, targets, None, dtype, rows, [learn and not again, False, False]
        )
        ctx.kept = (hidden, head, targets, dtype, rows) if again else grads[0]
        return losses

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        kept, ctx.kept = ctx.kept, None
        if isinstance(kept, Tensor):
            return kept.float().mul_(grad[:, None]), *[None] * 7
        hidden, head, targets, dtype, rows = kept
        largest = F.pad(grad.abs(), (0, 1), value=torch.finfo(grad.dtype).tiny).amax()
        wanted = [True, *ctx.needs_input_grad[1:3]]
        grads = _by_tokens(hidden, head, targets, grad / largest, dtype, rows, wanted)[1]
        return *(None if each is None else each.float().mul_(largest) for each in grads), *[None] * 5


class _RunningSoftmax:
    """The softmax of some tokens, taken as the pieces of the head pass.

    The gradient is the rows' mean under the softmax, less the target's row. Like the softmax's own sum,
    the first is gathered against the largest logit so far, and rescaled when that grows. The target's share
    is left out until the end: in half precision, its rounding would be all that is left of a small gradient.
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
        room = scratch("logits", len(self.inputs) * len(piece), self.inputs.dtype, piece.device)
        scores = mm(self.inputs, piece.T, room.view(-1, len(piece)))
        is_plain = self.head.cap is None and not any(
            span.start <= id < span.stop for id in self.head.token_ids
        )
        if is_plain and self.head.fused:
            self._add_fused(span, piece, scores)
            return
        scores = scores.float()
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
        scores.scatter_(1, places, scores.gather(1, places).mul_(1 - here))
        if slope is not None:
            here.mul_(slope.gather(1, places))
            scores.mul_(slope)
        self.target_row.addcmul_(piece.index_select(0, places[:, 0]), here)
        # Over their own sum, fp16 can hold the shares however small they are, and their product too.
        others = scores.sum(1, keepdim=True).clamp_(min=1e-30)
        mixed = mm(scores.div_(others).to(self.inputs.dtype), piece)
        self.mean_row.mul_(shrink).addcmul_(mixed, others)

    def _add_fused(self, span: slice, piece: Tensor, scores: Tensor) -> None:
        bias = None if self.head.bias is None else self.head.bias[span]
        found = fused.to_shares(scores, bias, self.targets, self.largest, span.start, self.learn)
        raised, picked, here, others, total = found
        shrink, self.largest = (self.largest - raised).exp_(), raised
        self.picked.add_(picked)
        self.total.mul_(shrink).add_(total)
        if self.learn:
            places = (self.targets[:, 0] - span.start).clamp_(0, len(piece) - 1)
            self.target_row.addcmul_(piece.index_select(0, places), here)
            self.mean_row.mul_(shrink).addcmul_(mm(scores, piece), others)

    def losses(self) -> Tensor:
        return self.largest + self.total.log() - self.picked

    def grad_hidden(self) -> Tensor:
        """Without what the learned rows add."""
        error = (self.picked - self.largest).exp_().div_(self.total).sub_(1)
        return self.mean_row.div_(self.total).addcmul_(self.target_row, error)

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
        # The own products widen a piece as they read it.
        read_as = weight.dtype if is_own(hidden) and weight.dtype == torch.bfloat16 else dtype
        for span, piece in weight.pieces(read_as, "loss") if len(hidden) else ():
            for each in softmaxes:
                each.add(span, piece)
        if learn:
            grad_hidden, error = torch.cat([each.grad_hidden() for each in softmaxes]), None
            if token_rows is not None:
                error = torch.cat([each.grad_token_scores() for each in softmaxes])
                grad_hidden.addmm_(error, token_rows)
            ctx.kept = grad_hidden, error, None if error is None else hidden
        return torch.cat([each.losses() for each in softmaxes])[:, 0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        (grad_hidden, error, hidden), ctx.kept = ctx.kept, None
        grad_rows = None if error is None else error.mul_(grad[:, None]).T @ hidden
        return grad_hidden.mul_(grad[:, None]), grad_rows, *[None] * 5


def _comes_in_pieces(head: Head) -> bool:
    return isinstance(head.weight, FrozenWeight) and bool(head.token_ids or not head.weight.is_one_piece)


def token_losses(hidden: Tensor, head: Head, targets: Tensor, dtype: torch.dtype, rows: int) -> Tensor:
    """`hidden` is fp32 (targets, width). `rows` of the logits may exist at once."""
    rest = (head, targets, dtype, rows, torch.is_grad_enabled())
    if _comes_in_pieces(head):
        return _ByVocabulary.apply(hidden, head.token_rows, *rest)
    return _EachToken.apply(hidden, head.weight, head.bias, *rest)


def summed_loss(
    hidden: Tensor, head: Head, targets: Tensor, dtype: torch.dtype, rows: int, counted: Tensor | None = None
) -> Tensor:
    """The sum of `token_losses`, which spares a trained head a second pass. No targets give zeros."""
    if _comes_in_pieces(head):
        losses = token_losses(hidden, head, targets, dtype, rows)
        return losses.sum() if counted is None else (losses * counted).sum()
    learn = torch.is_grad_enabled()
    return _Summed.apply(hidden, head.weight, head.bias, head, targets, counted, dtype, rows, learn)
