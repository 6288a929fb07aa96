"""A thread for each core, each running whole passes by itself.

PyTorch divides every operator among the cores, which then wait for each other and read from each other's
caches thousands of times in a step. Lanes meet three times.
"""

import functools
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor, wait
from typing import TypeVar

import torch

T, R = TypeVar("T"), TypeVar("R")


@functools.cache
def _pool(count: int) -> ThreadPoolExecutor:
    started, threads = threading.Barrier(count), torch.get_num_threads()

    def keep_to_one_core(_: int) -> None:
        torch.get_num_threads()  # A thread's first call takes up the process's setting.
        torch.set_num_threads(1)
        started.wait()

    pool = ThreadPoolExecutor(count, "lane")
    list(pool.map(keep_to_one_core, range(count)))
    torch.set_num_threads(threads)  # For the threads that are yet to start.
    return pool


def in_lanes(count: int, work: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """The results in order. Nothing is still running when a failure is raised."""
    futures = [_pool(count).submit(work, item) for item in items]
    wait(futures)
    return [future.result() for future in futures]


def dealt(items: Iterable[T], size: Callable[[T], float], count: int) -> list[list[T]]:
    """So many heaps of about equal size, each in the order given. Some may be empty."""
    listed, heaps, totals = list(items), [list[int]() for _ in range(count)], [0.0] * count
    sizes = [size(item) for item in listed]
    for at in sorted(range(len(listed)), key=lambda at: -sizes[at]):
        least = totals.index(min(totals))
        heaps[least].append(at)
        totals[least] += sizes[at]
    return [[listed[at] for at in sorted(heap)] for heap in heaps]
