"""The keys and values of a beginning that has a pass of its own, for a step's other passes to attend to."""

import torch
from torch import Tensor

from snuglm.config.execution import Kernels
from snuglm.model.attention import attend


class PrefixCache:
    """The other passes get leaves in their place, so each can free its graph and leave a gradient there."""

    def __init__(self) -> None:
        self.leaves: list[Tensor] = []
        self._made: list[Tensor] = []  # What each leaf stands for.
        self._of_layer: dict[int, tuple[Tensor, Tensor]] = {}

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, window: int, kernels: Kernels) -> Tensor:
        """In the beginning's own pass."""
        self._of_layer[layer] = self._kept(k), self._kept(v)
        return attend(q, k, v, window, kernels)

    def _kept(self, made: Tensor) -> Tensor:
        if not made.requires_grad:
            return made
        self._made.append(made)
        # In half precision a long sum of gradients would round the later ones away.
        self.leaves.append(made.detach().float().requires_grad_())
        return self.leaves[-1]

    def before(self, layer: int, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """Another pass's keys and values, with the beginning's in front."""
        keys, values = (
            torch.cat((first.to(own.dtype).transpose(1, 2), own.transpose(1, 2)), 1).transpose(1, 2)
            for first, own in zip(self._of_layer[layer], (k, v), strict=True)
        )
        return keys, values

    def backward(self) -> None:
        """Adds the beginning's share to the parameters' gradients, once every other pass has had its own."""
        torch.autograd.backward(self._made, [leaf.grad for leaf in self.leaves])
