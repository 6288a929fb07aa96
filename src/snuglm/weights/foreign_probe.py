"""One pass through a model of transformers with no weights, to learn what its config does not say.

It shows that the family runs here, what it does to its logits, and what a block keeps for backward.
"""

import dataclasses
import math
import statistics
import weakref
from collections import Counter
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from snuglm.config.adapter import Adapter
from snuglm.config.execution import Kernels
from snuglm.config.spec import BLOCK_ROLES, TABLE_ROLES, ModelSpec
from snuglm.model.frozen import FrozenWeight
from snuglm.model.weights import empty_model, materialise

# No model has such a size, so a tensor that is this long twice over holds attention's scores.
# Families that work in chunks pad to 64 or 256 tokens.
TOKENS, TOKENS_IF_CHUNKED = 62, 250
CPU = torch.device("cpu")
RAMP = (1e-3, -30.0, -3.0, 1.0, 10.0, 100.0, 1e7)


class _Absent(FrozenWeight):
    """Does no arithmetic, and counts what it would have done."""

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
        self.tokens, self.peak = tokens, 0
        self.live: Counter[str] = Counter()
        self.seen: weakref.WeakSet[Any] = weakref.WeakSet()

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operator(*args, **kwargs or {})
        fresh = not any(each.alias_info for each in operator._schema.returns)
        for tensor in tree_leaves(result) if fresh else ():
            if isinstance(tensor, Tensor) and (storage := tensor.untyped_storage()) not in self.seen:
                kind = "pairs" if tensor.shape[-2:] == (self.tokens, self.tokens) else "tokens"
                self.seen.add(storage)
                self.live[kind] += storage.nbytes()
                weakref.finalize(storage, self.live.subtract, {kind: storage.nbytes()})
        self.peak = max(self.peak, self.live["tokens"])
        return result


def probed(spec: ModelSpec) -> ModelSpec:
    assert spec.foreign is not None
    model: Any = empty_model(spec, Kernels(), torch.float32, Adapter(rank=1, alpha=1))
    work: Counter[str] = Counter()
    for name, shape in spec.shapes().items():
        if spec.roles()[name] in (*TABLE_ROLES, *BLOCK_ROLES):
            held = shape[::-1] if spec.roles()[name] == "transposed" else shape
            model.hold(name, _Absent((math.prod(held[:-1]), held[-1]), work))
    materialise(model, CPU)
    for parameter in model.parameters():
        parameter.detach().zero_()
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
        # Cut from the graph, so that the next block finds this one's activations gone.
        return tree_map_only(
            Tensor, lambda each: each.detach().requires_grad_(each.requires_grad).clone(), output
        )

    for block in model.blocks:
        block.register_forward_pre_hook(enter)
        block.register_forward_hook(leave)
    ramp = torch.tensor(RAMP).view(1, 1, -1)
    with torch.inference_mode(False), torch.enable_grad(), counter:
        logits = model.run(torch.zeros(1, tokens, dtype=torch.long), ramp.clone())[1].logits
    scale, cap = _scale_and_cap(ramp.flatten(), logits.detach().flatten().float())
    saved, pairs, temporary = zip(*blocks, strict=True)
    foreign = dataclasses.replace(
        spec.foreign,
        logit_scale=scale,
        logit_cap=cap,
        multiplied=work["multiplied"] // tokens or spec.count(*BLOCK_ROLES),
        saved_per_token=int(statistics.mean(saved)) // tokens,
        most_saved_per_token=max(saved) // tokens,
        saved_per_pair=max(pairs) // tokens**2,
        temporary_per_token=max(temporary) // tokens,
    )
    return dataclasses.replace(spec, foreign=foreign)


def _scale_and_cap(given: Tensor, found: Tensor) -> tuple[float, float | None]:
    if found.shape == given.shape:
        scale = float(f"{found[0] / given[0]:.6g}")
        if torch.allclose(found, given * scale, rtol=1e-4):
            return float(found[3] / given[3]), None
        cap = float(found[-1])
        if torch.allclose(found, torch.tanh(given * scale / cap) * cap, rtol=1e-4):
            return scale, cap
    raise NotImplementedError("it changes its logits by more than a scale and a cap")
