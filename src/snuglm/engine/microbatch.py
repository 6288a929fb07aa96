"""Splitting a step's batch into this process's forward passes."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from snuglm.config.execution import BYTES
from snuglm.config.spec import ModelSpec
from snuglm.core.dealing import evened
from snuglm.data.batches import Example, common_length
from snuglm.engine.sampled_softmax import Shortlist
from snuglm.model.causal_lm import CausalLM
from snuglm.model.prefix_cache import PrefixCache
from snuglm.model.prefixes import Branch, branches_of
from snuglm.model.shapes import size_above, size_below
from snuglm.model.transformer import Entry
from snuglm.runtime.device import send
from snuglm.runtime.group import Group

# An example's dropout noise, one number per input token.
Noise = np.ndarray | None
# A shorter beginning, by itself or beside its example, spares less than attending behind a mask costs.
FEWEST_SHARED, LEAST_SHARED = 8, 1 / 16
# With every operator divided among n cores, a pass runs n to this power times as fast.
SCALING = 0.65


@dataclass(frozen=True)
class MicroBatch:
    """One forward pass on the device. `CausalLM.hidden` describes `lengths`, `noise` and `where`."""

    examples: Sequence[Example]
    tokens: Tensor
    targets: Tensor  # Flat, in the order of the examples. With a shortlist, they are places in it.
    where: Tensor | None
    lengths: list[int] | None
    noise: Tensor | None
    shortlist: tuple[Tensor, Tensor] | None  # The only ids to score, and their log weights.
    counted: Tensor | None  # False for the targets at the end that are only padding, if there may be any.
    branches: Sequence[Branch] = ()  # If given, a beginning that examples share is in the one row once.
    entry: Entry | None = None
    prefix: PrefixCache | None = None  # What the first branch goes on from.

    def hidden(self, model: CausalLM) -> Tensor:
        """What the head reads, one row for each target."""
        layout: dict[str, Any] = {"branches": self.branches} if self.branches else {"lengths": self.lengths}
        if self.entry:
            layout["entry"] = self.entry
        if self.prefix:
            layout["prefix"] = self.prefix
        return model.hidden(self.tokens, noise=self.noise, where=self.where, **layout)

    def tree(self) -> Sequence[Branch]:
        """Where each example's tokens are in the pass, if it is not padded."""
        lengths = [len(example.tokens) - 1 for example in self.examples]
        return self.branches or branches_of(lengths, [0] * len(lengths))

    def log_probs(self, model: CausalLM, temperature: float = 1.0) -> Tensor:
        """One for each target."""
        return model.log_probs(self.hidden(model), self.targets, temperature)

    def floats(self, numbers: Sequence[float] | np.ndarray) -> Tensor:
        """On the pass's device, without waiting for it."""
        return send(torch.from_numpy(np.asarray(numbers, np.float32)), self.tokens.device)

    def for_targets(self, numbers: Sequence[float | np.ndarray]) -> Tensor:
        """From a number for each example, or an array of one for each of its targets. Padding gets 0."""
        spread = [np.broadcast_to(n, (e.targets,)) for n, e in zip(numbers, self.examples, strict=True)]
        flat = np.concatenate(spread)
        return self.floats(np.pad(flat, (0, len(self.targets) - len(flat))))

    def sums(self, numbers: Tensor) -> Tensor:
        """Of one number for each target: the sum for each example."""
        owners = self.for_targets(range(1, len(self.examples) + 1))
        is_own = owners == torch.arange(1, len(self.examples) + 1, device=owners.device)[:, None]
        return (numbers * is_own).sum(1)

    def sum(self, losses: Tensor) -> Tensor:
        """Of one number for each target, without the padding."""
        return losses.sum() if self.counted is None else (losses * self.counted).sum()


@dataclass(frozen=True)
class PassLimits:
    """What one forward pass may hold."""

    rows: int
    context: int
    few_shapes: bool = False  # Whether examples are padded to one of a few lengths.
    packs: bool = True  # Otherwise each example has a row of its own, padded at its end.
    one_pass: bool = False  # Whether a batch that fits must stay whole.
    together: int = 1  # So many consecutive examples are never parted.
    # What a token takes of a pass where an earlier example has it too. None computes it again.
    shared_cost: float | None = None
    target_cost: float = 0.0  # The head's work for a target, beside the blocks' for a token.
    pass_cost: float = 0.0  # The same for what a pass takes whatever its length.
    keys_cost: float = 0.0  # What a token's keys and values take in fp32, beside its activations.
    cached: int = 0  # So many first tokens of every example are in a `PrefixCache`.

    @classmethod
    def of(
        cls, model: CausalLM, rows: int, context: int, one_pass: bool = False, together: int = 1
    ) -> "PassLimits":
        spec, kernels = model.spec, model.kernels
        shared_cost = kernels.shared_cost if model.shares_prefixes else None
        costs = shared_cost, target_cost(spec), kernels.pass_cost, keys_cost(spec, kernels.precision)
        return cls(rows, context, kernels.few_shapes, model.packs, one_pass, together, *costs)

    @property
    def pads(self) -> bool:
        return self.few_shapes or not self.packs

    def padded(self, length: int) -> int:
        if not self.few_shapes:
            return length
        return min(size_above(length), self.context) if length <= self.context else size_above(length)


def target_cost(spec: ModelSpec) -> float:
    head = spec.vocab_size * spec.width
    return head / (spec.matmul_parameters - head)


def keys_cost(spec: ModelSpec, precision: str) -> float:
    queries, keys = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
    return 4 * keys / (BYTES[precision] * (queries + keys + spec.mlp) + 4 * spec.width)


def split_batch(
    examples: Sequence[Example],
    limits: PassLimits,
    group: Group,
    device: torch.device,
    noise_seed: int | None = None,
    shortlist: Shortlist | None = None,
) -> list[MicroBatch]:
    """Deal the examples out to the processes, and fill each one's passes."""
    batch = _Batch(examples, limits, noise_seed, shortlist, device)
    units = batch.units
    if batch.limits.shared_cost is None:
        shares = [batch.passes(units[rank :: group.size]) for rank in range(group.size)]
    else:
        edges = [-(-rank * len(units) // group.size) for rank in range(group.size + 1)]
        shares = [batch.passes(units[a:b]) for a, b in itertools.pairwise(edges)]
    parts = list(map(batch.on_device, shares[group.rank]))
    # Every process must take part in every collective, so one with less work adds passes with no target.
    idle = [examples[0].without_targets()] * limits.together
    while len(parts) < max(map(len, shares)):
        parts.append(_on_device(idle, batch.noise[:1] * limits.together, batch.limits, shortlist, device))
    return parts


def split_among_lanes(
    examples: Sequence[Example],
    limits: PassLimits,
    count: int,
    noise_seed: int | None = None,
    shortlist: Shortlist | None = None,
) -> list[list[MicroBatch]]:
    """Each lane's passes, which together hold no more than one pass may. Empty if that is slower.

    It is if the examples are short, few and uneven, or mostly a beginning that each lane would compute again.
    """
    narrow = replace(limits, rows=1, context=limits.rows * limits.context // count)
    batch = _Batch(examples, narrow, noise_seed, shortlist, torch.device("cpu"))
    units, own = batch.units, batch.work(batch.units)
    # Each lane is likely to compute what the first unit shares with the next, so that is not its own.
    even = evened([batch.work(units[1::-1])[-1], *own[1:]], count)
    middles = (np.cumsum(own) - np.divide(own, 2)) * count // max(1, sum(own))
    neighbours = [np.flatnonzero(middles.clip(max=count - 1) == lane) for lane in range(count)]

    def longest(shares: list[list[range]]) -> float:
        return max(sum(batch.work(share)) for share in shares)

    best = min(([[units[at] for at in each] for each in way] for way in (neighbours, even)), key=longest)
    if (longest(best) + limits.pass_cost) * count**SCALING > sum(own) + limits.pass_cost:
        return []
    return [list(map(batch.on_device, batch.passes(share))) for share in best]


def computed_tokens(examples: Sequence[Example], limits: PassLimits) -> int:
    """Of a batch, if it is one pass."""
    batch = _Batch(examples, limits, None, None, torch.device("cpu"))
    return sum(batch.own_tokens(batch.units))


class _Batch:
    """Examples in units that are never parted: the longest first, or with those that begin alike together."""

    def __init__(
        self,
        examples: Sequence[Example],
        limits: PassLimits,
        noise_seed: int | None,
        shortlist: Shortlist | None,
        device: torch.device,
    ) -> None:
        # Dropout differs between examples. Windows of pretraining text share nothing.
        if limits.pads or noise_seed is not None or examples[0].trained is None:
            limits = replace(limits, shared_cost=None)
        self.examples, self.limits, self.shortlist, self.device = examples, limits, shortlist, device
        self.sizes = sizes = [len(example.tokens) - 1 for example in examples]
        assert len(sizes) % limits.together == 0, "A batch must hold whole groups of examples."
        self.units = [
            range(first, first + limits.together) for first in range(0, len(sizes), limits.together)
        ]
        if limits.shared_cost is None:
            self.units.sort(key=lambda unit: -sum(sizes[at] for at in unit))
        else:
            self.units.sort(key=lambda unit: examples[unit[0]].tokens.tobytes())
        self.noise: list[Noise] = [None] * len(sizes)
        if noise_seed is not None:
            drawn = np.random.default_rng(noise_seed).integers(2**31, size=sum(sizes))
            self.noise = list(np.split(drawn, np.cumsum(sizes)[:-1]))

    def own_tokens(self, units: Sequence[range]) -> list[int]:
        """What each adds to the work of those before it."""
        order = [at for unit in units for at in unit]
        own = np.array([self.sizes[at] for at in order], int)
        if self.limits.shared_cost is not None and order:
            own -= _shared([self.examples[at] for at in order], self.limits)
        return own.reshape(-1, self.limits.together).sum(1).tolist()

    def work(self, units: Sequence[range]) -> list[float]:
        """`own_tokens`, with the head's share."""
        targets = (sum(self.examples[at].targets for at in unit) for unit in units)
        pairs = zip(self.own_tokens(units), targets, strict=True)
        return [tokens + self.limits.target_cost * count for tokens, count in pairs]

    def passes(self, units: Sequence[range]) -> list[list[int]]:
        if self.limits.shared_cost is not None:
            return _as_trees(units, self.examples, self.limits)
        return (_in_padded_rows if self.limits.pads else _packed)(units, self.sizes, self.limits)

    def on_device(self, chosen: Sequence[int]) -> MicroBatch:
        examples, noise = [self.examples[at] for at in chosen], [self.noise[at] for at in chosen]
        return _on_device(examples, noise, self.limits, self.shortlist, self.device)


def _packed(units: Sequence[range], sizes: Sequence[int], limits: PassLimits) -> list[list[int]]:
    """First fit."""
    passes: list[list[int]] = []
    free: list[int] = []
    for unit in units:
        size = sum(sizes[index] for index in unit)
        at = next((at for at, tokens in enumerate(free) if tokens >= size), len(free))
        if at == len(free):
            passes.append([])
            free.append(limits.rows * limits.context)
        passes[at] += unit
        free[at] -= size
    return passes


def _shared(examples: Sequence[Example], limits: PassLimits) -> list[int]:
    """Of each in a pass, how many of its first inputs need not be computed again."""
    counts = [limits.cached]
    for earlier, example in itertools.pairwise(examples):
        count = common_length(earlier.tokens[:-1], example.tokens[:-1])
        is_worth = count >= max(FEWEST_SHARED, LEAST_SHARED * len(example.tokens))
        counts.append(count if is_worth else limits.cached)
    return counts


def _as_trees(units: Sequence[range], examples: Sequence[Example], limits: PassLimits) -> list[list[int]]:
    """The units are sorted, so those that begin alike are neighbours."""

    def cost(unit: range, before: Sequence[int]) -> float:
        shared = sum(_shared([examples[at] for at in (*before[-1:], *unit)], limits)[-len(unit) :])
        return sum(len(examples[at].tokens) - 1 for at in unit) - shared * (1 - (limits.shared_cost or 0))

    passes: list[list[int]] = []
    free = 0.0
    for unit in units:
        if not passes or (cost(unit, passes[-1]) > free and not limits.one_pass):
            passes.append([])
            free = limits.rows * limits.context
        free -= cost(unit, passes[-1])
        passes[-1] += unit
    return passes


def _in_padded_rows(units: Sequence[range], sizes: Sequence[int], limits: PassLimits) -> list[list[int]]:
    """Examples of like length go together, so that little of a pass is padding."""

    def length_of(unit: range) -> int:
        return limits.padded(max(sizes[index] for index in unit))

    passes, units = [], sorted(units, key=length_of, reverse=True)
    while units:
        length = length_of(units[0])
        fitting = units[: max(1, limits.rows * limits.context // (length * limits.together))]
        shortest = length * (0.66 if limits.few_shapes else 0.85)
        count = sum(length_of(unit) >= shortest for unit in fitting)
        if limits.one_pass:
            count = len(fitting)
        elif limits.few_shapes and count * limits.together != limits.rows:
            count = size_below(count)
        passes.append([index for unit in units[:count] for index in unit])
        units = units[count:]
    return passes


def _on_device(
    examples: Sequence[Example],
    noise: Sequence[Noise],
    limits: PassLimits,
    shortlist: Shortlist | None,
    device: torch.device,
) -> MicroBatch:
    def sent(array: np.ndarray) -> Tensor:
        return send(torch.from_numpy(array.astype(np.int64, copy=False)), device)

    lengths = [len(example.tokens) - 1 for example in examples]
    if limits.pads:
        lengths = [limits.padded(max(lengths))] * len(lengths)

    def joined(arrays: Sequence[np.ndarray]) -> np.ndarray:
        flat = np.zeros(sum(lengths), arrays[0].dtype)
        for start, array in zip(itertools.accumulate(lengths, initial=0), arrays, strict=False):
            flat[start : start + len(array)] = array
        return flat

    targets = joined([example.tokens[1:] for example in examples])
    where = counted = None
    if sum(example.targets for example in examples) < len(targets):
        marks = [np.ones(len(e.tokens), bool) if e.trained is None else e.trained for e in examples]
        where = np.flatnonzero(joined([each[1:] for each in marks]))
        if limits.few_shapes:
            counted = np.arange(min(len(targets), size_above(len(where)))) < len(where)
            where = np.pad(where, (0, len(counted) - len(where)))
        targets = targets[where]
    listed = None
    if shortlist:
        targets = shortlist.places[targets]
        listed = sent(shortlist.ids), send(torch.from_numpy(shortlist.log_weights), device)
    if limits.shared_cost is not None and any(shared := _shared(examples, limits)):
        branches = branches_of(lengths, shared)
        row = np.concatenate([each.tokens[count:-1] for each, count in zip(examples, shared, strict=True)])
        places = np.concatenate([branch.path for branch in branches])[slice(None) if where is None else where]
        places -= limits.cached
        return MicroBatch(
            examples, sent(row[None]), sent(targets), sent(places), None, None, listed, None, branches
        )
    drawn = [each for each in noise if each is not None]
    in_rows = len(set(lengths)) == 1
    return MicroBatch(
        examples=examples,
        tokens=sent(joined([e.tokens[:-1] for e in examples]).reshape(len(examples) if in_rows else 1, -1)),
        targets=sent(targets),
        where=None if where is None else sent(where),
        lengths=None if in_rows else lengths,
        noise=sent(joined(drawn)) if drawn else None,
        shortlist=listed,
        counted=None if counted is None else send(torch.from_numpy(counted), device),
    )
