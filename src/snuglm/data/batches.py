"""Batches as functions of (seed, step): resuming needs no loader state, and devices only slice them."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from snuglm.config.errors import UserError
from snuglm.config.seeds import derive
from snuglm.data.text.shards import Dataset, Split


@dataclass(frozen=True)
class Example:
    """Every token but the first is predicted from those before it; or only those marked in `trained`."""

    tokens: np.ndarray
    trained: np.ndarray | None = None

    @property
    def targets(self) -> int:
        return len(self.tokens) - 1 if self.trained is None else int(self.trained[1:].sum())


class BatchSource(Protocol):
    fingerprint: str

    def batch(self, step: int, pieces: int = 1) -> list[Example]:
        """The whole batch of a step, counted from 1; of text, in `pieces` times as many shorter sequences."""

    def validation(self, tokens: int) -> list[Example]:
        """Held-out examples of about so many tokens. A smaller request gives a prefix of a larger one."""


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


class TextBatches:
    """Each epoch cuts the text into windows at a new offset, and visits every window once."""

    def __init__(self, dataset: Dataset, batch_size: int, context: int, seed: int) -> None:
        self.dataset, self.batch_size, self.context, self.seed = dataset, batch_size, context, seed
        self.fingerprint = dataset.fingerprint
        tokens = dataset.train.tokens
        if tokens <= context:
            raise UserError(
                f"{dataset.folder} has {tokens:,} training tokens, and one sequence needs {context + 1:,}. "
                "Add more text, or lower --context."
            )

    def batch(self, step: int, pieces: int = 1) -> list[Example]:
        rows, length = self.batch_size * pieces, self.context // pieces
        return [self._example(index, length) for index in range((step - 1) * rows, step * rows)]

    def _example(self, index: int, length: int) -> Example:
        tokens = self.dataset.train.tokens
        windows = max(1, tokens // length - 1)
        epoch, place = divmod(index, windows)
        key = derive(self.seed, "epoch", epoch, length)
        start = key % (tokens - windows * length) + shuffled(place, windows, key) * length
        return Example(self.dataset.train.read(start, length + 1))

    def validation(self, tokens: int) -> list[Example]:
        split = self.dataset.val
        windows = -(-(split.tokens - 1) // self.context)
        chosen = (shuffled(index, windows, 0) for index in range(min(windows, -(-tokens // self.context))))
        return [self._held_out(split, window * self.context) for window in chosen]

    def _held_out(self, split: Split, start: int) -> Example:
        tokens = split.read(start, min(self.context + 1, split.tokens - start))
        # A start token stands for no text, so it is not scored.
        return Example(tokens, tokens != self.dataset.tokenizer.start_id)


class SyntheticBatches:
    """Random tokens, for measuring a step without data."""

    def __init__(self, vocab_size: int, batch_size: int, context: int, seed: int = 0) -> None:
        self.vocab_size, self.shape, self.seed = vocab_size, (batch_size, context + 1), seed
        self.fingerprint = f"synthetic-{seed}"

    def batch(self, step: int, pieces: int = 1) -> list[Example]:
        rows = np.random.default_rng(derive(self.seed, step)).integers(self.vocab_size, size=self.shape)
        return [Example(row) for row in rows]

    def validation(self, tokens: int) -> list[Example]:
        return self.batch(0)
