"""Ending a run before its last planned step, once its rows have nothing left to teach."""

import math
import statistics

from snuglm.config.recipe import Recipe
from snuglm.store.record import Position

# Nats for a whole example. Drawn at random, six of seven replies would be right, and greedy ones nearly all.
LEARNED = 0.15
# Once the rows are known so much better than held-out ones, it gets so many validations to improve on those.
MEMORISED, PATIENCE = 0.6, 2
# The rate then falls to zero over this share of the steps taken.
COOLING, SHORTEST_COOLING = 0.25, 8


def last_step(recipe: Recipe, position: Position) -> int | None:
    """None under a time budget."""
    return position.cooling[1] if position.cooling else recipe.steps


def cooled(position: Position, step: int) -> float:
    """The share of the scheduled rate that `step` gets."""
    if not position.cooling:
        return 1.0
    first, last = position.cooling
    return (last + 1 - step) / (last + 1 - first)


def after_step(recipe: Recipe, position: Position, nats: float) -> str | None:
    """Takes note of the last step's mean loss for an example. Returns the reason if the end has begun."""
    if not recipe.ends_early or position.cooling or not math.isfinite(nats):
        return None
    position.recent_nats = recent = [*(position.recent_nats or ()), nats][-recipe.ends_early :]
    if len(recent) == recipe.ends_early and statistics.fmean(recent) < LEARNED and _cool(recipe, position):
        return f"It was sure of the right replies to the last {len(recent) * recipe.batch_size:,} rows"
    return None


def after_validation(recipe: Recipe, position: Position, nats: float) -> str | None:
    """`nats` is the mean loss for a held-out example."""
    if not (recipe.ends_early and position.recent_nats) or position.cooling:
        return None
    stale = position.best_step != position.step and statistics.fmean(position.recent_nats) < MEMORISED * nats
    position.stale_validations = (position.stale_validations or 0) + 1 if stale else None
    if position.stale_validations == PATIENCE and _cool(recipe, position):
        return "It is learning the rows by heart, and no longer improves on held-out ones"
    return None


def _cool(recipe: Recipe, position: Position) -> bool:
    last = position.step + max(SHORTEST_COOLING, round(COOLING * position.step))
    if last < (recipe.steps or 0):
        position.cooling = [position.step, last]
    return bool(position.cooling)
