"""What a model remembers of many sequences, each in a row of its own."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

if TYPE_CHECKING:
    from snuglm.model.causal_lm import CausalLM


class Piece(NamedTuple):
    """Tokens that follow the first `start` of a row. What the row held after those is forgotten."""

    row: int
    start: int
    tokens: list[int]
    outputs: int  # For how many of the last ones the hidden state is wanted.


class Caches:
    """The rows take turns, which suits any model. A subclass reads them in one pass."""

    shares = False  # Whether a row's beginning can ever be copied to another.

    def __init__(self, network: "CausalLM", context: int, device: torch.device) -> None:
        self.network, self.context, self.device = network, context, device
        self.rows: list[Any] = []

    def resize(self, rows: int, length: int, kept: Sequence[tuple[int, int]]) -> None:
        """Make room for rows of that length. `kept` has the old row and the tokens of each first new row."""
        self.rows = [self.rows[row] for row, _ in kept]
        self.rows += [self.network.new_cache(self.context, self.device) for _ in range(rows - len(kept))]

    def can_copy(self, source: int, count: int) -> bool:
        return self.shares

    def copy(self, source: int, target: int, count: int) -> None:
        """Give a row the first tokens of another."""
        raise NotImplementedError

    def one(self, piece: Piece) -> Any:
        """The cache of one sequence, ready for this piece."""
        cache = self.rows[piece.row]
        cache.length = piece.start
        return cache

    def hidden(self, pieces: Sequence[Piece]) -> Tensor:
        """Read the pieces, and give the outputs of each in turn."""
        found = []
        for piece in pieces:
            tokens = torch.tensor([piece.tokens]).to(self.device)
            found.append(
                self.network.hidden(tokens, cache=self.one(piece))[len(piece.tokens) - piece.outputs :]
            )
        return found[0] if len(found) == 1 else torch.cat(found)
