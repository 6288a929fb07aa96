"""Our own model, for Llama, Qwen2 and Qwen3: the tuned path, and the only one that pretrains or grows.

The residual stream is fp32 and flat, (tokens, width); matrix products run in `Transformer.dtype`.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from snuglm.config.execution import ATTENTION_BAND, Kernels
from snuglm.config.spec import ModelSpec
from snuglm.model import lean, plain
from snuglm.model.attention import KVCache, Packing, attend, attend_packed
from snuglm.model.causal_lm import CausalLM
from snuglm.model.frozen import FrozenWeight
from snuglm.model.fused import block as fused
from snuglm.model.fused import halves
from snuglm.model.prefix_cache import PrefixCache
from snuglm.model.prefixes import Branch, Gathering, Prefixes, branches_of
from snuglm.model.product_attention import attend_by_products, has_small_scores
from snuglm.model.projection import Projection, Weights
from snuglm.model.recompute import recomputed
from snuglm.model.replayed import ReplayedBlocks
from snuglm.model.rotary import Rotary
from snuglm.model.row_caches import RowCaches
from snuglm.model.together import EveryRow, Together


@dataclass(frozen=True)
class BlockInputs:
    """What every block of one forward pass is given beside the residual stream."""

    cos: Tensor
    sin: Tensor
    dtype: torch.dtype
    kernels: Kernels
    packing: Packing | Prefixes | Gathering | None = None
    cache: KVCache | Together | EveryRow | PrefixCache | None = None
    where: Tensor | None = None  # For the last block: of the other tokens it needs only keys and values.
    prefix: PrefixCache | None = None  # Of a beginning that the row does not hold.


class Entry(NamedTuple):
    """The residual stream as it comes to a block, if that is known already."""

    block: int
    stream: Tensor


class Gain(nn.Module):
    """The weight of an RMSNorm."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(size))


class Attention(nn.Module):
    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        queries, keys = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
        self.q_proj = Projection(queries, spec.width, spec.qkv_bias)
        self.k_proj = Projection(keys, spec.width, spec.qkv_bias)
        self.v_proj = Projection(keys, spec.width, spec.qkv_bias)
        self.o_proj = Projection(spec.width, queries)
        self.q_norm = Gain(spec.head_dim) if spec.qk_norm else None
        self.k_norm = Gain(spec.head_dim) if spec.qk_norm else None


class MLP(nn.Module):
    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        self.gate_proj = Projection(spec.mlp, spec.width)
        self.up_proj = Projection(spec.mlp, spec.width)
        self.down_proj = Projection(spec.width, spec.mlp)


class Block(nn.Module):
    def __init__(self, spec: ModelSpec, index: int) -> None:
        super().__init__()
        self.input_layernorm = Gain(spec.width)
        self.self_attn = Attention(spec)
        self.post_attention_layernorm = Gain(spec.width)
        self.mlp = MLP(spec)
        self.index, self.window = index, spec.window_of(index)
        self.head_dim, self.eps = spec.head_dim, spec.norm_eps

    def forward(
        self, x: Tensor, inputs: BlockInputs, masks: list[Tensor], recompute: bool, compiled: bool
    ) -> Tensor:
        if not torch.is_grad_enabled():
            return self.compute(x, inputs, masks)
        compute = _compiled_block() if compiled else Block.compute
        if recompute:
            return recomputed(lambda: compute(self, x, inputs, masks))
        return compute(self, x, inputs, masks)

    def compute(self, x: Tensor, inputs: BlockInputs, masks: list[Tensor]) -> Tensor:
        ops: Any = plain if torch.compiler.is_compiling() else fused if inputs.kernels.fused else lean
        attn, mlp, gain = self.self_attn, self.mlp, self.post_attention_layernorm.weight
        qkv = [attn.q_proj.weights(), attn.k_proj.weights(), attn.v_proj.weights()]
        rest = [
            attn.o_proj.weights(),
            mlp.gate_proj.weights(),
            mlp.up_proj.weights(),
            mlp.down_proj.weights(),
        ]
        in_halves = ops is fused and halves.suits(x, qkv + rest)
        q, k, v, x = self._opening(ops, x, inputs, qkv, in_halves)
        mixed = self._attended(q, k, v, inputs).transpose(1, 2).reshape(x.shape[0], -1)
        del q, k, v
        if inputs.where is not None:
            x, mixed = x.index_select(0, inputs.where), mixed.index_select(0, inputs.where)
        if in_halves and x.numel() and not masks:
            return halves.closing(x, mixed, gain, self.eps, rest)
        branch = ops.linear(mixed, rest[0])
        del mixed
        x = torch.addcmul(x, branch, masks[0]) if masks else ops.added(x, branch)
        gate, up, x = ops.normed_linears(x, gain, self.eps, inputs.dtype, rest[1:3])
        branch = ops.gated_linear(gate, up, rest[3])
        del gate, up
        return torch.addcmul(x, branch, masks[1]) if masks else ops.added(x, branch)

    def _opening(
        self, ops: Any, x: Tensor, inputs: BlockInputs, weights: list[Weights], in_halves: bool
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The queries, keys and values, and the stream to go on with."""
        attn, gain, cos, sin = self.self_attn, self.input_layernorm.weight, inputs.cos, inputs.sin
        q_gain, k_gain = (
            (attn.q_norm.weight, attn.k_norm.weight) if attn.q_norm and attn.k_norm else (None, None)
        )
        if in_halves:
            rotation = halves.Rotation(cos, sin)
            return halves.opening(x, (gain, q_gain, k_gain), self.eps, inputs.dtype, rotation, weights)
        *parts, x = ops.normed_linears(x, gain, self.eps, inputs.dtype, weights)
        q, k, v = (part.view(len(x) // len(cos), len(cos), -1, self.head_dim) for part in parts)
        q = ops.norm_and_rotate(q, q_gain, self.eps, cos, sin)
        k = ops.norm_and_rotate(k, k_gain, self.eps, cos, sin)
        return q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), x

    def _attended(self, q: Tensor, k: Tensor, v: Tensor, inputs: BlockInputs) -> Tensor:
        kernels = inputs.kernels
        if inputs.prefix is not None:
            k, v = inputs.prefix.before(self.index, k, v)
        if inputs.cache is not None:
            return inputs.cache.attend(self.index, q, k, v, self.window, kernels)
        if isinstance(inputs.packing, Prefixes | Gathering):
            return inputs.packing.attend(q, k, v, self.window, kernels)
        if inputs.packing is not None:
            return attend_packed(q, k, v, inputs.packing, self.window, kernels)
        if kernels.product_attention and self._suits_products(q):
            return attend_by_products(q, k, v)
        return attend(q, k, v, self.window, kernels)

    def _suits_products(self, queries: Tensor) -> bool:
        attn = self.self_attn
        if self.window or not (attn.q_norm and attn.k_norm and queries.requires_grad):
            return False
        whole_bands = queries.shape[2] % ATTENTION_BAND == 0
        return whole_bands and has_small_scores(attn.q_norm.weight, attn.k_norm.weight)


@functools.cache
def _compiled_block() -> Callable[..., Tensor]:
    """All blocks share one compiled function."""
    return torch.compile(Block.compute, dynamic=False)


class Body(nn.Module):
    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        self.embed_tokens = Projection(spec.vocab_size, spec.width)
        self.layers = nn.ModuleList(Block(spec, index) for index in range(spec.layers))
        self.norm = Gain(spec.width)


class Transformer(CausalLM):
    shares_prefixes = True

    def __init__(self, spec: ModelSpec, kernels: Kernels) -> None:
        super().__init__(spec, kernels)
        self.model = Body(spec)
        self.lm_head = None if spec.tie else Projection(spec.vocab_size, spec.width)
        self.rotary = Rotary(spec)
        self.replayed = ReplayedBlocks(kernels.replayed_tokens)

    @property
    def head(self) -> Projection:
        return self.lm_head or self.model.embed_tokens

    @property
    def blocks(self) -> list[Block]:
        return list(self.model.layers)  # type: ignore[arg-type]

    def output_weights(self) -> Weights:
        return self.head.weights()

    def hold(self, name: str, weight: FrozenWeight) -> None:
        projection: Any = self.get_submodule(name.removesuffix(".weight"))
        projection.weight, projection.frozen = None, weight

    def new_cache(self, capacity: int, device: torch.device) -> KVCache:
        return KVCache(self.spec, capacity, self.dtype, device)

    def new_caches(self, context: int, device: torch.device) -> RowCaches:
        return RowCaches(self, context, device)

    def hidden(
        self,
        tokens: Tensor,
        *,
        cache: KVCache | Together | EveryRow | None = None,
        lengths: list[int] | None = None,
        noise: Tensor | None = None,
        where: Tensor | None = None,
        branches: Sequence[Branch] = (),
        entry: Entry | None = None,
        prefix: PrefixCache | None = None,
    ) -> Tensor:
        first, x = entry or (0, self._embedded(tokens))
        if cache is None and self.adapted and self.replayed.takes(len(x), branches, self.kernels):
            lengths = lengths or [tokens.shape[1]] * len(tokens)
            x = self.replayed(self, x, branches or branches_of(lengths, [0] * len(lengths)), noise)
            x = x if where is None else x.index_select(0, where)
        else:
            inputs = self._block_inputs(tokens, lengths, cache, branches, prefix)
            x = self._through(x, inputs, noise, where, first)
        if isinstance(cache, KVCache):
            cache.length += tokens.shape[1]
        return (fused if self.kernels.fused else lean).rms_norm(x, self.model.norm.weight, self.spec.norm_eps)

    def prefix_cache(self, tokens: Tensor, entry: Entry | None = None) -> PrefixCache:
        """Of one row of tokens, for `hidden` to go on from."""
        (first, x), cache = entry or (0, self._embedded(tokens)), PrefixCache()
        self._through(x, self._block_inputs(tokens, None, cache, ()), None, tokens.new_empty(0), first)
        return cache

    def below(
        self,
        block: int,
        tokens: Tensor,
        lengths: list[int] | None = None,
        branches: Sequence[Branch] = (),
        *,
        cache: PrefixCache | None = None,
        prefix: PrefixCache | None = None,
    ) -> Tensor:
        """The stream of an `Entry` at that block. It fills a `cache`, or goes on from a `prefix`."""
        x, inputs = self._embedded(tokens), self._block_inputs(tokens, lengths, cache, branches, prefix)
        for each in self.blocks[:block]:
            x = each.compute(x, inputs, [])
        return x

    def _embedded(self, tokens: Tensor) -> Tensor:
        ids, table = tokens.flatten(), self.model.embed_tokens
        x = table.frozen.lookup(ids) if table.frozen else F.embedding(ids, table.weight).float()
        return self.with_learned_tokens(x, ids)

    def through_blocks(
        self, x: Tensor, cos: Tensor, sin: Tensor, packing: Packing | Gathering, noise: Tensor | None
    ) -> Tensor:
        return self._through(x, BlockInputs(cos, sin, self.dtype, self.kernels, packing), noise, None)

    def _through(
        self, x: Tensor, inputs: BlockInputs, noise: Tensor | None, where: Tensor | None, first: int = 0
    ) -> Tensor:
        dropout = self.dropout
        for block in self.blocks[first:]:
            sites = (2 * block.index, 2 * block.index + 1)
            masks = [dropout.mask(noise, site) for site in sites] if dropout and noise is not None else []
            if block.index == self.spec.layers - 1 and not (masks or self.compiled):
                inputs, where = replace(inputs, where=where), None
            x = block(x, inputs, masks, block.index < self.recomputed_blocks, self.compiled)
        return x if where is None else x.index_select(0, where)

    def _block_inputs(
        self,
        tokens: Tensor,
        lengths: list[int] | None,
        cache: KVCache | Together | EveryRow | PrefixCache | None,
        branches: Sequence[Branch],
        prefix: PrefixCache | None = None,
    ) -> BlockInputs:
        if branches:
            prefixes = Prefixes(branches, self.kernels, tokens.device)
            tables = self.rotary(0, prefixes.longest, tokens.device)
            cos, sin = (table.index_select(0, prefixes.positions) for table in tables)
            return BlockInputs(cos, sin, self.dtype, self.kernels, prefixes, prefix=prefix)
        if isinstance(cache, Together | EveryRow):
            tables = self.rotary(0, cache.caches.rows[0].capacity, tokens.device)
            cos, sin = (table.index_select(0, cache.positions) for table in tables)
            return BlockInputs(cos, sin, self.dtype, self.kernels, cache=cache)
        if lengths is None:
            start = cache.length if isinstance(cache, KVCache) else 0
            cos, sin = self.rotary(start, start + tokens.shape[1], tokens.device)
            return BlockInputs(cos, sin, self.dtype, self.kernels, cache=cache)
        tables = self.rotary(0, max(lengths), tokens.device)
        cos, sin = (torch.cat([table[:length] for length in lengths]) for table in tables)
        packing = Packing.of(lengths, self.kernels, tokens.device)
        return BlockInputs(cos, sin, self.dtype, self.kernels, packing)
