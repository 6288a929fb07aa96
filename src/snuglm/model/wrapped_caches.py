"""Many sequences in one pass of a model of transformers, padded on the left as in its `generate`."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor

from snuglm.model.caches import Caches, Piece

if TYPE_CHECKING:
    from snuglm.model.wrapped import Wrapped

# What a model remembers, by the argument that takes it. Each value is one of transformers' caches.
State = dict[str, Any]
ALONG_TOKENS = ("keys", "values")


@dataclass(eq=False)
class WrappedCache:
    length: int = 0
    tokens: list[Tensor] = field(default_factory=list)
    state: State = field(default_factory=dict)

    @property
    def held(self) -> int:
        return sum(each.shape[1] for each in self.tokens)


def _rebuilt(states: Sequence[State], length: int, combine: Callable[[str, list[Tensor]], Tensor]) -> State:
    """A state of that length, whose every tensor is made from the like ones of these states."""

    def value(name: str, values: list[Any]) -> Any:
        first = values[0]
        if name.startswith("cumulative_length"):
            return torch.full_like(first, length) if isinstance(first, Tensor) else length
        if isinstance(first, dict):
            return {key: value(name, [each[key] for each in values]) for key in first}
        return combine(name, values) if isinstance(first, Tensor) and first.ndim > 1 else first

    def layer(layers: tuple[Any, ...]) -> Any:
        made = copy.copy(layers[0])
        vars(made).update({name: value(name, [vars(each)[name] for each in layers]) for name in vars(made)})
        return made

    state = {name: copy.copy(cache) for name, cache in states[0].items()}
    for name, cache in state.items():
        cache.layers = list(map(layer, zip(*(each[name].layers for each in states), strict=True)))
    return state


def _joined(name: str, parts: list[Tensor]) -> Tensor:
    if name in ALONG_TOKENS:
        longest = max(part.shape[-2] for part in parts)
        parts = [F.pad(part, (0, 0, longest - part.shape[-2], 0)) for part in parts]
    return torch.cat(parts)


def _row_of(state: State, row: int, length: int) -> State:
    def own(name: str, parts: list[Tensor]) -> Tensor:
        part = parts[0][row : row + 1]
        # A view would keep the whole batch alive.
        return (part[..., -length:, :] if name in ALONG_TOKENS else part).clone()

    return _rebuilt([state], length, own)


class WrappedCaches(Caches):
    """Prompts are read one at a time. Rows that go on by one token stay joined until one of them leaves."""

    network: "Wrapped"

    def __init__(self, network: "Wrapped", context: int, device: torch.device) -> None:
        super().__init__(network, context, device)
        self.shares = network.foreign.batches and network.foreign.attention_only
        self._members: list[WrappedCache] = []
        self._state: State = {}

    def can_copy(self, source: int, count: int) -> bool:
        """Not once a sliding window has forgotten the beginning."""
        row = self.rows[source]
        state = self._state if row in self._members else row.state
        if not (self.shares and state) or 0 < self.network.rotary_switch < row.held:
            return False
        layers = [layer for cache in state.values() for layer in cache.layers]
        return all(layer.keys is None or layer.keys.shape[-2] >= row.held for layer in layers)

    def copy(self, source: int, target: int, count: int) -> None:
        self._part()
        row = self.rows[source]
        state = _rebuilt([row.state], count, lambda _, parts: parts[0][..., :count, :])
        self.rows[target] = WrappedCache(count, [torch.cat(row.tokens, dim=1)[:, :count]], state)

    def one(self, piece: Piece) -> WrappedCache:
        if self.rows[piece.row] in self._members:
            self._part()
        if 0 < piece.start < self.rows[piece.row].held and self.can_copy(piece.row, piece.start):
            self.copy(piece.row, piece.row, piece.start)
        return super().one(piece)

    def hidden(self, pieces: Sequence[Piece]) -> Tensor:
        together = sorted(filter(self._can_join, pieces))
        if len(together) < 2:
            return super().hidden(pieces)
        found = dict(zip((piece.row for piece in together), self._step(together), strict=True))
        alone = super().hidden
        return torch.cat([found[p.row][: p.outputs] if p.row in found else alone([p]) for p in pieces])

    def _can_join(self, piece: Piece) -> bool:
        row = self.rows[piece.row]
        goes_on = len(piece.tokens) == 1 and piece.start == row.held and (row.state or row in self._members)
        # LongRoPE chooses its frequencies by the longest sequence of a pass.
        return bool(
            self.network.foreign.batches and goes_on and not 0 < self.network.rotary_switch <= row.held
        )

    def _step(self, pieces: list[Piece]) -> Tensor:
        rows, starts = [self.rows[piece.row] for piece in pieces], [piece.start for piece in pieces]
        if rows != self._members:
            self._part()
            self._state = _rebuilt([row.state for row in rows], max(starts), _joined)
            for row in rows:
                row.state = {}
        # If this is interrupted, the rows have no state, and are read again.
        state, self._state, self._members = self._state, {}, []
        tokens = torch.tensor([piece.tokens for piece in pieces]).to(self.device)
        x, state = self.network.run_padded(tokens, state, starts)
        for row, token in zip(rows, tokens[:, None], strict=True):
            row.tokens = [torch.cat([*row.tokens, token], dim=1)]
            row.length = row.held
        self._state, self._members = state, rows
        return x.float()

    def _part(self) -> None:
        state, members, self._state, self._members = self._state, self._members, {}, []
        for at, row in enumerate(members):
            row.state = _row_of(state, at, row.held)
