"""The keys and values of many sequences in one tensor for each layer, so that one pass serves them all."""

import contextlib
import functools
import itertools
import math
import mmap
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from snuglm.model.attention import KVCache
from snuglm.model.caches import Caches, Piece
from snuglm.model.loans import Loans
from snuglm.model.shapes import size_above
from snuglm.model.together import Together, fewest_lent

if TYPE_CHECKING:
    from snuglm.model.causal_lm import CausalLM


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


def _move(parts: list[Tensor], few_shapes: bool, source: int, target: int, positions: slice) -> None:
    if positions.stop > (positions.start or 0):
        positions = slice(size_above(positions.stop)) if few_shapes else positions
        for part in parts:
            part[target, :, positions] = part[source, :, positions]


class _Borrowing(KVCache):
    """A row whose first positions are another's."""

    def __init__(self, own: KVCache, lender: KVCache, lent: int) -> None:
        self.keys, self.values, self.capacity, self.length = own.keys, own.values, own.capacity, own.length
        self.lender, self.lent = lender, lent

    def extend(self, layer: int, keys: Tensor, values: Tensor, window: int) -> tuple[Tensor, Tensor]:
        own, first = super().extend(layer, keys, values, window), (self.lender.keys, self.lender.values)
        keys, values = (
            torch.cat([lent[layer][:, :, : self.lent], rest[:, :, self.lent :]], 2)
            for lent, rest in zip(first, own, strict=True)
        )
        return keys, values


class RowCaches(Caches):
    shares = True

    def __init__(self, network: "CausalLM", context: int, device: torch.device) -> None:
        super().__init__(network, context, device)
        # The keys of every layer, then the values: each (rows, heads, positions, head size).
        self.parts = [torch.empty(0)] * 2 * network.spec.layers
        fewest = fewest_lent(network.spec, device.type == "cpu" and not network.kernels.few_shapes)
        self.loans = Loans(fewest, functools.partial(_move, self.parts, network.kernels.few_shapes))

    def resize(self, rows: int, length: int, kept: Sequence[tuple[int, int]]) -> None:
        self.loans.keep(len(self.rows), kept)
        spec, self.rows = self.network.spec, []
        # One part at a time, so that the cache is never held twice.
        for at, old in enumerate(self.parts):
            new = _zeros((rows, spec.kv_heads, length, spec.head_dim), self.network.dtype, self.device)
            for row, (source, count) in enumerate(kept):
                count = size_above(count) if self.network.kernels.few_shapes else count
                if count := min(count, length, old.shape[2]):
                    own = slice(self.loans.borrowed(row), count)
                    new[row, :, own] = old[source, :, own]
            self.parts[at] = new
        views = ([part[row : row + 1] for part in self.parts] for row in range(rows))
        self.rows = [KVCache.over(each[: spec.layers], each[spec.layers :]) for each in views]

    def copy(self, source: int, target: int, count: int) -> None:
        self.loans.share(source, target, count)

    def one(self, piece: Piece) -> KVCache:
        self.loans.vacate(piece.row, piece.start)
        if len(piece.tokens) == 1:  # Alone, it would join the two parts again for every token.
            self.loans.repay(piece.row)
        cache: KVCache = super().one(piece)
        if loan := self.loans.get(piece.row):
            return _Borrowing(cache, self.rows[loan.lender], loan.positions)
        return cache

    def hidden(self, pieces: Sequence[Piece]) -> Tensor:
        if len(pieces) == 1:
            return super().hidden(pieces)
        if self.network.kernels.few_shapes and any(len(piece.tokens) > 1 for piece in pieces):
            runs = itertools.groupby(pieces, lambda piece: len(piece.tokens) > 1 and piece.row + 1)
            return torch.cat([self.hidden(list(run)) for _, run in runs])
        together = Together(self, pieces)
        hidden = self.network.hidden(together.tokens[None], cache=together, where=together.outputs)
        return hidden[: sum(piece.outputs for piece in pieces)]
