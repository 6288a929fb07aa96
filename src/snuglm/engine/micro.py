"""Cutting a step's batch into this process's forward passes."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from snuglm.data.batches import Example
from snuglm.engine.shortlist import Shortlist
from snuglm.runtime.device import send
from snuglm.runtime.group import Group

# An example's dropout noise, one number per input token.
Noise = np.ndarray | None


@dataclass(frozen=True)
class MicroBatch:
    """The arguments of `Transformer.forward`."""

    tokens: Tensor
    targets: Tensor
    where: Tensor | None
    lengths: list[int] | None
    noise: Tensor | None
    shortlist: tuple[Tensor, Tensor] | None


@dataclass(frozen=True)
class Batch:
    """A batch on its way to the device. The counts are of the whole batch, over all processes."""

    parts: list[MicroBatch]
    targets: int
    tokens: int


def cut(
    examples: Sequence[Example],
    capacity: int,
    group: Group,
    device: torch.device,
    noise_seed: int | None = None,
    shortlist: Shortlist | None = None,
) -> Batch:
    """Deal the examples out to the processes, and fill each pass with up to `capacity` tokens."""
    sizes = [len(example.tokens) - 1 for example in examples]
    longest_first = sorted(range(len(sizes)), key=lambda index: -sizes[index])
    shares = [_fill(longest_first[rank :: group.size], sizes, capacity) for rank in range(group.size)]
    noise: list[Noise] = [None] * len(sizes)
    if noise_seed is not None:
        drawn = np.random.default_rng(noise_seed).integers(2**31, size=sum(sizes))
        noise = list(np.split(drawn, np.cumsum(sizes)[:-1]))
    parts = [
        _tensors([examples[index] for index in chosen], [noise[index] for index in chosen], shortlist, device)
        for chosen in shares[group.rank]
    ]
    # Every process must take part in every collective, so one with less work adds passes with no target.
    while len(parts) < max(map(len, shares)):
        idle = Example(examples[0].tokens, np.zeros(sizes[0] + 1, bool))
        parts.append(_tensors([idle], noise[:1], shortlist, device))
    return Batch(parts, sum(example.targets for example in examples), sum(sizes))


def _fill(indices: Sequence[int], sizes: Sequence[int], capacity: int) -> list[list[int]]:
    """First fit."""
    passes: list[list[int]] = []
    room: list[int] = []
    for index in indices:
        at = next((at for at, free in enumerate(room) if free >= sizes[index]), len(room))
        if at == len(room):
            passes.append([])
            room.append(capacity)
        passes[at].append(index)
        room[at] -= sizes[index]
    return passes


def _tensors(
    examples: Sequence[Example], noise: Sequence[Noise], shortlist: Shortlist | None, device: torch.device
) -> MicroBatch:
    def sent(array: np.ndarray) -> Tensor:
        return send(torch.from_numpy(array.astype(np.int64, copy=False)), device)

    lengths = [len(example.tokens) - 1 for example in examples]
    in_rows = len(set(lengths)) == 1
    tokens = np.concatenate([example.tokens[:-1] for example in examples])
    targets = np.concatenate([example.tokens[1:] for example in examples])
    where = None
    if any(example.trained is not None for example in examples):
        marks = [np.ones(len(e.tokens), bool) if e.trained is None else e.trained for e in examples]
        where = np.flatnonzero(np.concatenate([each[1:] for each in marks]))
        targets = targets[where]
    listed = None
    if shortlist:
        targets = np.searchsorted(shortlist.ids, targets)
        listed = sent(shortlist.ids), send(torch.from_numpy(shortlist.log_weights), device)
    drawn = [each for each in noise if each is not None]
    return MicroBatch(
        tokens=sent(tokens.reshape(len(examples) if in_rows else 1, -1)),
        targets=sent(targets),
        where=None if where is None else sent(where),
        lengths=None if in_rows else lengths,
        noise=sent(np.concatenate(drawn)) if drawn else None,
        shortlist=listed,
    )
