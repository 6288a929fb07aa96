"""The geometry of line charts. They are drawn as inline SVG, which needs no script and prints well."""

import itertools
import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

from snuglm.perf.page.history import Point

MOST_POINTS = 300


@dataclass(frozen=True)
class Curve:
    name: str
    run: int  # Chooses the colour.
    points: Sequence[Point]
    style: str = "line"  # Or "faint", "dashed" or "dots".

    @property
    def dots(self) -> Sequence[Point]:
        """A line through one point would not show."""
        return self.points if self.style == "dots" or len(self.points) == 1 else ()


@dataclass(frozen=True)
class Chart:
    """The x axis runs from 0 to `last`, in `unit`."""

    WIDTH, HEIGHT = 520, 240
    LEFT, RIGHT, TOP, BOTTOM = 52, 502, 10, 216  # The edges of the plotted area.

    title: str
    note: str
    curves: Sequence[Curve]
    from_zero: bool
    unit: str
    last: float

    @property
    def x_ticks(self) -> list[float]:
        return [x for x in ticks(0, self.last, whole=self.unit == "steps") if x <= self.last]

    @cached_property
    def y_ticks(self) -> list[float]:
        ys = [y for curve in self.curves for _, y in curve.points]
        return ticks(0 if self.from_zero else min(ys), max(ys))

    def x_at(self, x: float) -> float:
        return round(self.LEFT + x / self.last * (self.RIGHT - self.LEFT), 1)

    def y_at(self, y: float) -> float:
        low, high = self.y_ticks[0], self.y_ticks[-1]
        return round(self.TOP + (high - y) / (high - low) * (self.BOTTOM - self.TOP), 1)

    def polyline(self, curve: Curve) -> str:
        return " ".join(f"{self.x_at(x)},{self.y_at(y)}" for x, y in curve.points)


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
