"""How repeated measurements are summed up."""

import statistics
from collections.abc import Sequence


def median_and_spread(values: Sequence[float]) -> tuple[float, float]:
    """The spread is the width of the middle half of the values, as a share of their median."""
    if len(values) == 1:
        return values[0], 0.0
    lower, median, upper = statistics.quantiles(values, method="inclusive")
    return median, (upper - lower) / median
