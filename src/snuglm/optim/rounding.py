"""Updating a weight in fp32, a slice at a time, whatever type it is stored in."""

import functools
from collections.abc import Iterator

import torch
from torch import Tensor

from snuglm.config.seeds import derive

SLICE = 2**20


@functools.cache
def _noise(device: torch.device) -> Tensor:
    """Reading a table at a random offset is far cheaper than drawing a number for every weight."""
    generator = torch.Generator().manual_seed(derive("rounding"))
    return torch.randint(2**16, (2 * SLICE,), dtype=torch.int32, generator=generator).to(device)


def round_stochastically(wide: Tensor, out: Tensor, key: int) -> None:
    """Store fp32 as bf16, rounding up as often as keeps the mean. Overwrites `wide`."""
    offset = key % SLICE
    bits = wide.view(torch.int32).add_(_noise(wide.device)[offset : offset + len(wide)])
    bits.bitwise_and_(-(2**16))
    out.copy_(wide)


def in_fp32(weight: Tensor, *others: Tensor, key: tuple[object, ...]) -> Iterator[list[Tensor]]:
    """Flat slices of the weight, in fp32, and of the others as they are. Changes to the weight are kept.

    The rounding depends on `key` alone, so a resumed run repeats it.
    """
    flats = [weight.view(-1), *(other.reshape(-1) for other in others)]
    for start in range(0, weight.numel(), SLICE):
        stored, *rest = (flat[start : start + SLICE] for flat in flats)
        wide = stored.float()
        yield [wide, *rest]
        if wide is not stored:
            round_stochastically(wide, stored, derive(*key, start))
