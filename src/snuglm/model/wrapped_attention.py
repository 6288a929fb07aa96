"""snuglm's attention in a model of transformers, so that one row can hold many examples or sequences.

The family asks for its masks as ever, and passes each to the layers that use it. Here a mask is only the
row's layout and a window. A family that does more with it fails, and `foreign_trial` leaves it its own.
"""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor

from snuglm.config.execution import Kernels
from snuglm.model.attention import KVCache, Packing, attend, attend_packed
from snuglm.model.prefixes import Branch, Prefixes, positions_of
from snuglm.model.products import without_autocast
from snuglm.model.stand_in import Unusable
from snuglm.model.together import Together

IMPLEMENTATION = "snuglm"
# Families hand these on to every kernel, and attention has no use for them.
IGNORED = ("position_ids", "cache_position")


class Row(NamedTuple):
    """The tokens of a pass, which may be of many sequences."""

    positions: Tensor  # Of each in its own sequence.
    attend: Callable[[Tensor, Tensor, Tensor, int], Tensor]  # Of queries, keys, values and a window.
    dtype: torch.dtype


def plain_rows(tokens: Tensor, kernels: Kernels, dtype: torch.dtype) -> Row:
    positions = torch.arange(tokens.shape[1], device=tokens.device)
    return Row(positions, lambda q, k, v, window: attend(q, k, v, window, kernels), dtype)


def packed_row(branches: Sequence[Branch], kernels: Kernels, dtype: torch.dtype, device: torch.device) -> Row:
    if any(own < len(path) for path, own in branches):
        tree = Prefixes(branches, kernels, device)
        return Row(tree.positions, lambda q, k, v, window: tree.attend(q, k, v, window, kernels), dtype)
    packing = Packing.of([each.own for each in branches], kernels, device)
    positions = torch.from_numpy(positions_of(branches)).to(device, non_blocking=device.type == "cuda")
    return Row(positions, lambda q, k, v, window: attend_packed(q, k, v, packing, window, kernels), dtype)


def cached_row(cache: KVCache | Together, tokens: Tensor, kernels: Kernels, dtype: torch.dtype) -> Row:
    """For one pass, whose calls of attention take the cache's layers in turn."""
    layers = itertools.count()
    if isinstance(cache, Together):
        positions = cache.positions
    else:
        positions = torch.arange(cache.length, cache.length + tokens.shape[1], device=tokens.device)
    return Row(positions, lambda q, k, v, window: cache.attend(next(layers), q, k, v, window, kernels), dtype)


class _Mask:
    def __init__(self, row: Row, window: int, is_plain: bool) -> None:
        self.row, self.window = row, window
        self.is_plain = is_plain  # Causal, within any window. Families also make masks that no layer uses.

    def __getitem__(self, index: tuple[slice, ...]) -> "_Mask":
        """Gemma 4 cuts it to the tokens whose logits are wanted, which are all."""
        if any(each.start or each.stop is not None or each.step for each in index):
            raise Unusable("it takes a part of its mask")
        return self


current_row: ContextVar[Row | None] = ContextVar("current_row", default=None)


@contextlib.contextmanager
def attending(config: Any, row: Row | None) -> Iterator[None]:
    """Meanwhile the model of that config reads this row, if there is one."""
    if row is current_row.get():
        yield
        return
    before, implementation = current_row.set(row), config._attn_implementation
    config._attn_implementation = IMPLEMENTATION
    try:
        yield
    finally:
        config._attn_implementation = implementation
        current_row.reset(before)


def _mask(mask_function: Callable[..., Tensor], local_size: int | None = None, **others: Any) -> _Mask:
    row, window, first = current_row.get(), local_size or 0, torch.tensor(0)
    assert row is not None
    # Chunks have a size too, but the token after the first chunk sees none of it.
    seen = mask_function(first, first, torch.tensor(window), torch.tensor([0, 1, window + 1])).tolist()
    return _Mask(row, window, seen == [not window, bool(window), False])


def _attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: _Mask,
    dropout: float = 0.0,
    scaling: float | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    more = [name for name, each in others.items() if isinstance(each, Tensor) and name not in IGNORED]
    # A cap shows only in large scores, and Llama 4's temperature only far into the row, where no trial goes.
    is_hidden = others.get("softcap") or getattr(module, "attn_temperature_tuning", False)
    if more or is_hidden or value.shape[-1] != query.shape[-1] or not attention_mask.is_plain:
        raise Unusable("its attention is not of the kind that snuglm's kernels compute")
    # The kernels divide by the root of the head's size.
    if scaling is not None and not math.isclose(gain := scaling * math.sqrt(query.shape[-1]), 1):
        query = query * gain
    row = attention_mask.row
    with without_autocast(query.device):  # Under it, a norm or a rotation may have widened some.
        mixed = row.attend(query.to(row.dtype), key.to(row.dtype), value.to(row.dtype), attention_mask.window)
    return mixed.transpose(1, 2).contiguous(), None


transformers.AttentionInterface.register(IMPLEMENTATION, _attention)
transformers.AttentionMaskInterface.register(IMPLEMENTATION, _mask)
