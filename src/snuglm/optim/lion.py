"""Lion (Chen et al. 2023): each weight moves by exactly the rate, so one bf16 state is precise enough."""

from collections.abc import Collection, Mapping

import torch
from torch import Tensor

from snuglm.optim.base import Optimizer, Trainable, Update
from snuglm.optim.buckets import in_fp32


class Lion(Optimizer):
    def __init__(
        self,
        trainables: Mapping[str, Trainable],
        seed: int = 0,
        betas: tuple[float, float] = (0.9, 0.99),
        bucket_elements: int = 0,
    ) -> None:
        super().__init__(trainables, seed, bucket_elements)
        self.betas = betas
        for name, trainable in trainables.items():
            self.state[name] = {"momentum": torch.zeros_like(trainable.weight, dtype=torch.bfloat16)}

    def step(self, update: Update, names: Collection[str] | None = None) -> None:
        for (peak, decay), group in self._by_rates(names).items():
            lr = update.keep * (peak * update.rate)
            tensors = {
                n: (self.trainables[n].weight, self.trainables[n].grad, self.state[n]["momentum"])
                for n in group
            }
            for _, wide in in_fp32(tensors, self.bucket_elements, (self.seed, update.step)):
                self._move(wide, lr, decay, update)

    def _move(self, wide: list[Tensor], lr: Tensor, decay: float, update: Update) -> None:
        weight, grad, momentum = wide
        direction = torch.lerp(update.usable(grad), momentum, self.betas[0]).sign_()
        if decay:
            weight.mul_(1 - lr * decay)
        weight.addcmul_(direction, lr, value=-1)
        momentum.lerp_(grad, update.keep * (1 - self.betas[1]))
