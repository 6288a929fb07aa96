"""What the optimizers share.

They are not `torch.optim` classes: those import the compiler, which takes seconds, and upcast loaded state.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from snuglm.core.dealing import dealt


def local(tensor: Tensor) -> Tensor:
    """This process's rows of a sharded tensor, or all of a plain one, outside autograd."""
    return getattr(tensor, "_local_tensor", tensor).detach()


@dataclass(frozen=True)
class Trainable:
    """A parameter with its peak rate and its weight decay."""

    parameter: Tensor
    lr: float
    weight_decay: float = 0.0

    @property
    def weight(self) -> Tensor:
        return local(self.parameter)

    @property
    def grad(self) -> Tensor:
        assert self.parameter.grad is not None
        return local(self.parameter.grad)


@dataclass(frozen=True)
class Update:
    """The terms of one step. `keep` and `divisor` stay on the device, so the host never waits for them."""

    step: int
    rate: float  # Share of each peak rate.
    keep: Tensor  # 1, or 0 to change nothing.
    divisor: Tensor  # Of the gradients: the loss scale, and the clipping.
    loss: Tensor | None = None  # Unknown to an update in backward.
    clipped: Tensor | float = 1.0  # The share of the gradients that clipping leaves.

    @classmethod
    def plain(cls, step: int, rate: float = 1.0, device: torch.device | str = "cpu") -> "Update":
        return cls(step, rate, torch.ones((), device=device), torch.ones((), device=device))

    def usable(self, grad: Tensor) -> Tensor:
        """Unscale an fp32 gradient in place. It is made finite, so that `keep` can cancel it."""
        return grad.div_(self.divisor).nan_to_num_(0.0, 0.0, 0.0)


class Optimizer:
    """State is allocated at once, so a step never needs more memory than the first did."""

    def __init__(self, trainables: Mapping[str, Trainable], seed: int, bucket_elements: int) -> None:
        self.trainables, self.seed, self.bucket_elements = dict(trainables), seed, bucket_elements
        self.state: dict[str, dict[str, Tensor]] = {}

    def step(self, update: Update, names: Collection[str] | None = None) -> None:
        """Update all parameters, or only those named. Their gradients are used up."""
        raise NotImplementedError

    def portions(self, count: int) -> list[list[str]]:
        """Values of `names` that update every parameter once, for so many threads to share."""
        return list(
            filter(None, dealt(self.trainables, lambda name: self.trainables[name].weight.numel(), count))
        )

    def _new_counts(self) -> Tensor:
        """Adds a count of steps to each state. They are one tensor, so one operation advances them all."""
        counts = torch.zeros(len(self.trainables), device=next(iter(self.trainables.values())).weight.device)
        for state, count in zip(map(self.state.__getitem__, self.trainables), counts, strict=True):
            state["count"] = count
        return counts

    def _in_stacks(
        self, elements: int, shares: int = 1, kind: Callable[[str], Hashable] = lambda name: None
    ) -> Iterator[list[str]]:
        """Matrices of one shape and `kind`, in `shares` stacks or more: up to `elements` numbers, or one."""
        alike = defaultdict(list)
        for name, trainable in self.trainables.items():
            alike[trainable.parameter.shape, kind(name)].append(name)
        for (shape, _), names in alike.items():
            count = max(1, min(elements // shape.numel(), -(-len(names) // shares)))
            yield from (names[start : start + count] for start in range(0, len(names), count))

    def _by_rates(self, names: Collection[str] | None) -> dict[tuple[float, float], list[str]]:
        """The parameters that can be updated together, by their peak rate and weight decay."""
        groups = defaultdict(list)
        for name in names or self.trainables:
            groups[self.trainables[name].lr, self.trainables[name].weight_decay].append(name)
        return groups

    def state_dict(self) -> dict[str, Any]:
        return {name: dict(state) for name, state in self.state.items()}

    def load_state_dict(self, saved: Mapping[str, Mapping[str, Tensor]]) -> None:
        for name, state in self.state.items():
            for key, tensor in state.items():
                tensor.copy_(saved[name][key])
