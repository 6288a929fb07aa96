"""Which rows of a cache read their first positions from another row, and hold no copy of them."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

# Reading a lender takes a call of attention and a merge, which cost as much as so many of the shortest loans.
LOANS_TO_GAIN = 3


class Loan(NamedTuple):
    lender: int  # It borrows nothing itself.
    positions: int


class Loans(dict[int, Loan]):
    """By the row that borrows. Positions are copied before a loan changes, so an interrupt loses none."""

    def __init__(self, fewest: float, move: Callable[[int, int, slice], None]) -> None:
        """`move` copies those positions from one row to another. No loan has fewer than `fewest`."""
        self.fewest, self.move = fewest, move

    def borrowed(self, row: int) -> int:
        return self[row].positions if row in self else 0

    def read_apart(self, rows: Sequence[int]) -> dict[int, int]:
        """For these rows that borrow, and their lenders: how many positions the lender's call reads."""
        found: dict[int, int] = {}
        for row in filter(self.__contains__, rows):
            lender, found[row] = self[row]
            found[lender] = max(found[row], found.get(lender, 0))
        return found

    def share(self, source: int, target: int, count: int) -> None:
        """Give a row the first positions of another."""
        lender, lent = self.get(source, (source, count))
        lent = min(lent, count)
        self.vacate(target, lent if lender == target else 0)
        if lender != target:
            self._give(lender, target, lent)
        self.move(source, target, slice(lent, count))

    def vacate(self, row: int, start: int) -> None:
        """Before a row is written from `start` on."""
        if self.borrowed(row) > start:
            self._give(self[row].lender, row, start)
        losers = [each for each, loan in self.items() if loan.lender == row and loan.positions > start]
        if start >= self.fewest:
            for each in losers:
                self.move(row, each, slice(start, self[each].positions))
                self[each] = Loan(row, start)
        elif losers:
            self.repay(heir := max(losers, key=self.borrowed))
            self.update({each: Loan(heir, self[each].positions) for each in losers if each != heir})

    def repay(self, row: int) -> None:
        if row in self:
            self.move(self[row].lender, row, slice(self[row].positions))
            del self[row]

    def repay_small(self, rows: Sequence[int]) -> None:
        """These rows take copies where their lender lends too little in all to be worth reading apart."""
        lent = Counter[int]()
        for lender, positions in self.values():
            lent[lender] += positions
        for row in rows:
            if row in self and lent[self[row].lender] < LOANS_TO_GAIN * self.fewest:
                self.repay(row)

    def keep(self, rows: int, kept: Sequence[tuple[int, int]]) -> None:
        """Of so many rows only these go on, each with so many positions, and are numbered anew."""
        counts = dict(kept)
        for row in set(self) - set(counts):
            del self[row]
        for row in range(rows):
            self.vacate(row, counts.get(row, 0))
        numbers = {row: at for at, row in enumerate(counts)}
        loans = {numbers[row]: Loan(numbers[lender], lent) for row, (lender, lent) in self.items()}
        self.clear()
        self.update(loans)

    def _give(self, lender: int, row: int, count: int) -> None:
        if count >= self.fewest:
            self[row] = Loan(lender, count)
        else:
            self.move(lender, row, slice(count))
            self.pop(row, None)
