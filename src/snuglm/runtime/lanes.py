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

from snuglm.runtime.host import share_one_heap

T = TypeVar("T")
R = TypeVar("R")


@functools.cache
def _pool(count: int) -> ThreadPoolExecutor:
    started, threads = threading.Barrier(count), torch.get_num_threads()

    def keep_to_one_core(_: int) -> None:
        torch.get_num_threads()  # A thread's first call takes up the process's setting.
        torch.set_num_threads(1)
        started.wait()

    share_one_heap()
    pool = ThreadPoolExecutor(count, "lane")
    list(pool.map(keep_to_one_core, range(count)))
    torch.set_num_threads(threads)  # For the threads that are yet to start.
    return pool


def in_lanes(count: int, work: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """The results in order. Nothing is still running when a failure is raised."""
    futures = [_pool(count).submit(work, item) for item in items]
    wait(futures)
    return [future.result() for future in futures]
