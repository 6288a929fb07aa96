"""Warm up, hold, then decay linearly to zero."""

from snuglm.config.recipe import Recipe


def rate(recipe: Recipe, step: int, progress: float) -> float:
    """The share of the peak rate at a step, counted from 1, with `progress` of the run behind it."""
    warm = min(1.0, step / recipe.warmup_steps) if recipe.warmup_steps else 1.0
    left = max(0.0, 1 - progress)
    return warm * (min(1.0, left / recipe.decay_fraction) if recipe.decay_fraction else 1.0)
