"""Storing fp32 numbers as bf16 without losing updates that are below its resolution."""

import functools

import torch
from torch import Tensor

from snuglm.core.seeds import derive

# The most numbers that one key gives noise for.
SLICE = 2**20


@functools.cache
def _table(device: torch.device) -> Tensor:
    generator = torch.Generator().manual_seed(derive("rounding"))
    return torch.randint(2**16, (2 * SLICE,), dtype=torch.int32, generator=generator).to(device)


def noise(key: int, count: int, device: torch.device) -> Tensor:
    """Reading a table at a random offset is far cheaper than drawing a number for every weight."""
    offset = key % SLICE
    return _table(device)[offset : offset + count]


def round_stochastically_(wide: Tensor, noise: Tensor) -> Tensor:
    """Move fp32 numbers to a neighbour that bf16 holds exactly, up as often as keeps the mean."""
    wide.view(torch.int32).add_(noise).bitwise_and_(-(2**16))
    return wide
