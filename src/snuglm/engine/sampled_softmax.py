"""A sampled softmax: the tokens that one step scores, in place of the whole vocabulary."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from snuglm.config.shape import round_up
from snuglm.data.batches import Example

# Products run best, and freed blocks are reused, when the list's length is a multiple of this.
LENGTH_STEP = 64


@dataclass(frozen=True)
class Shortlist:
    ids: np.ndarray  # Ascending.
    log_weights: np.ndarray  # How many tokens of the vocabulary each one stands for.
    places: np.ndarray  # In `ids`, by a token's id.


def draw(examples: Sequence[Example], vocab_size: int, negatives: int, seed: int) -> Shortlist | None:
    """All the batch's targets, and a sample of the other tokens that stands for the rest of them.

    The softmax's denominator is then right on average. It is drawn from the whole batch, so neither the
    micro-batch nor the device count changes it. None if the list would be the whole vocabulary.
    """
    weights = np.zeros(vocab_size, np.float32)
    weights[np.concatenate([example.tokens[1:] for example in examples])] = 1
    others = np.flatnonzero(weights == 0)
    targets = vocab_size - len(others)
    count = round_up(targets + negatives, LENGTH_STEP) - targets
    if count >= len(others):
        return None
    weights[np.random.default_rng(seed).choice(others, count, replace=False)] = len(others) / count
    ids, places = np.flatnonzero(weights > 0), np.zeros(vocab_size, np.int64)
    places[ids] = np.arange(len(ids))
    return Shortlist(ids, np.log(weights[ids]), places)
