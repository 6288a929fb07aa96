"""The quickest way to deal a batch into passes: in lanes or in turn, and with its beginning apart or not."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from snuglm.data.batches import Example, common_to_all
from snuglm.engine.microbatch import (
    FEWEST_SHARED,
    LEAST_SHARED,
    SCALING,
    MicroBatch,
    PassLimits,
    split_among_lanes,
    split_batch,
)
from snuglm.engine.sampled_softmax import Shortlist
from snuglm.model.attention import MOST_WIDENED_KEYS
from snuglm.model.prefixes import branches_of
from snuglm.runtime.group import Group

CPU = torch.device("cpu")


@dataclass(frozen=True)
class Deal:
    lanes: list[list[MicroBatch]]  # The passes of each. There is one, unless they run side by side.
    prefix: MicroBatch | None = None  # The beginning that all share, if the lanes leave it out.

    @property
    def parts(self) -> list[MicroBatch]:
        return [part for lane in self.lanes for part in lane]

    @property
    def cached(self) -> int:
        return self.prefix.tokens.numel() if self.prefix else 0


@dataclass(frozen=True)
class Dealer:
    limits: PassLimits
    lanes: int = 1
    prefix_cost: float | None = None  # As `policy.prefix_cost`.
    group: Group = Group()
    device: torch.device = CPU

    def deal(
        self, examples: Sequence[Example], noise_seed: int | None = None, shortlist: Shortlist | None = None
    ) -> Deal:
        whole = Deal(self._split(examples, noise_seed, shortlist))
        is_plain = noise_seed is None and shortlist is None
        if len(whole.parts) == 1 or not (is_plain and (count := self.prefix_length(examples))):
            return whole
        rest = self.after(count, examples)
        fits = self.held(rest) <= max(self.limits.rows * self.limits.context, self.held(whole))
        return rest if fits and self._time(rest) < self._time(whole) else whole

    def held(self, deal: Deal) -> int:
        """The most that it takes at once, in tokens' activations."""
        passes = sum(max(map(self._held_by_pass, lane), default=0) for lane in deal.lanes)
        return passes + self._held_by_prefix(deal.cached, len(deal.lanes))

    def held_later(self, deal: Deal) -> int:
        """The most that passes take at once while their lanes hold the gradients of earlier ones."""
        return sum(max(map(self._held_by_pass, lane[1:]), default=0) for lane in deal.lanes)

    def _held_by_pass(self, part: MicroBatch) -> int:
        own, whole = part.tokens.numel(), sum(len(each.tokens) - 1 for each in part.examples)
        return math.ceil(own + (self.limits.shared_cost or 0) * (whole - own))

    def _held_by_prefix(self, count: int, lanes: int) -> int:
        """Its activations stay. Each lane has a copy of its keys and values, and their gradient."""
        return math.ceil(count * (1 + 2 * lanes * self.limits.keys_cost))

    def prefix_length(self, examples: Sequence[Example]) -> int:
        """Of the inputs that all begin with and none has a target after. 0 if they cannot be set apart."""
        if self.prefix_cost is None or not examples:
            return 0
        count = common_to_all(examples)
        for each in examples:
            if each.trained is None:
                return 0
            targets = np.flatnonzero(each.trained[1:])
            count = min(count, int(targets[0]) if len(targets) else len(each.tokens) - 2)
        # Beyond so many keys, a mask makes the kernel attend to the future ones too.
        longest = max(len(each.tokens) for each in examples)
        least = max(FEWEST_SHARED, LEAST_SHARED * longest) if longest > MOST_WIDENED_KEYS else FEWEST_SHARED
        return count if count >= least else 0

    def after(self, count: int, examples: Sequence[Example]) -> Deal:
        """With so many tokens set apart, which must be within `prefix_length`."""
        room = self.limits.rows * self.limits.context - self._held_by_prefix(count, self.lanes)
        rest = replace(self, limits=replace(self.limits, rows=1, context=room, cached=count))
        return Deal(rest._split(examples), _beginning(examples[0], count))

    def _split(
        self, examples: Sequence[Example], noise_seed: int | None = None, shortlist: Shortlist | None = None
    ) -> list[list[MicroBatch]]:
        limits, count = self.limits, self.lanes
        abreast = split_among_lanes(examples, limits, count, noise_seed, shortlist) if count > 1 else []
        return abreast or [split_batch(examples, limits, self.group, self.device, noise_seed, shortlist)]

    def _time(self, deal: Deal) -> float:
        """In tokens of a pass on all cores."""
        limits = self.limits
        longest = max(
            sum(part.tokens.numel() + limits.target_cost * len(part.targets) for part in lane)
            for lane in deal.lanes
        )
        first = deal.cached + (self.prefix_cost or 0) if deal.prefix else 0
        return (longest + limits.pass_cost) * len(deal.lanes) ** SCALING + first


def _beginning(example: Example, count: int) -> MicroBatch:
    tokens = torch.from_numpy(example.tokens[None, :count].astype(np.int64))
    return MicroBatch(
        [example], tokens, tokens[0, :0], None, None, None, None, None, branches_of([count], [0])
    )
