"""The keys and values of many sequences in one tensor for each layer, so that one pass serves them all."""

import contextlib
import itertools
import math
import mmap
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor

from snuglm.config.execution import Kernels
from snuglm.model.attention import MOST_WIDENED_KEYS, KVCache
from snuglm.model.caches import Caches, Piece
from snuglm.model.shapes import size_above, size_below

if TYPE_CHECKING:
    from snuglm.model.causal_lm import CausalLM

# On a CPU, another call of attention costs about as much as reading so many masked keys.
CALL_ELEMENTS = 2**15


def _zeros(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Unused places are read behind a mask, so they must be finite. A CPU pays only for the pages in use."""
    if device.type != "cpu":
        return torch.zeros(shape, dtype=dtype, device=device)
    size = math.prod(shape) * dtype.itemsize
    if sys.platform == "linux":  # A shared page would be paid for once it is read, and a huge one as a whole.
        pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
        with contextlib.suppress(OSError):
            pages.madvise(mmap.MADV_NOHUGEPAGE)
    else:
        pages = mmap.mmap(-1, size)
    return torch.frombuffer(pages, dtype=dtype).view(shape)


class RowCaches(Caches):
    shares = True

    def __init__(self, network: "CausalLM", context: int, device: torch.device) -> None:
        super().__init__(network, context, device)
        # The keys of every layer, then the values: each (rows, heads, positions, head size).
        self.parts = [torch.empty(0)] * 2 * network.spec.layers

    def resize(self, rows: int, length: int, kept: Sequence[tuple[int, int]]) -> None:
        spec, self.rows = self.network.spec, []
        # One part at a time, so that the cache is never held twice.
        for at, old in enumerate(self.parts):
            new = _zeros((rows, spec.kv_heads, length, spec.head_dim), self.network.dtype, self.device)
            for row, (source, count) in enumerate(kept):
                if count := min(self._rounded(count), length, old.shape[2]):
                    new[row, :, :count] = old[source, :, :count]
            self.parts[at] = new
        views = ([part[row : row + 1] for part in self.parts] for row in range(rows))
        self.rows = [KVCache.over(each[: spec.layers], each[spec.layers :]) for each in views]

    def copy(self, source: int, target: int, count: int) -> None:
        count = self._rounded(count)
        for part in self.parts:
            part[target, :, :count] = part[source, :, :count]

    def _rounded(self, count: int) -> int:
        return size_above(count) if self.network.kernels.few_shapes else count

    def hidden(self, pieces: Sequence[Piece]) -> Tensor:
        if len(pieces) == 1:
            return super().hidden(pieces)
        if self.network.kernels.few_shapes and any(len(piece.tokens) > 1 for piece in pieces):
            runs = itertools.groupby(pieces, lambda piece: len(piece.tokens) > 1 and piece.row + 1)
            return torch.cat([self.hidden(list(run)) for _, run in runs])
        together = Together(self, pieces)
        hidden = self.network.hidden(together.tokens[None], cache=together, where=together.outputs)
        return hidden[: sum(piece.outputs for piece in pieces)]


@dataclass(frozen=True)
class _Band:
    """Neighbouring rows that attend in one call, each from one new token. Idle rows among them do too."""

    rows: slice
    queries: slice | Tensor  # Which of the pass's tokens each row is given.
    wanted: Tensor | None  # The rows of those tokens, if not all.
    starts: list[int]


class Together:
    """The cache of one pass over several pieces, laid end to end: single tokens first, in the rows' order."""

    def __init__(self, caches: RowCaches, pieces: Sequence[Piece]) -> None:
        self.caches, self.device, few_shapes = caches, caches.device, caches.network.kernels.few_shapes
        singles = sorted(piece for piece in pieces if len(piece.tokens) == 1)
        while few_shapes and size_below(len(singles)) != len(singles):
            singles.append(singles[-1])  # It writes the same keys to the same place.
        self.longer = [piece for piece in pieces if len(piece.tokens) > 1]
        laid, self.singles = singles + self.longer, len(singles)
        places = [(token, each.row, each.start + at) for each in laid for at, token in enumerate(each.tokens)]
        self.tokens, self.rows, self.positions = map(self._on_device, zip(*places, strict=True))
        ends = {row: at + 1 for at, (_, row, _) in enumerate(places)}
        outputs = [at for each in pieces for at in range(ends[each.row] - each.outputs, ends[each.row])]
        self.outputs = self._on_device(outputs + [0] * (len(singles) - len(outputs)) * few_shapes)
        self.bands, first = [], 0
        for group in self._groups(singles):
            self.bands.append(self._band(group, first))
            first += len(group)
        self.masks: dict[int, list[tuple[slice, Tensor | None]]] = {}

    def _on_device(self, numbers: Sequence[int]) -> Tensor:
        return torch.tensor(numbers, dtype=torch.long).to(self.device)

    def _groups(self, singles: list[Piece]) -> list[list[Piece]]:
        """A GPU takes one call. A CPU takes another where that spares it enough padding."""
        spec = self.caches.network.spec
        allowed = CALL_ELEMENTS / (spec.kv_heads * spec.head_dim) if self.device.type == "cpu" else math.inf
        groups: list[list[Piece]] = []
        area = longest = 0
        for piece in singles:
            longest = max(longest, piece.start + 1)
            grown = (piece.row + 1 - groups[-1][0].row) * longest if groups else 0
            if groups and grown - area - piece.start <= allowed:
                groups[-1].append(piece)
                area = grown
            else:
                groups.append([piece])
                area = longest = piece.start + 1
        return groups

    def _band(self, group: list[Piece], first: int) -> _Band:
        rows = range(group[0].row, group[-1].row + 1)
        if self.caches.network.kernels.few_shapes:
            rows = range(len(self.caches.rows))
        if [piece.row for piece in group] == list(rows):
            queries = slice(first, first + len(group))
            return _Band(slice(rows.start, rows.stop), queries, None, [piece.start for piece in group])
        own = {piece.row: at for at, piece in enumerate(group)}
        given = [own.get(row, 0) for row in rows]
        return _Band(
            slice(rows.start, rows.stop),
            self._on_device([first + at for at in given]),
            self._on_device([piece.row - rows.start for piece in group]),
            [group[at].start for at in given],
        )

    def _mask(self, band: _Band, window: int, dtype: torch.dtype) -> tuple[slice, Tensor | None]:
        """The positions that the band reads, and what hides the others' from each row."""
        first, stop = max(0, min(band.starts) - window + 1) if window else 0, max(band.starts) + 1
        if self.caches.network.kernels.few_shapes:
            first, stop = 0, min(size_above(stop), self.caches.rows[0].capacity)
        elif len(set(band.starts)) == 1:
            return slice(first, stop), None
        return slice(first, stop), _hiding(self._on_device(band.starts), first, stop, window, dtype)

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, window: int, kernels: Kernels) -> Tensor:
        """As `KVCache.attend`."""
        mixed, at = [], self.singles
        if self.singles:
            queries, keys, values = (part[0, :, :at].transpose(0, 1) for part in (q, k, v))
            mixed.append(self.attend_singles(layer, queries, keys, values, window))
        for piece in self.longer:
            own = slice(at, at := at + len(piece.tokens))
            found = self.caches.one(piece).attend(
                layer, q[:, :, own], k[:, :, own], v[:, :, own], window, kernels
            )
            mixed.append(found[0].transpose(0, 1))
        return (mixed[0] if len(mixed) == 1 else torch.cat(mixed)).transpose(0, 1)[None]

    def attend_singles(self, layer: int, q: Tensor, k: Tensor, v: Tensor, window: int) -> Tensor:
        """All are (tokens, heads, head size)."""
        keys, values = self.caches.parts[layer :: self.caches.network.spec.layers]
        places = self.rows[: self.singles], self.positions[: self.singles]
        keys.transpose(1, 2).index_put_(places, k)
        values.transpose(1, 2).index_put_(places, v)
        # A CPU is faster in fp32, even with the keys to widen, while they are few.
        dtype = torch.float32 if q.is_cpu and keys.shape[2] <= MOST_WIDENED_KEYS else q.dtype
        if window not in self.masks:
            self.masks[window] = [self._mask(band, window, dtype) for band in self.bands]
        # The heads of a group stand in as positions.
        folded, mixed = q.to(dtype).unflatten(1, (k.shape[1], -1)), []
        for band, (reach, mask) in zip(self.bands, self.masks[window], strict=True):
            seen = keys[band.rows, :, reach].to(dtype), values[band.rows, :, reach].to(dtype)
            found = F.scaled_dot_product_attention(folded[band.queries], *seen, attn_mask=mask)
            mixed.append(found if band.wanted is None else found.index_select(0, band.wanted))
        return (mixed[0] if len(mixed) == 1 else torch.cat(mixed)).flatten(1, 2).to(q.dtype)


class EveryRow:
    """The cache of a pass with one token for each row. The host need not know where any of them stands.

    A token is stored at its `place`, and sees the keys up to its `position` among the first `reach`.
    """

    def __init__(self, caches: RowCaches, positions: Tensor, places: Tensor, reach: int) -> None:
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
