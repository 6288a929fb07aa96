"""A `FrozenWeight` dressed as a tensor, so that transformers' modules use it unchanged."""

import functools
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function
from torch.utils._pytree import tree_map_only

from snuglm.model.frozen import FrozenWeight

# These need no weights.
QUESTIONS = {"size", "dim", "numel", "is_floating_point", "element_size", "__len__", "__hash__", "__repr__"}
PRODUCTS = {"matmul", "mm", "bmm", "__matmul__"}
CASTS = {"to", "type", "float", "contiguous", "detach", "data"}
IN_PLACE = r"[a-z_]*[a-z]_|__i(add|sub|mul|truediv)__|__setitem__"


class Unusable(Exception):
    """Says what a model does that would make its results wrong here."""


class _Product(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: FrozenWeight, transposed: bool) -> Tensor:
        ctx.weight, ctx.transposed = weight, transposed
        return weight.linear(x) if transposed else weight.times(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return ctx.weight.times(grad) if ctx.transposed else ctx.weight.linear(grad), None, None


class StandIn(Tensor):
    """Products, lookups and the choice of an expert go to the frozen weight. Anything else gets it dense."""

    frozen: FrozenWeight
    product_dtype: torch.dtype
    transposed: bool  # Whether this is the transpose of `frozen`.
    after_lookup: Callable[[Tensor, Tensor], Tensor] | None = None

    @classmethod
    def of(
        cls,
        frozen: FrozenWeight,
        shape: tuple[int, ...],
        product_dtype: torch.dtype,
        transposed: bool = False,
    ) -> "StandIn":
        made = _nothing(frozen.device).expand(shape).as_subclass(cls)
        made.frozen, made.product_dtype, made.transposed = frozen, product_dtype, transposed
        return made

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, function.__name__
        if name == "__get__":
            name = function.__self__.__name__
            if name not in ("T", "mT", "data"):
                name = "size"
        with torch._C.DisableTorchFunctionSubclass():
            if name in QUESTIONS:
                return function(*args, **kwargs)
            if re.fullmatch(IN_PLACE, name) and isinstance(args[0], StandIn):
                raise Unusable("it rewrites its weights as it runs")
            result = _without_a_copy(name, args, kwargs)
            if result is not None:
                return result
            args, kwargs = tree_map_only(StandIn, StandIn._dense, (args, kwargs))
            return function(*args, **kwargs)

    def _dense(self) -> Tensor:
        whole = self.frozen.dense(torch.float32)
        return whole.T if self.transposed else whole.view(self.shape)

    def _expert(self, index: int) -> "StandIn":
        _, rows, columns = self.shape
        part = self.frozen.part(index * rows, (index + 1) * rows)
        return StandIn.of(part, (rows, columns), self.product_dtype)

    def _product(self, x: Tensor, flipped: bool, bias: Tensor | None) -> Tensor:
        """x @ self, or `flipped`, x @ self.T."""
        flat = x.reshape(-1, x.shape[-1]).to(self.product_dtype)
        out = _Product.apply(flat, self.frozen, self.transposed != flipped)
        if bias is not None:
            out += bias.to(out.dtype)
        return out.view(*x.shape[:-1], out.shape[-1])


@functools.cache
def _nothing(device: torch.device) -> Tensor:
    """NaN, so that a use that went past `__torch_function__` could not go unnoticed."""
    with torch.inference_mode(False):
        return torch.full((), torch.nan, device=device)


def _without_a_copy(name: str, args: Any, kwargs: Any) -> Tensor | None:
    def matrix(at: int) -> bool:
        return len(args) > at and isinstance(args[at], StandIn) and args[at].ndim == 2

    if name == "linear" and matrix(1):
        return args[1]._product(args[0], True, args[2] if len(args) > 2 else kwargs.get("bias"))
    if name == "embedding" and matrix(1):
        ids, table = args[:2]
        rows = table.frozen.lookup(ids.flatten()).view(*ids.shape, -1)
        return table.after_lookup(rows, ids) if table.after_lookup else rows
    if name in CASTS and isinstance(args[0], StandIn):
        asked = (*args[1:], *kwargs.values())
        if all(not isinstance(each, Tensor) and each in (torch.float32, args[0].device) for each in asked):
            return args[0]
    if kwargs:
        return None
    if name in PRODUCTS and matrix(1):
        return args[1]._product(args[0], False, None)
    if name in PRODUCTS and isinstance(args[1], StandIn) and args[0].shape[:-2] == args[1].shape[:-2]:
        return torch.stack([args[1]._expert(at)._product(x, False, None) for at, x in enumerate(args[0])])
    if name == "addmm" and matrix(2):
        return args[2]._product(args[1], False, args[0])
    first = args[0]
    if name in ("T", "mT", "t") and matrix(0):
        return StandIn.of(first.frozen, tuple(first.shape[::-1]), first.product_dtype, not first.transposed)
    if name == "__getitem__" and isinstance(first, StandIn) and first.ndim == 3 and is_one_index(args[1]):
        return first._expert(int(args[1]))
    return None


def is_one_index(index: object) -> bool:
    return isinstance(index, int) or (isinstance(index, Tensor) and index.ndim == 0)
