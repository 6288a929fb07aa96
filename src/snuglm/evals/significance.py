"""Permutation tests. They assume nothing about the scores, and are seeded, so a verdict can be repeated."""

from collections.abc import Callable, Sequence

import numpy as np

LEVEL = 0.05
# With fewer, even a change in every row is within chance: 2 / 2**5 is above the level.
FEWEST_ROWS = 6
SIGN_DRAWS, PAIRINGS = 20_000, 199


def paired_p(differences: Sequence[float], groups: Sequence[int]) -> float:
    """Two-sided: how often flipping signs at random gives a sum as far from zero.

    Near-duplicates are one piece of evidence, so a group flips as one.
    """
    sums = np.bincount(np.unique(groups, return_inverse=True)[1], differences)
    sums = sums[sums != 0]
    if not len(sums):
        return 1.0
    least = abs(sums.sum()) * (1 - 1e-9)
    if 2 ** len(sums) <= SIGN_DRAWS:
        signs = 1 - 2 * (np.arange(2 ** len(sums))[:, None] >> np.arange(len(sums)) & 1)
        return float(np.mean(np.abs(signs @ sums) >= least))
    draw, as_far = np.random.default_rng(0), 0
    for _ in range(SIGN_DRAWS // 200):
        as_far += int(np.sum(np.abs(draw.choice((-1.0, 1.0), (200, len(sums))) @ sums) >= least))
    return (1 + as_far) / (1 + SIGN_DRAWS)


def against_chance(score: Callable[[int, int], float], count: int) -> tuple[float, float]:
    """The mean score of replies dealt out to the rows at random, and how often that is as high as it is.

    `score` takes the number of a reply and that of a row.
    """
    draw = np.random.default_rng(0)
    own = sum(score(at, at) for at in range(count))
    dealt = np.array(
        [sum(map(score, range(count), draw.permutation(count).tolist())) for _ in range(PAIRINGS)]
    )
    return float(dealt.mean() / count), float((1 + np.sum(dealt >= own - 1e-9)) / (1 + PAIRINGS))
