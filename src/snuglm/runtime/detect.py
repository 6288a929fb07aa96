"""Finding out what this machine has."""

import contextlib
import importlib.util
import os
import platform
import time

import torch

from snuglm.config.errors import UserError
from snuglm.runtime import host
from snuglm.runtime.hardware import Hardware, amd_precisions, nvidia_precisions, usable_memory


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
    return {"cpu": _cpu, "cuda": _cuda, "mps": _mps, "xpu": _xpu}[device]()


def local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK", "0"))


def _cpu() -> Hardware:
    features = torch.cpu.get_capabilities()
    has_bf16 = any(features.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16", "sve_bf16"))
    # Only oneDNN uses those instructions, and some builds, Apple's among them, lack it.
    has_bf16 = has_bf16 and torch.backends.mkldnn.is_available()
    total, available = host.host_memory()
    return Hardware(
        kind="cpu",
        name=str(features.get("cpu_name") or platform.processor() or platform.machine()),
        count=1,
        memory=min(total, available + host.resident_sizes()[0]),
        total_memory=total,
        native=("fp32", "bf16") if has_bf16 else ("fp32",),
        unified=True,
        can_compile=host.cpp_compiler() is not None,
        threads=torch.get_num_threads(),
    )


def _has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None


def _cuda() -> Hardware:
    count = torch.cuda.device_count()
    index = local_rank() % count
    facts = torch.cuda.get_device_properties(index)
    free, total = torch.cuda.mem_get_info(index)
    unified, capability = bool(getattr(facts, "is_integrated", False)), (facts.major, facts.minor)
    rocm = torch.version.hip is not None
    # This process's own cache and context are counted in a plan, so they are not taken from it.
    own = torch.cuda.memory_reserved(index) + 300 * 2**20
    return Hardware(
        kind="rocm" if rocm else "cuda",
        name=facts.name,
        count=count,
        memory=usable_memory(free + own, total, host.host_memory()[1], unified, count),
        total_memory=total,
        native=amd_precisions(facts.gcnArchName) if rocm else nvidia_precisions(capability),
        tf32=not rocm and capability >= (8, 0),
        flash=_flash_runs(index),
        unified=unified,
        can_compile=_has_triton() and (rocm or capability >= (7, 0)),
    )


def _flash_runs(index: int) -> bool:
    """Asked of PyTorch, since it depends on the build as well as on the card."""
    probe = torch.empty(1, 2, 64, 64, dtype=torch.float16, device=f"cuda:{index}", requires_grad=True)
    with contextlib.suppress(RuntimeError, TypeError):
        backend = torch.backends.cuda
        return backend.can_use_flash_attention(
            backend.SDPAParams(probe, probe, probe, None, 0.0, True, False)
        )
    return False


def _xpu() -> Hardware:
    count = torch.xpu.device_count()
    facts = torch.xpu.get_device_properties(local_rank() % count)
    free = total = facts.total_memory
    with contextlib.suppress(RuntimeError):  # Integrated GPUs cannot tell.
        free = torch.xpu.mem_get_info(local_rank() % count)[0]
    unified = bool(getattr(facts, "is_integrated_gpu", False))
    return Hardware(
        kind="xpu",
        name=facts.name,
        count=count,
        memory=usable_memory(free, total, host.host_memory()[1], unified, count),
        total_memory=total,
        native=("fp32", "bf16", "fp16") if torch.xpu.is_bf16_supported(False) else ("fp32", "fp16"),
        unified=unified,
        can_compile=_has_triton(),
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
