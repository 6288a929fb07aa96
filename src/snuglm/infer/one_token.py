"""The forward pass for one new token in fp32 on a CPU, where decoding spends all its time.

Each operation costs more to start than to compute there, so this takes a third as many as a block does.
Matrices that read the same input are joined, and all are stored by column, which BLAS streams faster.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from snuglm.model.attention import KVCache
from snuglm.model.projection import Projection
from snuglm.model.transformer import Block, Transformer


def _joined(projections: Sequence[Projection]) -> tuple[Tensor, Tensor]:
    """One matrix and bias, of which the projections' own become views, so that no weight is held twice."""
    sizes = [len(projection.weight) for projection in projections]
    matrix, bias = torch.empty(projections[0].weight.shape[1], sum(sizes)).T, torch.zeros(sum(sizes))
    for projection, rows, part in zip(projections, matrix.split(sizes), bias.split(sizes), strict=True):
        projection.weight.data = rows
        if projection.bias is not None:
            projection.bias.data = part
    return matrix, bias


class _Layer:
    def __init__(self, block: Block) -> None:
        attention, mlp = block.self_attn, block.mlp
        self.index, self.window = block.index, block.window
        self.gains = block.input_layernorm.weight, block.post_attention_layernorm.weight
        self.qkv = _joined([attention.q_proj, attention.k_proj, attention.v_proj])
        self.gate_up = _joined([mlp.gate_proj, mlp.up_proj])
        self.out, self.down = _joined([attention.o_proj])[0], _joined([mlp.down_proj])[0]
        self.head_gains = [norm.weight for norm in (attention.q_norm, attention.k_norm) if norm]


class OneToken:
    """Build it before the network's weights are filled in: it gives them new, empty storage."""

    def __init__(self, network: Transformer) -> None:
        self.network, self.spec = network, network.spec
        self.layers = [_Layer(block) for block in network.blocks]
        self.head = _joined([network.head])

    def __call__(self, token: int, cache: Any) -> Tensor:
        """The logits after a token that follows those in the cache."""
        spec, body = self.spec, self.network.model
        x = body.embed_tokens.weight[token].clone(memory_format=torch.contiguous_format)
        cos, sin = (
            table.flatten() for table in self.network.rotary(cache.length, cache.length + 1, x.device)
        )
        rotation = cos.diag() + sin.diag().roll(spec.head_dim // 2, 0)
        for layer in self.layers:
            x.addmv_(layer.out, self._attend(layer, x, rotation, cache))
            gate, up = self._normed_product(x, layer.gains[1], *layer.gate_up).chunk(2)
            x.addmv_(layer.down, F.silu(gate).mul_(up))
        cache.length += 1
        return self._normed_product(x, body.norm.weight, *self.head)

    def _normed_product(self, x: Tensor, gain: Tensor, matrix: Tensor, bias: Tensor) -> Tensor:
        scale = (x.dot(x).item() / self.spec.width + self.spec.norm_eps) ** -0.5
        return torch.addmv(bias, matrix, x * gain, alpha=scale)

    def _attend(self, layer: _Layer, x: Tensor, rotation: Tensor, cache: KVCache) -> Tensor:
        heads, kv_heads, size = self.spec.heads, self.spec.kv_heads, self.spec.head_dim
        projected = self._normed_product(x, layer.gains[0], *layer.qkv).view(-1, size)
        rotating, values = projected.split_with_sizes((heads + kv_heads, kv_heads))
        if layer.head_gains:
            rotating = F.rms_norm(rotating, (size,), eps=self.spec.norm_eps)
            for part, gain in zip(
                rotating.split_with_sizes((heads, kv_heads)), layer.head_gains, strict=True
            ):
                part.mul_(gain)
        queries, keys = rotating.mm(rotation).split_with_sizes((heads, kv_heads))
        # One position needs no mask, so the heads of a group stand in as positions.
        queries, keys, values = (part.view(1, kv_heads, -1, size) for part in (queries, keys, values))
        return F.scaled_dot_product_attention(
            queries, *cache.extend(layer.index, keys, values, layer.window)
        ).flatten()
