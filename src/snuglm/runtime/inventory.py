"""Asking PyTorch what it was built for and which devices it sees. A bad driver can crash or hang this."""

from typing import Any

import torch

from snuglm.runtime.detect import available_devices, detect, has_triton
from snuglm.runtime.gpus import has_collectives, rank_gpus, visible_gpus
from snuglm.runtime.hardware import amd_precisions, nvidia_precisions
from snuglm.runtime.system import Build


def read_build() -> Build:
    """Touches no device."""
    toolkits = {"rocm": torch.version.hip, "cuda": torch.version.cuda, "xpu": torch.version.xpu}
    without = "mps" if torch.backends.mps.is_built() else "cpu"
    kind = next((kind for kind, toolkit in toolkits.items() if toolkit), without)
    return Build(
        version=str(torch.__version__),
        kind=kind,
        toolkit=str(toolkits.get(kind) or ""),
        targets=tuple(torch.cuda.get_arch_list()),
        triton=has_triton(),
    )


def list_devices(only_cpu: bool = False) -> list[dict[str, Any]]:
    """Every device, best first, with its memory and native precisions."""
    found: list[dict[str, Any]] = []
    for device in ["cpu"] if only_cpu else available_devices():
        if device == "cuda":
            found += map(_cuda_card, rank_gpus(visible_gpus(device), has_collectives(device))[0])
            continue
        hardware = detect(device)
        for index in hardware.indices or [0]:
            name, memory = hardware.name, hardware.total_memory
            if device == "xpu":
                facts = torch.xpu.get_device_properties(index)
                name, memory = facts.name, facts.total_memory
            found.append(_entry(device, index, name, memory, hardware.native))
    return found


def why_unavailable(kind: str) -> str:
    """The driver's own words, if a build of this kind cannot start its GPU."""
    try:
        if kind in ("cuda", "rocm", "xpu"):
            (torch.xpu if kind == "xpu" else torch.cuda).init()
    except (RuntimeError, AssertionError) as error:
        return " ".join(str(error).split())[:200]
    return ""


def _cuda_card(index: int) -> dict[str, Any]:
    facts = torch.cuda.get_device_properties(index)
    if torch.version.hip:
        target, native = facts.gcnArchName.partition(":")[0], amd_precisions(facts.gcnArchName)
    else:
        target, native = f"sm_{facts.major}{facts.minor}", nvidia_precisions((facts.major, facts.minor))
    return _entry("cuda", index, facts.name, facts.total_memory, native, target)


def _entry(
    device: str, index: int, name: str, memory: int, native: tuple[str, ...], target: str = ""
) -> dict[str, Any]:
    place = {"device": device, "index": index, "name": name, "target": target}
    return place | {"memory_bytes": memory, "native_precisions": list(native)}
