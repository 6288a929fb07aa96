"""The blocks below the first adapter never change, so what they make of an example is computed once.

Rounding depends on what else is in a pass. So an example is always computed with the batch that it first
comes in, and a run that was resumed, and has kept nothing, still gets the same bits.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from snuglm.data.batches import Example
from snuglm.engine.dealer import Deal
from snuglm.engine.microbatch import MicroBatch
from snuglm.engine.side_by_side import Passes
from snuglm.model.prefix_cache import PrefixCache
from snuglm.model.transformer import Entry, Transformer
from snuglm.runtime.device import send
from snuglm.runtime.lanes import in_lanes


class _Stream(NamedTuple):
    """An example's residual stream: these `places` of a batch's."""

    of_batch: Tensor
    places: np.ndarray


class Trunk:
    """Keeps up to `room` tokens."""

    def __init__(
        self, model: Transformer, blocks: int, room: int, deal: Callable[[Sequence[Example]], Deal]
    ) -> None:
        self.model, self.blocks, self.room, self.deal = model, blocks, room, deal
        self._batch_of: dict[bytes, list[Example]] = {}
        self._kept: dict[bytes, _Stream] = {}

    def expect(self, batches: Iterable[Sequence[Example]]) -> None:
        """Names the examples to keep, as far as there is room."""
        for batch in batches:
            if new := _distinct(each for each in batch if _key(each) not in self._batch_of):
                deal = self.deal(new)
                self.room -= deal.cached + sum(part.tokens.numel() for part in deal.parts)
                if self.room < 0:
                    return
                self._batch_of |= dict.fromkeys(map(_key, new), new)

    def under(self, lanes: Passes) -> Passes:
        """The same passes, beginning at the first adapter. As they are, if none has an example to keep."""
        examples = _distinct(example for lane in lanes for part in lane for example in part.examples)
        others = [each for each in examples if _key(each) not in self._batch_of]
        if len(others) == len(examples):
            return lanes
        for key in map(_key, examples):
            if key in self._batch_of and key not in self._kept:
                self._kept |= self._computed(self._batch_of[key])
        streams = self._kept | self._computed(others) if others else self._kept
        return [[replace(part, entry=self._entry(part, streams)) for part in lane] for lane in lanes]

    @torch.no_grad()
    def _computed(self, examples: Sequence[Example]) -> dict[bytes, _Stream]:
        deal, below = self.deal(examples), functools.partial(self.model.below, self.blocks)
        cache = PrefixCache() if deal.prefix else None
        streams = [below(deal.prefix.tokens, cache=cache)] if deal.prefix else []

        @torch.no_grad()
        def run(parts: Sequence[MicroBatch]) -> list[Tensor]:
            return [below(part.tokens, part.lengths, part.branches, prefix=cache) for part in parts]

        lanes = deal.lanes
        for each in in_lanes(len(lanes), run, lanes) if len(lanes) > 1 else map(run, lanes):
            streams += each
        of_batch, found, earlier = torch.cat(streams), {}, 0
        for part in deal.parts:
            for example, (path, _) in zip(part.examples, part.tree(), strict=True):
                found[_key(example)] = _Stream(of_batch, path + earlier * (path >= deal.cached))
            earlier += part.tokens.numel()
        return found

    def _entry(self, part: MicroBatch, streams: dict[bytes, _Stream]) -> Entry:
        pieces = []
        for example, (path, own) in zip(part.examples, part.tree(), strict=True):
            of_batch, places = streams[_key(example)]
            wanted = send(torch.from_numpy(places[len(path) - own : len(path)]), of_batch.device)
            pieces.append(of_batch.index_select(0, wanted))
        return Entry(self.blocks, torch.cat(pieces))


def _key(example: Example) -> bytes:
    return example.tokens.tobytes()


def _distinct(examples: Iterable[Example]) -> list[Example]:
    return list({_key(each): each for each in examples}.values())
