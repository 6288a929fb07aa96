"""How a kernel is given its arguments, on a CPU and on a card."""

import ctypes
from collections.abc import Sequence
from importlib.resources import files
from typing import Any

import torch
from torch import Tensor

Argument = Tensor | float | int | None
TYPES = {torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16"}
_C_TYPES: dict[type, Any] = {float: ctypes.c_float, int: ctypes.c_longlong}


def source(*names: str) -> str:
    return "".join(files(__package__).joinpath(name).read_text("utf-8") for name in names)


def values(arguments: Sequence[Argument]) -> tuple[float, ...]:
    return tuple(x.data_ptr() if isinstance(x, Tensor) else 0 if x is None else x for x in arguments)


def c_types(arguments: Sequence[Argument]) -> tuple[Any, ...]:
    return tuple(_C_TYPES.get(type(each), ctypes.c_void_p) for each in arguments)
