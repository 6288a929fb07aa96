"""A thread for each core, each running whole passes by itself.

PyTorch divides every operator among the cores, which then wait for each other and read from each other's
caches thousands of times in a step. Lanes meet three or four times.
"""

import contextlib
import ctypes
import functools
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor, wait
from typing import TypeVar

import torch

from snuglm.runtime.host import share_one_heap

T = TypeVar("T")
R = TypeVar("R")


def _keep_to_one_core() -> None:
    """This thread alone, if PyTorch's own OpenMP and MKL can be reached.

    After `set_num_threads`, MKL divides each small product within attention again, which can double its time.
    """
    torch.get_num_threads()  # A thread's first call takes up the process's setting.
    with contextlib.suppress(OSError, AttributeError):
        library = ctypes.CDLL(torch._C.__file__)
        library.MKL_Set_Num_Threads_Local(1)
        library.omp_set_num_threads(1)


@functools.cache
def _pool(count: int) -> ThreadPoolExecutor:
    started, threads = threading.Barrier(count), torch.get_num_threads()

    def start(_: int) -> bool:
        """Returns whether it changed the process's setting."""
        _keep_to_one_core()
        is_wide = torch.get_num_threads() > 1
        started.wait()
        if is_wide:
            torch.set_num_threads(1)
        return is_wide

    share_one_heap()
    pool = ThreadPoolExecutor(count, "lane")
    if any([*pool.map(start, range(count))]):
        torch.set_num_threads(threads)  # For the threads that are yet to start.
    return pool


def in_lanes(count: int, work: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """The results in order. Nothing is still running when a failure is raised."""
    futures = [_pool(count).submit(work, item) for item in items]
    wait(futures)
    return [future.result() for future in futures]
