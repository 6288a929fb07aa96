"""Steps for an adapter that can bring its loss near zero.

The direction is Adam's, orthogonalised for an adapter's second matrix. The length is Polyak's, up to the
rates (Loizou et al. 2021): that keeps a rate stable at which AdamW would diverge.
"""

from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from snuglm.optim.base import Optimizer, Trainable, Update
from snuglm.optim.orthogonal import CLASSIC, orthogonalise_columns

EPS = 1e-8
# More iterations would also lift the directions that hold only noise, and would not be stable in TF32.
COEFFICIENTS = CLASSIC[:3]
# The loss that the steps aim for. The gradient shrinks with the loss, so towards zero they would not shorten.
FLOOR = 2e-4


class Stack(NamedTuple):
    """Matrices of one shape, with Adam's moments."""

    names: list[str]
    rates: Tensor
    means: Tensor
    squares: Tensor


def is_second(name: str) -> bool:
    return name.endswith(".lora_b")


class Polyak(Optimizer):
    """To first order, a step at the peak rate takes at most `cap` times the loss off the loss.

    The weights are fp32. If each process holds only some rows, `over_shards` sums a tensor over them.
    """

    def __init__(
        self,
        trainables: Mapping[str, Trainable],
        cap: float,
        betas: tuple[float, float],
        stack_elements: int = 2**20,
        over_shards: Callable[[Tensor], Tensor] = lambda whole: whole,
    ) -> None:
        super().__init__(trainables, 0, 0)
        self.cap, self.betas, self.over_shards = cap, betas, over_shards
        self.stacks: list[Stack] = []
        for names in self._in_stacks(stack_elements, kind=is_second):
            first = trainables[names[0]]
            rates = first.weight.new_tensor([*map(self.rate_of, names)])[:, None, None]
            means, squares = (first.weight.new_zeros(len(names), *first.weight.shape) for _ in betas)
            self.stacks.append(Stack(names, rates, means, squares))
            for name, mean, square in zip(names, means, squares, strict=True):
                self.state[name] = {"mean": mean, "square": square}
        self.counts = self._new_counts()

    def rate_of(self, name: str) -> float:
        """Orthogonalised, a second matrix's entries would be smaller than Adam's, which are about 1."""
        each = self.trainables[name]
        return (each.parameter.shape[0] ** 0.5 if is_second(name) else 1) * each.lr

    def most_fall(self, update: Update) -> Tensor:
        """What the step may take off the loss, by the gradients as they are clipped."""
        assert update.loss is not None
        return self.cap * ((update.loss - FLOOR).clamp_(min=0.0) * update.clipped)

    def step(self, update: Update, names: Collection[str] | None = None) -> None:
        assert len(names or self.trainables) == len(self.trainables)
        self.counts.add_(update.keep)
        seen = [1 - beta ** self.counts[0].clamp(min=1) for beta in self.betas]
        fall = self.over_shards(torch.stack([self._aim(stack, seen, update) for stack in self.stacks]).sum())
        length = (self.most_fall(update) / fall).nan_to_num_(0.0).clamp_(0.0, 1.0) * update.keep
        moves = [each.grad for each in self.trainables.values()]
        torch._foreach_mul_(moves, length * update.rate)
        torch._foreach_sub_([each.weight for each in self.trainables.values()], moves)

    def portions(self, count: int) -> list[list[str]]:
        """The length of the step depends on them all."""
        return [list(self.trainables)]

    def _aim(self, stack: Stack, seen: list[Tensor], update: Update) -> Tensor:
        """Puts each move at the peak rate in its gradient's place. Returns what they take off the loss."""
        own = [self.trainables[name].grad for name in stack.names]
        moves = update.usable(torch.stack(own))
        stack.means.lerp_(moves, update.keep * (1 - self.betas[0]))
        stack.squares.lerp_(moves.square_().nan_to_num_(), update.keep * (1 - self.betas[1]))
        means = stack.means / seen[0]
        torch.div(means, torch.div(stack.squares, seen[1], out=moves).sqrt_().add_(EPS), out=moves)
        if is_second(stack.names[0]):
            moves = orthogonalise_columns(moves, self.over_shards, COEFFICIENTS)
        torch._foreach_copy_(own, moves.mul_(stack.rates).unbind())
        # By the mean: against a gradient that points elsewhere, the step would have no cap.
        return means.mul_(moves).sum()
