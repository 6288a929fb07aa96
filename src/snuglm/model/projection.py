"""A matrix product whose weight may be stored in another type, may be frozen, and may carry an adapter."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from snuglm.model.frozen import DenseWeight, FrozenWeight
from snuglm.model.products import addmm, mm, summed_outer


class Weights(NamedTuple):
    weight: Tensor | FrozenWeight
    bias: Tensor | None = None
    lora_a: Tensor | None = None
    lora_b: Tensor | None = None
    lora_scale: float = 0.0


class Projection(nn.Module):
    def __init__(self, outputs: int, inputs: int, bias: bool = False) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(outputs, inputs))
        self.bias = nn.Parameter(torch.empty(outputs)) if bias else None
        self.lora_a: nn.Parameter | None = None
        self.lora_b: nn.Parameter | None = None
        self.lora_scale = 0.0
        self.frozen: FrozenWeight | None = None  # In place of `weight`, if that is quantized or streamed.

    def weights(self) -> Weights:
        weight = self.frozen or (self.weight if self.weight.requires_grad else DenseWeight(self.weight))
        return Weights(weight, self.bias, self.lora_a, self.lora_b, self.lora_scale)


def project(x: Tensor, weights: Weights) -> Tensor:
    weight, bias, lora_a, lora_b, scale = weights
    out = mm(x, weight.to(x.dtype).T) if isinstance(weight, Tensor) else weight.linear(x)
    if bias is not None:
        out += bias
    if scale and lora_a is not None and lora_b is not None:
        out.addmm_(F.linear(x, lora_a.to(x.dtype)), lora_b.to(x.dtype).T, alpha=scale)
    return out


def project_backward(
    grad: Tensor, x: Tensor, weights: Weights, needed: Sequence[bool], grad_x: Tensor | None = None
) -> tuple[Tensor, list[Tensor | None]]:
    """The gradient of the input, added to `grad_x` if given, and one for each field of `weights`."""
    weight, bias, lora_a, lora_b, scale = weights
    if isinstance(weight, FrozenWeight):
        grad_x = weight.times(grad, grad_x)
    else:
        grad_x = mm(grad, weight.to(x.dtype)) if grad_x is None else addmm(grad_x, grad, weight.to(x.dtype))
    grads: list[Tensor | None] = [None] * len(weights)
    if needed[0] and isinstance(weight, Tensor):
        grads[0] = summed_outer(grad, x).to(weight.dtype)
    if needed[1] and bias is not None:
        grads[1] = grad.sum(0, dtype=torch.float32).to(bias.dtype)
    if lora_a is not None and lora_b is not None:
        down = lora_a.to(x.dtype)
        grad_low = mm(grad, lora_b.to(x.dtype)).mul_(scale)
        grad_x.addmm_(grad_low, down)
        grads[2] = summed_outer(grad_low, x).to(lora_a.dtype)
        grads[3] = summed_outer(grad, F.linear(x, down).mul_(scale)).to(lora_b.dtype)
    return grad_x, grads
