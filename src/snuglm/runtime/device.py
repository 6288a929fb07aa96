"""Using a device: selecting it, moving tensors to it and waiting for it."""

import torch
from torch import Tensor

from snuglm.config.execution import TORCH_NAMES
from snuglm.runtime.detect import local_rank
from snuglm.runtime.hardware import Hardware
from snuglm.runtime.policy import uncounted_memory

DTYPES: dict[str, torch.dtype] = {name: getattr(torch, full) for name, full in TORCH_NAMES.items()}
_is_limited = False


def activate(hardware: Hardware, memory_limit: int | None = None) -> torch.device:
    """Make this process's device the current one, and return it."""
    if hardware.device not in ("cuda", "xpu"):
        return torch.device(hardware.device)
    device = torch.device(hardware.device, hardware.indices[local_rank() % len(hardware.indices)])
    torch.accelerator.set_device_index(device.index)
    if hardware.device == "cuda":
        # PyTorch prefers it on an H100, where it then plans each new length anew, in tuning and in decoding.
        torch.backends.cuda.enable_cudnn_sdp(False)
    if hardware.tf32:
        torch.set_float32_matmul_precision("high")
    if hardware.device == "cuda":
        _limit(hardware, memory_limit)
    return device


def _limit(hardware: Hardware, memory_limit: int | None) -> None:
    """An earlier call's limit is lifted, but not one that the program set itself."""
    global _is_limited
    if memory_limit or _is_limited:
        room = max(0, memory_limit - uncounted_memory(hardware)) if memory_limit else hardware.total_memory
        torch.cuda.set_per_process_memory_fraction(min(1.0, room / hardware.total_memory))
    _is_limited = bool(memory_limit)


def synchronise(device: torch.device) -> None:
    if device.type != "cpu":
        torch.get_device_module(device).synchronize()


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy from the host without making it wait."""
    if device.type in ("cuda", "xpu"):
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def release_cache(device: torch.device) -> None:
    if device.type != "cpu":
        torch.get_device_module(device).empty_cache()
