"""Muon (Jordan et al. 2024): momentum, orthogonalised, for the matrices inside the blocks."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from snuglm.optim.base import Optimizer, Trainable, Update
from snuglm.optim.buckets import in_fp32
from snuglm.optim.exchange import among_copies, among_shards
from snuglm.optim.orthogonal import CLASSIC, Coefficients, orthogonalise


@dataclass(frozen=True)
class Stack:
    """Matrices of one shape, which are orthogonalised together."""

    names: list[str]
    shape: tuple[int, ...]  # Of a whole matrix, even if this process holds only some rows.
    momentum: Tensor


class Muon(Optimizer):
    """The momentum is stored in the weights' type.

    A stack holds at most `stack_elements` numbers, or one matrix. Updating single parameters needs 0.
    The matrices of a shape are split so that the `processes` and their `lanes` can share them.
    """

    def __init__(
        self,
        trainables: Mapping[str, Trainable],
        seed: int = 0,
        *,
        dtype: torch.dtype = torch.float32,
        momentum: float = 0.95,
        coefficients: Coefficients = CLASSIC,
        stack_elements: int = 2**21,
        bucket_elements: int = 0,
        processes: int = 1,
        lanes: int = 1,
        sharded: bool = False,
    ) -> None:
        super().__init__(trainables, seed, bucket_elements)
        self.dtype, self.momentum, self.coefficients = dtype, momentum, coefficients
        self.processes, self.sharded = processes, sharded
        self.stacks: dict[str, Stack] = {}
        for names in self._in_stacks(stack_elements, processes * lanes):
            first = trainables[names[0]]
            momenta = first.weight.new_zeros(len(names), *first.weight.shape)
            self.stacks[names[0]] = Stack(names, tuple(first.parameter.shape), momenta)
            self.state |= {name: {"momentum": momenta[at]} for at, name in enumerate(names)}

    def step(self, update: Update, names: Collection[str] | None = None) -> None:
        stacks = [self.stacks[name] for name in names or self.stacks]
        for start in range(0, len(stacks), self.processes):
            taken = stacks[start : start + self.processes]
            directions = self._orthogonalised(taken, [self._direction(stack, update) for stack in taken])
            for stack, direction in zip(taken, directions, strict=True):
                self._move(stack, direction, update)

    def portions(self, count: int) -> list[list[str]]:
        return [[name] for name in sorted(self.stacks, key=lambda name: -self.stacks[name].momentum.numel())]

    def _direction(self, stack: Stack, update: Update) -> Tensor:
        """Advance the momentum, and look ahead along it (Nesterov)."""
        grads = update.usable(torch.stack([self.trainables[name].grad for name in stack.names]).float())
        momentum = stack.momentum.float().lerp_(grads, update.keep * (1 - self.momentum))
        if momentum is not stack.momentum:
            stack.momentum.copy_(momentum)
        return grads.lerp_(momentum, self.momentum)

    def _orthogonalised(self, stacks: Sequence[Stack], directions: list[Tensor]) -> list[Tensor]:
        def transform(matrices: Tensor) -> Tensor:
            return orthogonalise(matrices, self.dtype, self.coefficients)

        if self.processes == 1:
            return [transform(directions[0])]
        if self.sharded:
            return among_shards(directions, [stack.shape[0] for stack in stacks], transform, self.dtype)
        return among_copies(directions, transform, self.dtype)

    def _move(self, stack: Stack, directions: Tensor, update: Update) -> None:
        rows, columns = stack.shape
        moves = directions.float().mul_(update.keep * max(1, rows / columns) ** 0.5)
        move_of = dict(zip(stack.names, moves, strict=True))
        for (peak, decay), names in self._by_rates(stack.names).items():
            tensors = {name: (self.trainables[name].weight, move_of[name]) for name in names}
            for _, (weight, move) in in_fp32(tensors, self.bucket_elements, (self.seed, update.step)):
                if decay:
                    move.addcmul_(weight, update.keep, value=decay)
                weight.sub_(move, alpha=peak * update.rate)
