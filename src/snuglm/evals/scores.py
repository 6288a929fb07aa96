"""A model's answers, scored."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from snuglm.evals.metrics import BUILT_IN, Metric, metrics_named, suitable_metric
from snuglm.evals.questions import Question

if TYPE_CHECKING:
    from snuglm.evals.answers import Answers

SHARES = (*BUILT_IN, "preferred", "likelier")


@dataclass(frozen=True)
class Scores:
    examples: int
    loss: float | None  # Nats for each token of the expected replies, if there are any.
    metrics: dict[str, float]
    stopped: float | None  # The share of replies that ended. None for plain text.

    def shown(self) -> dict[str, str]:
        """By label."""
        values = {
            name: f"{value:.0%}" if name in SHARES and 0 <= value <= 1 else f"{value:.4g}"
            for name, value in self.metrics.items()
        }
        if self.loss is not None:
            values["loss"] = f"{self.loss:.3f}"
        return values if self.stopped is None else values | {"replies that end": f"{self.stopped:.0%}"}

    def __str__(self) -> str:
        return ", ".join(f"{label} {value}" for label, value in self.shown().items())


@dataclass(frozen=True)
class Scored:
    """The lists run over the questions that have a reply."""

    answers: "Answers"
    questions: list[Question]
    replies: list[str]
    stopped: list[bool]
    by_row: dict[str, list[float]]

    @property
    def summary(self) -> Scores:
        means = {name: statistics.fmean(values) for name, values in self.by_row.items()}
        stopped = statistics.fmean(self.stopped) if self.stopped else None
        loss = self.answers.loss if self.answers.targets else None
        return Scores(len(self.answers.replies), loss, means, stopped)


def metrics_for(names: Sequence[str], questions: Sequence[Question]) -> list[Metric]:
    """None for plain text. The first decides a verdict."""
    expected = [question.reference.expected for question in questions if question.prompt is not None]
    if not expected:
        return []
    return metrics_named(names) or [suitable_metric(expected)]


def scored(questions: Sequence[Question], answers: "Answers", metrics: Sequence[Metric]) -> Scored:
    rows = zip(questions, answers.replies, answers.stopped, strict=True)
    answered = [(question, reply, stopped) for question, reply, stopped in rows if reply is not None]
    by_row = {
        metric.name: [metric.score(reply, question.reference) for question, reply, _ in answered]
        for metric in metrics
    }
    asked = [question for question, _, _ in answered]
    return Scored(answers, asked, [row[1] for row in answered], [row[2] for row in answered], by_row)
