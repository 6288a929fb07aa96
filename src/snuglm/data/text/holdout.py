"""Chooses the validation text and the tokenizer's sample, from the content alone."""

import itertools
from collections.abc import Iterator

import numpy as np

from snuglm.data.read.splitting import PIECE_CHARS, Document, split_document
from snuglm.data.text.spool import Spool

# Validation is drawn from at least this many places where the text allows it,
PLACES = 8
# but passages shorter than a context would make it look harder than it is.
SHORTEST_PASSAGE = 4096


def validation_bytes(total: int) -> int:
    """5% of a small corpus, 2% of a large one, and a level stretch between them."""
    return max(1, int(min(0.05 * total, max(200_000, 0.02 * total))))


def hold_out(spool: Spool) -> tuple[Spool, np.ndarray]:
    """Mark pieces for validation: whole documents, or passages if most text is in a few long ones.

    The spool that comes back may have been cut finer.
    """
    target = validation_bytes(spool.bytes)
    firsts = np.flatnonzero(spool.starts)
    sizes = np.add.reduceat(spool.sizes, firsts, dtype=np.int64)
    ranked = np.sort(sizes)
    typical = ranked[np.searchsorted(np.cumsum(ranked), spool.bytes / 2)]
    if len(sizes) > 1 and typical <= 2.5 * target:
        # The spool is in hash order, so its first documents are a random draw.
        chosen = _take(np.flatnonzero(sizes <= max(typical, target / PLACES)), sizes, target)
        return spool, np.repeat(chosen, np.diff(firsts, append=len(spool.starts)))

    passage = max(target // PLACES, min(target, SHORTEST_PASSAGE))
    if passage < PIECE_CHARS:
        assert spool.folder is not None
        size = max(1, min(passage, max(spool.bytes // 8, 1)))
        spool = Spool.fill(_split_finer(spool, size), spool.folder / "finer")
    if len(spool.sizes) < 2:
        return spool, np.zeros(len(spool.sizes), bool)
    # A passage that occurs twice would be on both sides, so those come last.
    _, inverse, copies = np.unique(spool.hashes, return_inverse=True, return_counts=True)
    return spool, _take(np.lexsort((spool.hashes, copies[inverse] > 1)), spool.sizes, target)


def tokenizer_sample(spool: Spool, allowed: np.ndarray, size: int) -> np.ndarray:
    """About `size` bytes of the allowed pieces, drawn evenly from all of them."""
    share = size / max(1, spool.sizes.sum(where=allowed, dtype=np.int64))
    # The low bits are independent of the high ones, which chose the validation text.
    return np.flatnonzero(allowed & (spool.hashes.astype(np.uint32) < share * 2**32))


def _take(candidates: np.ndarray, sizes: np.ndarray, target: int) -> np.ndarray:
    """Mark the first candidates, as many as come closest to the target: at least one, and never all."""
    totals = np.cumsum(sizes[candidates[: len(sizes) - 1]], dtype=np.int64)
    chosen = np.zeros(len(sizes), bool)
    chosen[candidates[: np.abs(totals - target).argmin() + 1]] = True
    return chosen


def _split_finer(spool: Spool, size: int) -> Iterator[Document]:
    bounds = [*np.flatnonzero(spool.starts), len(spool.starts)]
    for first, end in itertools.pairwise(bounds):
        yield from split_document((piece.text for piece in spool.read(range(first, end))), size)
