"""AdamW, through PyTorch's fused kernel where the device has one that can also unscale and skip."""

from collections.abc import Collection, Mapping, Sequence

import torch
from torch import Tensor

from snuglm.optim.base import Optimizer, Trainable, Update
from snuglm.optim.buckets import in_fp32


class AdamW(Optimizer):
    """The two moments are stored in the weights' type."""

    def __init__(
        self,
        trainables: Mapping[str, Trainable],
        seed: int = 0,
        betas: tuple[float, float] = (0.9, 0.95),
        eps: float = 1e-8,
        fused: bool = True,
        bucket_elements: int = 0,
    ) -> None:
        super().__init__(trainables, seed, bucket_elements)
        self.betas, self.eps, self.fused = betas, eps, fused
        for name, trainable in trainables.items():
            self.state[name] = {key: torch.zeros_like(trainable.weight) for key in ("mean", "square")}
        self.counts = self._new_counts()

    def step(self, update: Update, names: Collection[str] | None = None) -> None:
        for count in [self.state[name]["count"] for name in names] if names else [self.counts]:
            count.add_(update.keep)
        for (peak, decay), group in self._by_rates(names).items():
            self._update(group, peak * update.rate, decay, update)

    def _update(self, names: list[str], lr: float, decay: float, update: Update) -> None:
        tensors = {}
        for name in names:
            trainable, state = self.trainables[name], self.state[name]
            if trainable.weight.numel():  # A process may get no row of a small sharded weight.
                tensors[name] = (trainable.weight, trainable.grad, state["mean"], state["square"])
        if self.fused and {each[0].dtype for each in tensors.values()} == {torch.float32}:
            counted = [(*each, self.state[name]["count"]) for name, each in tensors.items()]
            self._fused(counted, lr, decay, update)
            return
        # A bucket takes its first count for all: they differ only by steps skipped in backward.
        for name, wide in in_fp32(tensors, self.bucket_elements, (self.seed, update.step)):
            if self.fused:
                self._fused([(*wide, self.state[name]["count"])], lr, decay, update)
            else:
                self._unfused(wide, self.state[name]["count"], lr, decay, update)

    def _fused(self, tensors: Sequence[Sequence[Tensor]], lr: float, decay: float, update: Update) -> None:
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

    def _unfused(self, wide: list[Tensor], count: Tensor, lr: float, decay: float, update: Update) -> None:
        (weight, grad, mean, square), (first, second) = wide, self.betas
        mean.lerp_(update.usable(grad), update.keep * (1 - first))
        square.lerp_(grad.square_().nan_to_num_(), update.keep * (1 - second))
        taken = count.clamp(min=1)
        spread = (square / (1 - second**taken)).sqrt_().add_(self.eps)
        if decay:
            weight.addcmul_(weight, update.keep, value=-lr * decay)
        weight.addcdiv_(mean * (update.keep / (1 - first**taken)), spread, value=-lr)
