"""A matrix product whose weight may be stored in another type, and may carry a LoRA adapter.

The weight is cast when it is used and the copy is dropped, so only one matrix is ever held twice.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

LORA_SCALE = 2.0
# With so few rows, reading the weight is all the cost, so it is used in the type it is stored in.
FEW_ROWS = 4
# Without gradients, a larger matrix is cast a slice at a time.
CAST_ELEMENTS = 2**23


class Weights(NamedTuple):
    weight: Tensor
    bias: Tensor | None = None
    lora_a: Tensor | None = None
    lora_b: Tensor | None = None


class Projection(nn.Module):
    bias: nn.Parameter | None
    lora_a: nn.Parameter | None
    lora_b: nn.Parameter | None

    def __init__(self, outputs: int, inputs: int, bias: bool = False, lora_rank: int = 0) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(outputs, inputs))
        self.bias = nn.Parameter(torch.empty(outputs)) if bias else None
        self.lora_a = nn.Parameter(torch.empty(lora_rank, inputs)) if lora_rank else None
        self.lora_b = nn.Parameter(torch.empty(outputs, lora_rank)) if lora_rank else None

    def weights(self) -> Weights:
        return Weights(self.weight, self.bias, self.lora_a, self.lora_b)


def project(x: Tensor, weights: Weights) -> Tensor:
    weight, bias, lora_a, lora_b = weights
    if weight.dtype == x.dtype:
        out = F.linear(x, weight)
    elif torch.is_inference_mode_enabled():
        out = _project_without_copy(x, weight)
    else:
        out = F.linear(x, weight.to(x.dtype))
    if bias is not None:
        out += bias
    if lora_a is not None and lora_b is not None:
        out.addmm_(F.linear(x, lora_a.to(x.dtype)), lora_b.to(x.dtype).T, alpha=LORA_SCALE)
    return out


def _project_without_copy(x: Tensor, weight: Tensor) -> Tensor:
    if len(x) <= FEW_ROWS and weight.dtype != torch.float32:
        return F.linear(x.to(weight.dtype), weight).to(x.dtype)
    slices = weight.split(max(1, CAST_ELEMENTS // weight.shape[1]))
    parts = [F.linear(x, rows.to(x.dtype)) for rows in slices]
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim=-1)


def project_backward(
    grad: Tensor, x: Tensor, weights: Weights, needed: Sequence[bool], grad_x: Tensor | None = None
) -> tuple[Tensor, list[Tensor | None]]:
    """The gradient of the input, added to `grad_x` if given, and those of the four weights."""
    weight, bias, lora_a, lora_b = weights
    grad_x = grad @ weight.to(x.dtype) if grad_x is None else grad_x.addmm_(grad, weight.to(x.dtype))
    grads: list[Tensor | None] = [None] * 4
    if needed[0]:
        grads[0] = (grad.T @ x).to(weight.dtype)
    if needed[1] and bias is not None:
        grads[1] = grad.sum(0, dtype=torch.float32).to(bias.dtype)
    if lora_a is not None and lora_b is not None:
        down = lora_a.to(x.dtype)
        grad_low = (grad @ lora_b.to(x.dtype)).mul_(LORA_SCALE)
        grad_x.addmm_(grad_low, down)
        grads[2] = (grad_low.T @ x).to(lora_a.dtype)
        grads[3] = (grad.T @ F.linear(x, down).mul_(LORA_SCALE)).to(lora_b.dtype)
    return grad_x, grads


def merge_adapter(weight: Tensor, lora_a: Tensor, lora_b: Tensor) -> Tensor:
    """The fp32 matrix that computes what the weight and its adapter do together."""
    return torch.addmm(weight.float(), lora_b.float(), lora_a.float(), alpha=LORA_SCALE)
