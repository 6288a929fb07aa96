import math

import pytest

from snuglm.config.recipe import Recipe
from snuglm.store.record import Position
from snuglm.training import early_end

RECIPE = Recipe(4, 32, steps=200, ends_early=6)


def followed(losses, held_out=None, recipe=RECIPE):
    position, best = Position(), math.inf
    for position.step, loss in enumerate(losses, start=1):
        early_end.after_step(recipe, position, loss)
        if score := (held_out or {}).get(position.step):
            best, position.best_step = min((best, position.best_step), (score, position.step))
            early_end.after_validation(recipe, position, score)
    return early_end.last_step(recipe, position)


@pytest.mark.parametrize(
    ("losses", "last"),
    [
        ([5.0] * 34 + [0.01] * 20, 50),
        ([0.01] * 6, 14),
        ([0.01, 0.01, 0.01, 0.01, 2.0] * 30, 200),  # A fifth of the batches still has a mistake.
        ([5.0] * 180 + [0.01] * 10, 200),
        ([math.nan] * 50, 200),
    ],
)
def test_it_ends_a_quarter_after_the_rows_are_learned(losses, last):
    assert followed(losses) == last


def test_a_level_stretch_is_sat_out_unless_the_rows_are_being_memorised():
    level = {20: 3.0, 40: 3.1, 60: 3.2, 80: 3.1}
    assert followed([3.0] * 80, level) == 200
    assert followed([1.0] * 80, level) == 75
    assert followed([1.0] * 80, {20: 3.0, 40: 3.1, 60: 2.9, 80: 3.0}) == 200


def test_other_runs_take_every_step_and_store_nothing_new():
    assert followed([0.0] * 50, recipe=Recipe(4, 32, steps=200)) == 200
    assert not {"recent_nats", "stale_validations", "cooling", "owes_validation"} & Position().encode().keys()
