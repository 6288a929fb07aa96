"""What counting tells of a text: how common each token is, and which tokens follow it."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

# A token seen n times is taken to be followed, this many times the root of n more, by any token at all.
SMOOTHING = 15
# The fit weighs a pair by its two tokens' frequencies to this power, so rare ones do not use up the rank.
WEIGHTING = 0.375


@dataclass(frozen=True)
class Bigrams:
    """Token j follows token i with odds of about `frequencies[j] * exp(before[i] @ after[j])`."""

    frequencies: Tensor
    before: Tensor
    after: Tensor


def fit_bigrams(stretches: Iterable[np.ndarray], vocab_size: int, rank: int, seed: int) -> Bigrams:
    firsts, seconds, counts = _pairs(stretches, vocab_size)
    seen = torch.bincount(seconds, counts, minlength=vocab_size) + 0.5
    frequencies = seen / seen.sum()
    weights = frequencies**WEIGHTING
    # Zero for a pair that never occurs, which keeps the matrix sparse.
    lifts = torch.log1p(counts / (SMOOTHING * seen[firsts].sqrt() * frequencies[seconds]))
    entries = lifts * weights[firsts] * weights[seconds]
    left, values, right = sparse_svd(firsts, seconds, entries, vocab_size, rank + 8, seed)
    before, after = ((side * values.sqrt())[:, :rank] / weights[:, None] for side in (left, right))
    return Bigrams(frequencies, before - frequencies @ before, after - frequencies @ after)


def sparse_svd(
    rows: Tensor, columns: Tensor, entries: Tensor, size: int, rank: int, seed: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Halko et al. 2011. `torch.svd_lowrank` does the same, but its sparse products take a second."""
    times, turned_times = _product(rows, columns, entries, size), _product(columns, rows, entries, size)
    draw = torch.Generator().manual_seed(seed)
    basis = torch.linalg.qr(times(torch.randn(size, min(size, rank), generator=draw))).Q
    for _ in range(2):
        basis = torch.linalg.qr(times(turned_times(basis))).Q
    right, values, turn = torch.linalg.svd(turned_times(basis), full_matrices=False)
    return basis @ turn.T, values, right


def _product(rows: Tensor, columns: Tensor, entries: Tensor, size: int) -> Callable[[Tensor], Tensor]:
    rows, order = rows.sort(stable=True)
    columns, entries, starts = columns[order], entries[order], torch.searchsorted(rows, torch.arange(size))
    return lambda x: F.embedding_bag(columns, x.contiguous(), starts, mode="sum", per_sample_weights=entries)


def _pairs(stretches: Iterable[np.ndarray], vocab_size: int) -> tuple[Tensor, Tensor, Tensor]:
    """Each distinct pair in order, and its count. Counting a stretch at a time bounds the memory."""
    found = [np.unique(ids[:-1] * vocab_size + ids[1:], return_counts=True) for ids in stretches]
    keys, counts = map(np.concatenate, zip(*found, strict=True))
    keys, places = np.unique(keys, return_inverse=True)
    firsts, seconds = map(torch.from_numpy, np.divmod(keys, vocab_size))
    return firsts, seconds, torch.from_numpy(np.bincount(places, counts)).float()
