"""Polyak steps by a CPU's own kernel, for one process."""

import struct
from collections.abc import Collection

import torch

from snuglm.model.fused import cpu
from snuglm.optim.base import Update
from snuglm.optim.polyak import COEFFICIENTS, EPS, Polyak, is_second

_AIMED = struct.Struct("7qd")


class FusedPolyak(Polyak):
    def step(self, update: Update, names: Collection[str] | None = None) -> None:
        assert len(names or self.trainables) == len(self.trainables)
        if not update.keep:
            return
        count = float(self.counts.add_(1)[0])
        kept, packed, numbers = [], bytearray(), 0
        for name, each in self.trainables.items():
            tensors = (
                each.parameter,
                each.grad.contiguous(),
                self.state[name]["mean"],
                self.state[name]["square"],
            )
            assert all(x.dtype == torch.float32 and x.is_contiguous() for x in tensors)
            (rows, columns), second = each.parameter.shape, is_second(name)
            packed += _AIMED.pack(*(x.data_ptr() for x in tensors), rows, columns, second, self.rate_of(name))
            numbers = max(numbers, second * (rows + 5 * columns) * columns)
            kept.append(tensors)
        moments = [*self.betas, *(1 - beta**count for beta in self.betas), float(update.divisor), EPS]
        teams, falls = torch.get_num_threads(), torch.empty(len(kept), dtype=torch.float64)
        matrices = torch.frombuffer(packed, dtype=torch.uint8), len(kept)
        terms = torch.tensor(moments), torch.tensor(COEFFICIENTS), len(COEFFICIENTS)
        length, room = (float(self.most_fall(update)), float(update.rate)), torch.empty(teams, numbers)
        cpu.call("polyak", torch.float32, teams, *matrices, *terms, *length, falls, room, numbers)
