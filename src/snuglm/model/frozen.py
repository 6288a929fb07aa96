"""A matrix that is not trained. It is made dense a piece at a time, where it is used."""

import threading
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from snuglm.config.execution import CPU_PIECE, GPU_PIECE
from snuglm.model.products import add_narrow, addmm, is_own, mm

# With so few rows, reading the weight is all the cost, so it is used in the type it is stored in.
FEW_ROWS = 4
# So many pieces' products are summed in half precision before the sum is widened, which is slow.
NARROW_SUMS = 4
_scratch = threading.local()
# Writes each row of bytes, as a row of weights, into the second argument.
Dequantize = Callable[[Tensor, Tensor], None]


def scratch(purpose: str, count: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Room until the next call for this purpose. On a CPU, fresh memory would be faulted in every time."""
    if device.type != "cpu":
        return torch.empty(count, dtype=dtype, device=device)
    held, size = vars(_scratch), count * dtype.itemsize
    if purpose not in held or len(held[purpose]) < size:
        with torch.inference_mode(False):
            held[purpose] = torch.empty(size, dtype=torch.uint8, device=device)
    return held[purpose][:size].view(dtype)


def cast(rows: Tensor, dtype: torch.dtype) -> Tensor:
    """Valid until the next call."""
    if rows.dtype == dtype:
        return rows
    return scratch("piece", rows.numel(), dtype, rows.device).view(rows.shape).copy_(rows)


class FrozenWeight:
    """Backward keeps this handle and not the dense matrix, and asks for the pieces again.

    A subclass says where the rows come from. `dtype` is the type that holds them exactly. All are cut
    into the same pieces, so that where a matrix waits does not change how its products are rounded.
    """

    has_rows = True  # Otherwise it only stands in for the products.

    def __init__(self, shape: tuple[int, int], dtype: torch.dtype, device: torch.device) -> None:
        self.shape, self.dtype, self.device = shape, dtype, device

    def rows(self, start: int, stop: int, dtype: torch.dtype, use: str) -> Tensor:
        """Some rows on the device, valid until the next call. `use` tells a streamer what will come next."""
        raise NotImplementedError

    @property
    def rows_per_piece(self) -> int:
        elements = CPU_PIECE if self.device.type == "cpu" else GPU_PIECE
        return max(1, elements // self.shape[1] // 64) * 64

    def pieces(self, dtype: torch.dtype, use: str) -> Iterator[tuple[slice, Tensor]]:
        """Each is valid until the next is asked for."""
        for start in range(0, self.shape[0], self.rows_per_piece):
            stop = min(start + self.rows_per_piece, self.shape[0])
            yield slice(start, stop), self.rows(start, stop, dtype, use)

    @property
    def is_one_piece(self) -> bool:
        return self.rows_per_piece >= self.shape[0]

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
        if self.is_one_piece:
            return mm(x, next(self.pieces(x.dtype, "linear"))[1].T)
        out = x.new_empty(len(x), self.shape[0])
        for rows, piece in self.pieces(x.dtype, "linear"):
            # macOS 14 would write nothing into the view. Onto itself, a tensor is not copied.
            out[:, rows] = mm(x, piece.T, out[:, rows] if x.is_cpu or x.is_cuda else None)
        return out

    def times(self, x: Tensor, total: Tensor | None = None) -> Tensor:
        """x @ W, added to `total` if given, outside autograd."""
        wide: Tensor | None = None
        for number, (rows, piece) in enumerate(self.pieces(x.dtype, "times")):
            if total is None:
                total = mm(x[:, rows], piece)
            elif number and number % NARROW_SUMS == 0 and x.dtype != torch.float32:
                wide = total.float() if wide is None else add_narrow(wide, total)
                torch.mm(x[:, rows], piece, out=total)
            else:
                total = addmm(total, x[:, rows], piece)
        assert total is not None
        return total if wide is None else total.copy_(add_narrow(wide, total))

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

    def rows(self, start: int, stop: int, dtype: torch.dtype, use: str) -> Tensor:
        return cast(self.stored[start:stop], dtype)

    def dense(self, dtype: torch.dtype) -> Tensor:
        return self.stored.to(dtype)

    def linear(self, x: Tensor) -> Tensor:
        whole = self._is_read_whole(x) or (x.dtype == self.dtype and self.is_one_piece)
        return mm(x, self.stored.T) if whole else super().linear(x)

    def times(self, x: Tensor, total: Tensor | None = None) -> Tensor:
        whole = total is None and is_own(x) and self._is_read_whole(x)
        return mm(x, self.stored) if whole else super().times(x, total)

    def _is_read_whole(self, x: Tensor) -> bool:
        """The own products convert a weight as they read it."""
        suits = x.dtype == self.dtype or (is_own(x) and is_own(self.stored))
        return suits and torch.is_inference_mode_enabled()

    def part(self, start: int, stop: int) -> FrozenWeight:
        return DenseWeight(self.stored[start:stop])


class QuantizedWeight(FrozenWeight):
    """Each row of `blocks`, which may be on the device or streamed, holds `block` weights in row order."""

    def __init__(
        self, shape: tuple[int, int], blocks: FrozenWeight, block: int, dequantize: Dequantize
    ) -> None:
        super().__init__(shape, torch.float32, blocks.device)
        self.blocks, self.block, self.dequantize = blocks, block, dequantize

    def rows(self, start: int, stop: int, dtype: torch.dtype, use: str) -> Tensor:
        first, last = start * self.shape[1], stop * self.shape[1]
        blocks = self.blocks.rows(first // self.block, -(-last // self.block), torch.uint8, use)
        flat = scratch("piece", len(blocks) * self.block, dtype, self.device)
        self.dequantize(blocks, flat.view(-1, self.block))
        return flat[first % self.block :][: last - first].view(stop - start, self.shape[1])


class _Part(FrozenWeight):
    def __init__(self, whole: FrozenWeight, start: int, stop: int) -> None:
        super().__init__((stop - start, whole.shape[1]), whole.dtype, whole.device)
        self.whole, self.start = whole, start

    def rows(self, start: int, stop: int, dtype: torch.dtype, use: str) -> Tensor:
        return self.whole.rows(self.start + start, self.start + stop, dtype, use)


def dense(weight: Tensor | FrozenWeight, dtype: torch.dtype) -> Tensor:
    return weight.to(dtype) if isinstance(weight, Tensor) else weight.dense(dtype)
