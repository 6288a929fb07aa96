"""Which of the visible GPUs to train on, found where possible without importing torch."""

import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

from snuglm.core.units import GIB

# The graphics of Ryzen processors, which ROCm does not always mark as integrated.
AMD_INTEGRATED = ("gfx902", "gfx909", "gfx90c", "gfx1033", "gfx1035", "gfx1036", "gfx1103", "gfx115")
# PyTorch 2.11 cannot say whether an Intel GPU is integrated, but a card has such a name.
INTEL_CARD = re.compile(r"\b(A\d{2,3}M?|B[5-9]\d{1,2})\b|Data Center")


@dataclass(frozen=True)
class Gpu:
    name: str
    memory: int
    integrated: bool

    @classmethod
    def of(cls, device: str, properties: Any) -> "Gpu":
        if device == "xpu":
            integrated = getattr(properties, "is_integrated_gpu", not INTEL_CARD.search(properties.name))
        else:
            integrated = properties.is_integrated or properties.gcnArchName.startswith(AMD_INTEGRATED)
        return cls(properties.name, properties.total_memory, bool(integrated))


def rank_gpus(gpus: Sequence[Gpu], collectives: bool = True) -> tuple[tuple[int, ...], int]:
    """The indices in the order to use them, and how many of the first to use unasked.

    Those are the largest group of like cards, since every step waits for the slowest. Without the maker's
    collectives it is one card: gradients would cross the host, which may well cost more than it gains.
    """
    groups: dict[tuple[str, int], list[int]] = {}
    for index, gpu in enumerate(gpus):
        groups.setdefault((gpu.name, round(gpu.memory / GIB)), []).append(index)

    def merit(group: list[int]) -> tuple[bool, int, int]:
        first = gpus[group[0]]
        return not first.integrated, len(group) if collectives else 1, first.memory

    ranked = sorted(groups.values(), key=merit, reverse=True)
    return tuple(index for group in ranked for index in group), len(ranked[0]) if collectives else 1


def visible_gpus(device: str) -> list[Gpu]:
    """`device` is cuda or xpu. Asking creates no context, so it takes no memory on them."""
    import torch

    module = torch.get_device_module(device)
    return [Gpu.of(device, module.get_device_properties(index)) for index in range(module.device_count())]


def has_collectives(device: str) -> bool:
    """No Windows build has NCCL, and some have no `torch.distributed` at all."""
    import torch.distributed as dist

    return dist.is_available() and (dist.is_xccl_available() if device == "xpu" else dist.is_nccl_available())


def has_lone_card(devices: Path = Path("/dev")) -> bool:
    """Whether Linux shows a single NVIDIA card to a build for it. Asking PyTorch takes seconds."""
    return not re.search("rocm|xpu", version("torch")) and len(list(devices.glob("nvidia[0-9]*"))) == 1


def gpu_count(device: str = "auto") -> int:
    """How many GPUs a run uses unasked."""
    if device == "cpu":
        return 0
    if sys.platform == "darwin":
        return 1
    if version("torch").endswith("+cpu"):
        return 0
    import torch

    for name in ("cuda", "xpu"):
        if device in ("auto", name) and torch.get_device_module(name).is_available():
            return rank_gpus(visible_gpus(name), has_collectives(name))[1]
    return 0
