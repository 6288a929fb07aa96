"""Sharing work out evenly."""

from collections.abc import Callable, Iterable
from typing import TypeVar

T = TypeVar("T")


def dealt(items: Iterable[T], size: Callable[[T], float], count: int) -> list[list[T]]:
    """So many heaps of about equal size, each in the order given. Some may be empty."""
    listed, heaps, totals = list(items), [list[int]() for _ in range(count)], [0.0] * count
    sizes = [size(item) for item in listed]
    for at in sorted(range(len(listed)), key=lambda at: -sizes[at]):
        least = totals.index(min(totals))
        heaps[least].append(at)
        totals[least] += sizes[at]
    return [[listed[at] for at in sorted(heap)] for heap in heaps]
