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
    occurs: Tensor  # Whether each token is in the text.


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
    return Bigrams(frequencies, before - frequencies @ before, after - frequencies @ after, seen > 1)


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
    """Each distinct pair in order, and its count. Of the earlier stretches only those are held."""
    keys, counts = np.zeros(0, np.int64), np.zeros(0, np.float32)
    for ids in stretches:
        found, times = np.unique(ids[:-1] * vocab_size + ids[1:], return_counts=True)
        places = np.searchsorted(keys, found)
        known = np.append(keys, -1)[places] == found
        counts[places[known]] += times[known]
        keys = np.insert(keys, places[~known], found[~known])
        counts = np.insert(counts, places[~known], times[~known])
    firsts, seconds = map(torch.from_numpy, np.divmod(keys, vocab_size))
    return firsts, seconds, torch.from_numpy(counts)
