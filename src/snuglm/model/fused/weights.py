"""Products with a weight by a CPU's own kernel, in which an adapter is one more term of the sum.

A weight that comes in pieces gives the same bits as one that is whole.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from snuglm.model.frozen import DenseWeight, FrozenWeight
from snuglm.model.fused.products import MOST_TERMS, SIZES, Term, summed


def _whole(weight: Tensor | FrozenWeight, dtype: torch.dtype) -> Tensor | None:
    if isinstance(weight, Tensor):
        return weight if weight.dtype in SIZES else weight.to(dtype)
    return weight.stored if isinstance(weight, DenseWeight) and weight.dtype in SIZES else None


def _in_fp32(out: Tensor) -> Tensor:
    return out if out.dtype == torch.float32 else torch.empty_like(out, dtype=torch.float32)


def linear(x: Tensor, weight: Tensor | FrozenWeight, bias: Tensor | None, more: Sequence[Term]) -> Tensor:
    """x @ weight.T, with the bias and `more` added."""
    out, bias = x.new_empty(x.shape[0], weight.shape[0]), None if bias is None else bias.float().contiguous()
    if (whole := _whole(weight, x.dtype)) is not None:
        return summed(out, [(x, whole.T, 1.0), *more], x.dtype, bias)
    assert isinstance(weight, FrozenWeight)
    for rows, piece in weight.pieces(x.dtype, "linear"):
        terms = [(x, piece.T, 1.0), *((a, b[:, rows], scale) for a, b, scale in more)]
        summed(out[:, rows], terms, x.dtype, None if bias is None else bias[rows])
    return out


def times(out: Tensor, pairs: Sequence[tuple[Tensor, Tensor | FrozenWeight]], more: Sequence[Term]) -> Tensor:
    """Writes the sum of each x @ weight, and of `more`, into `out`."""
    assert len(pairs) + len(more) <= MOST_TERMS
    terms, so_far = list[Term](), None
    for number, (x, weight) in enumerate(pairs, 1):
        if (whole := _whole(weight, out.dtype)) is not None:
            terms.append((x, whole, 1.0))
            continue
        assert isinstance(weight, FrozenWeight)
        for rows, piece in weight.pieces(out.dtype, "times"):
            terms.append((x[:, rows], piece, 1.0))
            if number < len(pairs) or rows.stop < weight.shape[0]:  # The next piece will take its place.
                wide = _in_fp32(out) if so_far is None else so_far
                terms, so_far = [], summed(wide, terms, out.dtype, so_far)
    return summed(out, [*terms, *more], out.dtype, so_far)
