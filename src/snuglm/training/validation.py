"""Scoring held-out examples during a run, at a bounded share of its cost."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from snuglm.config.execution import BYTES
from snuglm.core.events import silent
from snuglm.core.files import DamagedData
from snuglm.data.batches import BatchSource, Example
from snuglm.data.tokenizer.tokenizer import Tokenizer
from snuglm.engine.engine import Engine
from snuglm.store.record import RunRecord
from snuglm.weights.holding import hold_frozen
from snuglm.weights.stored import StoredModel

# Of the tokens that the run trains on. Scoring a token costs a third of training on it, and with drawn
# errors a half.
PERIODIC_SHARE, COMPARED_SHARE, FINAL_SHARE = 0.002, 0.01, 0.04
# However short the run, the last score rests on this much arithmetic, or this many tokens.
FINAL_FLOPS, ENOUGH_TOKENS, MOST_TOKENS = 2e11, 2**16, 2**24
PASSES_BETWEEN_CHECKS = 4


@dataclass(frozen=True)
class ValidationLoss:
    loss: float
    bpb: float | None
    each: Sequence[float] = ()  # Each example's summed loss, where a run may end early.


class Validator:
    def __init__(
        self,
        engine: Engine,
        source: BatchSource,
        tokenizer: Tokenizer,
        record: RunRecord,
        fewest_batches: int,
        base: StoredModel | None = None,
    ) -> None:
        self.engine, self.source, self.tokenizer, self.base = engine, source, tokenizer, base
        self.step_tokens = engine.recipe.batch_tokens
        trained = record.planned_steps * self.step_tokens
        floor = min(ENOUGH_TOKENS, FINAL_FLOPS / (2 * record.spec.matmul_parameters))
        floor = max(floor, fewest_batches * self.step_tokens)
        self.final_tokens = int(min(MOST_TOKENS, max(floor, FINAL_SHARE * trained)))
        self.periodic_tokens = int(min(MOST_TOKENS / 10, max(floor / 16, PERIODIC_SHARE * trained)))
        if record.keep_best:  # Scores that are compared must be of the same text.
            compared = COMPARED_SHARE / (2 if record.recipe.draws_errors else 1) * trained
            self.periodic_tokens = self.final_tokens = int(min(self.final_tokens, max(floor / 2, compared)))
        self.fault: DamagedData | None = None
        self._scores: dict[int, ValidationLoss] = {}  # Of the weights as they are, by the tokens asked for.
        self._last = source.validation(min(self.final_tokens, ENOUGH_TOKENS))

    def cost_in_steps(self, final: bool) -> float:
        tokens = self.final_tokens if final else self.periodic_tokens
        available = sum(len(example.tokens) for example in self._last)
        steps = (min(tokens, available) if available < ENOUGH_TOKENS else tokens) / self.step_tokens
        return steps / (2 if self.engine.model.draws_errors else 3)

    def forget(self) -> None:
        """The weights have changed."""
        self._scores.clear()

    def score(self, final: bool, interrupted: Callable[[], bool]) -> ValidationLoss | None:
        """None if there is nothing to score, or if interrupted."""
        tokens = max(1, self.final_tokens if final else self.periodic_tokens)
        if tokens not in self._scores and (found := self._score(tokens, interrupted)):
            self._scores[tokens] = found
        return self._scores.get(tokens)

    def _score(self, tokens: int, interrupted: Callable[[], bool]) -> ValidationLoss | None:
        try:
            examples = self.source.validation(tokens)
        except DamagedData as fault:
            self.fault = fault
            interrupted()  # Any process that could read its copy is waiting there.
            return None
        targets = self.engine.objective.count(examples)
        if not targets:
            return None
        execution, nats, each = self.engine.execution, 0.0, list[float]()
        stride = (
            PASSES_BETWEEN_CHECKS * self.engine.usual_rows * execution.nproc * self.engine.objective.together
        )
        for start in range(0, len(examples), stride):
            if interrupted():
                return None
            some = examples[start : start + stride]
            if self.engine.recipe.ends_early:
                each += [-float(targets.sum()) for targets in self.engine.log_probs(some)]
                nats = sum(each)
            else:
                nats += self.engine.loss(some)
        size = self._bytes(examples) if self.engine.objective.is_cross_entropy else 0
        return ValidationLoss(nats / targets, nats / math.log(2) / size if size else None, each)

    def nats_of_row(self, row: int) -> float:
        """By its place in `ValidationLoss.each`."""
        return -float(self.engine.log_probs([self.source.validation(self.periodic_tokens)[row]])[0].sum())

    def score_on_original(self, interrupted: Callable[[], bool]) -> ValidationLoss | None:
        """Where the frozen weights are quantized: the last score again, with the weights that an export has.

        The engine cannot train after this.
        """
        engine, base = self.engine, self.base
        if base is None or engine.recipe.frozen_dtype in BYTES or not engine.objective.is_cross_entropy:
            return None
        engine.trunk = None
        self.forget()
        hold_frozen(engine.model, base, base.dtype, "disk", engine.device, silent)
        return self.score(True, interrupted)

    def _bytes(self, examples: Sequence[Example]) -> int:
        scored = [
            each.tokens[1:] if each.trained is None else each.tokens[1:][each.trained[1:]]
            for each in examples
        ]
        tokens, counts = np.unique(np.concatenate(scored), return_counts=True)
        return int(np.dot([len(self.tokenizer.token_bytes(token)) for token in tokens.tolist()], counts))
