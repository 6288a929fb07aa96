"""Finding out what this machine has."""

import contextlib
import dataclasses
import importlib.util
import os
import platform
import shutil
import sys
import time
from typing import Any

import torch

from snuglm.core.errors import UserError
from snuglm.runtime import host
from snuglm.runtime.gpus import Gpu, has_collectives, rank_gpus, visible_gpus
from snuglm.runtime.hardware import Hardware, amd_precisions, nvidia_precisions, usable_memory
from snuglm.runtime.oom import is_out_of_memory


def available_devices() -> list[str]:
    """Best first."""
    present = {"cuda": torch.cuda.is_available, "xpu": torch.xpu.is_available, "mps": torch.mps.is_available}
    return [name for name, is_available in present.items() if is_available()] + ["cpu"]


def detect(device: str = "auto") -> Hardware:
    host.prepare_environment()
    present = available_devices()
    if device == "auto":
        device = present[0]
    if device not in present:
        raise UserError(
            f"--device {device} is not available; this machine has: {', '.join(present)}. "
            f"`snug doctor --device {device}` says why."
        )
    found = {"cpu": _cpu, "cuda": _cuda, "mps": _mps, "xpu": _xpu}[device]()
    return dataclasses.replace(found, host_memory=host.host_memory()[1])


def local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK", "0"))


def _cpu() -> Hardware:
    features = torch.cpu.get_capabilities()
    has_bf16 = any(features.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16", "sve_bf16"))
    # Only oneDNN uses those instructions, and some builds, Apple's among them, lack it.
    has_bf16 = has_bf16 and torch.backends.mkldnn.is_available()
    total, available = host.host_memory()
    name = str(features.get("cpu_name") or platform.processor() or platform.machine())
    has_both = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
    compiles_kernels = sys.platform == "linux" and bool(features.get("avx2") and shutil.which("g++"))
    slow_blas = has_both and "AMD" in name and bool(features.get("avx512_f"))
    return Hardware(
        kind="cpu",
        name=name,
        slow_blas=slow_blas,
        own_blas=has_both and "Intel" in name,
        products_by_columns=has_both and "AMD" in name and not features.get("avx512_f"),
        count=1,
        memory=min(total, available + host.resident_sizes()[0]),
        total_memory=total,
        native=("fp32", "bf16") if has_bf16 else ("fp32",),
        unified=True,
        can_compile=host.cpp_compiler() is not None,
        fused=compiles_kernels and os.environ.get("SNUG_FUSED_KERNELS") != "0",
        old_compiler=slow_blas and compiles_kernels and host.gxx_version() < 10,
        threads=torch.get_num_threads(),
        tidy_heap=host.has_tidy_heap(),
    )


def has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None


def has_cuda_bindings() -> bool:
    return all(importlib.util.find_spec(name) for name in ("cuda", "cuda.bindings"))


def _own_gpu(device: str) -> tuple[int, Gpu, dict[str, Any]]:
    """This process's GPU with its index, and what `Hardware` says of the others."""
    gpus, collectives = visible_gpus(device), has_collectives(device)
    indices, count = rank_gpus(gpus, collectives)
    index = indices[local_rank() % len(indices)]
    return index, gpus[index], {"count": count, "indices": indices, "collectives": collectives}


def _cuda() -> Hardware:
    index, gpu, others = _own_gpu("cuda")
    facts = torch.cuda.get_device_properties(index)
    capability, rocm = (facts.major, facts.minor), torch.version.hip is not None
    expandable = not rocm and _segments_expand(index)
    free, total = torch.cuda.mem_get_info(index)
    # This process's own cache and context are counted in a plan, so they are not taken from it.
    own = torch.cuda.memory_reserved(index) + 300 * 2**20
    return Hardware(
        kind="rocm" if rocm else "cuda",
        name=gpu.name,
        memory=usable_memory(free + own, total, host.host_memory()[1], gpu.integrated, others["count"]),
        total_memory=total,
        native=amd_precisions(facts.gcnArchName) if rocm else nvidia_precisions(capability),
        tf32=not rocm and capability >= (8, 0),
        flash=_flash_runs(index),
        unified=gpu.integrated,
        can_compile=has_triton() and (rocm or capability >= (7, 0)),
        graphs=not rocm and os.environ.get("SNUG_CUDA_GRAPHS") != "0",
        fused=not rocm and os.environ.get("SNUG_FUSED_KERNELS") == "1" and has_cuda_bindings(),
        expandable=expandable,
        locks_pages=not (rocm or gpu.integrated) and host.has_nvidias_linux_driver(),
        **others,
    )


def _segments_expand(index: int) -> bool:
    """Turned off again where the driver lacks the calls for it, as on some virtual GPUs."""
    if os.environ.get("PYTORCH_CUDA_ALLOC_CONF") != host.EXPANDABLE:
        return False
    try:
        torch.empty(1, device=f"cuda:{index}")
    except RuntimeError as error:
        if is_out_of_memory(error):  # The plan says so.
            return True
        os.environ["PYTORCH_CUDA_ALLOC_CONF"] = fixed = "expandable_segments:False"
        torch._C._accelerator_setAllocatorSettings(fixed)
        return False
    return True


def _flash_runs(index: int) -> bool:
    """Asked of PyTorch, since it depends on the build as well as on the card. It looks at the current one."""
    backend = torch.backends.cuda
    with torch.cuda.device(index), contextlib.suppress(RuntimeError, TypeError):
        probe = torch.empty(1, 2, 64, 64, dtype=torch.float16, device=f"cuda:{index}", requires_grad=True)
        return backend.can_use_flash_attention(
            backend.SDPAParams(probe, probe, probe, None, 0.0, True, False)
        )
    return False


def _xpu() -> Hardware:
    index, gpu, others = _own_gpu("xpu")
    free = gpu.memory
    with contextlib.suppress(RuntimeError):  # Integrated GPUs cannot tell.
        free = torch.xpu.mem_get_info(index)[0]
    facts = torch.xpu.get_device_properties(index)
    return Hardware(
        kind="xpu",
        name=gpu.name,
        memory=usable_memory(free, gpu.memory, host.host_memory()[1], gpu.integrated, others["count"]),
        total_memory=gpu.memory,
        native=("fp32", "bf16", "fp16") if facts.has_bfloat16_conversions else ("fp32", "fp16"),
        unified=gpu.integrated,
        can_compile=has_triton(),
        fp64=facts.has_fp64,
        **others,
    )


def _mps() -> Hardware:
    total, available = host.host_memory()
    # No query tells native bf16 from emulated, so it is timed.
    has_bf16 = torch.backends.mps.is_macos_or_newer(14, 0) and (
        _mps_product_seconds(torch.bfloat16) < 1.2 * _mps_product_seconds(torch.float16)
    )
    return Hardware(
        kind="mps",
        name=torch.backends.mps.get_name(),
        count=1,
        memory=usable_memory(torch.mps.recommended_max_memory(), total, available, unified=True),
        total_memory=total,
        native=("fp32", "bf16", "fp16") if has_bf16 else ("fp32", "fp16"),
        unified=True,
        fp64=False,
    )


def _mps_product_seconds(dtype: torch.dtype) -> float:
    square = torch.ones(2048, 2048, dtype=dtype, device="mps")
    timings = []
    for _ in range(5):
        started = time.perf_counter()
        torch.mm(square, square)
        torch.mps.synchronize()
        timings.append(time.perf_counter() - started)
    return min(timings)
