"""A CPU's cross-entropy whose backward goes through a few tokens that are drawn from each prediction.

The loss is exact, and its gradient right on average. That spares two of the head's three products.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from snuglm.config.shape import round_up
from snuglm.model.fused import cpu
from snuglm.model.fused.attention import WIDEST_VECTOR
from snuglm.model.products import mm

DRAWS = 16  # As in the source.
Shortlist = tuple[Tensor, Tensor] | None


class _Drawn(Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        head: Tensor,
        shortlist: Shortlist,
        targets: Tensor,
        noise: Tensor,
        dtype: torch.dtype,
        rows: int,
    ) -> Tensor:
        ids, bias = shortlist or (None, None)
        weight, inputs = (head if ids is None else head.index_select(0, ids)).to(dtype), hidden.to(dtype)
        count, scored, teams = len(hidden), len(weight), torch.get_num_threads()
        assert len(targets) == len(noise) == count and targets.dtype == noise.dtype == torch.int64
        log_probs, misses = hidden.new_empty(2, count)
        drawn = torch.empty(count, DRAWS + 1, dtype=torch.int32)
        room = hidden.new_empty(teams, round_up(scored, WIDEST_VECTOR))
        buffer = inputs.new_empty(min(rows, count), scored)
        for start in range(0, count, rows):
            chunk = inputs[start : start + rows]
            logits = mm(chunk, weight.T, buffer[: len(chunk)])
            results = log_probs[start:], misses[start:], drawn[start:]
            given = logits, bias, targets[start:], noise[start:], len(chunk)
            cpu.call("to_draws", dtype, scored, teams, *results, room, *given)
        drawn = drawn if ids is None else ids.int().index_select(0, drawn.flatten())
        ctx.save_for_backward(hidden, head, misses, drawn)
        return -log_probs.sum()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        hidden, head, misses, drawn = ctx.saved_tensors
        grads = torch.empty_like(hidden), torch.zeros_like(head, dtype=torch.float32)
        given = hidden, head, misses * grad, drawn, len(hidden)
        cpu.call("draws_backward", head.dtype, head.shape[1], torch.get_num_threads(), *grads, *given)
        return *grads, *[None] * 5


def drawn_loss(
    hidden: Tensor,
    head: Tensor,
    shortlist: Shortlist,
    targets: Tensor,
    noise: Tensor,
    dtype: torch.dtype,
    rows: int,
) -> Tensor:
    """As `loss.summed_loss`. `noise` has a random number below 2**31 for each target."""
    dense = hidden.float().contiguous(), head.contiguous()
    return _Drawn.apply(*dense, shortlist, targets.contiguous(), noise.contiguous(), dtype, rows)
