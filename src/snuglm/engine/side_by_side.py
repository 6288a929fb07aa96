"""The parts of a CPU's step when its passes run in lanes.

Each lane has fixed passes and gradients of its own, and they are summed in a fixed order. So the result
does not depend on which lane is ahead.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from snuglm.core.dealing import dealt
from snuglm.engine.microbatch import MicroBatch
from snuglm.optim.base import Optimizer, Update
from snuglm.runtime.lanes import in_lanes

Passes = Sequence[Sequence[MicroBatch]]  # Of each lane.
Loss = Callable[[MicroBatch], Tensor]


def backward(lanes: Passes, loss_of: Loss, weight: Tensor, parameters: list[Tensor]) -> tuple[Tensor, Tensor]:
    """Leaves each parameter its gradient. Returns the summed loss and the gradients' norm."""

    def run(parts: Sequence[MicroBatch]) -> tuple[Tensor, list[Tensor]]:
        total, sums = torch.zeros(()), list[Tensor]()
        for part in parts:
            loss = loss_of(part)
            grads = torch.autograd.grad(loss * weight, parameters, materialize_grads=True)
            total += loss.detach()
            if sums:
                torch._foreach_add_(sums, grads)
            else:
                sums = [grad.contiguous() for grad in grads]
            del grads
        return total, sums

    totals, (first, *others) = zip(*in_lanes(len(lanes), run, filter(None, lanes)), strict=True)

    def gather(places: list[int]) -> Tensor:
        grads = [first[at] for at in places]
        for other in others:
            torch._foreach_add_(grads, [other[at] for at in places])
        return torch.stack(torch._foreach_norm(grads))

    heaps = dealt(range(len(first)), lambda at: first[at].numel(), len(lanes))
    norms = torch.cat(in_lanes(len(lanes), gather, filter(None, heaps)))
    for parameter, grad in zip(parameters, first, strict=True):
        parameter.grad = grad
    return torch.stack(totals).sum(), torch.linalg.vector_norm(norms)


def update(count: int, optimizers: Sequence[Optimizer], terms: Update) -> None:
    portions = [(each, names) for each in optimizers for names in each.portions(count)]
    in_lanes(count, lambda portion: portion[0].step(terms, portion[1]), portions)


def summed(lanes: Passes, loss_of: Loss) -> float:
    @torch.no_grad()
    def run(parts: Sequence[MicroBatch]) -> float:
        return sum(float(loss_of(part)) for part in parts)

    return sum(in_lanes(len(lanes), run, lanes))
