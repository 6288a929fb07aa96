"""Groups of texts that are the same or nearly so, by MinHash (Broder 1997) over what sets them apart."""

import hashlib
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Hashable

import numpy as np

SHINGLE, HASHES = 5, 64
# The Jaccard similarity from which two texts are near-duplicates.
SIMILAR = 0.6
# What more texts than this have is boilerplate, such as an instruction, and makes no two of them alike.
MOST_COPIES, MOST_SHARE, SAMPLE = 12, 0.05, 2000
_ODD = np.random.default_rng(0).integers(2**63, size=HASHES + SHINGLE, dtype=np.uint64) * 2 + 1


def duplicate_groups(
    count: int, text: Callable[[int], str], reply: Callable[[int], Hashable] = lambda at: None
) -> np.ndarray:
    """For each of `count` texts, the number of the first text of its group."""
    sample = [_shingles(_plain(text(at))) for at in range(0, count, max(1, count // SAMPLE))]
    shingles, counts = np.unique(np.concatenate([np.zeros(0, np.uint64), *sample]), return_counts=True)
    boilerplate = shingles[counts > max(MOST_COPIES, MOST_SHARE * len(sample))]
    signatures = np.empty((count, HASHES), np.uint16)
    forms = defaultdict(list)
    for at in range(count):
        plain = _plain(text(at))
        signatures[at] = _signature(plain, boilerplate)
        forms[hash(re.sub(r"\d+", "0", plain))].append(at)

    parent = np.arange(count)

    def root(at: int) -> int:
        while parent[at] != at:
            parent[at] = parent[parent[at]]
            at = parent[at]
        return at

    # Only texts that agree on a band of four hashes are compared, each with the next in the band's order.
    for band in signatures.view(np.uint64).T:
        order = np.argsort(band, kind="stable")
        for at in np.flatnonzero(band[order[1:]] == band[order[:-1]]).tolist():
            one, other = order[at], order[at + 1]
            first, second = sorted((root(one), root(other)))
            if first != second and np.mean(signatures[one] == signatures[other]) >= SIMILAR:
                parent[second] = first
    groups = np.array([root(at) for at in range(count)], np.int64)

    # Many copies of a text look like boilerplate. If their numbers never change the reply, those are ids.
    for copies in forms.values():
        if len(copies) > MOST_COPIES and len(set(map(reply, copies))) == 1:
            roots = list(map(root, copies))
            parent[roots] = min(roots)
    joined = np.array([root(at) for at in range(count)], np.int64)
    # Unless most of the data is made so, which leaves nothing else to tell rows apart.
    return joined if 2 * len(set(joined)) >= len(set(groups)) else groups


def _plain(text: str) -> str:
    """Without case, spacing, and the punctuation that ends words. A sign or a decimal point stays."""
    folded = unicodedata.normalize("NFKC", text).casefold()
    return " ".join(re.sub(r"[.,;:!?\"'“”‘’。、]+(?!\d)", " ", folded).split())


def _shingles(text: str) -> np.ndarray:
    margin = " " * (SHINGLE - 1)  # So that the first and the last character weigh as much as any.
    codes = np.frombuffer(f"{margin}{text}{margin}".encode("utf-32-le", "replace"), np.uint32).astype(
        np.uint64
    )
    mixed = np.lib.stride_tricks.sliding_window_view(codes, SHINGLE) @ _ODD[HASHES:]
    return np.unique(mixed ^ mixed >> np.uint64(29))


def _signature(text: str, boilerplate: np.ndarray) -> np.ndarray:
    shingles = _shingles(text)
    is_common = np.searchsorted(boilerplate, shingles, "left") < np.searchsorted(
        boilerplate, shingles, "right"
    )
    own = shingles[~is_common]
    if not len(own):  # Then only an equal text is like it.
        own = np.frombuffer(hashlib.sha256(text.encode(errors="replace")).digest(), np.uint64)
    return ((own[:, None] * _ODD[:HASHES]).min(axis=0) >> np.uint64(32)).astype(np.uint16)
