"""Telling out-of-memory from other failures. Imports no torch."""

from snuglm.core.errors import OutOfMemory

MARKS = (
    "out of memory",  # CUDA, HIP, XPU and MPS
    "invalid buffer size",  # MPS, for one oversized tensor
    "can't allocate memory",  # PyTorch's CPU allocator
    "not enough memory",  # the same on Windows
    "cannot allocate memory",
    "std::bad_alloc",
    "memory allocation of",  # Rust libraries, before they abort
    "_status_alloc_failed",  # cuBLAS, hipBLAS and cuDNN
    "out_of_device_memory",  # Level Zero
)


def mentions_out_of_memory(text: str) -> bool:
    return any(mark in text.lower() for mark in MARKS)


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError | OutOfMemory):
        return True
    return isinstance(error, RuntimeError | OSError) and mentions_out_of_memory(str(error))
