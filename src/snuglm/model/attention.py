"""Causal attention through PyTorch's fused kernels, over rows, packed examples or a cache."""

import torch
import torch.nn.functional as F
from torch import Tensor

from snuglm.config.execution import Kernels
from snuglm.config.spec import ModelSpec


class KVCache:
    """Preallocated keys and values of one sequence. Lowering `length` forgets the tokens after it."""

    def __init__(self, spec: ModelSpec, capacity: int, dtype: torch.dtype, device: torch.device) -> None:
        shape = (1, spec.kv_heads, capacity, spec.head_dim)
        self.keys = [torch.empty(shape, dtype=dtype, device=device) for _ in range(spec.layers)]
        self.values = [torch.empty(shape, dtype=dtype, device=device) for _ in range(spec.layers)]
        self.capacity = capacity
        self.length = 0

    def extend(self, layer: int, keys: Tensor, values: Tensor, window: int) -> tuple[Tensor, Tensor]:
        """Store the new positions, and return all that they can see."""
        stop = self.length + keys.shape[2]
        first = max(0, self.length - window + 1) if window else 0
        self.keys[layer][:, :, self.length : stop] = keys
        self.values[layer][:, :, self.length : stop] = values
        return self.keys[layer][:, :, first:stop], self.values[layer][:, :, first:stop]


def attend(queries: Tensor, keys: Tensor, values: Tensor, window: int, kernels: Kernels) -> Tensor:
    """All are (rows, heads, positions, head size); the queries are the last positions of the keys."""
    rows, heads, count, size = queries.shape
    kv_heads, seen = keys.shape[1:3]
    if count == 1:
        # One position needs no mask, so the heads of a group can stand in as positions.
        folded = F.scaled_dot_product_attention(queries.reshape(rows, kv_heads, -1, size), keys, values)
        return folded.reshape(queries.shape)
    if window and count == seen > 2 * window:
        return _attend_in_bands(queries, keys, values, window, kernels)
    mask = None
    if count != seen or 0 < window < seen:
        mask = torch.ones(count, seen, dtype=torch.bool, device=queries.device).tril_(seen - count)
        mask = mask.triu_(seen - count - window + 1) if window else mask
    grouped = heads != kv_heads
    if grouped and not (kernels.grouped_attention if mask is None else kernels.grouped_masked_attention):
        keys, values = (part.repeat_interleave(heads // kv_heads, dim=1) for part in (keys, values))
        grouped = False
    return F.scaled_dot_product_attention(
        queries, keys, values, attn_mask=mask, is_causal=mask is None, enable_gqa=grouped
    )


def _attend_in_bands(queries: Tensor, keys: Tensor, values: Tensor, window: int, kernels: Kernels) -> Tensor:
    """A mask skips no work, so each window of queries is given only the keys that it can reach."""
    bands = []
    for start in range(0, queries.shape[2], window):
        reach = slice(max(0, start - window + 1), start + window)
        band = queries[:, :, start : start + window]
        bands.append(attend(band, keys[:, :, reach], values[:, :, reach], window, kernels).transpose(1, 2))
    return torch.cat(bands, dim=1).transpose(1, 2)


def attend_packed(
    queries: Tensor, keys: Tensor, values: Tensor, lengths: list[int], window: int, kernels: Kernels
) -> Tensor:
    """Examples laid end to end in one row: no padding, and none sees another."""
    examples = zip(*(part.split(lengths, dim=2) for part in (queries, keys, values)), strict=True)
    outputs = [attend(q, k, v, window, kernels).transpose(1, 2) for q, k, v in examples]
    return torch.cat(outputs, dim=1).transpose(1, 2)
