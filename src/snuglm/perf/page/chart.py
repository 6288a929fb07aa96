"""Line charts as inline SVG, which needs no script and prints well."""

import itertools
import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from html import escape

from snuglm.perf.page.history import Point

WIDTH, HEIGHT = 520, 240
LEFT, RIGHT, TOP, BOTTOM = 52, 18, 10, 24
MOST_POINTS = 300


@dataclass(frozen=True)
class Curve:
    name: str
    run: int  # Chooses the colour.
    points: Sequence[Point]
    style: str = "line"  # Or "faint", "dashed" or "dots".


def thinned(
    points: Sequence[Point], combine: Callable[[Sequence[float]], float], most: int = MOST_POINTS
) -> list[Point]:
    """Neighbours merged, so that a million steps make a page no larger than a thousand do."""
    size = max(1, math.ceil(len(points) / most))
    groups = (points[start : start + size] for start in range(0, len(points), size))
    return [(statistics.fmean(x for x, _ in group), combine([y for _, y in group])) for group in groups]


def extremes(points: Sequence[Point]) -> list[Point]:
    """The lowest and highest of each stretch, so that thinning cannot hide a spike."""
    if len(points) <= 2 * MOST_POINTS:
        return list(points)
    return list(itertools.chain(*zip(thinned(points, max), thinned(points, min), strict=True)))


def ticks(low: float, high: float, whole: bool = False) -> list[float]:
    """About five round numbers from at most `low` to at least `high`."""
    if high - low <= 1e-9 * abs(high):
        low, high = (low - abs(low) / 10, high + abs(high) / 10) if high else (0, 1)
    rough = max((high - low) / 6, whole)
    power = 10 ** math.floor(math.log10(rough))
    step = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= rough)
    return [index * step for index in range(math.floor(low / step), math.ceil(high / step) + 1)]


def label(number: float) -> str:
    for unit, scale in (("T", 1e12), ("B", 1e9), ("M", 1e6), ("k", 1e3)):
        if scale <= abs(number) < 1000 * scale:
            return f"{number / scale:.4g}{unit}"
    return f"{number:.4g}"


def draw(title: str, curves: Sequence[Curve], across: str, last: float, from_zero: bool) -> str:
    """The x axis runs from 0 to `last`, in the unit `across`. At least one curve must have a point."""
    ys = [y for curve in curves for _, y in curve.points]
    y_ticks = ticks(0 if from_zero else min(ys), max(ys))

    def x_at(x: float) -> float:
        return round(LEFT + x / last * (WIDTH - LEFT - RIGHT), 1)

    def y_at(y: float) -> float:
        return round(TOP + (y_ticks[-1] - y) / (y_ticks[-1] - y_ticks[0]) * (HEIGHT - TOP - BOTTOM), 1)

    parts = []
    for y in y_ticks:
        parts.append(f'<path class="grid" d="M{LEFT} {y_at(y)}H{WIDTH - RIGHT}"/>')
        parts.append(f'<text class="y" x="{LEFT - 6}" y="{y_at(y)}">{label(y)}</text>')
    for x in ticks(0, last, whole=across == "steps"):
        if x <= last:
            parts.append(f'<text class="x" x="{x_at(x)}" y="{HEIGHT - 6}">{label(x) if x else across}</text>')
    for curve in curves:
        name = escape(curve.name)
        path = " ".join(f"{x_at(x)},{y_at(y)}" for x, y in curve.points)
        parts.append(f'<g class="{curve.style} run{curve.run}"><title>{name}</title>')
        parts.append(f'<polyline points="{path}"/>')
        if curve.style == "dots" or len(curve.points) == 1:
            parts += [
                f'<circle cx="{x_at(x)}" cy="{y_at(y)}" r="3">'
                f"<title>{name}: {y:.4g} at {label(x)} {across}</title></circle>"
                for x, y in curve.points
            ]
        parts.append("</g>")
    description = escape(f"{title} by {across}")
    return f'<svg viewBox="0 0 {WIDTH} {HEIGHT}" role="img" aria-label="{description}">{"".join(parts)}</svg>'
