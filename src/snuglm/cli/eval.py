"""snug eval"""

from typing import TYPE_CHECKING

from rich.text import Text

from snuglm.cli.console import out, show_table
from snuglm.config.model_jobs import EvalJob
from snuglm.core.units import format_size
from snuglm.evals.text_metrics import TEXT_METRICS

if TYPE_CHECKING:
    from snuglm.evals.scores import Scores
    from snuglm.evals.text import Score

Settings = EvalJob
STYLES = {"better": "bold green", "same": "bold yellow", "worse": "bold red"}


def show(result: "Score | Scores") -> None:
    from snuglm.evals.data import Comparison
    from snuglm.evals.scores import Scores

    if isinstance(result, Comparison):
        other = result.against.shown()
        rows = [(label, value, other[label]) for label, value in result.shown().items()]
        show_table((f"On {result.examples:,} rows", "The model", "--against"), rows)
        show_verdict(result.verdict, result.because)
    elif isinstance(result, Scores):
        show_table((), [("rows", f"{result.examples:,}"), *result.shown().items()])
    else:
        _show_text(result)


def show_verdict(word: str, because: str) -> None:
    out().print(Text.assemble("\nVerdict: ", (word, STYLES[word]), f". {because}"), soft_wrap=True)


def _show_text(score: "Score") -> None:
    shown = {name: TEXT_METRICS[name] for name in score.metrics}
    rows = [(metric.label, metric.shown.format(score.metrics[name])) for name, metric in shown.items()]
    rows.append(
        ("Scored", f"{format_size(score.bytes)}, {score.tokens:,} tokens, in windows of {score.context:,}")
    )
    show_table((), rows)
