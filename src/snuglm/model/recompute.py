"""Gradient checkpointing. PyTorch's own imports its compiler, which takes seconds and 100 MB."""

from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

T = TypeVar("T")


class _Enough(Exception):
    """All that backward needs has been made again."""


def recomputed(compute: Callable[[], T]) -> T:
    """Keep nothing that `compute` saves for backward, which runs it again. It must be repeatable."""
    needed = 0
    made: dict[int, Tensor] = {}

    def drop(tensor: Tensor) -> int:
        nonlocal needed
        needed += 1
        return needed - 1

    def keep(tensor: Tensor) -> None:
        made[len(made)] = tensor.detach()
        if len(made) == needed:
            raise _Enough

    def fetch(number: int) -> Tensor:
        if number not in made:
            made.clear()
            try:
                with torch.enable_grad(), saved_tensors_hooks(keep, lambda nothing: nothing):
                    compute()
            except _Enough:
                pass
        return made.pop(number)

    with saved_tensors_hooks(drop, fetch):
        return compute()
