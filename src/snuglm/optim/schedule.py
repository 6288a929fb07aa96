"""What changes over a run: the rate, the length of the sequences, and how many tokens are scored."""

import math

from snuglm.config.recipe import Recipe

SHORTEST_SEQUENCE = 32
# Up to this share of the context's warm-up, each sequence is replaced by so many shorter ones.
PIECES = ((0.5, 8), (0.8, 4), (1.0, 2))
SAMPLED_SHARE = 0.9
# After `peak_steps` the rate falls with the inverse square of the step, to this share.
AFTER_PEAK = 0.1


def rate(recipe: Recipe, step: int, progress: float) -> float:
    """The share of the peak rate: warm up, hold, then decay linearly. `progress` is the share behind us."""
    share = min(1.0, step / recipe.warmup_steps) if recipe.warmup_steps else 1.0
    if recipe.peak_steps and step > (last := recipe.warmup_steps + recipe.peak_steps):
        share = max(AFTER_PEAK, (last / step) ** 2)
    left = max(0.0, 1 - progress)
    return share * (min(1.0, left / recipe.decay_fraction) if recipe.decay_fraction else 1.0)


def pieces_in_step(recipe: Recipe, step: int, progress: float) -> int:
    """Steps that pool their windows must cut them alike, so each pool goes by its first step."""
    if not recipe.cuts_windows:
        return pieces(recipe, progress)
    for _, count in PIECES:
        first = (step - 1) // count * count
        then = first / recipe.steps if recipe.steps else progress * first / max(1, step - 1)
        if pieces(recipe, then) >= count and first + count <= (recipe.steps or math.inf):
            return count
    return 1


def pieces(recipe: Recipe, progress: float) -> int:
    """A small batch learns faster from many short passages than from a few long ones, and attends less."""
    count = next((count for share, count in PIECES if progress < share * recipe.context_warmup), 1)
    while count > 1 and (recipe.context % count or recipe.context // count < SHORTEST_SEQUENCE):
        count //= 2
    return count


def negatives(recipe: Recipe, step: int, progress: float) -> int:
    """0 scores the whole vocabulary: at the end, and in the first step, to meet the peak of memory early."""
    return recipe.negatives if step > 1 and progress < SAMPLED_SHARE else 0
