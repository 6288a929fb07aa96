"""Attention in one pass over many rows of a cache."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from snuglm.config.execution import Kernels
from snuglm.config.spec import ModelSpec
from snuglm.model.attention import MOST_WIDENED_KEYS, suits_fused, with_log_sums
from snuglm.model.caches import Piece
from snuglm.model.fused import attention as fused
from snuglm.model.shapes import size_above, size_below

if TYPE_CHECKING:
    from snuglm.model.row_caches import RowCaches

# On a CPU, another call of attention costs about as much as reading so many masked keys.
CALL_ELEMENTS = 2**15


def fewest_lent(spec: ModelSpec, is_cpu: bool) -> float:
    """The shortest beginning that a row borrows from another, and does not copy."""
    if not is_cpu or spec.window or spec.foreign:
        return math.inf
    return max(1, CALL_ELEMENTS // (spec.kv_heads * spec.head_dim))


@dataclass(frozen=True)
class _Band:
    """Neighbouring rows that attend in one call, each from one new token. Idle rows among them do too."""

    rows: slice
    queries: slice | Tensor  # Which of the pass's tokens each row is given.
    wanted: Tensor | None  # The rows of those tokens, if not all.
    starts: list[int]
    firsts: list[int]  # Each row reads the positions before this one elsewhere.


class _Lent(NamedTuple):
    """A beginning that is read once, for all the single tokens that follow it."""

    row: int
    positions: int
    queries: Tensor
    mask: Tensor | None  # If some follow only a part of it.


class Together:
    """The cache of one pass over several pieces, laid end to end: single tokens first, in the rows' order."""

    def __init__(self, caches: "RowCaches", pieces: Sequence[Piece]) -> None:
        self.caches, self.device, few_shapes = caches, caches.device, caches.network.kernels.few_shapes
        singles = sorted(piece for piece in pieces if len(piece.tokens) == 1)
        while few_shapes and size_below(len(singles)) != len(singles):
            singles.append(singles[-1])  # It writes the same keys to the same place.
        for piece in pieces:
            caches.loans.vacate(piece.row, piece.start)
        caches.loans.repay_small([piece.row for piece in singles])
        longer = [piece for piece in pieces if len(piece.tokens) > 1]
        self.longer = [(len(piece.tokens), caches.one(piece)) for piece in longer]
        self.longer_pieces, self.layouts = longer, dict[int, fused.Layout]()
        laid, self.singles = singles + longer, len(singles)
        # A CPU is faster in fp32, even with the keys to widen, while they are few.
        widens = self.device.type == "cpu" and caches.rows[0].capacity <= MOST_WIDENED_KEYS
        self.dtype = torch.float32 if widens else caches.network.dtype
        self.firsts = caches.loans.read_apart([piece.row for piece in singles])
        self.lent = [self._lent(*each, singles) for each in self._borrowers(singles).items()]
        places = [(token, each.row, each.start + at) for each in laid for at, token in enumerate(each.tokens)]
        self.tokens, self.rows, self.positions = map(self._on_device, zip(*places, strict=True))
        ends = {row: at + 1 for at, (_, row, _) in enumerate(places)}
        outputs = [at for each in pieces for at in range(ends[each.row] - each.outputs, ends[each.row])]
        self.outputs = self._on_device(outputs + [0] * (len(singles) - len(outputs)) * few_shapes)
        # A beginning that is lent is read once for all its rows, by PyTorch's kernel.
        kernels = caches.network.kernels
        self.is_fused = kernels.fused and self.device.type == "cpu" and not (self.lent or few_shapes)
        assert all(0 <= each.start < caches.rows[each.row].capacity for each in singles)
        self.bands, first = [], 0
        for group in self._groups(singles):
            self.bands.append(self._band(group, first))
            first += len(group)
        self.masks: dict[int, list[tuple[slice, Tensor | None]]] = {}

    def _on_device(self, numbers: Sequence[int]) -> Tensor:
        return torch.tensor(numbers, dtype=torch.long).to(self.device)

    def _borrowers(self, singles: list[Piece]) -> dict[int, list[int]]:
        """For each lender, the places of the tokens that read it. Its own is among them."""
        found: dict[int, list[int]] = {}
        for at, piece in enumerate(singles):
            if loan := self.caches.loans.get(piece.row):
                found.setdefault(loan.lender, []).append(at)
        for at, piece in enumerate(singles):
            if piece.row in found:
                found[piece.row].append(at)
        return found

    def _lent(self, row: int, places: list[int], singles: list[Piece]) -> _Lent:
        lasts, mask = [self.firsts[singles[at].row] - 1 for at in places], None
        if len(set(lasts)) > 1:
            mask = _hiding(self._on_device(lasts), 0, max(lasts) + 1, 0, self.dtype).transpose(0, 2)
        return _Lent(row, max(lasts) + 1, self._on_device(places), mask)

    def _groups(self, singles: list[Piece]) -> list[list[Piece]]:
        """A GPU takes one call. A CPU takes another where that spares it enough padding."""
        spec = self.caches.network.spec
        allowed = CALL_ELEMENTS / (spec.kv_heads * spec.head_dim) if self.device.type == "cpu" else math.inf
        groups: list[list[Piece]] = []
        area = lowest = longest = 0
        for piece in singles:
            first = self.firsts.get(piece.row, 0)
            lowest, longest = min(lowest, first), max(longest, piece.start + 1)
            grown = (piece.row + 1 - groups[-1][0].row) * (longest - lowest) if groups else 0
            if groups and grown - area - (piece.start - first) <= allowed:
                groups[-1].append(piece)
                area = grown
            else:
                groups.append([piece])
                lowest, longest, area = first, piece.start + 1, piece.start + 1 - first
        return groups

    def _band(self, group: list[Piece], first: int) -> _Band:
        rows = range(group[0].row, group[-1].row + 1)
        if self.caches.network.kernels.few_shapes:
            rows = range(len(self.caches.rows))
        starts, firsts = [each.start for each in group], [self.firsts.get(each.row, 0) for each in group]
        if [piece.row for piece in group] == list(rows):
            return _Band(slice(rows.start, rows.stop), slice(first, first + len(group)), None, starts, firsts)
        own = {piece.row: at for at, piece in enumerate(group)}
        given = [own.get(row, 0) for row in rows]
        return _Band(
            slice(rows.start, rows.stop),
            self._on_device([first + at for at in given]),
            self._on_device([piece.row - rows.start for piece in group]),
            [starts[at] for at in given],
            [firsts[at] for at in given],
        )

    def _mask(self, band: _Band, window: int) -> tuple[slice, Tensor | None]:
        """The positions that the band reads, and what hides the others' from each row."""
        first = max(0, min(band.starts) - window + 1) if window else min(band.firsts)
        stop = max(band.starts) + 1
        if self.caches.network.kernels.few_shapes:
            first, stop = 0, min(size_above(stop), self.caches.rows[0].capacity)
        elif len(set(band.starts)) == len(set(band.firsts)) == 1:
            return slice(first, stop), None
        mask = _hiding(self._on_device(band.starts), first, stop, window, self.dtype)
        if max(band.firsts) > first:
            elsewhere = torch.arange(first, stop) < self._on_device(band.firsts).view(-1, 1, 1, 1)
            mask.masked_fill_(elsewhere, -math.inf)
        return slice(first, stop), mask

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, window: int, kernels: Kernels) -> Tensor:
        """As `KVCache.attend`."""
        mixed, at = [], self.singles
        if self.singles:
            queries, keys, values = (part[0, :, :at].transpose(0, 1) for part in (q, k, v))
            mixed.append(self.attend_singles(layer, queries, keys, values, window))
        most_keys = max((piece.start + len(piece.tokens) for piece in self.longer_pieces), default=0)
        if is_fused := suits_fused(q, most_keys, window, kernels):
            mixed.append(self._attend_longer(layer, q[:, :, at:], k[0, :, at:], v[0, :, at:], window))
        for count, cache in () if is_fused else self.longer:
            own = slice(at, at := at + count)
            found = cache.attend(layer, q[:, :, own], k[:, :, own], v[:, :, own], window, kernels)
            mixed.append(found[0].transpose(0, 1))
        return (mixed[0] if len(mixed) == 1 else torch.cat(mixed)).transpose(0, 1)[None]

    def _stored(self, layer: int, tokens: slice, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """The layer's keys and values, with those of the pass's `tokens` put in."""
        keys, values = self.caches.parts[layer :: self.caches.network.spec.layers]
        places = self.rows[tokens], self.positions[tokens]
        keys.transpose(1, 2).index_put_(places, k)
        values.transpose(1, 2).index_put_(places, v)
        return keys, values

    def _attend_longer(self, layer: int, q: Tensor, k: Tensor, v: Tensor, window: int) -> Tensor:
        """In one call of a CPU's fused kernel, which takes the whole cache for one row with gaps."""
        keys, values = self._stored(layer, slice(self.singles, None), k.transpose(0, 1), v.transpose(0, 1))
        _, heads, length, size = keys.shape
        if window not in self.layouts:
            paths = [(self._path(piece, heads * length), len(piece.tokens)) for piece in self.longer_pieces]
            self.layouts[window] = fused.layout_of(paths, window)
        layout = self.layouts[window]
        seen = (part.as_strided((1, heads, layout.tokens[1], size), part.stride()) for part in (keys, values))
        return fused.attend(q, next(seen), next(seen), layout)[0].transpose(0, 1)

    def _path(self, piece: Piece, places_of_a_row: int) -> np.ndarray:
        positions = np.arange(piece.start + len(piece.tokens))
        lender, lent = self.caches.loans.get(piece.row) or (piece.row, 0)
        return positions + np.where(positions < lent, lender, piece.row) * places_of_a_row

    def attend_singles(self, layer: int, q: Tensor, k: Tensor, v: Tensor, window: int) -> Tensor:
        """All are (tokens, heads, head size)."""
        if self.is_fused:
            keys, values = self.caches.parts[layer :: self.caches.network.spec.layers]
            return fused.decode((q, k, v), keys, values, self.rows, self.positions, window)
        keys, values = self._stored(layer, slice(self.singles), k, v)
        if window not in self.masks:
            self.masks[window] = [self._mask(band, window) for band in self.bands]
        # The heads of a group stand in as positions.
        folded, mixed, log_sums = q.to(self.dtype).unflatten(1, (k.shape[1], -1)), [], []
        for band, (reach, mask) in zip(self.bands, self.masks[window], strict=True):
            seen = keys[band.rows, :, reach].to(self.dtype), values[band.rows, :, reach].to(self.dtype)
            if self.lent:
                found, sums = with_log_sums(folded[band.queries], *seen, attn_mask=mask)
                log_sums.append(sums if band.wanted is None else sums.index_select(0, band.wanted))
            else:
                found = F.scaled_dot_product_attention(folded[band.queries], *seen, attn_mask=mask)
            mixed.append(found if band.wanted is None else found.index_select(0, band.wanted))
        found = (mixed[0] if len(mixed) == 1 else torch.cat(mixed)).flatten(1, 2)
        if self.lent:
            found = self._with_lent(folded.flatten(1, 2), keys, values, found.float(), torch.cat(log_sums))
        return found.to(q.dtype)

    def _with_lent(self, q: Tensor, keys: Tensor, values: Tensor, mixed: Tensor, log_sums: Tensor) -> Tensor:
        """Attention over two parts is the mean of that over each, weighted by the softmax's sums."""
        for row, positions, queries, mask in self.lent:
            seen = (part[row, None, :, :positions].to(self.dtype) for part in (keys, values))
            found, sums = with_log_sums(q[queries].transpose(0, 1)[None], *seen, attn_mask=mask)
            share = (sums[0].T - log_sums[queries].flatten(1)).sigmoid_()[..., None]
            mixed[queries] = mixed[queries].lerp_(found[0].transpose(0, 1).float(), share)
        return mixed


class EveryRow:
    """The cache of a pass with one token for each row. The host need not know where any of them stands.

    A token is stored at its `place`, and sees the keys up to its `position` among the first `reach`.
    """

    def __init__(self, caches: "RowCaches", positions: Tensor, places: Tensor, reach: int) -> None:
        self.caches, self.positions, self.reach = caches, positions, reach
        spec = caches.network.spec
        self.places = places.view(-1, 1, 1, 1).expand(-1, spec.kv_heads, 1, spec.head_dim)
        self.masks: dict[int, Tensor] = {}

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, window: int, kernels: Kernels) -> Tensor:
        """As `KVCache.attend`."""
        keys, values = self.caches.parts[layer :: self.caches.network.spec.layers]
        keys.scatter_(2, self.places, k.transpose(0, 2))
        values.scatter_(2, self.places, v.transpose(0, 2))
        if window not in self.masks:
            self.masks[window] = _hiding(self.positions, 0, self.reach, window, q.dtype)
        # The heads of a group stand in as positions.
        folded = q[0].transpose(0, 1).unflatten(1, (k.shape[1], -1))
        seen = keys[:, :, : self.reach], values[:, :, : self.reach]
        mixed = F.scaled_dot_product_attention(folded, *seen, attn_mask=self.masks[window])
        return mixed.flatten(1, 2).transpose(0, 1)[None]


def _hiding(positions: Tensor, first: int, stop: int, window: int, dtype: torch.dtype) -> Tensor:
    """For a token at each position: what is added to its scores of the keys from `first` to `stop`."""
    back = positions.view(-1, 1, 1, 1) - torch.arange(first, stop, device=positions.device)
    hidden = (back < 0) | (back >= window) if window else back < 0
    return torch.zeros_like(back, dtype=dtype).masked_fill_(hidden, -math.inf)
