"""The host's memory and compiler, and how this process uses the allocator. Imports no torch."""

import contextlib
import ctypes
import functools
import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import psutil

from snuglm.core.cores import usable_cores
from snuglm.core.units import GIB, MIB

CGROUP_ROOT = Path("/sys/fs/cgroup")
# Limit, usage, and the statistic for the file cache that the kernel would drop: cgroup v2, then v1.
CGROUP_FILES = (
    ("", "memory.max", "memory.current", ("inactive_file", "active_file")),
    (
        "memory",
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        ("total_inactive_file", "total_active_file"),
    ),
)
MOST_LANES = 4  # More would queue for the interpreter.
# Larger blocks always go back: they fragment the most, and huge pages make them cheap.
LARGEST_KEPT = 16 * MIB
EXPANDABLE = "expandable_segments:True"
# Aligning a tensor leaves a sliver on each side. glibc's caches of small blocks keep those from joining it
# once it is freed, so its hole is just too small for the next of its size.
TIDY_HEAP = "glibc.malloc.tcache_count=0:glibc.malloc.mxfast=0"
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_ARENA_MAX = -1, -3, -8


def container_memory(
    root: Path = CGROUP_ROOT, own: Path = Path("/proc/self/cgroup")
) -> tuple[int, int] | None:
    """The tightest cgroup limit on this process and how much of it is free, if there is a limit."""
    try:
        groups = {Path(line.split(":", 2)[2].lstrip("/")) for line in own.read_text("utf-8").splitlines()}
    except (OSError, IndexError):
        groups = {Path()}
    found = []
    for group in {part for each in groups for part in (each, *each.parents)}:
        for controller, limit_file, usage_file, cache_keys in CGROUP_FILES:
            folder = root / controller / group
            with contextlib.suppress(OSError, ValueError):
                limit, used = (int((folder / name).read_text("utf-8")) for name in (limit_file, usage_file))
                with contextlib.suppress(OSError):
                    stats = dict(
                        line.split() for line in (folder / "memory.stat").read_text("utf-8").splitlines()
                    )
                    used -= sum(int(stats.get(key, 0)) for key in cache_keys)
                if limit < 2**60:
                    found.append((limit, max(0, limit - used)))
    return min(found, key=lambda pair: pair[1], default=None)


def host_memory() -> tuple[int, int]:
    """Total and available bytes, within the container's limit."""
    memory = psutil.virtual_memory()
    limit, free = container_memory() or (memory.total, memory.available)
    return min(memory.total, limit), min(memory.available, free)


def resident_sizes() -> tuple[int, int]:
    """This process's resident size, now and at its peak."""
    with contextlib.suppress(OSError, IndexError):
        status = Path("/proc/self/status").read_bytes()
        now, peak = (int(status.split(key)[1].split(maxsplit=1)[0]) * 1024 for key in (b"VmRSS:", b"VmHWM:"))
        return now, peak
    memory = psutil.Process().memory_info()
    if sys.platform == "win32":
        return memory.rss, memory.peak_wset
    import resource

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return memory.rss, max(memory.rss, peak)


def cpp_compiler() -> str | None:
    """The compiler that torch.compile would call."""
    return shutil.which(
        os.environ.get("CXX") or {"darwin": "clang++", "win32": "cl"}.get(sys.platform, "g++")
    )


@functools.cache
def gxx_version() -> int:
    """The major one, or 0 if it does not say."""
    with contextlib.suppress(OSError, ValueError):
        return int(subprocess.run(["g++", "-dumpversion"], capture_output=True).stdout.partition(b".")[0])
    return 0


def _likely_threads() -> int:
    """PyTorch's, before it is imported."""
    asked, physical = os.environ.get("OMP_NUM_THREADS", ""), psutil.cpu_count(logical=False) or 1
    return max(1, int(asked)) if asked.isdecimal() else min(physical, usable_cores())


def has_nvidias_linux_driver() -> bool:
    """Not under WSL, where the driver is Windows'."""
    return os.path.exists("/dev/nvidiactl")


def prepare_environment() -> None:
    """Defaults that PyTorch reads once, so they must be set before it first allocates or attends."""
    # Huge pages make fresh tensors several times cheaper to fault in.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    # oneDNN keeps 1,024 bf16 kernels of about 1 MB each, and every new length of a pass makes three dozen.
    # With too few for all lanes it would make them again in every block.
    cores = _likely_threads()
    os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", str(48 * (cores if cores <= MOST_LANES else 1)))
    os.environ.setdefault("LRU_CACHE_CAPACITY", "48")
    # Passes of changing lengths fragment a GPU's memory less. Only NVIDIA's Linux driver is known to do it.
    if has_nvidias_linux_driver() and "PYTORCH_ALLOC_CONF" not in os.environ:
        os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", EXPANDABLE)
    # Without it, some AMD GPUs silently get the quadratic attention kernel.
    os.environ.setdefault("TORCH_ROCM_AOTRITON_ENABLE_EXPERIMENTAL", "1")


def tidy_heap_environment() -> dict[str, str]:
    """What to add for a process that will train. glibc reads it only when a program starts.

    The user's own setting stands. A GPU's tensors are elsewhere, and its launches need fast small blocks.
    """
    if "GLIBC_TUNABLES" in os.environ or _has_linux_gpu() or not _has_glibc():
        return {}
    return {"GLIBC_TUNABLES": TIDY_HEAP}


def _has_linux_gpu() -> bool:
    return has_nvidias_linux_driver() or any(map(os.path.exists, ("/dev/kfd", "/dev/dxg")))  # AMD, WSL.


def may_run_lanes(device: object) -> bool:
    """Before PyTorch is imported, by the value of --device."""
    return 1 < _likely_threads() <= MOST_LANES and (device == "cpu" or not _has_linux_gpu())


def has_tidy_heap() -> bool:
    return TIDY_HEAP in os.environ.get("GLIBC_TUNABLES", "") and _has_glibc()


def _has_glibc() -> bool:
    return sys.platform == "linux" and platform.libc_ver()[0] == "glibc"


def tune_allocator(keep_freed: bool, reused: int = MIB) -> None:
    """Tell glibc to keep freed memory for the next step, which is fast, or to return it, which is lean.

    Left alone it does some of each, faulting pages in at every step and fragmenting unpredictably.
    Even when lean, it leaves a hole for the next tensor in place of one under `reused` bytes.
    """
    with contextlib.suppress(OSError, AttributeError, TypeError):
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_MMAP_THRESHOLD, LARGEST_KEPT if keep_freed else reused)
        mallopt(M_TRIM_THRESHOLD, 2 * GIB - 1 if keep_freed else 32 * MIB)


def share_one_heap() -> None:
    """For threads that are yet to start. glibc would give each a heap, whose free memory no other can use."""
    with contextlib.suppress(OSError, AttributeError, TypeError):
        ctypes.CDLL(None).mallopt(M_ARENA_MAX, 1)


def release_freed_memory() -> None:
    with contextlib.suppress(OSError, AttributeError, TypeError):
        ctypes.CDLL(None).malloc_trim(0)
