"""Sharing work out evenly."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

T = TypeVar("T")
TRADES, MOST_TRADED = 4, 32


def dealt(items: Iterable[T], size: Callable[[T], float], count: int) -> list[list[T]]:
    """So many heaps of about equal size, each in the order given. Some may be empty."""
    listed, heaps, totals = list(items), [list[int]() for _ in range(count)], [0.0] * count
    sizes = [size(item) for item in listed]
    for at in sorted(range(len(listed)), key=lambda at: -sizes[at]):
        least = totals.index(min(totals))
        heaps[least].append(at)
        totals[least] += sizes[at]
    return [[listed[at] for at in sorted(heap)] for heap in heaps]


def evened(sizes: Sequence[float], count: int) -> list[list[int]]:
    """The places of `sizes` in heaps. A few are dealt unevenly, so the largest and the smallest trade."""
    heaps = dealt(range(len(sizes)), sizes.__getitem__, count)
    for _ in range(TRADES * (len(sizes) <= MOST_TRADED)):
        totals = [sum(sizes[at] for at in heap) for heap in heaps]
        large, small = heaps[totals.index(max(totals))], heaps[totals.index(min(totals))]
        gap = max(totals) - min(totals)
        left = {(a, b): abs(gap - 2 * (sizes[a] - sizes[b])) for a, b in itertools.product(large, small)}
        if min(left.values(), default=gap) >= gap:
            break
        a, b = min(left, key=left.__getitem__)
        large[large.index(a)], small[small.index(b)] = b, a
    return [sorted(heap) for heap in heaps]
