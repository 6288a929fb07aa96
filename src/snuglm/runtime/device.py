"""Using a device: selecting it, moving tensors to it and waiting for it."""

import torch
from torch import Tensor

from snuglm.config.execution import TORCH_NAMES
from snuglm.runtime.detect import local_rank
from snuglm.runtime.hardware import Hardware

DTYPES: dict[str, torch.dtype] = {name: getattr(torch, full) for name, full in TORCH_NAMES.items()}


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
    if hardware.device == "cuda" and memory_limit:
        torch.cuda.set_per_process_memory_fraction(min(1.0, memory_limit / hardware.total_memory))
    return device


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
