import math
from dataclasses import replace

import pytest

from snuglm.config.recipe import Recipe
from snuglm.plan.tune_defaults import steps_of_a_pass, steps_of_evidence
from snuglm.store.record import Position
from snuglm.training import early_end

RECIPE = Recipe(4, 32, steps=200, ends_early=6)


RIGHT = [0.01] * 100


def followed(losses, held_out=lambda step: RIGHT, recipe=RECIPE, every=20):
    position = Position()
    for position.step, loss in enumerate(losses, start=1):
        early_end.after_step(recipe, position, loss)
        if early_end.wants_validation(recipe, position) or position.step % every == 0:
            nats = held_out(position.step)
            if early_end.spares_validation(recipe, position, nats.__getitem__):
                continue
            if sum(nats) < (position.best_loss or math.inf):
                position.best_loss, position.best_step = sum(nats), position.step
            early_end.after_validation(recipe, position, nats, sum(nats))
    return early_end.last_step(recipe, position)


@pytest.mark.parametrize(
    ("losses", "last"),
    [
        ([5.0] * 34 + [0.01] * 20, 46),
        ([0.01] * 6, 12),
        ([0.01, 0.01, 0.01, 0.01, 2.0] * 30, 200),  # A fifth of the batches still has a mistake.
        ([5.0] * 180 + [0.01] * 10, 200),
        ([math.nan] * 50, 200),
    ],
)
def test_it_ends_soon_after_the_rows_are_learned(losses, last):
    assert followed(losses) == last


@pytest.mark.parametrize("rows", [100, 240, 250, 321, 1999])
def test_polyak_steps_with_few_held_out_rows_end_soon_after_the_first_pass(rows):
    steps = {"ends_early": steps_of_evidence(rows, 8), "pass_steps": steps_of_a_pass(rows, 8)}
    recipe, whole = Recipe(8, 32, steps=500, polyak_cap=2.5, **steps), max(240, rows) / 8
    last = followed([0.01] * 400, lambda step: [0.01] * 10, recipe, every=1)
    assert whole < last <= 1.1 * whole + 2


@pytest.mark.parametrize(
    ("step", "recent", "nats", "is_spared", "validated_at"),
    [
        (16, 0.01, 0.8, True, 16),
        (14, 0.01, 0.8, True, 12),
        (16, 0.01, 0.6, False, 12),
        (16, 0.01, math.nan, False, 12),
        (16, 0.5, 0.8, False, 12),
        (22, 0.01, 0.8, False, 12),
    ],
)
def test_in_the_first_pass_the_hardest_row_is_asked_alone(step, recent, nats, is_spared, validated_at):
    recipe = Recipe(8, 32, steps=200, ends_early=3, polyak_cap=2.5, asks_hardest=True)
    position = Position(12, recent_nats=[0.01] * 3)
    assert not early_end.spares_validation(recipe, position, lambda row: 9.0)
    early_end.after_validation(recipe, position, [0.1, 0.9, 2.0, 0.0], 0.75)
    position.step, position.recent_nats = step, [recent] * 3
    assert early_end.spares_validation(recipe, position, {2: nats}.get) == is_spared
    assert position.validated_at == validated_at


@pytest.mark.parametrize("best", [12, 30, 60])
def test_a_wrong_label_among_the_held_out_rows_does_not_put_off_the_end(best):
    def held_out(step):
        return [1 + step / 40] + [0.5 if step < best else 0.02 if step < 90 else 0.15] * 29

    recipe = Recipe(8, 32, steps=1000, ends_early=3, pass_steps=100, polyak_cap=2.5)
    ends = [
        followed([0.01] * 300, held_out, replace(recipe, asks_hardest=asks), 100) for asks in (False, True)
    ]
    assert ends[1] <= 1.15 * ends[0]


def test_after_the_first_pass_every_validation_is_made():
    recipe = Recipe(8, 32, steps=200, ends_early=3, polyak_cap=2.5, asks_hardest=True)
    for step in (29, 30):
        position = Position(step, recent_nats=[0.01] * 3, scored_at=25, hardest_row=0)
        assert early_end.spares_validation(recipe, position, lambda row: 9.0) == (step == 29)


def test_always_giving_the_common_answer_is_not_taken_for_learning():
    by_frequency = [-math.log(0.98)] * 98 + [-math.log(0.02)] * 2
    assert followed([sum(by_frequency) / 100] * 150, lambda step: by_frequency) == 200


def test_a_level_stretch_is_sat_out_unless_the_rows_are_being_memorised():
    assert followed([3.0] * 150, lambda step: [3.0]) == 200
    assert followed([1.0] * 150, lambda step: [3.0]) == 75
    assert followed([1.0] * 150, lambda step: [3.0 - step / 100]) == 200


def test_once_the_rows_are_learned_it_waits_only_for_a_held_out_loss_that_falls_fast():
    losses, recipe = [3.0] * 40 + [0.01] * 110, Recipe(4, 32, steps=200, ends_early=2)
    assert followed(losses, lambda step: [3.0 - step / 100], recipe) == 60 + 9  # Three passes, and cooling.
    for every in (1, 20):
        assert 130 < followed(losses, lambda step: [max(1.0, 1.07 ** (120 - step))], recipe, every) < 200


def test_polyak_steps_wait_for_two_passes_and_cool_sooner():
    recipe = Recipe(4, 32, steps=200, ends_early=3, polyak_cap=2.5)
    assert followed([0.01] * 6, recipe=recipe) == 4 + 3
    assert 30 + 3 <= followed([0.01] * 150, lambda step: RIGHT[:10], recipe) < 40
    assert 30 < followed([0.01] * 150, lambda step: [3.0], recipe) < 40
    assert 60 < followed([0.01] * 150, lambda step: [3.0 - step / 1000], recipe) < 80
    assert 130 < followed([0.01] * 150, lambda step: [max(1.0, 1.07 ** (120 - step))], recipe) < 200


@pytest.mark.parametrize(
    ("losses", "last"),
    [
        ([3.0] * 30 + [0.001] * 20, 40),
        ([3.0] * 30 + [0.1] * 9 + [0.001] * 20, 46),
        (([0.001] * 5 + [0.18]) * 30, 200),
        ([0.05] * 99, 200),
    ],
)
def test_without_held_out_rows_two_passes_must_be_right_and_the_last_known_by_heart(losses, last):
    position = Position()
    for position.step, loss in enumerate(losses, start=1):
        early_end.after_step(RECIPE, position, loss)
        early_end.by_heart(RECIPE, position)
    assert early_end.last_step(RECIPE, position) == last


def test_an_earlier_checkpoint_must_lead_by_more_than_one_row():
    cooled = Position(best_loss=0.2, cooling=[50, 58])
    assert early_end.keeps_last(RECIPE, cooled, [0.1] * 9 + [4.1], 0.5)
    assert not early_end.keeps_last(RECIPE, cooled, [0.5] * 10, 0.5)
    assert early_end.keeps_last(replace(RECIPE, ends_by_heart=True), cooled, [0.5] * 10, 0.5)
    assert not early_end.keeps_last(
        RECIPE, Position(best_loss=0.809, cooling=[50, 58]), [0.8] * 9 + [9.0], 1.62
    )
    assert not early_end.keeps_last(RECIPE, Position(best_loss=0.2), [0.1] * 9 + [4.1], 0.5)


def test_other_runs_take_every_step_and_store_nothing_new():
    assert followed([0.0] * 50, recipe=Recipe(4, 32, steps=200)) == 200
    assert not {"recent_nats", "validated_at", "cooling", "owes_validation"} & Position().encode().keys()
    early_end.after_validation(RECIPE, position := Position(4), [1.0, 2.0], 1.5)
    assert "hardest_row" not in position.encode()


@pytest.mark.parametrize(
    ("cap", "began", "nats", "exhausted"),
    [(2.5, 66, 0.001, True), (2.5, 33, 0.001, False), (2.5, 66, 0.4, False), (0.0, 66, 0.001, False)],
)
def test_more_steps_are_of_no_use_only_after_every_turn_of_learned_rows(cap, began, nats, exhausted):
    recipe = replace(RECIPE, ends_early=3, polyak_cap=cap)
    position = Position(began + 7, best_step=began, recent_nats=[nats] * 3, cooling=[began, began + 7])
    assert early_end.is_exhausted(recipe, position) == exhausted
    assert not early_end.is_exhausted(recipe, replace(position, cooling=None))
