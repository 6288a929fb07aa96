"""Rows that borrow read what they would hold if every beginning were copied."""

import itertools
import random

import pytest

from snuglm.model.loans import Loans

ROWS, LENGTH = 6, 24


class Shelf:
    def __init__(self, fewest):
        self.stored, self.moved = [[None] * LENGTH for _ in range(ROWS)], 0
        self.loans = Loans(fewest, self.move)

    def move(self, source, target, positions):
        self.stored[target][positions] = self.stored[source][positions]
        self.moved += len(self.stored[source][positions])

    def read(self, row, count):
        lender, lent = self.loans.get(row, (row, 0))
        return (self.stored[lender][:lent] + self.stored[row][lent:])[:count]

    def write(self, row, start, values):
        self.loans.vacate(row, start)
        self.stored[row][start : start + len(values)] = values


@pytest.mark.parametrize("fewest", [1, 5, 12, float("inf")])
def test_any_order_of_sharing_writing_and_resizing_keeps_every_row(fewest):
    draw, shelf, fresh = random.Random(str(fewest)), Shelf(fewest), itertools.count()
    held = [[] for _ in range(ROWS)]
    for _ in range(3000):
        (row, other), action = draw.sample(range(ROWS), 2), draw.random()
        count = draw.choice([len(held[row]), draw.randint(0, len(held[row]))])
        if action < 0.45:
            shelf.loans.share(row, other, count)
            held[other] = held[row][:count]
        elif action < 0.9:
            values = [next(fresh) for _ in range(draw.randint(0, LENGTH - count))]
            shelf.write(row, count, values)
            held[row][count:] = values
        elif action < 0.95:
            shelf.loans.repay(row)
        else:
            kept = [(each, draw.randint(0, len(held[each]))) for each in draw.sample(range(ROWS), 4)]
            shelf.loans.keep(ROWS, kept)
            old, shelf.stored = shelf.stored, [[None] * LENGTH for _ in range(ROWS)]
            for at, (each, count) in enumerate(kept):
                own = slice(shelf.loans.borrowed(at), count)
                shelf.stored[at][own] = old[each][own]
            held = [held[each][:count] for each, count in kept] + [[], []]
        assert [shelf.read(at, len(each)) for at, each in enumerate(held)] == held
        assert all(lender not in shelf.loans and lent >= fewest for lender, lent in shelf.loans.values())


def test_a_pair_copies_a_short_beginning_and_a_larger_group_does_not():
    shelf = Shelf(8)
    for lender, borrowers in ((0, [1]), (2, [3, 4, 5])):
        shelf.write(lender, 0, [lender] * 9)
        for row in borrowers:
            shelf.loans.share(lender, row, 9)
    shelf.loans.repay_small(range(ROWS))
    assert set(shelf.loans) == {3, 4, 5} and shelf.read(1, 9) == [0] * 9


def test_a_beginning_is_not_copied_when_its_lender_takes_another_sequence():
    shelf = Shelf(8)
    shelf.write(0, 0, list(range(14)))
    for row in range(1, ROWS):
        shelf.loans.share(0, row, 10 + (row == 1))
        shelf.write(row, 10 + (row == 1), [-row] * 3)
    shelf.loans.share(2, 0, 12)
    assert shelf.read(0, 12) == [*range(10), -2, -2] and shelf.read(1, 12) == [*range(11), -1]
    assert shelf.moved == 1 + 2
