"""Updating in backward: each parameter as soon as its gradient is whole, which is then freed."""

import functools

import torch
from torch import Tensor

from snuglm.engine.parallel import gradient_norm
from snuglm.optim.base import Optimizer, Update
from snuglm.optim.scaler import LossScaler
from snuglm.runtime.group import Group


class EarlyUpdates:
    def __init__(self, optimizers: list[Optimizer], scaler: LossScaler, group: Group) -> None:
        self.scaler, self.group = scaler, group
        self.begin(0, 0.0)
        for optimizer in optimizers:
            for name, trainable in optimizer.trainables.items():
                hook = functools.partial(self._apply, optimizer, name)
                trainable.parameter.register_post_accumulate_grad_hook(hook)

    def begin(self, step: int, rate: float) -> None:
        self.step, self.rate = step, rate
        self.norms: list[Tensor] = []

    def norm(self) -> Tensor:
        return torch.linalg.vector_norm(torch.stack(self.norms)) / self.scaler.scale

    def _apply(self, optimizer: Optimizer, name: str, parameter: Tensor) -> None:
        norm = gradient_norm([optimizer.trainables[name].grad], self.group)
        self.norms.append(norm)
        optimizer.step(Update(self.step, self.rate, norm.isfinite().float(), self.scaler.scale), [name])
        parameter.grad = None
