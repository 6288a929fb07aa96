"""A CPU's fused attention. It needs no masks, and no copies of the keys that examples share."""

import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.autograd import Function

from snuglm.model.fused import cpu

# A thread takes so many queries of one head of keys. Each time, it copies the keys.
SPAN_QUERIES = 256
WIDEST_TILE, WIDEST_VECTOR = 32, 16


class Layout(NamedTuple):
    spans: Tensor  # As `Span` in the source. The longest tasks come first.
    places: Tensor
    window: int
    most_keys: int


def layout_of(examples: Iterable[tuple[np.ndarray, int]], window: int) -> Layout:
    """Of each example, the places of its keys, and how many of the last are the row's next queries."""
    spans, paths, first, offset = [], [], 0, 0
    for path, own in examples:
        count = -(-own // SPAN_QUERIES)
        for start, stop in ((own * at // count, own * (at + 1) // count) for at in range(count)):
            unseen = max(0, len(path) - own + start - window + 1) if window else 0
            spans.append((first + start, stop - start, offset + unseen, len(path) - own + stop - unseen))
        paths.append(path)
        first, offset = first + own, offset + len(path)
    spans.sort(key=lambda span: -span[1] * (2 * span[3] - span[1]))
    arrays = np.array(spans, np.int64), np.concatenate(paths).astype(np.int64)
    return Layout(
        torch.from_numpy(arrays[0]), torch.from_numpy(arrays[1]), window, max(each[3] for each in spans)
    )


@functools.lru_cache(maxsize=16)
def apart(sizes: tuple[tuple[int, int], ...], window: int) -> Layout:
    """For examples that share nothing, by the numbers of their queries and keys."""
    ends = np.cumsum([keys for _, keys in sizes])
    paths = ((np.arange(end - keys, end), queries) for (queries, keys), end in zip(sizes, ends, strict=True))
    return layout_of(paths, window)


def attend(queries: Tensor, keys: Tensor, values: Tensor, layout: Layout) -> Tensor:
    """All are (rows, heads, positions, head size). Places count on from row to row."""
    return _Attended.apply(queries, keys, values, layout)


def _by_token(x: Tensor) -> Tensor:
    return x.transpose(1, 2).flatten(0, 1)


def _by_head(x: Tensor, like: Tensor) -> Tensor:
    return x.unflatten(0, (len(like), -1)).transpose(1, 2)


def _run(name: str, results: list[Tensor], inputs: tuple[Tensor, ...], layout: Layout, copies: int) -> None:
    """Backward has room for two `copies` of what forward has."""
    q, k, v = map(_by_token, inputs)
    if k.stride() != v.stride() or k.stride(2) != 1:
        k, v = k.contiguous(), v.contiguous()
    (_, heads, size), teams = q.shape, min(torch.get_num_threads(), len(layout.spans) * k.shape[1])
    keys, width = (-(-each // WIDEST_VECTOR) * WIDEST_VECTOR for each in (layout.most_keys, size))
    room = torch.empty(teams, copies * (keys * (2 * width + WIDEST_TILE) + 3 * WIDEST_TILE * width))
    given = q.contiguous(), k, v, *k.stride()[:2], layout.spans, len(layout.spans), layout.places
    cpu.call(
        name, q.dtype, size, teams, *results, *given, heads, k.shape[1], layout.window, room, room.shape[1]
    )


class _Attended(Function):
    @staticmethod
    def forward(ctx: Any, queries: Tensor, keys: Tensor, values: Tensor, layout: Layout) -> Tensor:
        mixed = queries.new_empty(len(queries) * queries.shape[2], queries.shape[1], queries.shape[3])
        _run("attended", [mixed], (queries, keys, values), layout, 1)
        ctx.layout = layout
        ctx.save_for_backward(queries, keys, values)
        return _by_head(mixed, queries)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        inputs, given = ctx.saved_tensors, _by_token(grad).contiguous()
        grads = [torch.empty_like(given), *(torch.zeros(_by_token(inputs[1]).shape) for _ in range(2))]
        _run("attended_backward", [*grads, given], inputs, ctx.layout, 2)
        return *(_by_head(each.to(grad.dtype), grad) for each in grads), None
