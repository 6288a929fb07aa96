"""The blocks below the first adapter never change, so what they make of an example is computed once.

Rounding depends on what else is in a pass. So an example is always computed with the batch that it first
comes in, and a run that was resumed, and has kept nothing, still gets the same bits.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from snuglm.data.batches import Example
from snuglm.engine.microbatch import MicroBatch
from snuglm.engine.side_by_side import Passes
from snuglm.model.transformer import Entry, Transformer
from snuglm.runtime.device import send
from snuglm.runtime.lanes import in_lanes


class _Stream(NamedTuple):
    """An example's residual stream: these `places` of a pass's."""

    of_pass: Tensor
    places: np.ndarray


class Trunk:
    """Keeps up to `room` tokens. `split` deals examples out to each lane's passes."""

    def __init__(
        self, model: Transformer, blocks: int, room: int, split: Callable[[Sequence[Example]], Passes]
    ) -> None:
        self.model, self.blocks, self.room, self.split = model, blocks, room, split
        self._batch_of: dict[bytes, list[Example]] = {}
        self._kept: dict[bytes, _Stream] = {}

    def expect(self, batches: Iterable[Sequence[Example]]) -> None:
        """Names the examples to keep, as far as there is room."""
        for batch in batches:
            if new := _distinct(each for each in batch if _key(each) not in self._batch_of):
                self.room -= sum(part.tokens.numel() for lane in self.split(new) for part in lane)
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

    def _computed(self, examples: Sequence[Example]) -> dict[bytes, _Stream]:
        @torch.no_grad()
        def run(parts: Sequence[MicroBatch]) -> dict[bytes, _Stream]:
            found = {}
            for part in parts:
                stream = self.model.below(self.blocks, part.tokens, part.lengths, part.branches)
                for example, (path, _) in zip(part.examples, part.tree(), strict=True):
                    found[_key(example)] = _Stream(stream, path)
            return found

        lanes = self.split(examples)
        results = in_lanes(len(lanes), run, lanes) if len(lanes) > 1 else map(run, lanes)
        return {key: stream for each in results for key, stream in each.items()}

    def _entry(self, part: MicroBatch, streams: dict[bytes, _Stream]) -> Entry:
        pieces = []
        for example, (path, own) in zip(part.examples, part.tree(), strict=True):
            of_pass, places = streams[_key(example)]
            wanted = send(torch.from_numpy(places[len(path) - own :]), of_pass.device)
            pieces.append(of_pass.index_select(0, wanted))
        return Entry(self.blocks, torch.cat(pieces))


def _key(example: Example) -> bytes:
    return example.tokens.tobytes()


def _distinct(examples: Iterable[Example]) -> list[Example]:
    return list({_key(each): each for each in examples}.values())
