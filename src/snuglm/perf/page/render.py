"""What the page shows. The markup is in templates/, where every value is escaped."""

import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jinja2

from snuglm.core.units import GIB, MIB
from snuglm.perf.page.chart import Chart, Curve, extremes, label, thinned
from snuglm.perf.page.history import History, Point

# Marks a file as one that a later report may replace.
SIGNATURE = '<meta name="generator" content="snuglm report">'
# After Okabe and Ito's palette for colour blindness, with a blue that also shows on a dark page.
COLOURS = ("#1f83cc", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")
AXES = {"step": "steps", "tokens": "tokens", "elapsed_seconds": "time"}


def render(runs: Sequence[History]) -> str:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters["label"] = label
    summary = _side_by_side([run.summary() for run in runs], missing="")
    settings = _side_by_side([run.settings() for run in runs], missing=("", ""))
    axes = [key for key in AXES if any(any(run.values(key)) for run in runs)]
    # Steps of different sizes cannot be compared.
    unequal = len({run.record.recipe.batch_tokens for run in runs}) > 1
    return templates.get_template("report.html").render(
        signature=SIGNATURE,
        runs=runs,
        colours=[_colour(index) for index in range(len(runs))],
        subtitle=runs[0].record.spec.describe() if len({run.record.spec for run in runs}) == 1 else "",
        summary={name: values for name, values in summary.items() if any(values)},
        charts={axis: _charts(runs, axis) for axis in axes},
        axis_names=AXES,
        first_axis="tokens" if unequal and "tokens" in axes else "step",
        after_prompt=["\n" if run.chats else "" for run in runs],
        settings=settings,
        differing=[name for name, cells in settings.items() if len({value for value, _ in cells}) > 1],
    )


def _side_by_side(tables: Sequence[Mapping[str, Any]], missing: object) -> dict[str, list[Any]]:
    """For each name in any of the tables, its value in each."""
    return {name: [each.get(name, missing) for each in tables] for table in tables for name in table}


def _colour(index: int) -> str:
    return COLOURS[index] if index < len(COLOURS) else f"hsl({index * 137.5 % 360:.0f} 55% 50%)"


def _charts(runs: Sequence[History], across: str) -> list[Chart]:
    def largest(key: str) -> float:
        return max((value for run in runs for value in run.values(key)), default=0)

    unit, per_unit = AXES[across], 1
    if across == "elapsed_seconds":
        units = (("hours", 3600), ("minutes", 60))
        unit, per_unit = next((each for each in units if largest(across) >= 3 * each[1]), ("seconds", 1))
    last = largest(across) / per_unit
    size_name, size = ("GiB", GIB) if largest("peak_bytes") >= GIB else ("MiB", MIB)

    def curves(
        key: str, style: str, thin: Callable[[Sequence[Point]], list[Point]], scale: float = 1
    ) -> list[Curve]:
        found = [[(x / per_unit, y / scale) for x, y in thin(run.points(across, key))] for run in runs]
        return [Curve(runs[index].name, index, points, style) for index, points in enumerate(found) if points]

    def noisy(key: str, combine: Callable[[Sequence[float]], float]) -> list[Curve]:
        return curves(key, "faint", extremes) + curves(key, "line", lambda each: thinned(each, combine, 100))

    def means(points: Sequence[Point]) -> list[Point]:
        return thinned(points, statistics.fmean)

    def peaks(points: Sequence[Point]) -> list[Point]:
        return thinned(points, max)

    memory = curves("peak_bytes", "line", peaks, size)
    on_gpu = any(run.record.execution.device != "cpu" for run in runs)
    memory += curves("reserved_bytes", "dashed", peaks, size) if on_gpu else []
    kinds = "; dashed: taken from the card" if on_gpu else " resident"
    measure = "" if any("beta" in run.record.learning_flags for run in runs) else "nats per token"
    charts = [
        ("Reward", "mean of a step's replies", noisy("reward", statistics.fmean), False),
        ("Length of a reply", "tokens", noisy("reply_tokens", statistics.fmean), True),
        ("Useful groups", "share whose rewards differ", noisy("useful_groups", statistics.fmean), True),
        ("Replies cut at the limit", "share", noisy("truncated", statistics.fmean), True),
        ("Training loss", measure, noisy("loss", statistics.fmean), False),
        ("Validation loss", measure, curves("val_loss", "dots", means), False),
        ("Learning rate", "", curves("lr", "line", means), True),
        ("Speed", "tokens per second", noisy("tokens_per_second", statistics.median), True),
        ("Memory", f"peak of each step, {size_name}{kinds}", memory, True),
        ("Gradient norm", "before clipping", noisy("grad_norm", statistics.median), True),
    ]
    if len({run.record.data_fingerprint for run in runs if not run.chats}) > 1:
        bits = curves("val_bpb", "dots", means)
        charts.insert(6, ("Validation bits per byte", "comparable between tokenizers", bits, False))
    return [Chart(title, note, drawn, zero, unit, last) for title, note, drawn, zero in charts if drawn]
