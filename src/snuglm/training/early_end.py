"""Ending a run before its last planned step, once its rows have nothing left to teach."""

import math
import statistics
from collections.abc import Callable, Sequence

from snuglm.config.recipe import Recipe
from snuglm.plan.tune_defaults import WINDOWS
from snuglm.store.record import Position

# Nats for a whole example. Drawn at random, six of seven replies would be right.
LEARNED = 0.15
# Below this, a reply is likelier than all others together, so it is the greedy one.
SURE = math.log(2)
# Once the rows are known so much better than held-out ones, it may go on for this share of the best step.
MEMORISED, PATIENCE, LEAST_PATIENCE = 0.6, 0.5, 10
# Once they are learned and each has had so many turns, the held-out loss must keep falling to this share.
TURNS, FALLING = 3, 0.8
# The rate then falls to zero over this share of the steps taken, and at least so many.
# Learned rows leave less noise to settle.
COOLING, COOLING_IF_LEARNED = (0.25, 8), (0.15, 6)
# Polyak steps learn a row as they meet it, but later rows undo some. They leave little noise to settle.
POLYAK_TURNS, POLYAK_COOLING = 2, (0.1, 3)
# They can learn the common answers before a rare one has come up, which fewer held-out rows would not show.
ROWS_TO_END_IN_THE_FIRST_PASS = 24
# Nats for an example, over the last pass. Polyak steps are then at their floor, and move next to nothing.
BY_HEART = 0.02


def last_step(recipe: Recipe, position: Position) -> int | None:
    """None under a time budget."""
    return position.cooling[1] if position.cooling else recipe.steps


def cooled(position: Position, step: int) -> float:
    """The share of the scheduled rate that `step` gets."""
    if not position.cooling:
        return 1.0
    first, last = position.cooling
    return (last + 1 - step) / (last + 1 - first)


def after_step(recipe: Recipe, position: Position, nats: float) -> None:
    """Takes note of the last step's mean loss for an example."""
    if recipe.ends_early and not position.cooling and math.isfinite(nats):
        position.recent_nats = [*(position.recent_nats or ()), nats][-recipe.ends_early :]


def by_heart(recipe: Recipe, position: Position) -> str | None:
    """The recent steps are then two passes, and have every row. Returns the reason if the end has begun."""
    if _recent(recipe, position) == math.inf or not (recent := position.recent_nats):
        return None
    is_known = (
        recipe.batch_size * max(recent) < SURE and statistics.fmean(recent[len(recent) // 2 :]) < BY_HEART
    )
    if is_known and _cool(recipe, position, *POLYAK_COOLING):
        return "It knows every training row, and further steps would change little"
    return None


def _is_due(position: Position) -> bool:
    return position.step >= (position.validated_at or 0) + max(4, position.step // 8)


def wants_validation(recipe: Recipe, position: Position) -> bool:
    """The training loss costs nothing, and says when the held-out rows are worth asking."""
    return not recipe.ends_by_heart and _is_due(position) and _recent(recipe, position) < LEARNED


def spares_validation(recipe: Recipe, position: Position, nats_of_row: Callable[[int], float]) -> bool:
    """Whether a validation that is due can be left out. The next is then due as if it had been made.

    In the first pass it could end the run only with every row right, so the hardest one is asked alone.
    It could also find the best checkpoint, and start the run's patience, so the gaps stay short.
    """
    row, step = position.hardest_row, position.step
    if row is None or _passes(recipe, step) >= 1 or _recent(recipe, position) >= LEARNED:
        return False
    if step >= (position.scored_at or 0) + LEAST_PATIENCE or not nats_of_row(row) >= SURE:
        return False
    if _is_due(position):
        position.validated_at = step
    return True


def after_validation(recipe: Recipe, position: Position, nats: Sequence[float], loss: float) -> str | None:
    """`nats` is the loss of each held-out example. Returns the reason if the end has begun."""
    if not recipe.ends_early or recipe.ends_by_heart:
        return None
    if recipe.asks_hardest:
        position.scored_at, position.hardest_row = position.step, max(range(len(nats)), key=nats.__getitem__)
    step, recent, best = position.step, _recent(recipe, position), position.best_step or 0
    waited, cooling = step >= best + max(LEAST_PATIENCE, PATIENCE * best), COOLING
    passes = _passes(recipe, step)
    if recent < LEARNED:
        cooling = POLYAK_COOLING if recipe.polyak_cap else COOLING_IF_LEARNED
        is_hasty = recipe.polyak_cap and passes < 1 and len(nats) < ROWS_TO_END_IN_THE_FIRST_PASS
        # By the worst row, since a mean would pass a model that never gives a rare answer.
        if max(nats) < SURE and not is_hasty and _cool(recipe, position, *cooling):
            return f"It gets all {len(nats):,} rows right that choose the checkpoint"
        if _is_due(position):
            is_flat = position.loss_to_beat is not None and loss >= position.loss_to_beat
            waited |= is_flat and _had_turns(recipe, step)
            position.validated_at, position.loss_to_beat = step, FALLING * (position.best_loss or 0.0)
    if (
        waited
        and passes >= 1
        and recent < MEMORISED * statistics.fmean(nats)
        and _cool(recipe, position, *cooling)
    ):
        return "It knows the training rows, and gains little more on held-out ones"
    return None


def keeps_last(recipe: Recipe, position: Position, nats: Sequence[float], loss: float) -> bool:
    """Whether the cooled weights stand, since an earlier checkpoint leads by no more than one row."""
    if position.cooling and recipe.ends_by_heart:  # That one may not know the new rows.
        return True
    if not (position.cooling and sum(nats) and position.best_loss is not None):
        return False
    # The others must be right, or a row that every checkpoint gets wrong would hide a loss on them all.
    *others, _ = sorted(nats)
    return max(others, default=0.0) < SURE and loss * sum(others) / sum(nats) <= position.best_loss


def is_exhausted(recipe: Recipe, position: Position) -> bool:
    """Whether it ended early with the rows learned and all their turns had, so more steps would not help."""
    if not position.cooling:
        return False
    if recipe.ends_by_heart or position.best_step is None:
        return True
    is_learned = statistics.fmean(position.recent_nats or [math.inf]) < LEARNED
    return is_learned and _had_turns(recipe, position.cooling[0])


def _passes(recipe: Recipe, step: int) -> float:
    return step / (recipe.pass_steps or WINDOWS * recipe.ends_early)


def _had_turns(recipe: Recipe, step: int) -> bool:
    return _passes(recipe, step) >= (POLYAK_TURNS if recipe.polyak_cap else TURNS)


def _recent(recipe: Recipe, position: Position) -> float:
    recent = position.recent_nats or ()
    return (
        statistics.fmean(recent)
        if len(recent) == recipe.ends_early > 0 and not position.cooling
        else math.inf
    )


def _cool(recipe: Recipe, position: Position, share: float, fewest: int) -> bool:
    last = position.step + max(fewest, round(share * position.step))
    if last < (recipe.steps or 0):
        position.cooling = [position.step, last]
    return bool(position.cooling)
