"""A block's halves on a CPU, before its attention and after it, each in one call of the fused kernels.

They give what the operations of `block` give. A short pass spends much of its time between those.
"""

import functools
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import Function

from snuglm.model.frozen import DenseWeight
from snuglm.model.fused import cpu
from snuglm.model.fused.calling import values
from snuglm.model.fused.products import SIZES
from snuglm.model.lean import grouped, save, saved
from snuglm.model.products import is_own
from snuglm.model.projection import Weights, is_watched

# Of the residual stream. A half holds all its temporaries at once, and a longer pass would gain nothing.
MOST_NUMBERS = 2**20
Field = Tensor | int | None
_NO_MATRIX, _NO_LINEAR = [0] * 4, [0] * 13


class Rotation(NamedTuple):
    cos: Tensor  # (positions, 1, head size)
    sin: Tensor

    def fields(self) -> tuple[Field, ...]:
        return self.cos.shape[2], self.cos.shape[0], _wide(self.cos), _wide(self.sin)

    def by_head(self, x: Tensor) -> Tensor:
        """(tokens, width) as (rows, heads, positions, head size)."""
        positions, _, size = self.cos.shape
        return x.view(-1, positions, x.shape[1] // size, size).transpose(1, 2)


def suits(x: Tensor, weights: Sequence[Weights]) -> bool:
    """Not for weights in pieces or trained biases. Large gradients, made at once, would raise the peak."""
    if not (is_own(x) and x.dtype == torch.float32 and 0 < x.numel() <= MOST_NUMBERS) or is_watched():
        return False
    return all(
        (isinstance(weight, DenseWeight) or (isinstance(weight, Tensor) and weight.numel() <= MOST_NUMBERS))
        and weight.dtype in SIZES
        and (bias is None or not bias.requires_grad)
        for weight, bias, *_ in weights
    )


def _matrix(x: Tensor | None) -> Sequence[Field]:
    if x is None:
        return _NO_MATRIX
    assert 1 in x.stride()
    return x, SIZES[x.dtype], *x.stride()


def _wide(x: Tensor | None) -> Tensor | None:
    return None if x is None else x.float().contiguous()


def _like(x: Tensor | None) -> Tensor | None:
    return None if x is None else torch.empty_like(x, memory_format=torch.contiguous_format)


@functools.cache
def _layout(*counts: int) -> struct.Struct:
    return struct.Struct("".join(f"d{count - 1}q" for count in counts))


class _Call:
    """A struct of the source, and its groups. Each begins with a float, and keeps its tensors alive."""

    def __init__(self, x: Tensor, dtype: torch.dtype, eps: float, is_backward: bool = False) -> None:
        self.x, self.dtype, self.eps, self.is_backward = x, dtype, eps, is_backward
        self.rows, self.width = x.shape
        self.teams = cpu.summing_teams(self.width, self.rows)
        self.groups: list[list[Any]] = []
        self.grads: list[Tensor | None] = []  # For each field of the groups' weights.

    def new(self, width: int) -> Tensor:
        return self.x.new_empty(self.rows, width, dtype=self.dtype)

    def parts_of_gradient(self, gain: Tensor | None, needed: bool) -> Tensor | None:
        return self.x.new_empty(self.teams, gain.shape[0]) if needed and gain is not None else None

    def add_group(self, weights: Sequence[Weights], outs: Sequence[Tensor], low: Tensor | None = None) -> Any:
        """Returns what its adapters' first matrices make of the input, which backward must be given."""
        firsts = [each.lora_a for each in weights if each.lora_scale and each.lora_a is not None]
        downs = torch.cat(firsts) if len(firsts) > 1 else firsts[0] if firsts else None
        rank, ranks = (0, 0) if downs is None else (firsts[0].shape[0], downs.shape[0])
        low = self.new(ranks) if ranks and low is None else low
        grad_downs, grad_low = (_like(downs), _like(low)) if self.is_backward else (None, None)
        grad_firsts = iter(() if grad_downs is None else grad_downs.chunk(len(firsts)))
        fields: list[Any] = [
            max(each.lora_scale for each in weights),
            len(weights),
            weights[0].weight.shape[1],
        ]
        fields += rank, ranks, *_matrix(downs), grad_downs, low, grad_low
        for (weight, bias, _, up, scale), out in zip(weights, outs, strict=True):
            whole: Any = weight.stored if isinstance(weight, DenseWeight) else weight
            up, grad_weight, grad_up = up if scale else None, None, None
            if self.is_backward:
                grad_weight, grad_up = _like(weight) if isinstance(weight, Tensor) else None, _like(up)
                self.grads += grad_weight, None, None if up is None else next(grad_firsts), grad_up, None
            fields += whole.shape[0], out, _wide(bias), *_matrix(whole), *_matrix(up), grad_weight, grad_up
        self.groups.append(fields + _NO_LINEAR * (3 - len(weights)))
        return low

    def run(self, name: str, *fields: Field) -> None:
        structs = [[self.eps, self.rows, self.teams, *fields], *self.groups]
        packed = _layout(*map(len, structs)).pack(*values([x for each in structs for x in each]))
        cpu.call_with_struct(name, self.dtype, packed)


def _summed(parts: Tensor | None) -> Tensor | None:
    return None if parts is None else parts.sum(0)


class _Opening(Function):
    """It hands the input on, so that backward adds the gradient that goes round the attention."""

    @staticmethod
    def forward(ctx: Any, *given: Any) -> Any:
        x, gain, q_gain, k_gain, eps, dtype, rotation, *flat = given
        call, weights = _Call(x, dtype, eps), grouped(flat)
        outs = [call.new(each.weight.shape[0]) for each in weights]
        low = call.add_group(weights, outs)
        keeps = ctx is not None and q_gain is not None  # Only a norm's backward needs them as they were.
        q, k = map(torch.empty_like, outs[:2]) if keeps else outs[:2]
        heads = _wide(q_gain), None, outs[0], q, _wide(k_gain), None, outs[1], k
        stream = x, None, None, call.new(call.width)
        call.run("opening", *rotation.fields(), _wide(gain), None, *heads, *stream)
        if ctx is not None:
            save(ctx, *(outs[:2] if keeps else (None, None)), low, *given)
        return *map(rotation.by_head, (q, k, outs[2])), x

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        q, k, low, x, gain, q_gain, k_gain, eps, dtype, rotation, *flat = saved(ctx)
        call, needed = _Call(x, dtype, eps, is_backward=True), ctx.needs_input_grad
        grad_q, grad_k, grad_v = (each.transpose(1, 2).contiguous() for each in grads[:3])
        call.add_group(grouped(flat), [torch.empty_like(grad_q), torch.empty_like(grad_k), grad_v], low)
        parts = [*map(call.parts_of_gradient, (gain, q_gain, k_gain), needed[1:])]
        heads = _wide(q_gain), parts[1], q, grad_q, _wide(k_gain), parts[2], k, grad_k
        grad_x = _like(x) if needed[0] or needed[1] else None
        stream = x, _wide(grads[3]), grad_x, call.new(call.width)
        call.run("opening_backward", *rotation.fields(), _wide(gain), parts[0], *heads, *stream)
        return grad_x, *map(_summed, parts), None, None, None, *call.grads


class _Closing(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, mixed: Tensor, gain: Tensor, eps: float, *flat: Any) -> Tensor:
        call, weights = _Call(x, mixed.dtype, eps), grouped(flat)
        inner, middle = weights[1].weight.shape[0], torch.empty_like(x)
        gate, up, room = call.new(inner), call.new(inner), call.new(call.width)
        gated, out = (gate, middle) if ctx is None else (call.new(inner), torch.empty_like(x))
        lows = [*map(call.add_group, (weights[:1], weights[1:3], weights[3:]), ([room], [gate, up], [room]))]
        call.run("closing", _wide(gain), None, x, middle, out, mixed, None, gate, up, room, gated)
        if ctx is not None:
            save(ctx, middle, mixed, gate, up, gain, eps, *lows, *flat)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        middle, mixed, gate, up, gain, eps, low_o, low_gate_up, low_down, *flat = saved(ctx)
        call, weights, grad = (
            _Call(middle, mixed.dtype, eps, is_backward=True),
            grouped(flat),
            grad.contiguous(),
        )
        grad_x, grad_mixed, gated, grad_up = map(torch.empty_like, (middle, mixed, gate, up))
        room, parts = call.new(call.width), call.parts_of_gradient(gain, ctx.needs_input_grad[2])
        of_o, of_down = (grad_x, grad) if call.dtype == torch.float32 else (room, room)
        call.add_group(weights[:1], [of_o], low_o)
        call.add_group(weights[1:3], [gated, grad_up], low_gate_up)
        call.add_group(weights[3:], [of_down], low_down)
        stream = grad_x, middle, grad
        call.run("closing_backward", _wide(gain), parts, *stream, mixed, grad_mixed, gate, up, room, gated)
        return grad_x, grad_mixed, _summed(parts), None, *call.grads


def _applied(function: Any, weights: Sequence[Weights], *arguments: Any) -> Any:
    """Without gradients it gets no `ctx`, and writes over what backward would need."""
    given = *arguments, *(part for each in weights for part in each)
    return function.apply(*given) if torch.is_grad_enabled() else function.forward(None, *given)


def opening(
    x: Tensor,
    gains: Sequence[Tensor | None],
    eps: float,
    dtype: torch.dtype,
    rotation: Rotation,
    weights: Sequence[Weights],
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The queries, keys and values, and `x` again. The gains are of the input, the queries and the keys."""
    return _applied(_Opening, weights, x.contiguous(), *gains, eps, dtype, rotation)


def closing(x: Tensor, mixed: Tensor, gain: Tensor, eps: float, weights: Sequence[Weights]) -> Tensor:
    """The block's result. The weights are of attention's output, and of the gate, up and down."""
    assert mixed.shape == (x.shape[0], weights[0].weight.shape[1])
    return _applied(_Closing, weights, x.contiguous(), mixed.contiguous(), gain, eps)
