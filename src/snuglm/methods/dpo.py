"""Direct preference optimization (Rafailov et al. 2023): a chosen reply gains on a rejected one."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from snuglm.config.recipe import Recipe
from snuglm.config.spec import ModelSpec
from snuglm.core.errors import UserError
from snuglm.core.events import Progress, Reporter
from snuglm.data.batches import BatchSource, Example, visited
from snuglm.data.chat.batches import ChatData
from snuglm.engine.objectives import Objective
from snuglm.methods.sft import Sizes
from snuglm.methods.tune import Judged, TuneSft
from snuglm.plan import tune_defaults
from snuglm.store.record import RunRecord

if TYPE_CHECKING:
    from torch import Tensor

    from snuglm.engine.engine import Engine
    from snuglm.engine.microbatch import MicroBatch
    from snuglm.evals.scores import Scored
    from snuglm.model.causal_lm import CausalLM

UNKNOWN = 1.0  # No log-probability is above 0.
PAIRS_AT_ONCE = 32
# The chosen replies are called less likely once their loss has risen by this share.
TOLERATED_RISE = 0.02


@dataclass(frozen=True)
class Side(Example):
    """A pair is two of these in a row, the chosen one first."""

    reference: float = 0.0  # The reply's log-probability under the model that the run began from.
    likelihood: float = 0.0  # What each of its tokens' own loss counts.


def sides(
    examples: Sequence[Example], references: Sequence[float], likelihood_weight: float
) -> list[Example]:
    """The likelihood term is a mean over the batch's chosen tokens, and the batch is divided by its pairs."""
    each = likelihood_weight * (len(examples) // 2) / sum(chosen.targets for chosen in examples[::2])
    return [
        Side(example.tokens, example.trained, reference, 0.0 if at % 2 else each)
        for at, (example, reference) in enumerate(zip(examples, references, strict=True))
    ]


@dataclass(frozen=True)
class DpoLoss(Objective):
    beta: float
    together = 2

    def count(self, examples: Sequence[Example]) -> int:
        return len(examples) // 2

    def loss(self, model: "CausalLM", part: "MicroBatch") -> "Tensor":
        import torch.nn.functional as F

        pairs: Any = part.examples
        numbers = [[each.reference, each.likelihood, each.targets > 0] for each in pairs]
        reference, likelihood, counts = part.floats(np.array(numbers)).unbind(1)
        replies = part.sums(part.log_probs(model))
        chosen, rejected = (replies - reference).view(-1, 2).unbind(1)
        return (
            -(F.logsigmoid(self.beta * (chosen - rejected)) * counts[::2]).sum()
            - (likelihood * replies).sum()
        )


class PairBatches(BatchSource):
    """A pair's reference is computed when it is first needed, and travels in the checkpoints from then on."""

    prefetch = False

    def __init__(self, data: ChatData, engine: "Engine", likelihood_weight: float, report: Reporter) -> None:
        import torch

        self.data, self.engine, self.likelihood_weight, self.report = data, engine, likelihood_weight, report
        self.fingerprint = data.fingerprint
        self.trained, self.held_out = len(data.train) // 2, len(data.val) // 2
        engine.method_state["reference"] = torch.full((self.trained + self.held_out, 2), UNKNOWN)
        self.reference = engine.method_state["reference"].numpy()

    def batch(self, step: int, pieces: int = 1) -> list[Example]:
        recipe = self.engine.recipe
        return self._sides(visited(step, recipe.batch_size, self.trained, recipe.seed))

    def validation(self, tokens: int) -> list[Example]:
        """All of them: they are few."""
        return self._sides(range(self.trained, self.trained + self.held_out))

    def _examples(self, pairs: Sequence[int]) -> list[Example]:
        found: list[Example] = []
        for pair in pairs:
            rows, at = (
                (self.data.train, pair) if pair < self.trained else (self.data.val, pair - self.trained)
            )
            found += rows[2 * at : 2 * at + 2]
        return found

    def _sides(self, pairs: Sequence[int]) -> list[Example]:
        if unknown := [pair for pair in dict.fromkeys(pairs) if self.reference[pair, 0] == UNKNOWN]:
            self._score(unknown if self.engine.recipe.adapter else self._all_that_are_used())
        return sides(self._examples(pairs), self.reference[pairs].ravel().tolist(), self.likelihood_weight)

    def _all_that_are_used(self) -> Sequence[int]:
        """Where every weight is trained, the reference is gone after the first step."""
        recipe = self.engine.recipe
        count = min(self.trained, recipe.steps * recipe.batch_size) if recipe.steps else self.trained
        return [*visited(1, count, self.trained, recipe.seed), *range(self.trained, len(self.reference))]

    def _score(self, pairs: Sequence[int]) -> None:
        for start in range(0, len(pairs), PAIRS_AT_ONCE):
            some = pairs[start : start + PAIRS_AT_ONCE]
            with self.engine.model.without_adapter():
                found = self.engine.log_probs(self._examples(some))
            self.reference[some] = np.reshape([each.sum() for each in found], (-1, 2))
            if not self.engine.recipe.adapter:
                self.report(Progress("Scoring the pairs", (start + len(some)) / len(pairs)))


class Dpo(TuneSft):
    name, command, title = "tune-dpo", "tune --method dpo", "Tuning on preferences"
    trains_on_its_rows, together = False, DpoLoss.together
    rows, unit = "pairs", "pairs"
    feedback_defaults = (("beta", 0.1), ("likelihood_weight", 0.2))

    def check(self) -> None:
        super().check()
        if self.job.feedback.beta == 0:
            raise UserError("With --beta 0, dpo would learn nothing. Give a number above 0, such as 0.1.")

    def objective(self) -> Objective:
        return DpoLoss(self.setting("beta"))

    def batches(self, recipe: Recipe, engine: "Engine") -> BatchSource:
        return PairBatches(self.data(recipe.context), engine, self.setting("likelihood_weight"), self.report)

    def sizes(self, data: ChatData, spec: ModelSpec) -> Sizes:
        """A pair counts as one example, with its prompt once where the model can share it."""
        index = data.train.file.index
        lengths = index["length"].reshape(-1, 2).astype(np.int64)
        prompts = (lengths - index["targets"].reshape(-1, 2)).min(1)
        cost = self.shared_cost(spec)
        tokens = 2 * lengths.max(1) if cost is None else lengths.sum(1) - (1 - cost) * prompts
        return Sizes(len(data.train) // 2, math.ceil(tokens.max()), float(tokens.mean()))

    def defaults(self, sizes: Sizes, batch_size: int | None, spec: ModelSpec) -> tune_defaults.Defaults:
        return tune_defaults.for_pairs(sizes.examples, batch_size, spec)

    def judge(self, record: RunRecord, before: "Scored", after: "Scored", groups: Sequence[int]) -> Judged:
        from snuglm.evals.verdict import judge_pairs

        old, new = (-np.array(each.answers.pair_nats) for each in (before, after))
        leads = [each[:, 0] - each[:, 1] for each in (old, new)]

        def with_pairs(scored: "Scored", lead: np.ndarray) -> "Scored":
            preferred = (np.sign(lead - leads[0]) + 1) / 2
            shares = {"preferred": preferred.tolist(), "likelier": (lead > 0).astype(float).tolist()}
            return replace(scored, by_row=shares | scored.by_row)

        verdict = judge_pairs((leads[1] - leads[0]).tolist(), groups)
        judged = Judged(with_pairs(before, leads[0]), with_pairs(after, leads[1]), verdict, "preferred")
        if after.answers.loss > (1 + TOLERATED_RISE) * before.answers.loss:
            judged.warnings.append(
                f"The chosen replies became less likely too: their loss rose from "
                f"{before.answers.loss:.2f} to {after.answers.loss:.2f}. "
                "The model may have moved away from both kinds, so read its replies."
            )
            weight = max(1.0, 2 * record.learning_flags["likelihood_weight"])
            judged.remedies.append(
                ("To have it learn more of the chosen replies", {"likelihood_weight": weight})
            )
        elif verdict.word != "better" and not verdict.too_few:
            longer = {"steps": 2 * self.run.position().step, "epochs": None, "minutes": None}
            judged.remedies.append(("If the pairs agree on what is better, more steps may find it", longer))
        return judged
