"""AdamW, through PyTorch's fused kernel."""

from collections import defaultdict
from collections.abc import Collection, Mapping

import torch
from torch import Tensor

from snuglm.optim.base import Optimizer, Slot, Update
from snuglm.optim.rounding import in_fp32


class AdamW(Optimizer):
    """The two moments are stored in the weights' type."""

    def __init__(
        self,
        slots: Mapping[str, Slot],
        seed: int = 0,
        betas: tuple[float, float] = (0.9, 0.95),
        eps: float = 1e-8,
        fused: bool = True,
    ) -> None:
        super().__init__(slots, seed)
        self.betas, self.eps, self.fused = betas, eps, fused
        for name, slot in slots.items():
            self.state[name] = {
                "mean": torch.zeros_like(slot.weight),
                "square": torch.zeros_like(slot.weight),
                "count": torch.zeros((), device=slot.weight.device),
            }

    def step(self, update: Update, names: Collection[str] | None = None) -> None:
        together: dict[tuple[float, float], list[tuple[Tensor, ...]]] = defaultdict(list)
        for name in names or self.slots:
            slot, (mean, square, count) = self.slots[name], self.state[name].values()
            count.add_(update.keep)
            lr, weight = slot.lr * update.rate, slot.weight
            if weight.dtype == torch.float32 and self.fused:
                if weight.numel():
                    together[lr, slot.weight_decay].append((weight, slot.grad, mean, square, count))
                continue
            key = (self.seed, update.step, name)
            for wide, grad, *stored in in_fp32(weight, slot.grad, mean, square, key=key):
                moments = [each.float() for each in stored]
                apply = self._fused if self.fused else self._unfused
                apply([(wide, grad.float(), *moments, count)], lr, slot.weight_decay, update)
                torch._foreach_copy_(stored, moments)
        for (lr, decay), tensors in together.items():
            self._fused(tensors, lr, decay, update)

    def _fused(self, tensors: list[tuple[Tensor, ...]], lr: float, decay: float, update: Update) -> None:
        weights, grads, means, squares, counts = map(list, zip(*tensors, strict=True))
        torch._fused_adamw_(
            weights,
            grads,
            means,
            squares,
            [],
            counts,
            lr=lr,
            beta1=self.betas[0],
            beta2=self.betas[1],
            weight_decay=decay,
            eps=self.eps,
            amsgrad=False,
            maximize=False,
            grad_scale=update.divisor,
            found_inf=1 - update.keep,
        )

    def _unfused(self, tensors: list[tuple[Tensor, ...]], lr: float, decay: float, update: Update) -> None:
        first, second = self.betas
        for weight, grad, mean, square, count in tensors:
            mean.lerp_(update.usable(grad), update.keep * (1 - first))
            square.lerp_(grad.square_().nan_to_num_(), update.keep * (1 - second))
            taken = count.clamp(min=1)
            spread = (square / (1 - second**taken)).sqrt_().add_(self.eps)
            weight.mul_(1 - update.keep * (lr * decay))
            weight.addcdiv_(mean * (update.keep * lr / (1 - first**taken)), spread, value=-1)
