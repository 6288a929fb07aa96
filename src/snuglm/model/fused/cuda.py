"""Compiling `cuda_kernels.cu` with NVRTC and launching it, by the bindings that PyTorch has on Linux."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from snuglm.model.fused.calling import TYPES, Argument, c_types, source, values

SOURCES = "cuda_device.cuh", "cuda_kernels.cu"
SMALLEST_BLOCK, NUMBERS_OF_A_LANE, MOST_LANES, SOFTMAX_LANES = 128, 12, 256, 512
# A gain's gradient is summed in as many parts as keep so many threads busy, and so alike on every card.
SUMMING_THREADS = 2**17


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


def _checked(returned: tuple[Any, ...]) -> Any:
    status, *results = returned
    if status:
        raise RuntimeError(f"CUDA error: {status.name.replace('_', ' ').lower()}")
    return results[0] if results else None


def compiled(variant: Variant, capability: tuple[int, int]) -> tuple[bytes, bytes]:
    """The machine code, and the kernel's name in it."""
    from cuda.bindings import nvrtc

    options = [*variant.options, "-default-device", f"-arch=sm_{capability[0]}{capability[1]}"]
    name, words = variant.name.encode(), [each.encode() for each in options]
    program = _checked(nvrtc.nvrtcCreateProgram(source(*SOURCES).encode(), b"kernels.cu", 0, [], []))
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
        # The thread of a backward pass may have no context yet.
        _checked(driver.cuCtxPushCurrent(self.context))
        try:
            function = self.functions.get(variant) or self._loaded(variant)
            sizes = variant.blocks(teams), 1, 1, variant.lanes, variant.teams_in_block, 1
            _checked(
                driver.cuLaunchKernel(function, *sizes, 0, stream, (values(arguments), c_types(arguments)), 0)
            )
        finally:
            driver.cuCtxPopCurrent()

    def _loaded(self, variant: Variant) -> Any:
        code, name = compiled(variant, torch.cuda.get_device_capability(self.index))
        module = _checked(self.driver.cuModuleLoadData(code))
        self.functions[variant] = _checked(self.driver.cuModuleGetFunction(module, name))
        return self.functions[variant]


_card = functools.cache(_Card)


def launch(variant: Variant, teams: int, first: Any, *others: Argument) -> None:
    """On the current stream of the first argument's card. A team is the lanes that share a row."""
    if teams:
        _card(first.get_device()).launch(variant, teams, (first, *others))


def _pack(width: int) -> int:
    """Half a row must be whole packs too."""
    return 1 if width % 8 else 4


@functools.cache
def _for_rows(name: str, dtypes: tuple[torch.dtype, ...], width: int) -> Variant:
    lanes = min(MOST_LANES, 1 << ((width - 1) // NUMBERS_OF_A_LANE).bit_length())
    return Variant(f"{name}<{', '.join(TYPES[each] for each in dtypes)}>", _pack(width), lanes, width)


def as_gain(gain: Tensor) -> Tensor:
    return gain


def summing_teams(width: int, rows: int) -> int:
    variant = _for_rows("", (), width)
    return variant.blocks(min(rows, SUMMING_THREADS // variant.lanes)) * variant.teams_in_block


def by_rows(name: str, dtypes: tuple[torch.dtype, ...], width: int, teams: int, *arguments: Argument) -> None:
    launch(_for_rows(name, dtypes, width), teams, *arguments)


def by_numbers(name: str, dtype: torch.dtype, out: Tensor, *others: Tensor) -> None:
    variant = Variant(f"{name}<{TYPES[dtype]}>", 8 if name == "dequantized" else _pack(out.shape[-1]))
    launch(variant, -(-out.numel() // (variant.pack * variant.lanes)), out, *others, out.numel())


def softmax(name: str, out: Tensor, logits: Tensor, *others: Argument) -> None:
    rows, width = logits.shape
    variant = Variant(f"{name}<{TYPES[logits.dtype]}>", _pack(width), SOFTMAX_LANES)
    launch(variant, rows, out, logits, *others, width, rows)
