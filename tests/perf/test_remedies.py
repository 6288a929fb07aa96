"""Diagnoses of machines that are not here, from their plain facts."""

import pytest

from snuglm.runtime import remedies
from snuglm.runtime.remedies import OVERRIDE, diagnose, has_code_for
from snuglm.runtime.system import Build, System, read_system

CPU = Build("2.13.0+cpu", "cpu")
CUDA = Build("2.13.0+cu130", "cuda", "13.0", ("sm_75", "sm_80", "sm_86", "sm_90"), triton=True)
ROCM = Build("2.11.0+rocm7.1", "rocm", "7.1.2", ("gfx90a", "gfx1030", "gfx1100"), triton=True)
STRIX = {"vendors": ("AMD",), "kfd": "open", "gfx_targets": ("gfx1151",)}


def nvidia(driver="580.65.06", **environment):
    return System(vendors=("Intel", "NVIDIA"), nvidia_driver=driver, environment=environment)


@pytest.mark.parametrize(
    ("build", "system", "detail", "remedy", "certain"),
    [
        (CPU, nvidia(), "NVIDIA GPU is present, but PyTorch is a CPU-only", "install the CUDA build", True),
        (CPU, nvidia(driver=""), "CPU-only", "CUDA build", False),
        (CPU, System(vendors=("Intel",)), "Intel GPU", "XPU build", False),
        (CPU, System(os="darwin", vendors=("Apple",)), "Apple GPU", "Rosetta", True),
        (CUDA, System(**STRIX), "AMD GPU is present, but PyTorch is a CUDA", "whl/gfx1151", True),
        (CUDA, nvidia("535.104.05"), "535.104.05 is too old for CUDA 13.0", "580 or newer", True),
        (CUDA, nvidia(driver=""), "no driver answers", "--gpus all", True),
        (CUDA, nvidia(CUDA_VISIBLE_DEVICES=""), "hides every GPU", "unset CUDA_VISIBLE_DEVICES", False),
        (CUDA, nvidia(CUDA_VISIBLE_DEVICES="3"), "does not start", "CUDA_VISIBLE_DEVICES=3", True),
        (ROCM, System(vendors=("AMD",), kfd="denied"), "no access to /dev/kfd", "usermod -aG render", True),
        (ROCM, System(vendors=("AMD", "NVIDIA")), "/dev/kfd does not exist", "--device /dev/kfd", True),
    ],
)
def test_a_gpu_that_pytorch_does_not_see(build, system, detail, remedy, certain):
    (finding,) = diagnose("auto", build, system, ["cpu"], [])
    assert detail in finding.detail
    assert remedy in finding.remedy
    assert finding.certain == certain


def test_sound_machines_have_no_finding():
    assert diagnose("auto", CPU, System(), ["cpu"], []) == []
    assert diagnose("auto", CUDA, System(), ["cpu"], []) == []
    assert diagnose("cpu", CPU, nvidia(), ["cpu"], []) == []
    assert diagnose("cuda", CUDA, nvidia(), ["cuda", "cpu"], ["sm_89"]) == []


def test_strix_halo_gets_native_wheels_first_and_the_override_last():
    (finding,) = diagnose("auto", ROCM, System(**STRIX), ["cuda", "cpu"], ["gfx1151"])
    assert "no code for gfx1151" in finding.detail
    assert finding.remedy.index("whl/gfx1151") < finding.remedy.index(f"last resort, set {OVERRIDE}=11.0.0")


def test_the_override_is_a_warning_and_the_first_suspect_after_a_crash():
    system = System(**STRIX, environment={OVERRIDE: "11.0.0"})
    (finding,) = diagnose("auto", ROCM, system, ["cuda", "cpu"], ["gfx1100"])
    assert not finding.certain
    assert "whl/gfx1151" in finding.remedy
    assert remedies.after_fault("cuda", ROCM, system).startswith(f"Run `unset {OVERRIDE}`")


@pytest.mark.parametrize(("card", "way"), [("sm_61", "an older CUDA"), ("sm_120", "a newer CUDA")])
def test_an_nvidia_card_outside_the_wheel(card, way):
    (finding,) = diagnose("auto", CUDA, nvidia(), ["cuda", "cpu"], [card])
    assert way in finding.remedy


def test_which_code_runs_where():
    assert has_code_for("sm_120", ["sm_90", "compute_90"])
    assert not has_code_for("sm_80", ["sm_86", "compute_90"])
    assert has_code_for("gfx1151", ["gfx11-generic"])
    assert not has_code_for("gfx1201", ["gfx11-generic", "gfx1200"])
    assert has_code_for("gfx90a", ["gfx90a:xnack-"])


def test_what_compiling_lacks():
    assert remedies.without_compiler("cpu", CPU, System(), "/usr/bin/g++") is None
    assert "g++" in remedies.without_compiler("cpu", CPU, System(), None)
    assert "Triton" in remedies.without_compiler("cuda", Build("2.13", "cuda"), System(), "/usr/bin/g++")


def test_the_system_is_read_from_the_kernels_files(tmp_path):
    files = {
        "sys/bus/pci/devices/a/class": "0x030200",
        "sys/bus/pci/devices/a/vendor": "0x10de",
        "sys/bus/pci/devices/network/class": "0x020000",
        "sys/bus/pci/devices/network/vendor": "0x8086",
        "sys/class/kfd/kfd/topology/nodes/0/properties": "cpu_cores_count 32\ngfx_target_version 0",
        "sys/class/kfd/kfd/topology/nodes/1/properties": "simd_count 80\ngfx_target_version 110501",
        "sys/class/kfd/kfd/topology/nodes/2/properties": "gfx_target_version 90010",
        "proc/driver/nvidia/version": "NVRM version: NVIDIA UNIX x86_64 Kernel Module  535.104.05  Sat",
        "dev/nvidiactl": "",
        "dev/kfd": "",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    system = read_system(tmp_path)
    assert set(system.vendors) - {"Apple"} == {"AMD", "NVIDIA"}
    assert (system.nvidia_driver, system.kfd) == ("535.104.05", "open")
    assert system.gfx_targets == ("gfx1151", "gfx90a")
