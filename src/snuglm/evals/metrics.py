"""The numbers that `eval` gives for a text."""

import math
import sys
from collections.abc import Callable
from dataclasses import dataclass


@dataclass
class Totals:
    nats: float = 0.0
    tokens: int = 0
    bytes: int = 0
    documents: int = 0


@dataclass(frozen=True)
class Metric:
    label: str
    shown: str  # A format string for the value.
    of: Callable[[Totals], float]


def _perplexity(totals: Totals) -> float:
    return math.exp(min(totals.nats / totals.tokens, math.log(sys.float_info.max)))


# By their keys in `metrics`.
METRICS = {
    "bpb": Metric(
        "Bits per byte",
        "{:.4f}  (comparable between tokenizers; lower is better)",
        lambda totals: totals.nats / math.log(2) / totals.bytes,
    ),
    "loss": Metric("Loss", "{:.4f} per token", lambda totals: totals.nats / totals.tokens),
    "perplexity": Metric("Perplexity", "{:,.2f}", _perplexity),
}
