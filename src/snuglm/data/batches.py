"""Batches as functions of (seed, step): resuming needs no loader state, and devices only slice them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol, Self

import numpy as np

from snuglm.core.seeds import derive

MOST_VISITS = 20_000  # Looking up so many takes a tenth of a second.
HEAVY, USUAL = 8, 4


@dataclass(frozen=True)
class Example:
    """Every token but the first is predicted from those before it; or only those marked in `trained`."""

    tokens: np.ndarray
    trained: np.ndarray | None = None

    @property
    def targets(self) -> int:
        return len(self.tokens) - 1 if self.trained is None else int(self.trained[1:].sum())

    def without_targets(self) -> Self:
        return replace(self, trained=np.zeros(len(self.tokens), bool))


def common_length(first: np.ndarray, second: np.ndarray) -> int:
    """Of the beginning that two rows of tokens share."""
    count = min(len(first), len(second))
    differing = np.flatnonzero(first[:count] != second[:count])
    return int(differing[0]) if len(differing) else count


def common_to_all(examples: Sequence[Example]) -> int:
    return min((common_length(examples[0].tokens, each.tokens) for each in examples), default=0)


class BatchSource(Protocol):
    fingerprint: str
    # False if a batch is drawn from the model, and so must wait for the step before it.
    prefetch: bool = True

    def batch(self, step: int, pieces: int = 1) -> list[Example]:
        """The whole batch of a step, counted from 1; of text, in `pieces` times as many shorter sequences."""

    def validation(self, tokens: int) -> list[Example]:
        """Held-out examples of about so many tokens. A smaller request gives a prefix of a larger one."""

    def figures(self) -> dict[str, Any]:
        """What the log should say of the last batch."""
        return {}


def visited(step: int, size: int, count: int, seed: int) -> list[int]:
    """Which of `count` things are in a step's batch. Each epoch visits all once, in a new order."""
    visits = (divmod(index, count) for index in range((step - 1) * size, step * size))
    return [shuffled(at, count, derive(seed, "epoch", epoch)) for epoch, at in visits]


def heavy_and_usual(lengths: np.ndarray, size: int, steps: int, seed: int) -> list[list[int]]:
    """Of the batches that `visited` gives, those whose `lengths` sum highest, and then the first few.

    Of a long run only the beginning is searched, and a batch is made up that has the longest thing.
    """
    looked_at = max(1, min(steps, MOST_VISITS // size))
    batches = [visited(step, size, len(lengths), seed) for step in range(1, looked_at + 1)]
    if looked_at < steps:
        batches.append([int(lengths.argmax()), *batches[0][1:]])
    heavy = sorted(batches, key=lambda batch: -int(lengths[batch].sum()))[:HEAVY]
    return heavy + [batch for batch in batches[:USUAL] if batch not in heavy]


def shuffled(index: int, count: int, seed: int) -> int:
    """Where a random permutation of `count` things sends `index`, in constant memory.

    A Feistel network permutes the next power of four; values past `count` go through it again.
    """
    bits = max(1, ((count - 1).bit_length() + 1) // 2)
    mask = (1 << bits) - 1
    while True:
        left, right = index >> bits, index & mask
        for turn in range(4):
            mixed = (right + seed + turn) * 0x9E3779B97F4A7C15 & (2**64 - 1)
            mixed = (mixed ^ mixed >> 31) * 0xBF58476D1CE4E5B9 & (2**64 - 1)
            left, right = right, left ^ (mixed >> 32 & mask)
        index = left << bits | right
        if index < count:
            return index


class SyntheticBatches(BatchSource):
    """Random tokens, for measuring a step without data."""

    def __init__(self, vocab_size: int, batch_size: int, context: int, seed: int = 0) -> None:
        self.vocab_size, self.shape, self.seed = vocab_size, (batch_size, context + 1), seed
        self.fingerprint = f"synthetic-{seed}"

    def batch(self, step: int, pieces: int = 1) -> list[Example]:
        rows = np.random.default_rng(derive(self.seed, step)).integers(self.vocab_size, size=self.shape)
        return [Example(row) for row in rows]

    def validation(self, tokens: int) -> list[Example]:
        return self.batch(0)
