"""A state dict as JSON data and named tensors, so that nothing needs pickling."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from snuglm.core.errors import UserError


class Packer:
    """Every JSON object in a packed tree has one key, which says what it stands for."""

    def __init__(self) -> None:
        self._tensors: dict[str, Tensor] = {}
        self._names: dict[tuple[Any, ...], str] = {}

    def pack(self, value: Any, path: str) -> Any:
        if isinstance(value, Tensor):
            return self._pack_tensor(value.detach(), path)
        if isinstance(value, np.generic):
            value = value.item()
        if isinstance(value, float) and not math.isfinite(value):
            return {"float": str(value)}
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, Mapping):
            # As pairs, since an optimizer's keys are numbers.
            pairs = [[self.pack(key, path), self.pack(item, f"{path}/{key}")] for key, item in value.items()]
            return {"counter" if isinstance(value, Counter) else "dict": pairs}
        if isinstance(value, list | tuple):
            items = [self.pack(item, f"{path}/{index}") for index, item in enumerate(value)]
            return {"tuple": items} if isinstance(value, tuple) else items
        raise UserError(
            f"{path} is a {type(value).__name__}, which cannot be saved without pickle. "
            "Keep state in tensors, numbers, strings, lists, tuples and dicts."
        )

    def _pack_tensor(self, tensor: Tensor, path: str) -> Any:
        if hasattr(tensor, "_local_tensor"):
            raise UserError(f"{path} is sharded. Save sharded models with torch.distributed.checkpoint.")
        if tensor.is_sparse:
            tensor = tensor.coalesce()
            return {"sparse": self.pack([tensor.indices(), tensor.values(), list(tensor.shape)], path)}
        if tensor.is_complex():
            return {"complex": self._pack_tensor(torch.view_as_real(tensor.resolve_conj()), path)}
        # Tied weights are the same view of the same memory, and are stored once.
        view = (tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride())
        if view not in self._names:
            while path in self._tensors:
                path += "+"
            self._names[view], self._tensors[path] = path, tensor
        return {"tensor": self._names[view]}

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        """Copied one at a time, since safetensors refuses views that overlap."""
        for name, tensor in self._tensors.items():
            yield name, tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)


def unpack(packed: Any, read: Callable[[str], Tensor]) -> Any:
    if isinstance(packed, list):
        return [unpack(item, read) for item in packed]
    if not isinstance(packed, dict):
        return packed
    ((kind, content),) = packed.items()
    makers: dict[str, Callable[[Any], Any]] = {
        "tensor": read,
        "float": float,
        "tuple": tuple,
        "dict": dict,
        "counter": lambda pairs: Counter(dict(pairs)),
        "complex": torch.view_as_complex,
        "sparse": lambda parts: torch.sparse_coo_tensor(*parts, check_invariants=True),
    }
    return makers[kind](unpack(content, read))
