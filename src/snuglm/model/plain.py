"""A block's operations as plain formulas: what torch.compile is given, and what the others must equal."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from snuglm.model.frozen import dense
from snuglm.model.projection import Weights


def rms_norm(x: Tensor, gain: Tensor, eps: float) -> Tensor:
    return F.rms_norm(x.float(), gain.shape, gain.float(), eps)


def linear(x: Tensor, weights: Weights) -> Tensor:
    weight, bias, lora_a, lora_b, scale = weights
    out = F.linear(x, dense(weight, x.dtype), None if bias is None else bias.to(x.dtype))
    if lora_a is None or lora_b is None:
        return out
    return out + F.linear(F.linear(x, lora_a.to(x.dtype)), lora_b.to(x.dtype)) * scale


def normed_linears(
    x: Tensor, gain: Tensor, eps: float, dtype: torch.dtype, weights: Sequence[Weights]
) -> Sequence[Tensor]:
    """The projections, and last the `x` that the branch is to be added to."""
    normed = rms_norm(x, gain, eps).to(dtype)
    return [*(linear(normed, each) for each in weights), x]


def gated_linear(gate: Tensor, up: Tensor, weights: Weights) -> Tensor:
    return linear(F.silu(gate) * up, weights)


def norm_and_rotate(x: Tensor, gain: Tensor | None, eps: float, cos: Tensor, sin: Tensor) -> Tensor:
    """`x` is (rows, positions, heads, head size); the first half of `sin` is negated already."""
    normed = x.float() if gain is None else rms_norm(x, gain, eps)
    first, second = normed.chunk(2, dim=-1)
    return (normed * cos + torch.cat((second, first), dim=-1) * sin).to(x.dtype)


added = torch.add
