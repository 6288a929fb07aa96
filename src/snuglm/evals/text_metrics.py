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
class TextMetric:
    label: str
    shown: str  # A format string for the value.
    of: Callable[[Totals], float]


def _perplexity(totals: Totals) -> float:
    return math.exp(min(totals.nats / totals.tokens, math.log(sys.float_info.max)))


# By their keys in `metrics`.
TEXT_METRICS = {
    "bpb": TextMetric(
        "Bits per byte",
        "{:.4f}  (comparable between tokenizers; lower is better)",
        lambda totals: totals.nats / math.log(2) / totals.bytes,
    ),
    "loss": TextMetric("Loss", "{:.4f} per token", lambda totals: totals.nats / totals.tokens),
    "perplexity": TextMetric("Perplexity", "{:,.2f}", _perplexity),
}
