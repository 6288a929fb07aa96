"""snug bench"""

from typing import TYPE_CHECKING, Any

from snuglm.cli.console import out, show_table
from snuglm.config.perf_jobs import BenchJob
from snuglm.core.units import format_size

if TYPE_CHECKING:
    from snuglm.perf.bench.compare import Comparison
    from snuglm.perf.bench.run import Benchmark

Settings = BenchJob


def _flops(rate: float) -> str:
    return f"{rate / 1e12:.2f} TFLOP/s" if rate >= 1e12 else f"{rate / 1e9:.1f} GFLOP/s"


FIGURES: dict[str, tuple[str, Any]] = {
    "flops_per_second": ("products", _flops),
    "bytes_per_second": ("memory", lambda rate: f"{rate / 1e9:.1f} GB/s"),
    "train_ms": ("training", "{:,.1f} ms".format),
    "samples_per_second": ("samples/s", "{:,.0f}".format),
    "loss": ("last loss", "{:.6g}".format),
    "inference_ms": ("inference", "{:,.1f} ms".format),
    "checksum": ("checksum", "{:.6g}".format),
    "tokens_per_second": ("tokens/s", "{:,.0f}".format),
    "mfu": ("MFU", "{:.1%}".format),
    "peak_memory_bytes": ("peak memory", format_size),
}


def _figure(case: Any, name: str) -> str:
    return FIGURES[name][1](getattr(case, name))


def _label(case: Any) -> str:
    if getattr(case, "tf32", False):
        return f"{case.precision} (TF32)"
    return case.precision if case.native else f"{case.precision} (emulated)"


def show(result: "Benchmark") -> None:
    out().print(f"{result.device}, PyTorch {result.pytorch}\n", soft_wrap=True)
    {"matmul": _show_matmul, "mlp": _show_mlp, "step": _show_step}[result.kind](result)
    out().print("\nTimes and rates are medians; the spread is the width of the middle half.", soft_wrap=True)
    if result.comparison:
        _show_comparison(result.comparison)


def _show_matmul(result: Any) -> None:
    *products, copy = result.results
    rows = [(_label(c), f"{c.size} x {c.size}", _figure(c, "flops_per_second"), c) for c in products]
    rows.append(("bandwidth", format_size(copy.bytes), _figure(copy, "bytes_per_second"), copy))
    cells = [(*row, f"{case.spread:.1%}", case.repeats) for *row, case in rows]
    show_table(("Case", "Size", "Rate", "Spread", "Repeats"), cells)


def _show_mlp(result: Any) -> None:
    settings, cases = result.settings, result.results
    rows = [
        (f"Training, {settings['steps']:,} steps", *(_figure(case, "train_ms") for case in cases)),
        ("  spread", *(f"{case.train_spread:.1%}" for case in cases)),
        ("Samples/s", *(_figure(case, "samples_per_second") for case in cases)),
        ("Last loss", *(_figure(case, "loss") for case in cases)),
        (f"Inference, {settings['passes']:,} passes", *(_figure(case, "inference_ms") for case in cases)),
        ("  spread", *(f"{case.inference_spread:.1%}" for case in cases)),
        ("Checksum", *(_figure(case, "checksum") for case in cases)),
    ]
    show_table(
        ("{inputs} > {hidden} > {outputs}, batch {batch_size}".format(**settings), *map(_label, cases)), rows
    )


def _show_step(result: Any) -> None:
    (case,) = result.results
    against = (
        f"{_flops(case.flops_per_second)} of a measured ceiling of {_flops(case.ceiling_flops_per_second)}"
    )
    rows = [
        ("Model", result.model),
        ("Settings", result.summary),
        ("Step", f"{case.step_ms:,.1f} ms, spread {case.spread:.1%} over {case.steps} steps"),
        ("Speed", f"{case.tokens_per_second:,.0f} tokens/s"),
        ("MFU", f"{case.mfu:.1%}: {against}"),
        (
            "Peak memory",
            f"{format_size(case.peak_memory_bytes)} (planned: {format_size(case.predicted_memory_bytes)})",
        ),
    ]
    show_table((), rows)


def _show_comparison(comparison: "Comparison") -> None:
    rows = []
    for pair in comparison.pairs:
        label, shown = FIGURES[pair.figure]
        ratio = "" if pair.ratio is None else f"{pair.ratio:.3f}"
        if ratio and pair.within_spread:
            ratio += " (within the spread)"
        rows.append((pair.case, label, shown(pair.saved), shown(pair.today), ratio))
    if rows:
        title = f"Against {comparison.file} ({comparison.device})"
        show_table(("Case", "Figure", "Saved", "Today", "Today / saved"), rows, title)
    else:
        out().print(f"\n{comparison.file} has none of today's cases. Check --precision.", soft_wrap=True)
    if comparison.differences:
        out().print(f"The settings differ: {'; '.join(comparison.differences)}.", soft_wrap=True)
