"""snug profile"""

from typing import TYPE_CHECKING

from snuglm.cli.console import out, show_table
from snuglm.config.perf_jobs import ProfileJob
from snuglm.core.units import format_size

if TYPE_CHECKING:
    from snuglm.perf.profile.run import Profile

Settings = ProfileJob


def show(result: "Profile") -> None:
    step = f"{result.step_ms:,.1f} ms, spread {result.spread:.1%} over {result.steps} steps"
    rows = [
        ("Device", result.device),
        ("Model", result.model),
        ("Settings", result.summary),
        ("Step", f"{step}; {result.tokens_per_second:,.0f} tokens/s"),
        ("Peak memory", f"{format_size(result.peak_memory_bytes)}, tensors and all else"),
    ]
    show_table((), rows)
    total = sum(phase.ms for phase in result.phases.values())
    phases = [
        (name, f"{phase.ms:,.1f} ms", f"{phase.ms / total:.0%}", format_size(phase.peak_bytes))
        for name, phase in result.phases.items()
    ]
    show_table(("Phase", "Time", "Share", "Peak of tensors"), phases, "Phases")
    if result.execution["in_backward"]:
        out().print("With --in-backward the updates are part of backward.")
    kinds = [
        (kind.replace("optimizer", "optimizer state"), format_size(n)) for kind, n in result.memory.items()
    ]
    show_table((), kinds, "Memory by kind, each at its largest")
    if result.ops:
        ops = [(op.name, f"{op.ms:,.1f} ms", f"{op.share:.1%}", op.calls) for op in result.ops]
        title = "Costliest operators" + (f" in {result.phase}" if result.phase != "all" else "")
        show_table(("Operator", "Time", "Share", "Calls"), ops, title)
    out().print("\nAdvice", style="bold")
    for piece in result.advice:
        out().print(f"- {piece}", soft_wrap=True)
    if result.trace:
        out().print(f"\nWrote {result.trace}. Open it at https://ui.perfetto.dev.", soft_wrap=True)
