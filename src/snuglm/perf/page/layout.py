"""The page around the charts. Everything that comes from a run passes through `escape`."""

import statistics
from collections.abc import Callable, Iterator, Sequence
from html import escape
from importlib.resources import files

from snuglm.config.units import GIB, MIB
from snuglm.perf.page.chart import Curve, draw, extremes, thinned
from snuglm.perf.page.history import History, Point

# Marks a file as one that a later report may replace.
SIGNATURE = '<meta name="generator" content="snuglm report">'
# The page runs no script and loads nothing, and tells the browser to hold it to that.
POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"
# After Okabe and Ito's palette for colour blindness, with a blue that also shows on a dark page.
COLOURS = ("#1f83cc", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")
AXES = {"step": "steps", "tokens": "tokens", "elapsed_seconds": "time"}


def render(runs: Sequence[History]) -> str:
    title = escape(", ".join(run.name for run in runs))
    colours = "".join(f".run{index}{{--run:{_colour(index)}}}" for index in range(len(runs)))
    style = files(__package__).joinpath("style.css").read_text(encoding="utf-8")
    subtitle = runs[0].record.spec.describe() if len({run.record.spec for run in runs}) == 1 else ""
    return f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8">{SIGNATURE}
<meta http-equiv="Content-Security-Policy" content="{POLICY}">
<meta name="viewport" content="width=device-width, initial-scale=1"><link rel="icon" href="data:,">
<title>{title}: training report</title><style>{style}{colours}</style></head>
<body><h1>{title}</h1><p>{escape(subtitle)}</p>
{_summary(runs)}
{_charts(runs)}
{_samples(runs)}
{_settings(runs)}
</body></html>
"""


def _colour(index: int) -> str:
    return COLOURS[index] if index < len(COLOURS) else f"hsl({index * 137.5 % 360:.0f} 55% 50%)"


def _named(index: int, run: History) -> str:
    return f'<span class="key run{index}"></span>{escape(run.name)}'


def _summary(runs: Sequence[History]) -> str:
    summaries = [run.summary() for run in runs]
    columns = [name for name in summaries[0] if any(summary[name] for summary in summaries)]
    rows = ["<tr><th>Run</th>" + "".join(f"<th>{name}</th>" for name in columns) + "</tr>"]
    for index, (run, summary) in enumerate(zip(runs, summaries, strict=True)):
        cells = "".join(f"<td>{escape(summary[name])}</td>" for name in columns)
        rows.append(f"<tr><td>{_named(index, run)}</td>{cells}</tr>")
    return f'<div class="wide"><table id="summary">{"".join(rows)}</table></div>'


def _charts(runs: Sequence[History]) -> str:
    """The charts are drawn once for each x axis, and radio buttons choose among them."""
    if not any(run.rows for run in runs):
        return "<p>No step has been logged yet.</p>"
    axes = [key for key in AXES if any(any(run.values(key)) for run in runs)]
    # Steps of different sizes cannot be compared.
    unequal = len({run.record.recipe.batch_tokens for run in runs}) > 1
    first = "tokens" if unequal and "tokens" in axes else "step"
    buttons = "".join(
        f'<input type="radio" name="axis" id="by-{key}"{" checked" * (key == first)}>'
        f'<label for="by-{key}">{AXES[key]}</label>'
        for key in axes
    )
    grids = "".join(f'<div class="charts by-{key}">{"".join(_figures(runs, key))}</div>' for key in axes)
    return f"<section><small>Plot against</small>{buttons}{grids}</section>"


def _figures(runs: Sequence[History], across: str) -> Iterator[str]:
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
    charts = [
        ("Training loss", "nats per token", noisy("loss", statistics.fmean), False),
        ("Validation loss", "nats per token", curves("val_loss", "dots", means), False),
        ("Learning rate", "", curves("lr", "line", means), True),
        ("Speed", "tokens per second", noisy("tokens_per_second", statistics.median), True),
        ("Memory", f"peak of each step, {size_name}{kinds}", memory, True),
        ("Gradient norm", "before clipping", noisy("grad_norm", statistics.median), True),
    ]
    if len({run.record.data_fingerprint for run in runs if run.record.stage == "pretrain"}) > 1:
        bits = curves("val_bpb", "dots", means)
        charts.insert(2, ("Validation bits per byte", "comparable between tokenizers", bits, False))
    for title, note, drawn, from_zero in charts:
        if drawn:
            caption = f"<figcaption>{title} <small>{note}</small></figcaption>"
            yield f"<figure>{caption}{draw(title, drawn, unit, last, from_zero)}</figure>"


def _samples(runs: Sequence[History]) -> str:
    parts = []
    for index, run in enumerate(runs):
        if run.samples and len(runs) > 1:
            parts.append(f"<h3>{_named(index, run)}</h3>")
        gap = "\n" if run.record.stage == "chat" else ""
        parts += [
            f'<pre class="run{index}"><b>{escape(sample["prompt"])}</b>{gap}{escape(sample["text"])}</pre>'
            for sample in run.samples
        ]
    return f"<h2>Samples</h2>{''.join(parts)}" if parts else ""


def _settings(runs: Sequence[History]) -> str:
    settings = [run.settings() for run in runs]
    heads = [_named(index, run) for index, run in enumerate(runs)] if len(runs) > 1 else ["Value", "Why"]
    rows = ["<tr><th>Setting</th>" + "".join(f"<th>{head}</th>" for head in heads) + "</tr>"]
    for name in dict.fromkeys(name for each in settings for name in each):
        pairs = [each.get(name, ("", "")) for each in settings]
        cell = "<td>{}<small>{}</small></td>" if len(runs) > 1 else "<td>{}</td><td><small>{}</small></td>"
        cells = "".join(cell.format(escape(value), escape(why)) for value, why in pairs)
        differs = ' class="differs"' * (len({value for value, _ in pairs}) > 1)
        rows.append(f"<tr{differs}><th>{escape(name)}</th>{cells}</tr>")
    note = "<p>Shaded rows differ between the runs.</p>" * (len(runs) > 1)
    return f'<h2>Settings</h2>{note}<div class="wide"><table id="settings">{"".join(rows)}</table></div>'
