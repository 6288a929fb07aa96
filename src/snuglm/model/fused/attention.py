"""A CPU's fused attention. It needs no masks, and no copies of the keys that examples share."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.autograd import Function

from snuglm.config.shape import round_up
from snuglm.model.fused import cpu
from snuglm.model.fused.calling import Argument

# A thread takes up to so many queries of one head of keys, or half its share. Each time, it copies the keys.
SPAN_QUERIES, SHORTEST_SPAN = 256, 16
WIDEST_TILE, WIDEST_VECTOR = 32, 16


class Layout(NamedTuple):
    spans: Tensor  # As `Span` in the source. The longest tasks come first.
    places: Tensor
    window: int
    most_keys: int
    tokens: tuple[int, int]  # The queries and the keys that it is for.
    shares_keys: bool  # False if each key is in exactly one span.


def layout_of(examples: Sequence[tuple[np.ndarray, int]], window: int) -> Layout:
    """Of each example, the places of its keys, and how many of the last are the row's next queries."""
    spans, paths, first, offset = [], [], 0, 0
    shared_out = sum(own for _, own in examples) // torch.get_num_threads()
    longest = max(SHORTEST_SPAN, min(SPAN_QUERIES, shared_out), shared_out // 2)
    for path, own in examples:
        count = -(-own // longest)
        for start, stop in ((own * at // count, own * (at + 1) // count) for at in range(count)):
            unseen = max(0, len(path) - own + start - window + 1) if window else 0
            spans.append((first + start, stop - start, offset + unseen, len(path) - own + stop - unseen))
        paths.append(path)
        first, offset = first + own, offset + len(path)
    spans.sort(key=lambda span: -span[1] * (2 * span[3] - span[1]))
    table, places = np.array(spans, np.int64), np.concatenate(paths).astype(np.int64)
    sizes = int(table[:, 3].max()), (first, int(places.max()) + 1)
    shares_keys = not first == table[:, 3].sum() == sizes[1][1] == len(np.unique(places))
    return Layout(torch.from_numpy(table), torch.from_numpy(places), window, *sizes, shares_keys)


def apart(sizes: tuple[tuple[int, int], ...], window: int) -> Layout:
    """For examples that share nothing, by the numbers of their queries and keys."""
    return _apart(sizes, window, torch.get_num_threads())


@functools.lru_cache(maxsize=16)
def _apart(sizes: tuple[tuple[int, int], ...], window: int, threads: int) -> Layout:
    """`threads` is only for the cache, since the spans depend on it."""
    ends = np.cumsum([keys for _, keys in sizes])
    paths = ((np.arange(end - keys, end), queries) for (queries, keys), end in zip(sizes, ends, strict=True))
    return layout_of([*paths], window)


def attend(queries: Tensor, keys: Tensor, values: Tensor, layout: Layout) -> Tensor:
    """All are (rows, heads, positions, head size). Places count on from row to row."""
    return _Attended.apply(queries, keys, values, layout)


def decode(
    new: Sequence[Tensor], keys: Tensor, values: Tensor, rows: Tensor, positions: Tensor, window: int
) -> Tensor:
    """From one token in each of these `rows` of a cache, which gets their keys and values.

    `new` has the queries, keys and values, each (tokens, heads, head size).
    """
    q, k, v = (each.contiguous() for each in new)
    (count, heads, size), (_, kv_heads, length, _), teams = q.shape, keys.shape, torch.get_num_threads()
    assert keys.is_contiguous() and values.is_contiguous() and keys.shape == values.shape
    assert q.dtype == k.dtype == v.dtype == keys.dtype == values.dtype and keys.shape[3] == size
    assert k.shape == v.shape == (count, kv_heads, size) and heads % kv_heads == 0
    out, room = torch.empty_like(q), q.new_empty(teams, round_up(length, WIDEST_VECTOR), dtype=torch.float32)
    sizes = count, heads, kv_heads, length, window
    cpu.call("decoded", q.dtype, size, teams, out, q, k, v, keys, values, rows, positions, *sizes, room)
    return out


def room_of_a_thread(keys: int, head_size: int) -> int:
    """In numbers, for forward. Backward takes twice as many."""
    keys, width = round_up(keys, WIDEST_VECTOR), round_up(head_size, WIDEST_VECTOR)
    return keys * (2 * width + WIDEST_TILE) + 3 * WIDEST_TILE * width


def _by_token(x: Tensor) -> Tensor:
    return x.transpose(1, 2).flatten(0, 1)


def _by_head(x: Tensor, like: Tensor) -> Tensor:
    return x.unflatten(0, (len(like), -1)).transpose(1, 2)


def _run(name: str, results: list[Argument], inputs: tuple[Tensor, ...], layout: Layout, copies: int) -> None:
    q, k, v = map(_by_token, inputs)
    if k.stride() != v.stride() or k.stride(2) != 1:
        k, v = k.contiguous(), v.contiguous()
    # OpenMP would end the threads that a smaller team leaves out. Unused room is never touched.
    (_, heads, size), teams = q.shape, torch.get_num_threads()
    assert (
        q.dtype == k.dtype == v.dtype
        and k.shape == v.shape
        and k.shape[2] == size
        and heads % k.shape[1] == 0
    )
    assert (len(q), len(k)) == layout.tokens
    room = q.new_empty(teams, copies * room_of_a_thread(layout.most_keys, size), dtype=torch.float32)
    given = q.contiguous(), k, v, k.stride(0), k.stride(1), layout.spans, len(layout.spans), layout.places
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
        shape = ctx.layout.tokens[1], inputs[1].shape[1], grad.shape[3]
        shares = ctx.layout.shares_keys
        new = functools.partial(given.new_zeros, dtype=torch.float32) if shares else given.new_empty
        grads = [torch.empty_like(given), new(shape), new(shape)]
        _run("attended_backward", [*grads, int(shares), given], inputs, ctx.layout, 2)
        return *(_by_head(each.to(grad.dtype), grad) for each in grads), None
