"""Updating many weights in fp32 with few operations and bounded memory, whatever type they are stored in.

Tensors are cut into slices, and slices are joined into buckets. A GPU needs large buckets, or it waits for
launches. A CPU takes each slice alone, which then stays in its cache and is not copied.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from snuglm.core.seeds import derive
from snuglm.optim.rounding import SLICE, noise, round_stochastically_


class _Slice(NamedTuple):
    name: str
    start: int
    size: int
    tensors: list[Tensor]


def in_fp32(
    tensors: Mapping[str, Sequence[Tensor]], bucket_elements: int, key: tuple[object, ...]
) -> Iterator[tuple[str, list[Tensor]]]:
    """For each name, a weight, its gradient and any state: yields them flat and in fp32, a bucket at a time.

    Each bucket comes with its first name. Changes to the weight and the state are kept. The rounding depends
    on `key` and the names alone, so neither the buckets nor a resume change it.
    """
    for bucket in _buckets(tensors, bucket_elements):
        stored = list(zip(*(each.tensors for each in bucket), strict=True))
        wide = [_joined(parts).float() for parts in stored]
        yield bucket[0].name, wide
        if stored[0][0].dtype != torch.float32:
            noises = [
                noise(derive(*key, each.name, each.start), each.size, wide[0].device) for each in bucket
            ]
            round_stochastically_(wide[0], _joined(noises))
        for index in (0, *range(2, len(stored))):
            if wide[index] is not stored[index][0]:
                torch._foreach_copy_(stored[index], wide[index].split([each.size for each in bucket]))
        wide.clear()  # Or two buckets would be held at once.


def _buckets(tensors: Mapping[str, Sequence[Tensor]], bucket_elements: int) -> Iterator[list[_Slice]]:
    bucket: list[_Slice] = []
    held = 0
    for name, (weight, *others) in tensors.items():
        flats = [weight.view(-1), *(other.reshape(-1) for other in others)]
        for start in range(0, weight.numel(), SLICE):
            size = min(SLICE, weight.numel() - start)
            if bucket and held + size > bucket_elements:
                yield bucket
                bucket, held = [], 0
            bucket.append(_Slice(name, start, size, [flat[start : start + size] for flat in flats]))
            held += size
    if bucket:
        yield bucket


def _joined(parts: Sequence[Tensor]) -> Tensor:
    """A view that starts inside its tensor is copied: on macOS 14, `lerp_` would write nothing to it."""
    if len(parts) == 1 and (parts[0].is_cpu or parts[0].storage_offset() == 0):
        return parts[0]
    return torch.cat(tuple(parts))
