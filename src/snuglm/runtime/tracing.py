"""What differs between devices when a step is profiled: Nsight's marks, memory counters and clocks."""

import contextlib
import os
from typing import Any

import torch
from torch.profiler import ProfilerActivity

# Set by nsys and ncu in the process that they start.
NSIGHT_VARIABLES = (
    "NSYS_PROFILING_SESSION_ID",
    "NV_COMPUTE_PROFILER_PERFWORKS_DIR",
    "NV_NSIGHT_INJECTION_TRANSPORT_TYPE",
)


def nsight_attached(device: torch.device) -> bool:
    """CUDA's profiling interface takes one subscriber, so PyTorch's profiler must then stay off."""
    return device.type == "cuda" and any(name in os.environ for name in NSIGHT_VARIABLES)


def named_range(device: torch.device, name: str) -> contextlib.AbstractContextManager[Any]:
    """An NVTX range; on ROCm, a ROCTX one."""
    return torch.cuda.nvtx.range(name) if device.type == "cuda" else contextlib.nullcontext()


def captured(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Between cudaProfilerStart and cudaProfilerStop, which ROCm does not implement."""
    nvidia = device.type == "cuda" and not torch.version.hip
    return torch.cuda.profiler.profile() if nvidia else contextlib.nullcontext()


def has_counters(device: torch.device) -> bool:
    """Whether the allocator keeps a peak that can be reset, and the profiler can time kernels."""
    return device.type in ("cuda", "xpu")


def times_operators(device: torch.device) -> bool:
    """On a Mac the profiler sees only how long an operator takes to queue."""
    return device.type != "mps"


def activities(device: torch.device) -> list[ProfilerActivity]:
    own = [getattr(ProfilerActivity, device.type.upper())] if has_counters(device) else []
    return [ProfilerActivity.CPU, *own]
