"""Passes through a model of transformers with no weights, to count and time what a block does and keeps."""

import contextlib
import dataclasses
import math
import statistics
import time
import weakref
from collections import Counter
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from snuglm.config.adapter import Adapter
from snuglm.config.execution import Kernels
from snuglm.config.spec import BLOCK_ROLES, Foreign, ModelSpec
from snuglm.model.frozen import FrozenWeight
from snuglm.weights.foreign_trial import CPU, weightless

# No model has such a size, so a tensor that is this long twice over holds attention's scores.
# Families that work in chunks pad to 64 or 256 tokens.
TOKENS, TOKENS_IF_CHUNKED = 62, 250
# Hybrids repeat their kinds of block about every four.
FEWEST_BLOCKS_TIMED, MOST_BLOCKS_TIMED = 4, 12


class _Absent(FrozenWeight):
    """Does no arithmetic, and counts what it would have done."""

    has_rows = False

    def __init__(self, shape: tuple[int, int], work: Counter[str]) -> None:
        super().__init__(shape, torch.float32, CPU)
        self.work = work

    def linear(self, x: Tensor) -> Tensor:
        self.work["multiplied"] += len(x) * math.prod(self.shape)
        return x.new_zeros(len(x), self.shape[0])

    def times(self, x: Tensor, total: Tensor | None = None) -> Tensor:
        self.work["multiplied"] += len(x) * math.prod(self.shape)
        return x.new_zeros(len(x), self.shape[1])

    def dense(self, dtype: torch.dtype) -> Tensor:
        return torch.zeros((), dtype=dtype).expand(self.shape)

    def lookup(self, ids: Tensor) -> Tensor:
        return torch.zeros(len(ids), self.shape[1], requires_grad=True) + 1

    def part(self, start: int, stop: int) -> FrozenWeight:
        return _Absent((stop - start, self.shape[1]), self.work)


class _LiveBytes(TorchDispatchMode):
    def __init__(self, tokens: int) -> None:
        super().__init__()
        self.scores = ((tokens, tokens), (tokens, tokens + 1))  # An attention sink adds a column.
        self.peak = 0
        self.live: Counter[str] = Counter()
        self.seen: weakref.WeakSet[Any] = weakref.WeakSet()

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operator(*args, **kwargs or {})
        fresh = not any(each.alias_info for each in operator._schema.returns)
        for tensor in tree_leaves(result) if fresh else ():
            if isinstance(tensor, Tensor) and (storage := tensor.untyped_storage()) not in self.seen:
                kind = "pairs" if tensor.shape[-2:] in self.scores else "tokens"
                self.seen.add(storage)
                self.live[kind] += storage.nbytes()
                weakref.finalize(storage, self.live.subtract, {kind: storage.nbytes()})
        self.peak = max(self.peak, self.live["tokens"])
        return result


def probed(spec: ModelSpec) -> ModelSpec:
    wide = _counted(spec, "fp32")
    try:
        narrow = _counted(spec, "bf16")
    except RuntimeError:  # Some families mix types where autocast does not reach.
        return dataclasses.replace(spec, foreign=dataclasses.replace(wide, runs_narrow=False))
    share = round(narrow.saved_per_token / max(1, wide.saved_per_token), 2)
    copies = max(0, narrow.saved_per_pair - wide.saved_per_pair)  # Of a softmax that is taken in fp32.
    foreign = dataclasses.replace(wide, narrow_share=share, narrow_copies=copies)
    return dataclasses.replace(spec, foreign=foreign)


@torch.inference_mode(False)
def _counted(spec: ModelSpec, precision: str) -> Foreign:
    assert spec.foreign is not None
    work: Counter[str] = Counter()
    model = weightless(
        spec, lambda shape, name: _Absent(shape, work), Adapter(rank=1, alpha=1), Kernels(precision)
    )
    chunked = 'chunk_size"' in spec.foreign.config
    tokens = min(spec.context, TOKENS_IF_CHUNKED if chunked else TOKENS)
    counter, before = _LiveBytes(tokens), Counter[str]()
    blocks: list[tuple[int, int, int]] = []

    def enter(block: object, inputs: object) -> None:
        nonlocal before
        before, counter.peak = counter.live.copy(), 0

    def leave(block: object, inputs: object, output: Any) -> Any:
        live = counter.live
        blocks.append(
            (
                live["tokens"] - before["tokens"],
                live["pairs"] - before["pairs"],
                counter.peak - live["tokens"],
            )
        )
        return _cut(output)

    for block in model.blocks:
        block.register_forward_pre_hook(enter)
        block.register_forward_hook(leave)
    with torch.enable_grad(), counter:
        model.run(torch.zeros(1, tokens, dtype=torch.long))
    saved, pairs, temporary = zip(*blocks, strict=True)
    return dataclasses.replace(
        spec.foreign,
        multiplied=work["multiplied"] // tokens or spec.count(*BLOCK_ROLES),
        saved_per_token=int(statistics.mean(saved)) // tokens,
        most_saved_per_token=max(saved) // tokens,
        saved_per_pair=max(pairs) // tokens**2,
        temporary_per_token=max(temporary) // tokens,
    )


def _cut(output: Any) -> Any:
    """A copy outside the graph, so that the next block finds this one's activations gone."""
    return tree_map_only(
        Tensor, lambda each: each.detach().requires_grad_(each.requires_grad).clone(), output
    )


class _Enough(Exception):
    pass


@torch.inference_mode(False)
@torch.enable_grad()
def block_seconds(
    spec: ModelSpec, kernels: Kernels, adapted: bool, rows: int, tokens: int, seconds: float
) -> float:
    """Forward and backward through an average block on this CPU, without the weights' products."""
    adapter = Adapter(rank=1, alpha=1) if adapted else None
    model = weightless(spec, lambda shape, name: _Absent(shape, Counter()), adapter, kernels)
    times: list[float] = []

    def leave(block: object, inputs: object, output: Any) -> Any:
        stream = tree_leaves(output)[0]
        stream.backward(torch.ones_like(stream), retain_graph=True)  # Blocks may share keys.
        times[-1] += time.perf_counter()
        if len(times) > MOST_BLOCKS_TIMED or (len(times) > FEWEST_BLOCKS_TIMED and sum(times[1:]) > seconds):
            raise _Enough
        return _cut(output)

    for block in model.blocks:
        block.register_forward_pre_hook(lambda *_: times.append(-time.perf_counter()))
        block.register_forward_hook(leave)
    with contextlib.suppress(_Enough):
        while True:
            model.hidden(torch.zeros(rows, tokens, dtype=torch.long))
    return statistics.fmean(times[1:])
