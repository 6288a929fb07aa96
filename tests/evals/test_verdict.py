import math

import numpy as np
import pytest

from snuglm.evals.answers import Answers
from snuglm.evals.metrics import Reference, metrics_named
from snuglm.evals.questions import Question
from snuglm.evals.scores import scored
from snuglm.evals.significance import paired_p
from snuglm.evals.verdict import judge, judge_loss

EXACT = metrics_named(["exact"])


def verdict(expected, old, new, groups=None):
    questions = [Question(0, [], [1], "", Reference(str(each), {}, ""), 1) for each in expected]
    before, after = (
        scored(questions, Answers([1.0], 1, list(map(str, replies)), [True] * len(replies)), EXACT)
        for replies in (old, new)
    )
    return judge(before, after, EXACT, range(len(expected)) if groups is None else groups)


@pytest.mark.parametrize(("up", "down"), [(6, 0), (9, 3), (5, 5), (25, 12)])
def test_for_right_or_wrong_it_is_mcnemars_exact_test(up, down):
    tail = sum(math.comb(up + down, count) for count in range(down + 1)) / 2 ** (up + down)
    changes = [1.0] * up + [-1.0] * down + [0.0] * 20
    assert paired_p(changes, range(len(changes))) == pytest.approx(min(1, 2 * tail), abs=0.005)


@pytest.mark.parametrize(("rows", "copies"), [(12, 1), (30, 1), (10, 6)])
def test_without_a_real_difference_few_runs_are_called_better(rows, copies):
    draw, groups, words = np.random.default_rng(rows), np.arange(rows).repeat(copies), []
    for _ in range(200):
        chance = draw.beta(1, 1, rows)
        old, new = (np.where(draw.random(rows) < chance, np.arange(rows), -1)[groups] for _ in range(2))
        words.append(verdict(groups, old, new, groups).word)
    assert words.count("better") <= 0.05 * len(words)


def test_a_real_difference_is_found_in_either_direction():
    labels = [number % 12 for number in range(50)]
    right = [label if at % 3 else "?" for at, label in enumerate(labels)]
    assert verdict(labels, ["?"] * 50, right).word == "better"
    found = verdict(labels, right, ["?"] * 50)
    assert found.word == "worse" and "0 of 50 rows got better and 33 worse" in found.because


def test_learning_only_the_form_of_a_reply_is_not_better():
    draw, words = np.random.default_rng(0), []
    for _ in range(40):
        labels = draw.choice(3, 40, p=(0.6, 0.3, 0.1))
        words.append(verdict(labels, ["?"] * 40, draw.permutation(labels)).word)
    assert words.count("better") <= 2
    commonest = verdict(labels, ["?"] * 40, [0] * 40)
    assert commonest.word == "same" and "their form and not the task" in commonest.because


@pytest.mark.parametrize(("rows", "rare"), [(8, 1), (30, 1), (6, 3)])
def test_right_replies_are_better_however_rare_a_label_is(rows, rare):
    labels = ["spam"] * rare + ["fine"] * (rows - rare)
    assert verdict(labels, ["?"] * rows, labels).word == "better"
    assert verdict(labels, ["?"] * rows, ["fine"] * rows).word == "same"


def test_too_few_rows_are_said_to_be_too_few():
    found = verdict(range(5), ["?"] * 5, range(5))
    assert found.word == "same" and found.too_few and "too few" in found.because


def test_a_trifle_off_every_passages_loss_is_no_change():
    old = np.linspace(100, 200, 40)
    words = [judge_loss(old, old * share, range(40)).word for share in (0.9999, 0.95, 1.05)]
    assert words == ["same", "better", "worse"]
