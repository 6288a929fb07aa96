"""The model. Parameters carry their Hugging Face names, so weights move either way without a table.

The residual stream is fp32 and flat, (tokens, width); matrix products run in `Transformer.dtype`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from snuglm.config.execution import TORCH_NAMES, Kernels
from snuglm.config.spec import ModelSpec
from snuglm.model import lean, plain
from snuglm.model.attention import KVCache, Packing, attend, attend_packed
from snuglm.model.dropout import Dropout
from snuglm.model.loss import summed_loss
from snuglm.model.projection import Projection, project
from snuglm.model.rotary import Rotary


@dataclass(frozen=True)
class Layout:
    """Where the tokens of one forward pass stand."""

    cos: Tensor
    sin: Tensor
    dtype: torch.dtype
    kernels: Kernels
    packing: Packing | None = None
    cache: KVCache | None = None


class Gain(nn.Module):
    """The weight of an RMSNorm."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(size))


class Attention(nn.Module):
    def __init__(self, spec: ModelSpec, lora_rank: int) -> None:
        super().__init__()
        queries, keys = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
        self.q_proj = Projection(queries, spec.width, spec.qkv_bias, lora_rank)
        self.k_proj = Projection(keys, spec.width, spec.qkv_bias, lora_rank)
        self.v_proj = Projection(keys, spec.width, spec.qkv_bias, lora_rank)
        self.o_proj = Projection(spec.width, queries, False, lora_rank)
        self.q_norm = Gain(spec.head_dim) if spec.qk_norm else None
        self.k_norm = Gain(spec.head_dim) if spec.qk_norm else None


class MLP(nn.Module):
    def __init__(self, spec: ModelSpec, lora_rank: int) -> None:
        super().__init__()
        self.gate_proj = Projection(spec.mlp, spec.width, False, lora_rank)
        self.up_proj = Projection(spec.mlp, spec.width, False, lora_rank)
        self.down_proj = Projection(spec.width, spec.mlp, False, lora_rank)


class Block(nn.Module):
    def __init__(self, spec: ModelSpec, index: int, lora_rank: int) -> None:
        super().__init__()
        self.input_layernorm = Gain(spec.width)
        self.self_attn = Attention(spec, lora_rank)
        self.post_attention_layernorm = Gain(spec.width)
        self.mlp = MLP(spec, lora_rank)
        self.index, self.window = index, spec.window_of(index)
        self.head_dim, self.eps = spec.head_dim, spec.norm_eps
        self.recompute = False
        self.compiled: Callable[..., Tensor] | None = None

    def forward(self, x: Tensor, layout: Layout, *masks: Tensor) -> Tensor:
        if not torch.is_grad_enabled():
            return self.compute(x, layout, masks)
        compute = self.compiled or Block.compute
        if self.recompute:
            return checkpoint(compute, self, x, layout, masks, use_reentrant=False, preserve_rng_state=False)
        return compute(self, x, layout, masks)

    def compute(self, x: Tensor, layout: Layout, masks: tuple[Tensor, ...]) -> Tensor:
        ops: Any = plain if torch.compiler.is_compiling() else lean
        branch = self._attention(ops, x, layout)
        x = torch.addcmul(x, branch, masks[0]) if masks else x + branch
        branch = self._feed_forward(ops, x, layout)
        return torch.addcmul(x, branch, masks[1]) if masks else x + branch

    def _attention(self, ops: Any, x: Tensor, layout: Layout) -> Tensor:
        own, kernels = self.self_attn, layout.kernels
        weights = [own.q_proj.weights(), own.k_proj.weights(), own.v_proj.weights()]
        parts = ops.normed_linears(x, self.input_layernorm.weight, self.eps, layout.dtype, weights)
        positions = len(layout.cos)
        q, k, v = (part.view(len(x) // positions, positions, -1, self.head_dim) for part in parts)
        q = ops.norm_and_rotate(q, own.q_norm and own.q_norm.weight, self.eps, layout.cos, layout.sin)
        k = ops.norm_and_rotate(k, own.k_norm and own.k_norm.weight, self.eps, layout.cos, layout.sin)
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        if layout.cache is not None:
            mixed = layout.cache.attend(self.index, q, k, v, self.window, kernels)
        elif layout.packing is not None:
            mixed = attend_packed(q, k, v, layout.packing, self.window, kernels)
        else:
            mixed = attend(q, k, v, self.window, kernels)
        return ops.linear(mixed.transpose(1, 2).reshape(len(x), -1), own.o_proj.weights())

    def _feed_forward(self, ops: Any, x: Tensor, layout: Layout) -> Tensor:
        weights = [self.mlp.gate_proj.weights(), self.mlp.up_proj.weights()]
        gain = self.post_attention_layernorm.weight
        gate, up = ops.normed_linears(x, gain, self.eps, layout.dtype, weights)
        return ops.gated_linear(gate, up, self.mlp.down_proj.weights())


class Body(nn.Module):
    def __init__(self, spec: ModelSpec, lora_rank: int) -> None:
        super().__init__()
        self.embed_tokens = Projection(spec.vocab_size, spec.width)
        self.layers = nn.ModuleList(Block(spec, index, lora_rank) for index in range(spec.layers))
        self.norm = Gain(spec.width)


class Transformer(nn.Module):
    """Built with `model.weights.empty_model`, then filled."""

    def __init__(self, spec: ModelSpec, kernels: Kernels, lora_rank: int = 0) -> None:
        super().__init__()
        self.spec, self.kernels = spec, kernels
        self.dtype: torch.dtype = getattr(torch, TORCH_NAMES[kernels.precision])
        self.model = Body(spec, lora_rank)
        self.lm_head = None if spec.tie else Projection(spec.vocab_size, spec.width)
        self.rotary = Rotary(spec)
        self.dropout: Dropout | None = None

    @property
    def head(self) -> Projection:
        return self.lm_head or self.model.embed_tokens

    @property
    def blocks(self) -> list[Block]:
        return list(self.model.layers)  # type: ignore[arg-type]

    def forward(
        self,
        tokens: Tensor,
        targets: Tensor | None = None,
        where: Tensor | None = None,
        lengths: list[int] | None = None,
        noise: Tensor | None = None,
        shortlist: tuple[Tensor, Tensor] | None = None,
        counted: Tensor | None = None,
    ) -> Tensor:
        """The logits of (rows, positions) tokens, or with `targets` their summed loss.

        `where` lists the flat positions that `targets` belong to, if not all. `lengths` says that the one
        row holds several examples. `noise`, a random number per token, turns dropout on. With a
        `shortlist` of ids and their log weights, only those are scored, and `targets` are places in it.
        `counted` is 0 for a target that is only padding, and otherwise 1.
        """
        hidden = self.hidden(tokens, lengths=lengths, noise=noise, where=where)
        if targets is None:
            return self.logits(hidden).unflatten(0, tokens.shape)
        ids, offsets = shortlist or (None, None)
        head = self.head.weight if ids is None else self.head.weight.index_select(0, ids)
        rows = self.kernels.loss_rows
        return summed_loss(hidden, head, targets.flatten(), self.dtype, rows, offsets, counted)

    def hidden(
        self,
        tokens: Tensor,
        *,
        cache: KVCache | None = None,
        lengths: list[int] | None = None,
        noise: Tensor | None = None,
        where: Tensor | None = None,
    ) -> Tensor:
        """The normed last hidden states, (tokens, width). With a cache, the tokens follow those in it."""
        layout = self._layout(tokens, lengths, cache)
        x = F.embedding(tokens.flatten(), self.model.embed_tokens.weight).float()
        dropout = self.dropout
        for block in self.blocks:
            sites = (2 * block.index, 2 * block.index + 1)
            masks = [dropout.mask(noise, site) for site in sites] if dropout and noise is not None else []
            x = block(x, layout, *masks)
        if cache is not None:
            cache.length += tokens.shape[1]
        if where is not None:
            x = x.index_select(0, where)
        return lean.rms_norm(x, self.model.norm.weight, self.spec.norm_eps)

    def logits(self, hidden: Tensor) -> Tensor:
        return project(hidden.to(self.dtype), self.head.weights()).float()

    def _layout(self, tokens: Tensor, lengths: list[int] | None, cache: KVCache | None) -> Layout:
        if lengths is None:
            start = cache.length if cache else 0
            cos, sin = self.rotary(start, start + tokens.shape[1], tokens.device)
            return Layout(cos, sin, self.dtype, self.kernels, cache=cache)
        tables = self.rotary(0, max(lengths), tokens.device)
        cos, sin = (torch.cat([table[:length] for length in lengths]) for table in tables)
        return Layout(cos, sin, self.dtype, self.kernels, Packing.of(lengths, self.kernels, tokens.device))
