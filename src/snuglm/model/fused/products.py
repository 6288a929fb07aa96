"""A CPU's own matrix products. They need no copy of a factor in another type, and no kernel for a shape."""

import struct
from collections.abc import Sequence

import torch
from torch import Tensor

from snuglm.model.fused import cpu

# a @ (scale * b)
Term = tuple[Tensor, Tensor, float]
MOST_TERMS = 8
SIZES = {torch.float32: 4, torch.bfloat16: 2}
_LAYOUTS = [struct.Struct("11q" + "9qd" * count) for count in range(MOST_TERMS + 1)]


def summed(out: Tensor, terms: Sequence[Term], dtype: torch.dtype, addend: Tensor | None = None) -> Tensor:
    """Writes `addend` and the terms' sum into `out`. The factors are rounded to `dtype`, and the sum once.

    `addend` may be `out`, or one row for all.
    """
    (rows, columns), fields, kept = out.shape, list[float](), []
    for a, b, scale in terms:
        if 1 not in a.stride():
            kept.append(a := a.contiguous())
        if 1 not in b.stride():
            kept.append(b := b.contiguous())
        depth, (down, across) = b.shape[0], b.stride()
        assert a.shape == (rows, depth) and b.shape[1] == columns
        first, second = (a.data_ptr(), SIZES[a.dtype]), (b.data_ptr(), SIZES[b.dtype])
        fields += (*first, *a.stride(), *second, across, down, depth, scale)
    added = (0, 0, 0, 0) if addend is None else _by_rows(addend.expand(rows, columns))
    packed = _LAYOUTS[len(terms)].pack(*_by_rows(out), *added, rows, columns, len(terms), *fields)
    cpu.call_with_struct("products", dtype, packed)
    return out


def _by_rows(x: Tensor) -> tuple[int, ...]:
    down, across = x.stride()
    assert across == 1 or x.shape[1] <= 1
    return x.data_ptr(), SIZES[x.dtype], down, 1
