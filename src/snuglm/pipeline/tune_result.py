"""What `tune` gives back. Imports no torch."""

from dataclasses import dataclass, field
from pathlib import Path

from snuglm.evals.scores import Scores
from snuglm.pipeline.tune_advice import Advice
from snuglm.training.result import TrainResult


@dataclass(frozen=True)
class OrdinaryText:
    before: float  # The loss.
    after: float
    worse: bool

    def __str__(self) -> str:
        return f"{'worse' if self.worse else 'much as it was'}: loss {self.before:.2f}, then {self.after:.2f}"


@dataclass(frozen=True)
class TuneResult(TrainResult):
    """A paused run has no scores yet."""

    method: str = "sft"
    before: Scores | None = None
    after: Scores | None = None
    verdict: str | None = None
    because: str | None = None
    ordinary_text: OrdinaryText | None = None
    advice: list[Advice] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    rollouts: dict[str, int] | None = None
    export: Path | None = None
    report: Path | None = None
    published: str | None = None
