"""Compiling a CPU's kernels for this processor, once, and calling them."""

import contextlib
import ctypes
import functools
import hashlib
import os
import platform
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from snuglm.core.cache import cache_folder
from snuglm.core.errors import SnugError
from snuglm.core.files import sha256_of_json, written_aside
from snuglm.model.fused.calling import TYPES, Argument, c_types, source, values

# The units are compiled at the same time, each after `cpu_vectors.cpp`.
UNITS = ("kernels", "products", "muon", "polyak", "halves"), ("attention", "decoding"), ("softmax",)
COMMAND = (
    "g++ -std=c++17 -O2 -march=native -mprefer-vector-width=512 -fopenmp -fPIC"
    " -ffp-contract=fast -fno-trapping-math -fno-math-errno"
)
# A gain's gradient is summed in so many parts, whatever the number of threads.
MOST_TEAMS = 64


def _texts() -> list[str]:
    return [source(*(f"cpu_{each}.cpp" for each in ("vectors", *unit))) for unit in UNITS]


def _place() -> Path:
    """Unlike machines may share the folder."""
    key = sha256_of_json([_texts(), COMMAND, str(torch.cpu.get_capabilities()), platform.libc_ver()])
    return cache_folder("kernels") / f"{key}.so"


def is_compiled() -> bool:
    return os.path.exists(_place())


@functools.cache
def _library() -> ctypes.CDLL:
    if library := _if_whole(kept := _place()):
        return library
    with tempfile.TemporaryDirectory() as folder:
        code = _compiled(made := Path(folder, "kernels.so"))
        with contextlib.suppress(SnugError), written_aside(kept) as partial:
            partial.write_bytes(code + hashlib.sha256(code).digest())
        return _if_whole(kept) or ctypes.CDLL(str(made))


@contextlib.contextmanager
def compiling_meanwhile() -> Iterator[None]:
    """A failure is left for the kernels' first use to meet again, and tell."""
    with ThreadPoolExecutor(1) as pool:
        pool.submit(_library)
        yield


def _if_whole(path: Path) -> ctypes.CDLL | None:
    """It ends with its checksum, since loading a damaged library can end the process."""
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if hashlib.sha256(stored[:-32]).digest() == stored[-32:]:
            return ctypes.CDLL(str(path))
    return None


def _compiled(path: Path) -> bytes:
    objects = [path.with_suffix(f".{number}.o") for number in range(len(UNITS))]
    with ThreadPoolExecutor(len(UNITS)) as pool:
        list(pool.map(_run_compiler, (["-c", "-xc++", "-", "-o", each] for each in objects), _texts()))
    _run_compiler(["-shared", *objects, "-o", path])
    return path.read_bytes()


def _run_compiler(arguments: Sequence[object], text: str = "") -> None:
    command = [*COMMAND.split(), *map(str, arguments)]
    # In a session of its own, or Ctrl-C would pass for a compiler's failure.
    done = subprocess.run(command, input=text.encode(), capture_output=True, start_new_session=True)
    if done.returncode:
        causes = (line for line in done.stderr.decode(errors="replace").splitlines() if "error" in line)
        raise RuntimeError(next(causes, f"g++ ended with status {done.returncode}"))


@functools.cache
def _function(name: str, dtype: torch.dtype, types: tuple[Any, ...]) -> Any:
    address = ctypes.c_void_p.in_dll(_library(), f"{name}_{TYPES[dtype]}").value
    return ctypes.CFUNCTYPE(None, *types)(address or 0)


def call(name: str, dtype: torch.dtype, *arguments: Argument) -> None:
    _function(name, dtype, c_types(arguments))(*values(arguments))


def call_with_struct(name: str, dtype: torch.dtype, packed: bytes) -> None:
    _function(name, dtype, (ctypes.c_char_p,))(packed)


def as_gain(gain: Tensor) -> Tensor:
    return gain.float()


def summing_teams(width: int, rows: int) -> int:
    return min(rows, MOST_TEAMS)


def by_rows(name: str, dtypes: tuple[torch.dtype, ...], width: int, teams: int, *arguments: Argument) -> None:
    call(name, dtypes[0], width, min(teams, MOST_TEAMS), *arguments)


def by_numbers(name: str, dtype: torch.dtype, out: Tensor, *others: Tensor) -> None:
    call(name, dtype, out.shape[-1], 0, out, *others, out.numel())


def softmax(name: str, out: Tensor, logits: Tensor, *others: Argument) -> None:
    (rows, width), teams = logits.shape, torch.get_num_threads()
    call(name, logits.dtype, width, teams, out, out.new_empty(teams, width), logits, *others, rows)
