"""Decoding as a CUDA graph. Launched one by one, a token's kernels would leave a GPU mostly idle."""

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor

from snuglm.model.caches import Piece
from snuglm.model.graphs import Graph
from snuglm.model.row_caches import RowCaches
from snuglm.model.shapes import size_above
from snuglm.model.together import EveryRow
from snuglm.model.transformer import Transformer
from snuglm.runtime.device import send
from snuglm.runtime.oom import is_out_of_memory

# Behind a mask, few processors read a row's keys. Beyond so many, that loses more than the launches cost.
MOST_KEYS = 8192
# A recording takes as long as a few passes, so one waits for so many that it would have served.
PASSES_BEFORE_RECORDING = 2


class ReplayedTokens:
    """For one size of the caches."""

    def __init__(self, caches: RowCaches) -> None:
        self.caches, self.reach, self.passes = caches, 0, 0
        self.graph: Graph | None = None
        self.has_room = True

    def takes(self, pieces: Sequence[Piece]) -> bool:
        return all(len(each.tokens) == each.outputs == 1 and each.start < MOST_KEYS for each in pieces)

    def logits(self, pieces: Sequence[Piece]) -> Tensor:
        """The rows without a piece lose what they have in their last place."""
        caches, capacity = self.caches, self.caches.rows[0].capacity
        reach = min(capacity, max(256, size_above(max(piece.start for piece in pieces) + 1)))
        if not reach <= self.reach <= 2 * reach:
            self.graph, self.reach, self.passes = None, reach, 0
        numbers = [(0, 0, capacity - 1)] * len(caches.rows)
        for piece in pieces:
            numbers[piece.row] = piece.tokens[0], piece.start, piece.start
        given = send(torch.tensor(numbers), caches.device)
        self.passes += 1
        if self.graph is None and self.has_room and self.passes > PASSES_BEFORE_RECORDING:
            self._record(given)
        logits = (self.graph or self._pass)(given)
        return logits.index_select(0, send(torch.tensor([piece.row for piece in pieces]), caches.device))

    def _record(self, given: Tensor) -> None:
        """A graph needs memory of its own, and the passes that ran without one can go on so."""
        # It reads these, even once the network has longer ones.
        self._tables = cast(Transformer, self.caches.network).rotary.tables
        try:
            self.graph = Graph(self._pass, [given])
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            self.has_room = False

    def _pass(self, numbers: Tensor) -> Tensor:
        network, (tokens, positions, places) = self.caches.network, numbers.unbind(1)
        cache = EveryRow(self.caches, positions, places, self.reach)
        return network.logits(network.hidden(tokens[None], cache=cache))
