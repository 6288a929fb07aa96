"""Cutting a step's batch into this process's forward passes."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from snuglm.data.batches import Example
from snuglm.engine.shortlist import Shortlist
from snuglm.model.shapes import size_above, size_below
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
    counted: Tensor | None


@dataclass(frozen=True)
class Batch:
    """A batch on its way to the device. The counts are of the whole batch, over all processes."""

    parts: list[MicroBatch]
    targets: int
    tokens: int


@dataclass(frozen=True)
class Room:
    """What one forward pass may hold."""

    rows: int
    context: int
    few_shapes: bool = False  # Whether examples are padded to one of a few lengths, and not packed.
    one_pass: bool = False  # Whether a batch that fits must stay whole.

    def padded(self, length: int) -> int:
        return min(size_above(length), self.context) if length <= self.context else size_above(length)


def cut(
    examples: Sequence[Example],
    room: Room,
    group: Group,
    device: torch.device,
    noise_seed: int | None = None,
    shortlist: Shortlist | None = None,
) -> Batch:
    """Deal the examples out to the processes, and fill each one's passes."""
    sizes = [len(example.tokens) - 1 for example in examples]
    longest_first = sorted(range(len(sizes)), key=lambda index: -sizes[index])
    fill = _fill_rows if room.few_shapes else _fill
    shares = [fill(longest_first[rank :: group.size], sizes, room) for rank in range(group.size)]
    noise: list[Noise] = [None] * len(sizes)
    if noise_seed is not None:
        drawn = np.random.default_rng(noise_seed).integers(2**31, size=sum(sizes))
        noise = list(np.split(drawn, np.cumsum(sizes)[:-1]))
    parts = [
        _tensors([examples[at] for at in chosen], [noise[at] for at in chosen], room, shortlist, device)
        for chosen in shares[group.rank]
    ]
    # Every process must take part in every collective, so one with less work adds passes with no target.
    while len(parts) < max(map(len, shares)):
        idle = Example(examples[0].tokens, np.zeros(sizes[0] + 1, bool))
        parts.append(_tensors([idle], noise[:1], room, shortlist, device))
    return Batch(parts, sum(example.targets for example in examples), sum(sizes))


def _fill(indices: Sequence[int], sizes: Sequence[int], room: Room) -> list[list[int]]:
    """First fit."""
    passes: list[list[int]] = []
    free: list[int] = []
    for index in indices:
        at = next((at for at, tokens in enumerate(free) if tokens >= sizes[index]), len(free))
        if at == len(free):
            passes.append([])
            free.append(room.rows * room.context)
        passes[at].append(index)
        free[at] -= sizes[index]
    return passes


def _fill_rows(indices: Sequence[int], sizes: Sequence[int], room: Room) -> list[list[int]]:
    """Examples of like length go together, so that little of a pass is padding."""
    passes = []
    while indices:
        length = room.padded(sizes[indices[0]])
        fitting = indices[: max(1, room.rows * room.context // length)]
        count = sum(3 * room.padded(sizes[index]) >= 2 * length for index in fitting)
        if room.one_pass:
            count = len(fitting)
        elif count != room.rows:
            count = size_below(count)
        passes.append(list(indices[:count]))
        indices = indices[count:]
    return passes


def _tensors(
    examples: Sequence[Example],
    noise: Sequence[Noise],
    room: Room,
    shortlist: Shortlist | None,
    device: torch.device,
) -> MicroBatch:
    def sent(array: np.ndarray) -> Tensor:
        return send(torch.from_numpy(array.astype(np.int64, copy=False)), device)

    lengths = [len(example.tokens) - 1 for example in examples]
    if room.few_shapes:
        lengths = [room.padded(max(lengths))] * len(lengths)

    def joined(arrays: Sequence[np.ndarray]) -> np.ndarray:
        flat = np.zeros(sum(lengths), arrays[0].dtype)
        for start, array in zip(itertools.accumulate(lengths, initial=0), arrays, strict=False):
            flat[start : start + len(array)] = array
        return flat

    targets = joined([example.tokens[1:] for example in examples])
    where = counted = None
    if sum(example.targets for example in examples) < len(targets):
        marks = [np.ones(len(e.tokens), bool) if e.trained is None else e.trained for e in examples]
        where = np.flatnonzero(joined([each[1:] for each in marks]))
        if room.few_shapes:
            counted = np.arange(min(len(targets), size_above(len(where)))) < len(where)
            where = np.pad(where, (0, len(counted) - len(where)))
        targets = targets[where]
    listed = None
    if shortlist:
        targets = np.searchsorted(shortlist.ids, targets)
        listed = sent(shortlist.ids), send(torch.from_numpy(shortlist.log_weights), device)
    drawn = [each for each in noise if each is not None]
    in_rows = len(set(lengths)) == 1
    return MicroBatch(
        tokens=sent(joined([e.tokens[:-1] for e in examples]).reshape(len(examples) if in_rows else 1, -1)),
        targets=sent(targets),
        where=None if where is None else sent(where),
        lengths=None if in_rows else lengths,
        noise=sent(joined(drawn)) if drawn else None,
        shortlist=listed,
        counted=None if counted is None else send(torch.from_numpy(counted), device),
    )
