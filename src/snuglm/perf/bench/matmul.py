"""The device's ceiling: the rate of matrix products at each precision, and the memory bandwidth."""

from dataclasses import dataclass

import torch

from snuglm.core.units import GIB, MIB
from snuglm.perf.spread import median_and_spread
from snuglm.runtime.ceiling import copy_rates, fastest_matmul, matmul_rates
from snuglm.runtime.device import DTYPES
from snuglm.runtime.hardware import Hardware

SECONDS = 0.6


@dataclass(frozen=True)
class MatmulCase:
    case: str
    precision: str
    native: bool
    tf32: bool  # Whether fp32 products run on tensor cores with fewer digits, as they do in training.
    size: int
    repeats: int
    flops_per_second: float
    spread: float


@dataclass(frozen=True)
class BandwidthCase:
    case: str
    bytes: int
    repeats: int
    bytes_per_second: float  # Read plus written.
    spread: float


def run_matmul(
    hardware: Hardware, device: torch.device, precision: str, size: int | None = None
) -> MatmulCase:
    if size:
        rates = matmul_rates(device, DTYPES[precision], size, SECONDS)
    else:
        size, rates = fastest_matmul(device, DTYPES[precision], hardware.memory // 2, SECONDS)
    native, tf32 = precision in hardware.native, precision == "fp32" and hardware.tf32
    return MatmulCase(precision, precision, native, tf32, size, len(rates), *median_and_spread(rates))


def run_bandwidth(hardware: Hardware, device: torch.device) -> BandwidthCase:
    # Larger than the caches, and on a GPU long enough to hide the launch.
    size = min(256 * MIB if hardware.is_cpu else 2 * GIB, hardware.memory // 32 * 4)
    rates = copy_rates(device, size, SECONDS)
    return BandwidthCase("bandwidth", size, len(rates), *median_and_spread(rates))
