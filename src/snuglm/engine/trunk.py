"""The blocks below the first adapter never change, so what they make of an example is computed once.

Rounding depends on what else is in a pass. So an example is always computed with the batch that it first
comes in, and a run that was resumed, and has kept nothing, still gets the same bits.
"""

import functools
import itertools
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from snuglm.data.batches import Example, common_length
from snuglm.engine.dealer import Deal, Dealer
from snuglm.engine.microbatch import MicroBatch
from snuglm.engine.side_by_side import Passes
from snuglm.model.prefix_cache import PrefixCache
from snuglm.model.transformer import Entry, Transformer
from snuglm.runtime.device import send
from snuglm.runtime.lanes import in_lanes

# The beginning that so many batches share is likely to be that of all.
BATCHES_FOR_PREFIX = 4


class _Stream(NamedTuple):
    """An example's residual stream: `cached` tokens of the prefix's, and then these `places` of a pass's."""

    cached: int
    of_pass: Tensor
    places: np.ndarray


class Trunk:
    """Keeps up to `room` tokens."""

    def __init__(self, model: Transformer, blocks: int, room: int, dealer: Dealer) -> None:
        self.model, self.blocks, self.room, self.dealer = model, blocks, room, dealer
        self._prefix = np.arange(0)  # The tokens that examples are expected to begin with.
        self._batch_of: dict[bytes, list[Example]] = {}
        self._kept: dict[bytes, _Stream] = {}

    def expect(self, batches: Iterable[Sequence[Example]]) -> None:
        """Names the examples to keep, as far as there is room. It is called once."""
        coming = iter(batches)
        first = list(itertools.islice(coming, BATCHES_FOR_PREFIX))
        self._choose_prefix([example for batch in first for example in batch])
        for batch in itertools.chain(first, coming):
            if new := _distinct(each for each in batch if _key(each) not in self._batch_of):
                self.room -= sum(part.tokens.numel() for part in self._dealt(new).parts)
                if self.room < 0:
                    return
                self._batch_of |= dict.fromkeys(map(_key, new), new)

    def _choose_prefix(self, examples: Sequence[Example]) -> None:
        """Its keys and values are kept too, if they leave half the room."""
        spec, count = self.model.spec, self.dealer.prefix_length(examples)
        size = count + count * 2 * self.blocks * spec.kv_heads * spec.head_dim // spec.width
        if 0 < size <= self.room // 2:
            self._prefix, self.room = examples[0].tokens[:count], self.room - size

    def _have_prefix(self, examples: Sequence[Example]) -> bool:
        count = len(self._prefix)
        begins = 0 < count == common_length(self._prefix, examples[0].tokens)
        return begins and self.dealer.prefix_length(examples) >= count

    def _dealt(self, examples: Sequence[Example]) -> Deal:
        if self._have_prefix(examples):
            return self.dealer.after(len(self._prefix), examples)
        return replace(self.dealer, prefix_cost=None).deal(examples)

    @functools.cached_property
    def _of_prefix(self) -> tuple[PrefixCache, Tensor]:
        cache, tokens = PrefixCache(), torch.from_numpy(self._prefix[None].astype(np.int64))
        with torch.no_grad():
            return cache, self.model.below(self.blocks, tokens, cache=cache)

    def under(self, lanes: Passes) -> Passes:
        """The same passes, beginning at the first adapter. As they are, if nothing of them is kept."""
        examples = _distinct(example for lane in lanes for part in lane for example in part.examples)
        others = [each for each in examples if _key(each) not in self._batch_of]
        if len(others) == len(examples) and not self._have_prefix(others):
            return lanes
        for key in map(_key, examples):
            if key in self._batch_of and key not in self._kept:
                self._kept |= self._computed(self._batch_of[key])
        streams = self._kept | self._computed(others) if others else self._kept
        return [[replace(part, entry=self._entry(part, streams)) for part in lane] for lane in lanes]

    def _computed(self, examples: Sequence[Example]) -> dict[bytes, _Stream]:
        deal = self._dealt(examples)
        lanes, cached, cache = deal.lanes, deal.cached, self._of_prefix[0] if deal.prefix else None

        @torch.no_grad()
        def run(parts: Sequence[MicroBatch]) -> dict[bytes, _Stream]:
            found = {}
            for part in parts:
                stream = self.model.below(self.blocks, part.tokens, part.lengths, part.branches, prefix=cache)
                for example, (path, _) in zip(part.examples, part.tree(), strict=True):
                    found[_key(example)] = _Stream(cached, stream, path[cached:] - cached)
            return found

        results = in_lanes(len(lanes), run, lanes) if len(lanes) > 1 else map(run, lanes)
        return {key: stream for each in results for key, stream in each.items()}

    def _entry(self, part: MicroBatch, streams: dict[bytes, _Stream]) -> Entry:
        pieces = []
        for example, (path, own) in zip(part.examples, part.tree(), strict=True):
            (cached, of_pass, places), start, stop = streams[_key(example)], len(path) - own, len(path)
            if start < cached:
                pieces.append(self._of_prefix[1][start:stop])
            wanted = places[max(0, start - cached) : max(0, stop - cached)]
            pieces.append(of_pass.index_select(0, send(torch.from_numpy(wanted), of_pass.device)))
        return Entry(self.blocks, torch.cat(pieces))


def _key(example: Example) -> bytes:
    return example.tokens.tobytes()


def _distinct(examples: Iterable[Example]) -> list[Example]:
    return list({_key(each): each for each in examples}.values())
