"""Adding up many passes' gradients in bf16, where a long sum would round the later ones away."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from snuglm.optim.base import local

MOST_PASSES_IN_ONE_SUM = 16


class Subtotals:
    """The sum is taken in two levels, each of about the square root of the passes."""

    def __init__(self, parameters: Iterable[Tensor], passes: int) -> None:
        self.passes, self.period = passes, math.isqrt(passes)
        long = passes > MOST_PASSES_IN_ONE_SUM
        self.narrow = [each for each in parameters if each.dtype == torch.bfloat16] if long else []
        self.totals: dict[Tensor, Tensor] = {}

    def before_pass(self, done: int) -> None:
        """The whole is handed back before the last pass, after which the processes exchange it."""
        is_last = done == self.passes - 1
        for parameter in self.narrow if is_last or done % self.period == 0 else ():
            if parameter.grad is None:
                continue
            grad, total = local(parameter.grad), self.totals.pop(parameter, None)
            if not is_last:
                self.totals[parameter] = grad.clone() if total is None else total.add_(grad)
                grad.zero_()
            elif total is not None:
                grad.add_(total)
