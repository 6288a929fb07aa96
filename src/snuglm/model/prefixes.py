"""Attention over examples that share their beginnings, which the row holds once."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from snuglm.config.execution import Kernels
from snuglm.model.attention import (
    MOST_WIDENED_KEYS,
    Packing,
    Part,
    additive,
    allows_parts,
    attend,
    attend_fused,
    attend_in_parts,
    attend_packed,
    mask_dtype,
    select,
    suits_fused,
)
from snuglm.model.fused import attention as fused

# Short branches attend in one call, behind a mask, until they have so many queries.
BAND_QUERIES = 128


class Branch(NamedTuple):
    """One example. Its last `own` tokens come next in the row, and the others are in it already.

    The places in a row count on from those of a `PrefixCache`, if there is one.
    """

    path: np.ndarray  # The place in the row of each of its tokens.
    own: int


def branches_of(lengths: Sequence[int], shared: Sequence[int]) -> list[Branch]:
    """Each example begins with `shared` tokens of the one before it, and the first with so many cached."""
    branches, path, end = [], np.arange(shared[0]), shared[0]
    for length, count in zip(lengths, shared, strict=True):
        path = np.concatenate((path[:count], np.arange(end, end := end + length - count)))
        branches.append(Branch(path, length - count))
    return branches


def positions_of(branches: Sequence[Branch]) -> np.ndarray:
    """Where each token of the row stands in its example."""
    return np.concatenate([np.arange(len(path) - own, len(path)) for path, own in branches])


@dataclass(frozen=True)
class Gathering:
    """Each example whole again, for one packed call. That costs a GPU less than a mask would."""

    packing: Packing
    gathered: Tensor  # The place in the row of each token of each example.
    own: Tensor  # Where among those each token of the row first comes.

    @staticmethod
    def indices(branches: Sequence[Branch]) -> tuple[np.ndarray, np.ndarray]:
        paths = np.concatenate([branch.path for branch in branches])
        return paths, np.unique(paths, return_index=True)[1]

    def attend(self, q: Tensor, k: Tensor, v: Tensor, window: int, kernels: Kernels) -> Tensor:
        q, k, v = (select(part, self.gathered) for part in (q, k, v))
        return select(attend_packed(q, k, v, self.packing, window, kernels), self.own)


@dataclass(frozen=True)
class _Band:
    queries: int
    keys: np.ndarray  # Places in the row, ending with the queries' own.
    branches: list[Branch]


class Prefixes:
    """Made once for a pass, and used by every block."""

    def __init__(self, branches: Sequence[Branch], kernels: Kernels, device: torch.device) -> None:
        branches = [branch for branch in branches if branch.own]
        self.device, self._masks = device, dict[int, list[Tensor | None]]()
        positions, cached = positions_of(branches), len(branches[0].path) - branches[0].own
        self._positions = np.concatenate((np.arange(cached), positions))  # Of the keys.
        self.positions, self.longest = self._sent(positions), max(len(each.path) for each in branches)
        self._gathering, self._branches, self._layouts = None, branches, dict[int, fused.Layout]()
        if kernels.packed_attention:
            packing = Packing.of([len(branch.path) for branch in branches], kernels, device)
            self._gathering = Gathering(packing, *map(self._sent, Gathering.indices(branches)))

    @functools.cached_property
    def _bands(self) -> list[_Band]:
        return _in_bands(self._branches)

    @functools.cached_property
    def _gathered(self) -> Tensor:
        return self._sent(np.concatenate([band.keys for band in self._bands]))

    def _sent(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.device, non_blocking=self.device.type == "cuda")

    def attend(self, q: Tensor, k: Tensor, v: Tensor, window: int, kernels: Kernels) -> Tensor:
        """All are (1, heads, the row's tokens, head size). Any cached keys and values come first."""
        if self._gathering:
            return self._gathering.attend(q, k, v, window, kernels)
        if suits_fused(q, self.longest, window, kernels):
            if window not in self._layouts:
                self._layouts[window] = fused.layout_of(self._branches, window)
            return fused.attend(q, k, v, self._layouts[window])
        if window not in self._masks:
            self._masks[window] = [self._mask(band, window, mask_dtype(q)) for band in self._bands]
        masked = zip(self._bands, self._masks[window], strict=True)
        parts = [Part(band.queries, len(band.keys), mask) for band, mask in masked]
        if allows_parts(q):
            return self._attend_in_parts(q, k, v, parts, window, kernels)
        k, v = select(k, self._gathered), select(v, self._gathered)
        queries, reach = q.split([each.queries for each in parts], dim=2), [each.keys for each in parts]
        outputs = [
            attend(q, k, v, window, kernels) if mask is None else attend_fused(q, k, v, mask, kernels)
            for q, k, v, mask in zip(
                queries, k.split(reach, dim=2), v.split(reach, dim=2), self._masks[window], strict=True
            )
        ]
        return _joined(outputs)

    def _attend_in_parts(
        self, q: Tensor, k: Tensor, v: Tensor, parts: list[Part], window: int, kernels: Kernels
    ) -> Tensor:
        """A long example that is alone in its band has no mask, and only `attend` keeps to its window."""
        lone = [part.mask is None and 0 < window < part.keys for part in parts]
        if not any(lone):
            return attend_in_parts(q, k, v, parts, self._gathered)
        edges = sorted({0, len(parts)} | {at + side for at in np.flatnonzero(lone) for side in (0, 1)})
        runs = [parts[start:stop] for start, stop in itertools.pairwise(edges)]
        queries = q.split([sum(part.queries for part in run) for run in runs], dim=2)
        places = self._gathered.split([sum(part.keys for part in run) for run in runs])
        return _joined(
            [
                attend(own, select(k, keys), select(v, keys), window, kernels)
                if lone[start]
                else attend_in_parts(own, k, v, run, keys)
                for start, run, own, keys in zip(edges[:-1], runs, queries, places, strict=True)
            ]
        )

    def _mask(self, band: _Band, window: int, dtype: torch.dtype) -> Tensor | None:
        """To be added to the scores, since every block would keep a copy of its own of a boolean one."""
        alone = len(band.branches) == 1 and band.queries == len(band.keys)
        if alone and not 0 < window < band.queries <= MOST_WIDENED_KEYS:
            return None
        on_path = np.stack([np.isin(band.keys, branch.path) for branch in band.branches])
        keys = self._positions[band.keys]
        queries = keys[-band.queries :, None]
        seen = on_path.repeat([branch.own for branch in band.branches], axis=0) & (keys <= queries)
        if window:
            seen &= keys > queries - window
        return additive(self._sent(seen), dtype)


def _joined(outputs: list[Tensor]) -> Tensor:
    return torch.cat([each.transpose(1, 2) for each in outputs], dim=1).transpose(1, 2)


def _in_bands(branches: Sequence[Branch]) -> list[_Band]:
    groups: list[list[Branch]] = []
    for branch in branches:
        if not groups or sum(each.own for each in groups[-1]) + branch.own > BAND_QUERIES:
            groups.append([])
        groups[-1].append(branch)
    return [
        _Band(sum(own for _, own in group), np.unique(np.concatenate([path for path, _ in group])), group)
        for group in groups
    ]
