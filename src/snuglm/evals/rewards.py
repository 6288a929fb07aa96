"""Metrics that add up to the reward of a reply."""

from collections.abc import Sequence
from dataclasses import dataclass

from snuglm.evals.metrics import Metric, Reference, metrics_named

TOTAL = "total reward"


@dataclass(frozen=True)
class Rewards:
    parts: list[Metric]
    weights: Sequence[float]

    @classmethod
    def named(cls, names: Sequence[str], weights: Sequence[float]) -> "Rewards":
        parts = metrics_named(names, "reward")
        return cls(parts, weights or [1.0] * len(parts))

    def scores(self, reply: str, reference: Reference) -> list[float]:
        return [part.score(reply, reference) for part in self.parts]

    def total(self, scores: Sequence[float]) -> float:
        return sum(weight * score for weight, score in zip(self.weights, scores, strict=True))

    def metrics(self) -> list[Metric]:
        """The first is what training raises."""
        if list(self.weights) == [1.0]:
            return self.parts

        def total(reply: str, reference: Reference) -> float:
            return self.total(self.scores(reply, reference))

        return [Metric(TOTAL, total, "the weighted sum of the rewards", built_in=False), *self.parts]
