"""Compiling `kernels.cu` with NVRTC and launching it, by the bindings that PyTorch has on Linux."""

import ctypes
import functools
from importlib.resources import files
from typing import Any, NamedTuple

import torch
from torch import Tensor

SMALLEST_BLOCK = 128
Argument = Tensor | float | int | None
C_TYPES: dict[type, Any] = {float: ctypes.c_float, int: ctypes.c_longlong}  # The others are pointers.


class Variant(NamedTuple):
    """A kernel with all that it is compiled for."""

    name: str  # With its types, as C++ writes them.
    pack: int
    lanes: int = SMALLEST_BLOCK
    width: int = 1

    @property
    def teams_in_block(self) -> int:
        return SMALLEST_BLOCK // self.lanes if self.lanes <= 32 else 1

    @property
    def options(self) -> list[str]:
        return ["-std=c++17", f"-DPACK={self.pack}", f"-DLANES={self.lanes}", f"-DWIDTH={self.width}"]

    def blocks(self, teams: int) -> int:
        return -(-teams // self.teams_in_block)


def source() -> str:
    return "".join(
        files(__package__).joinpath(name).read_text("utf-8") for name in ("device.cuh", "kernels.cu")
    )


def passed(argument: Argument) -> float:
    return argument.data_ptr() if isinstance(argument, Tensor) else 0 if argument is None else argument


def _checked(returned: tuple[Any, ...]) -> Any:
    status, *values = returned
    if status:
        raise RuntimeError(f"CUDA error: {status.name.replace('_', ' ').lower()}")
    return values[0] if values else None


def compiled(variant: Variant, capability: tuple[int, int]) -> tuple[bytes, bytes]:
    """The machine code, and the kernel's name in it."""
    from cuda.bindings import nvrtc

    options = [*variant.options, "-default-device", f"-arch=sm_{capability[0]}{capability[1]}"]
    name, words = variant.name.encode(), [each.encode() for each in options]
    program = _checked(nvrtc.nvrtcCreateProgram(source().encode(), b"kernels.cu", 0, [], []))
    try:
        _checked(nvrtc.nvrtcAddNameExpression(program, name))
        if nvrtc.nvrtcCompileProgram(program, len(words), words)[0]:
            log = b" " * _checked(nvrtc.nvrtcGetProgramLogSize(program))
            nvrtc.nvrtcGetProgramLog(program, log)
            raise RuntimeError(log.rstrip(b"\0").decode(errors="replace"))
        code = b" " * _checked(nvrtc.nvrtcGetCUBINSize(program))
        _checked(nvrtc.nvrtcGetCUBIN(program, code))
        return code, _checked(nvrtc.nvrtcGetLoweredName(program, name))
    finally:
        nvrtc.nvrtcDestroyProgram(program)


class _Card:
    def __init__(self, index: int) -> None:
        from cuda.bindings import driver

        self.driver, self.index, self.functions = driver, index, dict[Variant, Any]()
        self.context = _checked(driver.cuDevicePrimaryCtxRetain(_checked(driver.cuDeviceGet(index))))

    def launch(self, variant: Variant, teams: int, arguments: tuple[Argument, ...]) -> None:
        driver, stream = self.driver, torch._C._cuda_getCurrentRawStream(self.index)
        values = tuple(map(passed, arguments))
        types = tuple(C_TYPES.get(type(each), ctypes.c_void_p) for each in arguments)
        # The thread of a backward pass may have no context yet.
        _checked(driver.cuCtxPushCurrent(self.context))
        try:
            function = self.functions.get(variant) or self._loaded(variant)
            sizes = variant.blocks(teams), 1, 1, variant.lanes, variant.teams_in_block, 1
            _checked(driver.cuLaunchKernel(function, *sizes, 0, stream, (values, types), 0))
        finally:
            driver.cuCtxPopCurrent()

    def _loaded(self, variant: Variant) -> Any:
        code, name = compiled(variant, torch.cuda.get_device_capability(self.index))
        module = _checked(self.driver.cuModuleLoadData(code))
        self.functions[variant] = _checked(self.driver.cuModuleGetFunction(module, name))
        return self.functions[variant]


_card = functools.cache(_Card)


def launch(variant: Variant, teams: int, first: Tensor, *others: Argument) -> None:
    """On the current stream of the first argument's card. A team is the lanes that share a row."""
    if teams:
        _card(first.get_device()).launch(variant, teams, (first, *others))
