"""The forward pass for several sequences in fp32 on a CPU, over the matrices that `OneToken` has joined."""

import torch
import torch.nn.functional as F
from torch import Tensor

from snuglm.infer.one_token import OneToken
from snuglm.model.products import mm
from snuglm.model.together import Together

ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX")


def many_tokens(joined: OneToken, together: Together) -> Tensor:
    """The logits of the pass's outputs."""
    network, spec = joined.network, joined.spec
    heads, kv_heads, size = spec.heads, spec.kv_heads, spec.head_dim

    def normed(x: Tensor, gain: Tensor) -> Tensor:
        return F.rms_norm(x, gain.shape, gain, spec.norm_eps)

    def linear(x: Tensor, matrix: Tensor, bias: Tensor | None = None) -> Tensor:
        """BLAS may first copy the matrix into blocks, which for a few rows takes as long as the product."""
        if ONEDNN and len(x) <= network.kernels.onednn_rows:
            return torch.ops.mkldnn._linear_pointwise(x, matrix, bias, "none", [], "")
        return mm(x, matrix.T) if bias is None else mm(x, matrix.T).add_(bias)

    x = network.model.embed_tokens.weight[together.tokens].contiguous()
    tables = network.rotary(0, together.caches.rows[0].capacity, x.device)
    cos, sin = (table[together.positions] for table in tables)
    for layer in joined.layers:
        projected = linear(normed(x, layer.gains[0]), *layer.qkv).view(len(x), -1, size)
        rotating, values = projected.split_with_sizes((heads + kv_heads, kv_heads), 1)
        if layer.head_gains:
            parts = rotating.split_with_sizes((heads, kv_heads), 1)
            rotating = torch.cat(list(map(normed, parts, layer.head_gains)), 1)
        rotated = (rotating * cos).addcmul_(rotating.roll(size // 2, -1), sin)
        parts = (*rotated.split_with_sizes((heads, kv_heads), 1), values)
        q, k, v = (part.transpose(0, 1)[None] for part in parts)
        mixed = together.attend(layer.index, q, k, v, layer.window, network.kernels)
        x += linear(mixed[0].transpose(0, 1).flatten(1), layer.out)
        gate, up = linear(normed(x, layer.gains[1]), *layer.gate_up).chunk(2, 1)
        x += linear(F.silu(gate).mul_(up), layer.down)
    x = x[together.outputs]
    return linear(normed(x, network.model.norm.weight), *joined.head) if len(x) else x
