"""snug doctor"""

from snuglm.cli.console import out, show_table
from snuglm.config.perf_jobs import DoctorJob
from snuglm.core.units import format_size
from snuglm.perf.doctor.examine import Examination

Settings = DoctorJob


def show(result: Examination) -> None:
    build, system, limit = result.build, result.system, result.container_memory_bytes
    rows = {
        "Python": result.python,
        "PyTorch": build.describe() if build else "does not load",
        "Built for": build and " ".join(build.targets),
        "NVIDIA driver": system.nvidia_driver,
        "AMD target": " ".join(system.gfx_targets),
        "Compiler": (result.compiler or "no C++ compiler") + (", Triton" if build and build.triton else ""),
        "Container limit": format_size(limit) if limit else "none",
    }
    show_table((), [row for row in rows.items() if row[1]])
    devices = [
        (
            each["device"] + (f":{each['index']}" if each["device"] != "cpu" else ""),
            f"{each['name']} {each['target']}".strip(),
            format_size(each["memory_bytes"]),
            f"native: {', '.join(each['native_precisions'])}",
        )
        for each in result.devices
    ]
    if devices:
        show_table((), devices, "Devices")
    variables = {"HSA_OVERRIDE_GFX_VERSION": "not set", "CUDA_VISIBLE_DEVICES": "not set"}
    variables |= {name: value or '""' for name, value in system.environment.items()}
    show_table((), variables.items(), "Environment")
    marks = ["FAILED" if not check.ok else "warning" if check.remedy else "ok" for check in result.checks]
    checks = [(mark, check.name, check.detail) for mark, check in zip(marks, result.checks, strict=True)]
    show_table((), checks, "Checks")
    remedies: dict[str, list[str]] = {}
    for check in result.checks:
        if check.remedy:
            remedies.setdefault(check.remedy, []).append(check.name)
    if remedies:
        out().print("\nWhat to do", style="bold")
    for remedy, names in remedies.items():
        # Not in a table, which would break the commands in it across lines.
        out().print(f"{', '.join(names)}: {remedy}", soft_wrap=True)
    failed = marks.count("FAILED")
    verdict = f"{failed} of {len(marks)} checks failed." if failed else f"Ready to train on {result.device}."
    out().print(f"\n{verdict}")
