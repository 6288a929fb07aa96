"""GRPO's loss: each reply counts by how far its reward stands from its group's."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from snuglm.data.batches import Example
from snuglm.engine.objectives import Objective

if TYPE_CHECKING:
    from torch import Tensor

    from snuglm.engine.microbatch import MicroBatch
    from snuglm.model.causal_lm import CausalLM

LEAST_DEVIATION = 1e-4


@dataclass(frozen=True)
class Rollout(Example):
    advantage: float = 0.0
    reference: np.ndarray | None = None  # Its targets' log-probabilities with the adapter off.


def advantages(rewards: np.ndarray) -> np.ndarray:
    """Of (groups, replies). Equal rewards give exactly zero, whatever their mean rounds to."""
    centred = (rewards - rewards.mean(1, keepdims=True)) * (np.ptp(rewards, axis=1, keepdims=True) > 0)
    return centred / (rewards.std(1, ddof=1, keepdims=True) + LEAST_DEVIATION)


@dataclass(frozen=True)
class GrpoLoss(Objective):
    """Each batch is used once, by the weights that drew it. So every ratio is 1, and none is ever clipped."""

    beta: float
    temperature: float = 1.0

    def needed(self, examples: Sequence[Any]) -> Sequence[Example]:
        useful = [each for each in examples if each.targets and (each.advantage or self.beta)]
        return useful or [examples[0].without_targets()]

    def loss(self, model: "CausalLM", part: "MicroBatch") -> "Tensor":
        rollouts: Any = part.examples
        log_probs = part.log_probs(model, self.temperature)
        losses = part.for_targets([-each.advantage for each in rollouts])
        if self.beta:
            gap = part.for_targets([each.reference[: each.targets] for each in rollouts]) - log_probs
            gap = gap if part.counted is None else gap * part.counted
            losses = losses + self.beta * (gap.exp() - gap - 1)
        return part.sum(losses * (log_probs - log_probs.detach()).exp())
