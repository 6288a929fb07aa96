"""snug eval"""

from typing import TYPE_CHECKING

from snuglm.cli.console import show_table
from snuglm.config.model_jobs import EvalJob
from snuglm.core.units import format_size
from snuglm.evals.metrics import METRICS

if TYPE_CHECKING:
    from snuglm.evals.text import Score

Settings = EvalJob


def show(score: "Score") -> None:
    rows = [(METRICS[name].label, METRICS[name].shown.format(value)) for name, value in score.metrics.items()]
    rows.append(
        ("Scored", f"{format_size(score.bytes)}, {score.tokens:,} tokens, in windows of {score.context:,}")
    )
    show_table((), rows)
