"""A matrix product whose weight may be stored in another type, may be frozen, and may carry an adapter."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from snuglm.model.frozen import DenseWeight, FrozenWeight
from snuglm.model.fused import weights as fused
from snuglm.model.fused.products import Term, summed
from snuglm.model.products import addmm, is_own, mm, summed_outer


class Weights(NamedTuple):
    weight: Tensor | FrozenWeight
    bias: Tensor | None = None
    lora_a: Tensor | None = None
    lora_b: Tensor | None = None
    lora_scale: float = 0.0  # All of a model's adapters have one scale and one rank.


# Autograd sees only the tensors that are arguments themselves, so `Weights` are passed field by field.
FIELDS = len(Weights._fields)
Adapted = tuple[int, Tensor, Tensor, float]


Watcher = Callable[[Tensor, Sequence[Weights]], None]
_watcher: ContextVar[Watcher | None] = ContextVar("watcher", default=None)


@contextlib.contextmanager
def watching(watcher: Watcher) -> Iterator[None]:
    """Meanwhile it is shown the input of each projection in this thread, with its weights."""
    before = _watcher.set(watcher)
    try:
        yield
    finally:
        _watcher.reset(before)


def is_watched() -> bool:
    return _watcher.get() is not None


def show(x: Tensor, weights: Sequence[Weights]) -> None:
    if watcher := _watcher.get():
        watcher(x, weights)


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


def _adapters(weights: Sequence[Weights]) -> list[Adapted]:
    """The place, the two matrices and the scale of each that is switched on."""
    return [
        (at, each.lora_a, each.lora_b, each.lora_scale)
        for at, each in enumerate(weights)
        if each.lora_scale and each.lora_a is not None and each.lora_b is not None
    ]


def _joined(parts: Sequence[Tensor], dim: int) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(list(parts), dim)


def _matrices(adapters: list[Adapted], dtype: torch.dtype) -> tuple[Tensor, list[Tensor]]:
    """In that type: the first matrices as one, and the second ones. On a CUDA device that is one launch."""
    downs, ups = [each[1] for each in adapters], [each[2] for each in adapters]
    if not downs[0].is_cuda or downs[0].dtype == dtype:
        return _joined(downs, 0).to(dtype), [each.to(dtype) for each in ups]
    joined = downs[0].new_empty(sum(map(len, downs)), downs[0].shape[1], dtype=dtype)
    narrow = [torch.empty_like(each, dtype=dtype) for each in ups]
    torch._foreach_copy_([*joined.chunk(len(downs)), *narrow], [*downs, *ups])
    return joined, narrow


def project(x: Tensor, weights: Sequence[Weights]) -> tuple[list[Tensor], Tensor | None]:
    """Several projections of one input, and for backward what their adapters' first matrices make of it.

    Those act as one matrix, since so thin a product costs little more than reading the input.
    """
    show(x, weights)
    if _is_fused(x, weights):
        return _project_fused(x, weights)
    outs = []
    for weight, bias, *_ in weights:
        out = mm(x, weight.to(x.dtype).T) if isinstance(weight, Tensor) else weight.linear(x)
        outs.append(out if bias is None else out.add_(bias))
    if not (adapters := _adapters(weights)):
        return outs, None
    downs, ups = _matrices(adapters, x.dtype)
    low = F.linear(x, downs)
    for (at, *_, scale), up, part in zip(adapters, ups, low.chunk(len(adapters), 1), strict=True):
        outs[at].addmm_(part, up.T, alpha=scale)
    return outs, low


def project_backward(
    grads: Sequence[Tensor], x: Tensor, low: Tensor | None, weights: Sequence[Weights], needed: Sequence[bool]
) -> tuple[Tensor, list[Tensor | None]]:
    """The gradient of the input, and one for each field of each of `weights`, in a row like `needed`."""
    found: list[Tensor | None] = [None] * len(needed)
    grad_x = (_backward_fused if _is_fused(x, weights) else _backward)(grads, x, low, weights, found)
    for at, grad, (weight, bias, *_) in zip(range(0, len(needed), FIELDS), grads, weights, strict=True):
        if needed[at] and isinstance(weight, Tensor):
            by_rows = weight.is_contiguous()  # Otherwise autograd would copy the gradient into its layout.
            found[at] = (
                summed_outer(grad, x, weight.dtype) if by_rows else summed_outer(x, grad, weight.dtype).T
            )
        if needed[at + 1] and bias is not None:
            found[at + 1] = grad.sum(0, dtype=torch.float32).to(bias.dtype)
    return grad_x, found


def _backward(
    grads: Sequence[Tensor], x: Tensor, low: Tensor | None, weights: Sequence[Weights], found: list[Any]
) -> Tensor:
    """Returns the input's gradient, and puts the adapters' into `found`."""
    grad_x: Any = None
    for grad, (weight, *_) in zip(grads, weights, strict=True):
        if isinstance(weight, FrozenWeight):
            grad_x = weight.times(grad, grad_x)
        elif grad_x is None:
            grad_x = mm(grad, weight.to(x.dtype))
        else:
            grad_x = addmm(grad_x, grad, weight.to(x.dtype))
    if low is None:
        return grad_x
    adapters = _adapters(weights)
    (downs, ups), (_, first, _, scale) = _matrices(adapters, x.dtype), adapters[0]
    own = [grads[at] for at, *_ in adapters]
    grad_low = _joined([mm(grad, up) for grad, up in zip(own, ups, strict=True)], 1)
    grad_x.addmm_(grad_low, downs, alpha=scale)
    grad_downs = summed_outer(grad_low, x, first.dtype)
    parts = zip(own, low.chunk(len(adapters), 1), strict=True)
    grad_ups = [summed_outer(grad, part, first.dtype) for grad, part in parts]
    torch._foreach_mul_([grad_downs, *grad_ups], scale)
    for (at, *_), grad_down, grad_up in zip(adapters, grad_downs.chunk(len(adapters)), grad_ups, strict=True):
        # macOS 14 loses writes to a view that starts inside its tensor.
        found[at * FIELDS + 2] = grad_down if grad_down.is_cpu or grad_down.is_cuda else grad_down.clone()
        found[at * FIELDS + 3] = grad_up
    return grad_x


def _is_fused(x: Tensor, weights: Sequence[Weights]) -> bool:
    return is_own(x) and getattr(weights[0].weight, "has_rows", True)


def _project_fused(x: Tensor, weights: Sequence[Weights]) -> tuple[list[Tensor], Tensor | None]:
    low, more = None, dict[int, list[Term]]()
    if adapters := _adapters(weights):
        low = mm(x, _joined([each[1] for each in adapters], 0).T)
        for (at, _, up, scale), part in zip(adapters, low.chunk(len(adapters), 1), strict=True):
            more[at] = [(part, up.T, scale)]
    return [fused.linear(x, each.weight, each.bias, more.get(at, ())) for at, each in enumerate(weights)], low


def _backward_fused(
    grads: Sequence[Tensor], x: Tensor, low: Tensor | None, weights: Sequence[Weights], found: list[Any]
) -> Tensor:
    more = list[Term]()
    if low is not None:
        adapters, grad_low = _adapters(weights), low.new_empty(low.shape)
        parts = (each.chunk(len(adapters), 1) for each in (low, grad_low))
        for (at, _, up, scale), part, grad_part in zip(adapters, *parts, strict=True):
            summed(grad_part, [(grads[at], up, scale)], x.dtype)
            found[at * FIELDS + 3] = summed(up.new_empty(up.shape), [(grads[at].T, part, scale)], x.dtype)
        downs = _joined([each[1] for each in adapters], 0)
        grad_downs = summed_outer(grad_low, x, downs.dtype).chunk(len(adapters))
        for (at, *_), grad_down in zip(adapters, grad_downs, strict=True):
            found[at * FIELDS + 2] = grad_down
        more.append((grad_low, downs, 1.0))
    pairs = [(grad, each.weight) for grad, each in zip(grads, weights, strict=True)]
    return fused.times(x.new_empty(x.shape), pairs, more)
