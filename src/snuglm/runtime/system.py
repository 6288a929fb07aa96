"""What the system says of its GPUs, and PyTorch of its build, as plain facts. Imports no torch."""

import contextlib
import os
import platform
import re
import shutil
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

PCI_VENDORS = {"0x10de": "NVIDIA", "0x1002": "AMD", "0x8086": "Intel"}
# Display controllers, and the "processing accelerators" that AMD's Instinct cards are.
PCI_CLASSES = ("0x03", "0x12")
VISIBILITY = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")
VARIABLES = (
    *VISIBILITY,
    "HSA_OVERRIDE_GFX_VERSION",
    "TORCH_ROCM_AOTRITON_ENABLE_EXPERIMENTAL",
    "ZE_AFFINITY_MASK",
    "ONEAPI_DEVICE_SELECTOR",
    "PYTORCH_ALLOC_CONF",
    "PYTORCH_CUDA_ALLOC_CONF",
    "PYTORCH_HIP_ALLOC_CONF",
    "PYTORCH_ENABLE_MPS_FALLBACK",
    "PYTORCH_MPS_HIGH_WATERMARK_RATIO",
    "SNUG_CUDA_GRAPHS",
    "SNUG_FUSED_KERNELS",
    "CUDA_LAUNCH_BLOCKING",
    "HIP_LAUNCH_BLOCKING",
    "NVIDIA_TF32_OVERRIDE",
    "NCCL_P2P_DISABLE",
    "TORCH_COMPILE_DISABLE",
    "OMP_NUM_THREADS",
    "MKL_NUM_THREADS",
    "CXX",
)


@dataclass(frozen=True)
class Build:
    """The installed PyTorch."""

    version: str
    kind: str  # cuda, rocm, xpu, mps or cpu
    toolkit: str = ""  # The version of CUDA, HIP or oneAPI that it was built with.
    targets: tuple[str, ...] = ()  # The GPUs it has code for, such as sm_75, compute_90 or gfx1100.
    triton: bool = False

    def describe(self) -> str:
        names = {"cuda": "CUDA", "rocm": "ROCm/HIP", "xpu": "XPU", "mps": "MPS", "cpu": "CPU only"}
        return f"{self.version}, {names[self.kind]} {self.toolkit}".rstrip()


@dataclass(frozen=True)
class System:
    os: str = "linux"  # As in sys.platform.
    vendors: tuple[str, ...] = ()  # Of the GPUs on the bus. A container sees its host's too.
    nvidia_driver: str = ""  # Its version, if this process can reach it.
    kfd: str = "missing"  # Access to AMD's compute driver: missing, denied or open.
    gfx_targets: tuple[str, ...] = ()  # As the kernel reports them, whatever the override says.
    environment: Mapping[str, str] = field(default_factory=dict)


def read_system(root: Path = Path("/")) -> System:
    kfd, driver = root / "dev/kfd", _nvidia_driver(root)
    targets = _gfx_targets(root)
    implied = {"NVIDIA": driver, "AMD": targets, "Apple": _is_apple_silicon()}
    return System(
        os=sys.platform,
        vendors=tuple(sorted(_pci_vendors(root) | {vendor for vendor, sign in implied.items() if sign})),
        nvidia_driver=driver,
        kfd="open" if os.access(kfd, os.R_OK | os.W_OK) else "denied" if kfd.exists() else "missing",
        gfx_targets=targets,
        environment={name: os.environ[name] for name in VARIABLES if name in os.environ},
    )


def _text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8", errors="replace").strip()
    except OSError:
        return ""


def _is_apple_silicon() -> bool:
    # An Intel Python under Rosetta reports x86_64, but the kernel's version still names the chip.
    return sys.platform == "darwin" and "ARM64" in platform.version()


def _pci_vendors(root: Path) -> set[str]:
    cards = (path for path in root.glob("sys/bus/pci/devices/*") if _text(path / "class")[:4] in PCI_CLASSES)
    return {PCI_VENDORS[code] for code in (_text(card / "vendor") for card in cards) if code in PCI_VENDORS}


def _nvidia_driver(root: Path) -> str:
    text = _text(root / "proc/driver/nvidia/version") if (root / "dev/nvidiactl").exists() else ""
    # Windows and WSL have no such file.
    if not text and (tool := shutil.which("nvidia-smi")):
        with contextlib.suppress(OSError, subprocess.SubprocessError):
            query = [tool, "--query-gpu=driver_version", "--format=csv,noheader"]
            text = subprocess.run(
                query, capture_output=True, encoding="utf-8", errors="replace", timeout=10, check=True
            ).stdout
    match = re.search(r"\b\d{3,}\.\d+(\.\d+)?", text)
    return match[0] if match else ""


def _gfx_targets(root: Path) -> tuple[str, ...]:
    """The kernel writes gfx1151 as 110501 and gfx90a as 90010, and gives CPUs a 0."""
    found = []
    for path in sorted(root.glob("sys/class/kfd/kfd/topology/nodes/*/properties")):
        match = re.search(r"^gfx_target_version (\d+)", _text(path), re.MULTILINE)
        if match and (number := int(match[1])):
            found.append(f"gfx{number // 10000}{number // 100 % 100:x}{number % 100:x}")
    return tuple(dict.fromkeys(found))
