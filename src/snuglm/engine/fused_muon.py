"""Muon by a CPU's own kernels, for one process and fp32 weights."""

import struct
from collections.abc import Collection, Iterable

import torch

from snuglm.config.shape import round_up
from snuglm.model.fused import cpu
from snuglm.model.fused.attention import WIDEST_VECTOR
from snuglm.optim.base import Optimizer, Update
from snuglm.optim.muon import Muon

# A matrix of up to so many numbers is one thread's. The threads share a larger one.
MOST_OF_A_THREAD = 2**18
_MOVED = struct.Struct("5q2d")


def _room(rows: int, columns: int, product_bytes: int) -> int:
    """In fp32 numbers."""
    narrow = rows * columns + 2 * min(rows, columns) ** 2
    return round_up(rows * columns + narrow * product_bytes / 4, WIDEST_VECTOR)


def room_bytes(shapes: Iterable[tuple[int, int]], product_bytes: int, threads: int) -> int:
    return max(
        4 * _room(rows, columns, product_bytes) * (threads if rows * columns <= MOST_OF_A_THREAD else 1)
        for rows, columns in shapes
    )


class FusedMuon(Muon):
    def step(self, update: Update, names: Collection[str] | None = None) -> None:
        if not update.keep:
            return
        names = sorted(names or self.trainables, key=self._size, reverse=True)
        large = sum(self._size(name) > MOST_OF_A_THREAD for name in names)
        self._moved(names[:large], 1, update)
        self._moved(names[large:], torch.get_num_threads() if len(names) > large + 1 else 1, update)

    def portions(self, count: int) -> list[list[str]]:
        return Optimizer.portions(self, count)

    def _size(self, name: str) -> int:
        return self.trainables[name].parameter.numel()

    def _moved(self, names: list[str], teams: int, update: Update) -> None:
        if not names:
            return
        kept, packed, numbers = [], bytearray(), 0
        for name in names:
            each = self.trainables[name]
            tensors = each.weight, each.grad.contiguous(), self.state[name]["momentum"]
            assert all(x.dtype == torch.float32 and x.is_contiguous() for x in tensors)
            (rows, columns), rates = each.parameter.shape, (each.lr * update.rate, each.weight_decay)
            packed += _MOVED.pack(*(x.data_ptr() for x in tensors), rows, columns, *rates)
            numbers = max(numbers, _room(rows, columns, self.dtype.itemsize))
            kept.append(tensors)
        matrices = torch.frombuffer(packed, dtype=torch.uint8), len(names)
        terms = float(update.divisor), self.momentum, torch.tensor(self.coefficients), len(self.coefficients)
        cpu.call("muon", self.dtype, teams, *matrices, *terms, torch.empty(teams, numbers), numbers)
