"""A matrix that is not trained. It is made dense a piece at a time, where it is used."""

import threading
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from snuglm.config.execution import CPU_PIECE, GPU_PIECE

# With so few rows, reading the weight is all the cost, so it is used in the type it is stored in.
FEW_ROWS = 4
_scratch = threading.local()


def scratch(purpose: str, count: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Room until the next call for this purpose. On a CPU, fresh memory would be faulted in every time."""
    if device.type != "cpu":
        return torch.empty(count, dtype=dtype, device=device)
    held, size = vars(_scratch), count * dtype.itemsize
    if purpose not in held or len(held[purpose]) < size:
        with torch.inference_mode(False):
            held[purpose] = torch.empty(size, dtype=torch.uint8, device=device)
    return held[purpose][:size].view(dtype)


class FrozenWeight:
    """Backward keeps this handle and not the dense matrix, and asks for the pieces again.

    A subclass says where the rows come from. `dtype` is the type that holds them exactly.
    """

    def __init__(self, shape: tuple[int, int], dtype: torch.dtype, device: torch.device) -> None:
        self.shape, self.dtype, self.device = shape, dtype, device

    def rows(self, start: int, stop: int, use: str) -> Tensor:
        """Some rows on the device, valid until the next call. `use` tells a streamer what will come next."""
        raise NotImplementedError

    def rows_per_piece(self, dtype: torch.dtype) -> int:
        elements = CPU_PIECE if self.device.type == "cpu" else GPU_PIECE
        return max(1, elements // self.shape[1] // 64) * 64

    def pieces(self, dtype: torch.dtype, use: str) -> Iterator[tuple[slice, Tensor]]:
        """Each is valid until the next is asked for."""
        step = self.rows_per_piece(dtype)
        for start in range(0, self.shape[0], step):
            stop = min(start + step, self.shape[0])
            piece = self.rows(start, stop, use)
            if piece.dtype != dtype:
                piece = scratch("cast", piece.numel(), dtype, self.device).view(piece.shape).copy_(piece)
            yield slice(start, stop), piece

    def is_one_piece(self, dtype: torch.dtype) -> bool:
        return self.rows_per_piece(dtype) >= self.shape[0]

    def dense(self, dtype: torch.dtype) -> Tensor:
        whole = torch.empty(self.shape, dtype=dtype, device=self.device)
        for rows, piece in self.pieces(dtype, "dense"):
            whole[rows] = piece
        return whole

    def linear(self, x: Tensor) -> Tensor:
        """x @ W.T, outside autograd."""
        if (
            len(x) <= FEW_ROWS
            and self.dtype not in (x.dtype, torch.float32)
            and torch.is_inference_mode_enabled()
        ):
            return self.linear(x.to(self.dtype)).to(x.dtype)
        if self.is_one_piece(x.dtype):
            return F.linear(x, next(self.pieces(x.dtype, "linear"))[1])
        out = x.new_empty(len(x), self.shape[0])
        for rows, piece in self.pieces(x.dtype, "linear"):
            if x.is_cpu:
                torch.mm(x, piece.T, out=out[:, rows])
            else:  # macOS 14 would write nothing into the view.
                out[:, rows] = x @ piece.T
        return out

    def times(self, x: Tensor, total: Tensor | None = None) -> Tensor:
        """x @ W, added to `total` if given, outside autograd."""
        if x.dtype != torch.float32 and not self.is_one_piece(x.dtype):  # Many pieces are summed in fp32.
            wide = torch.zeros(len(x), self.shape[1], device=x.device) if total is None else total.float()
            for rows, piece in self.pieces(x.dtype, "times"):
                wide += x[:, rows] @ piece
            return wide.to(x.dtype)
        for rows, piece in self.pieces(x.dtype, "times"):
            total = x[:, rows] @ piece if total is None else total.addmm_(x[:, rows], piece)
        assert total is not None
        return total

    def lookup(self, ids: Tensor) -> Tensor:
        """The rows of flat ids, in fp32."""
        return F.embedding(ids, self.dense(self.dtype)).float()

    def part(self, start: int, stop: int) -> "FrozenWeight":
        """Some of the rows as a matrix of their own, such as one expert's."""
        return _Part(self, start, stop)


class DenseWeight(FrozenWeight):
    """Held on the device as it is stored."""

    def __init__(self, stored: Tensor) -> None:
        super().__init__((stored.shape[0], stored.shape[1]), stored.dtype, stored.device)
        self.stored = stored

    def rows(self, start: int, stop: int, use: str) -> Tensor:
        return self.stored[start:stop]

    def rows_per_piece(self, dtype: torch.dtype) -> int:
        return self.shape[0] if dtype == self.dtype else super().rows_per_piece(dtype)

    def dense(self, dtype: torch.dtype) -> Tensor:
        return self.stored.to(dtype)

    def linear(self, x: Tensor) -> Tensor:
        return F.linear(x, self.stored) if x.dtype == self.dtype else super().linear(x)

    def part(self, start: int, stop: int) -> FrozenWeight:
        return DenseWeight(self.stored[start:stop])


class QuantizedWeight(FrozenWeight):
    """Each row of `blocks`, which may be on the device or streamed, holds `block` weights in row order."""

    def __init__(
        self, shape: tuple[int, int], blocks: FrozenWeight, block: int, dequantize: Callable[[Tensor], Tensor]
    ) -> None:
        super().__init__(shape, torch.float32, blocks.device)
        self.blocks, self.block, self.dequantize = blocks, block, dequantize

    def rows(self, start: int, stop: int, use: str) -> Tensor:
        first, last = start * self.shape[1], stop * self.shape[1]
        flat = self.dequantize(self.blocks.rows(first // self.block, -(-last // self.block), use)).view(-1)
        return flat[first % self.block :][: last - first].view(stop - start, self.shape[1])


class _Part(FrozenWeight):
    def __init__(self, whole: FrozenWeight, start: int, stop: int) -> None:
        super().__init__((stop - start, whole.shape[1]), whole.dtype, whole.device)
        self.whole, self.start = whole, start

    def rows(self, start: int, stop: int, use: str) -> Tensor:
        return self.whole.rows(self.start + start, self.start + stop, use)


def dense(weight: Tensor | FrozenWeight, dtype: torch.dtype) -> Tensor:
    return weight.to(dtype) if isinstance(weight, Tensor) else weight.dense(dtype)
