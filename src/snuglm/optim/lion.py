"""Lion (Chen et al. 2023): each weight moves by exactly the rate, so one bf16 state is precise enough."""

from collections.abc import Collection, Mapping

import torch

from snuglm.optim.base import Optimizer, Slot, Update
from snuglm.optim.rounding import in_fp32


class Lion(Optimizer):
    def __init__(
        self, slots: Mapping[str, Slot], seed: int = 0, betas: tuple[float, float] = (0.9, 0.99)
    ) -> None:
        super().__init__(slots, seed)
        self.betas = betas
        for name, slot in slots.items():
            self.state[name] = {"momentum": torch.zeros_like(slot.weight, dtype=torch.bfloat16)}

    def step(self, update: Update, names: Collection[str] | None = None) -> None:
        for name in names or self.slots:
            slot, key = self.slots[name], (self.seed, update.step, name)
            lr = update.keep * (slot.lr * update.rate)
            for weight, grad, stored in in_fp32(
                slot.weight, slot.grad, self.state[name]["momentum"], key=key
            ):
                grad, momentum = update.usable(grad.float()), stored.float()
                direction = torch.lerp(grad, momentum, self.betas[0]).sign_()
                if slot.weight_decay:
                    weight.mul_(1 - lr * slot.weight_decay)
                weight.addcmul_(direction, lr, value=-1)
                stored.copy_(momentum.lerp_(grad, update.keep * (1 - self.betas[1])))
