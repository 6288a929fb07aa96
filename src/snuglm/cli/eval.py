"""snug eval"""

from typing import TYPE_CHECKING

from snuglm.cli.console import show_table
from snuglm.config.events import Report
from snuglm.config.model_jobs import EvalJob
from snuglm.config.units import format_size

if TYPE_CHECKING:
    from snuglm.infer.score import Score

Settings = EvalJob


def run(job: EvalJob, report: Report) -> "Score":
    from snuglm.infer.score import evaluate

    return evaluate(job, report)


def show(score: "Score") -> None:
    rows = [
        ("Bits per byte", f"{score.bpb:.4f}  (comparable between tokenizers; lower is better)"),
        ("Loss", f"{score.loss:.4f} per token"),
        ("Perplexity", f"{score.perplexity:,.2f}"),
        ("Scored", f"{format_size(score.bytes)}, {score.tokens:,} tokens, in windows of {score.context:,}"),
    ]
    show_table((), rows)
