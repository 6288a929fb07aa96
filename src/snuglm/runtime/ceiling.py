"""What a device can do at best: the rate of matrix products and the memory bandwidth."""

import functools
import statistics
import time
from collections.abc import Callable

import torch

from snuglm.runtime.detect import detect
from snuglm.runtime.device import synchronise

LARGEST_SIZE = 8192
LONGEST_PRODUCT_SECONDS = 0.2


def timings(
    action: Callable[[], object], device: torch.device, seconds: float, at_least: int = 3
) -> list[float]:
    """Seconds per call, synchronised, after one call that is not counted."""
    action()
    synchronise(device)
    found: list[float] = []
    deadline = time.perf_counter() + seconds
    while len(found) < at_least or time.perf_counter() < deadline:
        started = time.perf_counter()
        action()
        synchronise(device)
        found.append(time.perf_counter() - started)
    return found


def matmul_rates(device: torch.device, dtype: torch.dtype, size: int, seconds: float) -> list[float]:
    """FLOP/s of repeated square products, laid out as in a linear layer."""
    left, right, out = (torch.rand(size, size, device=device).to(dtype) for _ in range(3))
    product = functools.partial(torch.mm, left, right.T, out=out)
    if device.type == "cpu" and dtype == torch.float32 and detect("cpu").slow_blas:  # As the model does.
        product = functools.partial(torch.ops.mkldnn._linear_pointwise, left, right, None, "none", [], "")
    return [2 * size**3 / each for each in timings(product, device, seconds)]


def copy_rates(device: torch.device, size: int, seconds: float) -> list[float]:
    """Bytes per second, read plus written, of repeatedly scaling `size` bytes into another tensor."""
    source, out = torch.ones(size // 4, device=device), torch.empty(size // 4, device=device)
    return [2 * size / each for each in timings(lambda: torch.mul(source, 2, out=out), device, seconds)]


def upload_rate(device: torch.device, size: int = 2**24) -> float:
    """Bytes per second from pinned host memory to a GPU."""
    source = torch.zeros(size, dtype=torch.uint8, device="cpu", pin_memory=True)
    out = torch.empty_like(source, device=device)
    return size / statistics.median(timings(lambda: out.copy_(source, non_blocking=True), device, 0.01))


def fastest_matmul(
    device: torch.device, dtype: torch.dtype, memory: int, seconds: float
) -> tuple[int, list[float]]:
    """The size at which products run fastest, and its rates. Sizes double while one product stays quick."""
    size, tried = 256, {}
    while True:
        tried[size] = statistics.median(matmul_rates(device, dtype, size, seconds / 10))
        slow = 2 * size**3 / tried[size] > LONGEST_PRODUCT_SECONDS / 8
        if slow or size == LARGEST_SIZE or matmul_bytes(2 * size) > memory:
            break
        size *= 2
    # Timed afresh, since the best of several noisy medians is too high.
    best = max(tried, key=lambda size: tried[size])
    return best, matmul_rates(device, dtype, best, seconds)


def matmul_bytes(size: int) -> int:
    """What `matmul_rates` takes at most."""
    return 16 * size**2
