"""Which tokens each row of the cache holds, so that only what differs from them is computed."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from snuglm.infer.many_tokens import many_tokens
from snuglm.infer.memory import PREFILL_TOKENS
from snuglm.infer.one_token import OneToken
from snuglm.infer.replayed import ReplayedTokens
from snuglm.infer.request import Request
from snuglm.infer.room import SCORED_TOKENS, Room
from snuglm.model.caches import Piece
from snuglm.model.causal_lm import CausalLM
from snuglm.model.row_caches import RowCaches
from snuglm.model.shapes import size_above, size_below
from snuglm.model.together import Together

# A sequence joins only if there is room for so many tokens of its reply.
LOOKAHEAD = 64
# A sequence waits a pass for another to read their common beginning, if that spares so many tokens.
WORTH_WAITING = 8
# So many drafts are read at a time. A right one leaves its row, with any shared beginning, to the next.
DRAFTS_AT_ONCE = 16


@dataclass
class _Row:
    # It shrinks before a pass and grows after it, so an interrupt never leaves it claiming too much.
    held: list[int] = field(default_factory=list)
    request: Request | None = None
    follows: list[int] | None = None  # The `seen` that `held` is known to begin.


def shared_length(first: list[int], second: list[int]) -> int:
    low, high = 0, min(len(first), len(second))
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if first[low:middle] == second[low:middle] else (low, middle - 1)
    return low


class Decoder:
    def __init__(
        self, network: CausalLM, device: torch.device, room: Room, one_token: OneToken | None
    ) -> None:
        self.network, self.device, self.room, self.one_token = network, device, room, one_token
        self.may_replay = network.kernels.replayed_decoding and not network.spec.foreign
        self.clear()

    def clear(self) -> None:
        self.caches = self.network.new_caches(self.room.context, self.device)
        self.rows: list[_Row] = []
        self.length = 0
        self.replayed: ReplayedTokens | None = None

    def plan(self, queue: Sequence[Request]) -> list[tuple[Request, Piece]]:
        """The next pass, for the oldest requests that fit. A younger one gives up its row if it must."""
        running = self._admit(queue)
        seats = {row.request: at for at, row in enumerate(self.rows) if row.request}
        planned: list[tuple[Request, Piece]] = []
        tokens, scored, drafts = PREFILL_TOKENS, SCORED_TOKENS, DRAFTS_AT_ONCE
        for request in running:
            at = seats.get(request)
            if request.draft and request.first_unscored is not None:
                if not drafts:
                    continue
                drafts -= 1
            if at is None or self.rows[at].follows is not request.seen:
                if at is not None:
                    self.rows[at].request = None
                at = self._seat(request, planned) if tokens > 0 else None
                if at is None:
                    continue
            held, unscored = self.rows[at].held, request.first_unscored
            del held[len(request.seen) - 1 if unscored is None else unscored :]
            count = len(request.seen) - len(held)
            before = count - 1 if unscored is None else unscored - len(held)  # These need no logits.
            if count > 1:
                count = min(count, tokens if unscored is None else min(tokens, before + scored))
                count = size_below(count) if self.network.kernels.few_shapes else count
                tokens, scored = tokens - count, scored - max(0, count - before) * (unscored is not None)
            if count:
                outputs = max(0, count - before)
                planned.append((request, Piece(at, len(held), request.seen[len(held) :][:count], outputs)))
        return planned

    def logits(self, pieces: Sequence[Piece]) -> Tensor:
        """Of each piece's outputs in turn."""
        if self.one_token and len(pieces) == len(pieces[0].tokens) == pieces[0].outputs == 1:
            logits = self.one_token(pieces[0].tokens[0], self.caches.one(pieces[0]))[None]
        elif self.one_token and len(pieces) > 1 and isinstance(self.caches, RowCaches):
            logits = many_tokens(self.one_token, Together(self.caches, pieces))
        elif self.replayed and self.replayed.takes(pieces):
            for row in self.rows:
                del row.held[self.length - 1 :]
            logits = self.replayed.logits(pieces)
        elif len(hidden := self.caches.hidden(pieces)):
            logits = self.network.logits(hidden)
        else:
            logits = hidden
        for piece in pieces:
            self.rows[piece.row].held += piece.tokens
        return logits

    def _admit(self, queue: Sequence[Request]) -> list[Request]:
        seated, running, length = {row.request for row in self.rows}, list[Request](), 0
        for request in queue[: self.room.sequences]:
            ahead = 0 if request in seated else min(request.tokens_left, LOOKAHEAD)
            longer = max(length, min(self.room.context, size_above(len(request.seen) + ahead)))
            if running and (len(running) + 1) * longer > self.room.tokens:
                break
            running.append(request)
            length = longer
        for row in self.rows:
            if row.request not in running:
                row.request = row.follows = None
        if len(running) > len(self.rows) or length > self.length:
            self._resize(len(running), length)
        return running

    def _resize(self, needed: int, length: int) -> None:
        rows = min(self.room.sequences, max(len(self.rows), 1 << (needed - 1).bit_length()))
        if rows * self.length <= self.room.tokens:
            length = max(length, self.length)
        rows = max(needed, min(rows, self.room.tokens // length))
        old, self.rows, self.length = self.rows, [], 0  # What an interrupt would leave.
        self.replayed = None
        kept = sorted(range(len(old)), key=lambda at: old[at].request is None)[:rows]
        for row in old:
            del row.held[length:]
        self.caches.resize(rows, length, [(at, len(old[at].held)) for at in kept])
        self.rows, self.length = [old[at] for at in kept] + [_Row() for _ in range(rows - len(kept))], length
        if self.may_replay and isinstance(self.caches, RowCaches):
            self.replayed = ReplayedTokens(self.caches)

    def _seat(self, request: Request, planned: list[tuple[Request, Piece]]) -> int | None:
        """A free row, given the longest beginning that any row has. None if a longer one is on its way."""
        unscored = request.first_unscored
        wanted = request.seen[: len(request.seen) - 1 if unscored is None else unscored]
        shared = [shared_length(row.held, wanted) for row in self.rows]
        target = max((at for at, row in enumerate(self.rows) if not row.request), key=shared.__getitem__)
        better = [at for at, count in enumerate(shared) if count > shared[target]]
        sources = [at for at in better if self.caches.can_copy(at, shared[at])]
        source = max(sources, key=shared.__getitem__, default=target)
        for other, piece in planned:
            coming = shared_length(other.seen, wanted) if len(piece.tokens) > 1 else 0
            if coming >= max(shared) + WORTH_WAITING and self.caches.shares:
                return None
        row = self.rows[target]
        if source != target:
            row.held = []
            self.caches.copy(source, target, shared[source])
        row.held, row.request, row.follows = wanted[: shared[source]], request, request.seen
        return target
