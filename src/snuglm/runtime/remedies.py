"""Why a GPU cannot be used and what to do about it, as pure functions of plain facts."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from snuglm.runtime.system import VISIBILITY, Build, System

INSTALL = "https://pytorch.org/get-started/locally/"
OVERRIDE = "HSA_OVERRIDE_GFX_VERSION"
# The build that each maker's GPU needs, and the --device that it then is.
NEEDS = {
    "NVIDIA": ("cuda", "cuda"),
    "AMD": ("rocm", "cuda"),
    "Apple": ("mps", "mps"),
    "Intel": ("xpu", "xpu"),
}
BUILD_NAMES = {"cuda": "CUDA", "rocm": "ROCm", "xpu": "XPU", "mps": "MPS", "cpu": "CPU-only"}
# The oldest NVIDIA driver that runs each major version of CUDA.
OLDEST_DRIVER = {11: 450, 12: 525, 13: 580}
# A close relative whose code a family of AMD GPUs can often run.
RELATIVES = {"gfx103": "10.3.0", "gfx110": "11.0.0", "gfx115": "11.0.0"}


@dataclass(frozen=True)
class Finding:
    name: str
    detail: str
    remedy: str
    # False for what may be meant or harmless, such as a container that was not given its host's GPU.
    certain: bool = True


def diagnose(
    asked: str, build: Build, system: System, usable: Sequence[str], targets: Sequence[str], cause: str = ""
) -> list[Finding]:
    """`usable` are the devices that PyTorch sees, `targets` its GPUs', and `cause` the driver's complaint."""
    findings = []
    if asked not in usable and (asked != "auto" or set(usable) <= {"cpu"}):
        vendors = [
            vendor for vendor in NEEDS if vendor in system.vendors and asked in ("auto", NEEDS[vendor][1])
        ]
        # With two makers' GPUs, the one that the build is for is the one that was meant.
        vendors = [vendor for vendor in vendors if NEEDS[vendor][0] == build.kind] or vendors
        if vendors:
            findings.append(_unreachable(vendors[0], build, system, cause))
        elif asked != "auto":
            findings.append(_absent(asked, build, usable))
    if asked in ("auto", "cuda"):
        findings += _missing_code(build, system, targets)
    return findings + list(_environment(build, system))


def _absent(asked: str, build: Build, usable: Sequence[str]) -> Finding:
    makers = " or ".join(vendor for vendor, (_, device) in NEEDS.items() if device == asked)
    remedy = f"Use --device {usable[0] if usable else 'cpu'}. If there is such a GPU, install its driver"
    remedy += f" and the PyTorch build for it ({INSTALL}), and in a container pass the GPU in."
    detail = f"--device {asked} is not available: no {makers} GPU was found (PyTorch {build.describe()})"
    return Finding("device", detail, remedy)


def _unreachable(vendor: str, build: Build, system: System, cause: str) -> Finding:
    needed, said = NEEDS[vendor][0], f" ({cause})" if cause else ""
    if build.kind != needed:
        # Nearly every laptop has an Intel or AMD GPU that nobody means to train on.
        meant = {"NVIDIA": bool(system.nvidia_driver), "AMD": system.kfd != "missing", "Apple": True}
        remedy = f"Run `pip uninstall torch`, then install the {BUILD_NAMES[needed]} build: {INSTALL}."
        if vendor == "Apple":
            remedy = "Install an arm64 Python, not one that runs under Rosetta, then PyTorch again."
        elif vendor == "AMD" and "gfx1151" in system.gfx_targets:
            remedy = f"Run `pip uninstall torch`. {_native_wheel('gfx1151')}"
        detail = f"An {vendor} GPU is present, but PyTorch is a {BUILD_NAMES[build.kind]} build"
        return Finding("build", detail, remedy, meant.get(vendor, False) and not _hiding(system))
    if vendor in ("NVIDIA", "AMD") and (name := _hiding(system)):
        detail = f"{name}={system.environment[name]!r} hides every GPU"
        return Finding("visibility", detail, f"Run `unset {name}`.", certain=False)
    if vendor == "NVIDIA":
        return _nvidia_driver(build, system, said)
    if vendor == "AMD":
        return _amd_driver(system, said)
    if vendor == "Apple":
        return Finding("driver", "PyTorch cannot use Metal here", "Update to macOS 14 or newer.")
    remedy = "Install Intel's GPU compute driver (Level Zero), and join the `render` group."
    return Finding("driver", f"PyTorch cannot start the Intel GPU{said}", remedy)


def _hiding(system: System) -> str | None:
    return next((name for name in VISIBILITY if system.environment.get(name) in ("", "-1")), None)


def _selection(system: System) -> str:
    named = [f"{name}={system.environment[name]}" for name in VISIBILITY if name in system.environment]
    return f"Check that {named[0]} names a GPU that exists. " if named else ""


def _nvidia_driver(build: Build, system: System, said: str) -> Finding:
    if not system.nvidia_driver:
        remedy = "Install NVIDIA's driver and reboot. Start a Docker container with `--gpus all`."
        return Finding("driver", f"An NVIDIA GPU is present, but no driver answers{said}", remedy)
    oldest = OLDEST_DRIVER.get(int(build.toolkit.partition(".")[0]), 0)
    if int(system.nvidia_driver.partition(".")[0]) < oldest or "too old" in said:
        newer = f"{oldest} or newer" if oldest else "the newest"
        return Finding(
            "driver",
            f"NVIDIA driver {system.nvidia_driver} is too old for CUDA {build.toolkit}",
            f"Update the driver to {newer}, or install a PyTorch built for an older CUDA: {INSTALL}.",
        )
    remedy = (
        f"{_selection(system)}See whether `nvidia-smi` works; after a driver update or a suspend, reboot."
    )
    return Finding("driver", f"CUDA does not start with driver {system.nvidia_driver}{said}", remedy)


def _amd_driver(system: System, said: str) -> Finding:
    if system.os == "linux" and system.kfd == "missing":
        remedy = (
            "Load the driver with `sudo modprobe amdgpu`. "
            "Start a Docker container with `--device /dev/kfd --device /dev/dri`."
        )
        return Finding("driver", "An AMD GPU is present, but /dev/kfd does not exist", remedy)
    if system.kfd == "denied":
        remedy = (
            "Run `sudo usermod -aG render,video $USER`, then log in again. "
            "Start a Docker container with `--group-add` and the group that owns /dev/kfd."
        )
        return Finding("driver", "This user has no access to /dev/kfd", remedy)
    remedy = (
        f"{_selection(system)}See whether `rocminfo` lists the GPU, and update the kernel and amdgpu driver."
    )
    return Finding("driver", f"ROCm does not start{said}", remedy)


def _missing_code(build: Build, system: System, targets: Sequence[str]) -> Iterator[Finding]:
    if not build.targets:
        return
    if build.kind == "rocm" and not targets and OVERRIDE not in system.environment:
        targets = system.gfx_targets
    for place, target in enumerate(dict.fromkeys(targets)):
        if has_code_for(target, build.targets):
            continue
        detail = f"This PyTorch has no code for {target}, only for {', '.join(build.targets)}"
        if place:
            remedy = "If that GPU is not the one to train on, leave it out of CUDA_VISIBLE_DEVICES."
        elif build.kind == "rocm":
            remedy = _native_wheel(target)
            if relative := RELATIVES.get(target[:6]):
                remedy += f" Only as a last resort, set {OVERRIDE}={relative}, which can crash or miscompute."
        else:
            newer = _capability(target) > max(map(_capability, build.targets))
            remedy = f"Install a PyTorch built for {'a newer' if newer else 'an older'} CUDA: {INSTALL}."
        yield Finding("target", detail, remedy, certain=not place)


def _native_wheel(target: str) -> str:
    if target == "gfx1151":
        return "Install AMD's native Strix Halo wheels: `pip install torch --index-url https://repo.amd.com/rocm/whl/gfx1151/`."
    return f"Install a ROCm build that lists {target}, from AMD or from {INSTALL}."


def _capability(target: str) -> int:
    return int(re.sub(r"\D", "", target))


def has_code_for(target: str, built: Sequence[str]) -> bool:
    """NVIDIA machine code runs on later cards of its generation, and PTX (compute_NN) on any later card."""
    if target.startswith("gfx"):
        families = (each.removesuffix("-generic").replace("-", "") for each in built if "generic" in each)
        return target in (each.partition(":")[0] for each in built) or target.startswith(tuple(families))
    card = _capability(target)
    older = [each for each in built if _capability(each) <= card]
    return any(each.startswith("compute") or _capability(each) // 10 == card // 10 for each in older)


def _environment(build: Build, system: System) -> Iterator[Finding]:
    environment = system.environment
    if OVERRIDE in environment and build.kind == "rocm":
        native = system.gfx_targets and has_code_for(system.gfx_targets[0], build.targets)
        remedy = f"Run `unset {OVERRIDE}`: this build has code for the GPU."
        if not native:
            remedy = f"{_native_wheel(next(iter(system.gfx_targets), 'this GPU'))} Then `unset {OVERRIDE}`."
        detail = f"{OVERRIDE}={environment[OVERRIDE]} runs another GPU's code, which can crash or miscompute"
        yield Finding("override", detail, remedy, certain=False)
    for name in ("CUDA_LAUNCH_BLOCKING", "HIP_LAUNCH_BLOCKING"):
        if environment.get(name) == "1" and build.kind in ("cuda", "rocm"):
            detail = f"{name}=1 waits for every kernel, which slows training"
            yield Finding("environment", detail, f"Run `unset {name}`.", certain=False)


def after_fault(device: str, build: Build, system: System) -> str:
    """What to try when a device that PyTorch sees crashes, hangs or miscomputes."""
    if device == "cpu":
        return f"Reinstall PyTorch in a fresh environment ({INSTALL}); if that does not help, test the RAM."
    if OVERRIDE in system.environment and build.kind == "rocm":
        return f"Run `unset {OVERRIDE}`. {_native_wheel(next(iter(system.gfx_targets), 'this GPU'))}"
    driver = "macOS" if build.kind == "mps" else "the GPU's driver"
    return f"Update {driver} and PyTorch ({INSTALL}). Until then, train with --device cpu."


def without_compiler(device: str, build: Build, system: System, cpp: str | None) -> str | None:
    """How to get what torch.compile needs on this device, or None if nothing is missing."""
    if device in ("cuda", "xpu") and not build.triton:
        return "Install the Triton that matches this PyTorch; its Linux GPU wheels bring it along."
    tools = {"darwin": "`xcode-select --install`", "win32": "Visual Studio's C++ build tools"}
    return None if cpp else f"Install a C++ compiler ({tools.get(system.os, 'g++')}), or point CXX at one."
