"""The checks in their order. Torch is imported only by the child, since even that can crash."""

import contextlib
import dataclasses
import platform
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from snuglm.config.execution import BYTES
from snuglm.config.perf_jobs import DoctorJob
from snuglm.core.events import Progress, Reporter, silent
from snuglm.perf.doctor.child import Child, Fault
from snuglm.runtime import host, remedies
from snuglm.runtime.oom import mentions_out_of_memory
from snuglm.runtime.system import Build, System, read_system

PROOFS = "snuglm.perf.doctor.proofs"
# Each costs a whole timeout, and a device that hangs twice will hang again.
MOST_HANGS = 2


@dataclass(frozen=True)
class Check:
    name: str
    ok: bool
    detail: str
    remedy: str = ""  # On a check that is ok, this makes it a warning.


@dataclass
class Examination:
    python: str
    system: System
    compiler: str | None
    container_memory_bytes: int | None
    ok: bool = False
    build: Build | None = None
    device: str | None = None  # The one that the proofs ran on.
    devices: list[dict[str, Any]] = field(default_factory=list)
    checks: list[Check] = field(default_factory=list)

    @property
    def exit_code(self) -> int:
        return 0 if self.ok else 1


def doctor(job: DoctorJob, report: Reporter = silent, proofs: str = PROOFS) -> Examination:
    """`proofs` names the module that the child runs."""
    host.prepare_environment()
    container = host.container_memory()
    python = f"{platform.python_version()} on {platform.system()} {platform.machine()}"
    found = Examination(python, read_system(), host.cpp_compiler(), container and container[0])
    report(Progress("Checking", 0, "PyTorch"))
    with contextlib.closing(Child(proofs, job.timeout)) as child:
        found.checks += _survey(found, job.device, child)
        if found.device:
            found.checks += _prove(found, child, report)
    report(Progress("Checking", 1))
    found.ok = all(check.ok for check in found.checks)
    return found


def _survey(found: Examination, asked: str, child: Child) -> Iterator[Check]:
    """Fill in the build, the devices and the one to prove, and say what stands in the way."""
    try:
        facts = child.call("read_build")
    except Fault as fault:
        remedy = f"Reinstall PyTorch in a fresh environment: {remedies.INSTALL}."
        yield Check("pytorch", False, f"PyTorch does not load: {fault}", _patience(fault) + remedy)
        return
    build = found.build = Build(**facts | {"targets": tuple(facts["targets"])})
    yield Check("pytorch", True, build.describe())
    cause = ""
    try:
        found.devices = child.call("list_devices")
        if len(found.devices) == 1:
            cause = child.call("why_unavailable", build.kind)
    except Fault as fault:
        remedy = _patience(fault) + remedies.after_fault(build.kind, build, found.system)
        yield Check("devices", asked == "cpu", f"Looking for devices failed: {fault}", remedy)
        with contextlib.suppress(Fault):
            found.devices = child.call("list_devices", True)
    usable = [each["device"] for each in found.devices]
    targets = [each["target"] for each in found.devices if each["target"]]
    for finding in remedies.diagnose(asked, build, found.system, usable, targets, cause):
        failed = finding.certain or asked not in ("auto", *usable)
        yield Check(finding.name, not failed, finding.detail, finding.remedy)
    found.device = next((device for device in usable if asked in ("auto", device)), None)
    if found.device is None:
        if not usable:
            yield Check(
                "device", False, "No device answers", remedies.after_fault("cpu", build, found.system)
            )
    elif advice := remedies.without_compiler(found.device, build, found.system, found.compiler):
        yield Check("compiler", True, "torch.compile cannot run, so training runs uncompiled", advice)


def _prove(found: Examination, child: Child, report: Reporter) -> Iterator[Check]:
    assert found.build and found.device
    native = next(each["native_precisions"] for each in found.devices if each["device"] == found.device)
    general = remedies.after_fault(found.device, found.build, found.system)
    proofs: list[tuple[str, ...]] = [("mlp",), ("transformer",)]
    proofs += [(function, each) for each in BYTES for function in ("matmul", "attention", "gradients")]
    hangs, fp32_works = 0, True
    for done, (function, *precision) in enumerate(proofs):
        name, remedy = " ".join([function, *precision]), general
        if hangs == MOST_HANGS:
            yield Check(name, False, "not run, since the device keeps hanging", general)
            continue
        report(Progress("Checking", (done + 1) / (len(proofs) + 1), f"{name} on {found.device}"))
        if fp32_works and precision in (["bf16"], ["fp16"]):
            remedy = f"Train with --precision fp32, which works. Or: {general}"
        if function in ("transformer", "gradients") and found.device == "cpu" and found.compiler:
            remedy += " If SNUG_FUSED_KERNELS=0 makes this check pass, keep it set, and report that."
        try:
            holds, detail = child.call(function, found.device, *precision)
        except Fault as fault:
            holds, detail, remedy = False, str(fault), _patience(fault) + remedy
            hangs += fault.hung
            if fault.killed or mentions_out_of_memory(detail):
                remedy = "Close other programs or raise the memory limit: this check needs about 1 GiB."
        check = Check(name, holds, detail, "" if holds else remedy)
        if precision and precision[0] not in native:
            # Nothing chooses an emulated precision by itself, so its failure is only a warning.
            avoid = "" if holds else f"Do not use --precision {precision[0]} on this device."
            check = dataclasses.replace(check, ok=True, detail=f"{detail} (emulated)", remedy=avoid)
        fp32_works = fp32_works and (holds or precision != ["fp32"])
        yield check


def _patience(fault: Fault) -> str:
    return "If the machine is only slow, raise --timeout. " if fault.hung else ""
