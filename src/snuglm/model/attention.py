"""Causal attention through PyTorch's fused kernels, over rows, packed examples or a cache."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd import Function

from snuglm.config.execution import Kernels
from snuglm.config.spec import ModelSpec
from snuglm.model.fused import attention as fused
from snuglm.model.shapes import size_above

WIDEST_FLASH_HEAD = 256  # On a GPU no other fused kernel takes grouped heads.
CAUSAL = 1  # The memory-efficient kernel's `custom_mask_type`.
# Up to so many keys a CPU attends faster in fp32. In bf16 it builds kernels for every new length.
MOST_WIDENED_KEYS = 768
# A CPU's kernel skips future keys only 512 at a time, so the queries go in bands that end with their keys.
MOST_BANDS, NARROWEST_BAND, NARROWEST_LONG_BAND = 8, 48, 192
# A CPU's kernel, which also returns the logarithm of each softmax's sum.
with_log_sums = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default


class KVCache:
    """Preallocated keys and values of one sequence. Lowering `length` forgets the tokens after it."""

    def __init__(self, spec: ModelSpec, capacity: int, dtype: torch.dtype, device: torch.device) -> None:
        shape = (1, spec.kv_heads, capacity, spec.head_dim)
        # A CPU pays only for the pages that are used. Elsewhere unused places may be read, behind a mask.
        allocate = torch.empty if device.type == "cpu" else torch.zeros
        self.keys = [allocate(shape, dtype=dtype, device=device) for _ in range(spec.layers)]
        self.values = [allocate(shape, dtype=dtype, device=device) for _ in range(spec.layers)]
        self.capacity = capacity
        self.length = 0

    @classmethod
    def over(cls, keys: list[Tensor], values: list[Tensor]) -> "KVCache":
        """In memory that is another's, such as one row of many."""
        cache = cls.__new__(cls)
        cache.keys, cache.values, cache.capacity, cache.length = keys, values, keys[0].shape[2], 0
        return cache

    def extend(self, layer: int, keys: Tensor, values: Tensor, window: int) -> tuple[Tensor, Tensor]:
        """Store the new positions, and return all that they can see."""
        stop = self.length + keys.shape[2]
        first = max(0, self.length - window + 1) if window else 0
        self.keys[layer][:, :, self.length : stop] = keys
        self.values[layer][:, :, self.length : stop] = values
        return self.keys[layer][:, :, first:stop], self.values[layer][:, :, first:stop]

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, window: int, kernels: Kernels) -> Tensor:
        """Store the new positions, and attend from them."""
        seen = self.extend(layer, k, v, window)
        if not kernels.few_shapes:
            return attend(q, *seen, window, kernels)
        reach = min(self.capacity, size_above(self.length + q.shape[2]))
        mask = _mask(q.shape[2], reach, self.length, window, q.device)
        return attend_fused(
            q, self.keys[layer][:, :, :reach], self.values[layer][:, :, :reach], mask, kernels
        )


@dataclass(frozen=True)
class Packing:
    """Examples laid end to end in one row: no padding, and none sees another."""

    lengths: list[int]
    bounds: Tensor | None  # Where each begins and the last ends, on the device, if a kernel needs it.

    @classmethod
    def of(cls, lengths: list[int], kernels: Kernels, device: torch.device) -> "Packing":
        if not kernels.packed_attention:
            return cls(lengths, None)
        bounds = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)
        return cls(lengths, bounds.to(device, non_blocking=True))


def attend(queries: Tensor, keys: Tensor, values: Tensor, window: int, kernels: Kernels) -> Tensor:
    """All are (rows, heads, positions, head size); the queries are the last positions of the keys."""
    rows, _, count, size = queries.shape
    kv_heads, seen = keys.shape[1:3]
    if count == 1:
        # One position needs no mask, so the heads of a group can stand in as positions.
        folded = F.scaled_dot_product_attention(queries.reshape(rows, kv_heads, -1, size), keys, values)
        return folded.reshape(queries.shape)
    if suits_fused(queries, seen, window, kernels):
        return fused.attend(queries, keys, values, fused.apart(((count, seen),) * rows, window))
    if window and count == seen > 2 * window:
        return _attend_in_bands(queries, keys, values, window, kernels)
    mask = None
    if count != seen or 0 < window < seen:
        mask = _mask(count, seen, seen - count, window, queries.device)
    return attend_fused(queries, keys, values, mask, kernels)


def suits_fused(queries: Tensor, most_keys: int, window: int, kernels: Kernels) -> bool:
    reached = min(most_keys, window + fused.SPAN_QUERIES) if window else most_keys
    return kernels.fused and 0 < reached <= kernels.fused_keys and allows_parts(queries)


def _mask(queries: int, keys: int, earlier: int, window: int, device: torch.device) -> Tensor:
    """Which keys each query sees, when `earlier` keys come before the first query."""
    mask = torch.ones(queries, keys, dtype=torch.bool, device=device).tril_(earlier)
    return mask.triu_(earlier - window + 1) if window else mask


def attend_fused(
    queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, kernels: Kernels
) -> Tensor:
    takes_groups = kernels.grouped_attention if mask is None else kernels.grouped_masked_attention
    if not (takes_groups and (queries.is_cpu or queries.shape[3] <= WIDEST_FLASH_HEAD)):
        keys, values = _ungrouped(keys, queries), _ungrouped(values, queries)
    gains = queries.dtype != torch.float32 or queries.shape[2] >= 2 * NARROWEST_BAND
    if gains and suits_parts(queries, keys.shape[2]):
        mask = mask if mask is None else additive(mask)
        return attend_in_parts(queries, keys, values, [Part(queries.shape[2], keys.shape[2], mask)])
    grouped = queries.shape[1] != keys.shape[1]
    mask = mask.to(queries.dtype) if mask is not None and mask.is_floating_point() else mask
    return F.scaled_dot_product_attention(
        queries, keys, values, attn_mask=mask, is_causal=mask is None, enable_gqa=grouped
    )


def suits_parts(queries: Tensor, most_keys: int) -> bool:
    """Whether `attend_in_parts` is faster than a call for each part."""
    return allows_parts(queries) and most_keys <= MOST_WIDENED_KEYS


def allows_parts(queries: Tensor) -> bool:
    return queries.is_cpu and not torch.compiler.is_compiling() and queries.dtype != torch.float64


def mask_dtype(queries: Tensor) -> torch.dtype:
    return torch.float32 if queries.is_cpu else queries.dtype


def additive(mask: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """What is added to the scores, from whether each is seen."""
    if mask.is_floating_point():
        return mask
    return torch.zeros_like(mask, dtype=dtype).masked_fill_(~mask, -torch.inf)


@functools.cache
def _causal() -> Tensor:
    with torch.inference_mode(False):
        return torch.full((MOST_WIDENED_KEYS, MOST_WIDENED_KEYS), -torch.inf, device="cpu").triu_(1)


class Part(NamedTuple):
    """So many queries and keys, following those of the part before. Its queries are its last keys."""

    queries: int
    keys: int
    mask: Tensor | None  # Added to the scores, and showing no later key. Without one it is causal.


Band = tuple[slice, slice, Tensor | None]  # Some queries, the keys that they can see, and their mask.


def _bands(parts: Sequence[Part]) -> Iterator[Band]:
    """Of each part the last come first, and see all its keys."""
    query = key = 0
    for count, seen, mask in parts:
        is_long = seen > MOST_WIDENED_KEYS
        narrowest = NARROWEST_LONG_BAND if is_long else NARROWEST_BAND
        bands = 1 if is_long and mask is None else max(1, min(MOST_BANDS, count // narrowest))
        size = max(1, -(-count // bands // 16)) * 16
        whole = _causal() if mask is None and bands > 1 else mask
        for start in reversed(range(0, count, size)):
            stop = min(count, start + size)
            reach = seen - count + stop
            own = None if whole is None else whole[..., start:stop, :reach]
            yield slice(query + start, query + stop), slice(key, key + reach), own
        query, key = query + count, key + seen


def select(part: Tensor, places: Tensor) -> Tensor:
    """Those positions of queries, keys or values."""
    return part.transpose(1, 2).index_select(1, places).transpose(1, 2)


def attend_in_parts(
    queries: Tensor, keys: Tensor, values: Tensor, parts: Sequence[Part], places: Tensor | None = None
) -> Tensor:
    """On a CPU. The parts' results are written side by side, so backward keeps them once.

    The parts' keys and values may be these `places` of the given ones. No copy is kept of those that repeat.
    """
    dtype = torch.float32 if max(part.keys for part in parts) <= MOST_WIDENED_KEYS else queries.dtype
    return _InBands.apply(queries, keys, values, list(_bands(parts)), places, dtype)


class _InBands(Function):
    """A CPU's fused kernel in `dtype`, keeping the inputs as they are for backward."""

    @staticmethod
    def forward(
        ctx: Any,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        bands: list[Band],
        places: Tensor | None,
        dtype: torch.dtype,
    ) -> Tensor:
        q, k, v = (part.to(dtype) for part in (queries, keys, values))
        ctx.bands, ctx.places, ctx.dtype = bands, places, dtype
        mixed, log_sums = torch.empty_like(queries), []
        for rows, reach, seen in bands:
            reached = (_within(part, reach, places) for part in (k, v))
            band, sums = with_log_sums(q[:, :, rows], *reached, 0.0, seen is None, attn_mask=seen)
            mixed[:, :, rows] = band
            log_sums.append(sums)
        ctx.save_for_backward(queries, keys, values, mixed, *log_sums)
        return mixed

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        saved, places = ctx.saved_tensors, ctx.places
        wide, q, k, v, mixed = (part.to(ctx.dtype) for part in (grad, *saved[:4]))
        kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default
        grad_q, written = torch.empty_like(saved[0]), 0
        make = torch.empty_like if places is None else torch.zeros_like
        totals = [make(part, dtype=torch.float32) for part in (k, v)]
        for (rows, reach, seen), sums in zip(ctx.bands, saved[4:], strict=True):
            reached = (_within(part, reach, places) for part in (k, v))
            band = (wide[:, :, rows], q[:, :, rows], *reached, mixed[:, :, rows], sums)
            grad_q[:, :, rows], *more = kernel(*band, 0.0, seen is None, attn_mask=seen)
            if places is not None:
                for total, each in zip(totals, more, strict=True):
                    total.transpose(1, 2).index_add_(1, places[reach], each.transpose(1, 2).float())
            elif more[0].shape == k.shape and not written:
                totals = [each.float() for each in more]
            else:
                for total, each in zip(totals, more, strict=True):
                    (Tensor.add_ if reach.stop <= written else Tensor.copy_)(total[:, :, reach], each)
            written = max(written, reach.stop)
        return grad_q, *(each.to(grad.dtype) for each in totals), None, None, None


def _within(part: Tensor, reach: slice, places: Tensor | None) -> Tensor:
    """A band's keys or values. Those of all bands at once would grow with the rows that share them."""
    return part[:, :, reach] if places is None else select(part, places[reach])


def _ungrouped(part: Tensor, queries: Tensor) -> Tensor:
    """Keys or values, with a head for each head of the queries."""
    group = queries.shape[1] // part.shape[1]
    return part if group == 1 else part.repeat_interleave(group, dim=1)


def _attend_in_bands(queries: Tensor, keys: Tensor, values: Tensor, window: int, kernels: Kernels) -> Tensor:
    """A mask skips no work, so each window of queries is given only the keys that it can reach."""
    bands = []
    for start in range(0, queries.shape[2], window):
        reach = slice(max(0, start - window + 1), start + window)
        band = queries[:, :, start : start + window]
        bands.append(attend(band, keys[:, :, reach], values[:, :, reach], window, kernels).transpose(1, 2))
    return torch.cat(bands, dim=1).transpose(1, 2)


def attend_packed(
    queries: Tensor, keys: Tensor, values: Tensor, packing: Packing, window: int, kernels: Kernels
) -> Tensor:
    """One call where the device has a kernel for it, and otherwise one for each example.

    The two operators are those behind PyTorch's nested tensors, which would cost a Python dispatch for each
    operation. `varlen_attn` has only the first, and in 2.11 no grouped heads.
    """
    size, longest, bounds = queries.shape[3], max(packing.lengths), packing.bounds
    window = window if window < longest else 0
    # Some cards have no backward for some sizes between these. Gemma 3's heads have 256.
    kernel = (
        kernels.packed_attention if (size % 8 == 0 and size <= 128) or size == WIDEST_FLASH_HEAD else None
    )
    if kernel == "flash":
        q, k, v = (part.squeeze(0).transpose(0, 1) for part in (queries, keys, values))
        band = {"window_size_left": window - 1, "window_size_right": 0} if window else {}
        flash = torch.ops.aten._flash_attention_forward.default
        mixed = flash(q, k, v, bounds, bounds, longest, longest, 0.0, True, False, **band)[0]
        return mixed.transpose(0, 1).unsqueeze(0)
    if kernel == "efficient" and not window:  # Its backward pass would forget the window.
        q, k, v = (_ungrouped(part, queries).transpose(1, 2) for part in (queries, keys, values))
        efficient = torch.ops.aten._efficient_attention_forward.default
        learns = q.requires_grad or k.requires_grad or v.requires_grad
        mixed = efficient(q, k, v, None, bounds, bounds, longest, longest, 0.0, CAUSAL, learns)[0]
        return mixed.transpose(1, 2)
    if suits_fused(queries, longest, window, kernels):
        return fused.attend(
            queries, keys, values, fused.apart(tuple((n, n) for n in packing.lengths), window)
        )
    if not window and suits_parts(queries, longest):
        return attend_in_parts(queries, keys, values, [Part(each, each, None) for each in packing.lengths])
    examples = zip(*(part.split(packing.lengths, dim=2) for part in (queries, keys, values)), strict=True)
    outputs = [attend(q, k, v, window, kernels).transpose(1, 2) for q, k, v in examples]
    return torch.cat(outputs, dim=1).transpose(1, 2)
