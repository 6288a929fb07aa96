"""ggml's own quantizer, called in the library that the libggml-python package carries."""

import ctypes
import functools
import importlib.util
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Kind

from snuglm.core.errors import UserError, first_line, require

LIBRARY_NAMES = ("libggml-base.so", "libggml-base.dylib", "ggml-base.dll")
OTHER_WAY = "Or export with --dtype bf16, and run llama.cpp's llama-quantize on that file."


@functools.cache
def library() -> ctypes.CDLL:
    try:
        folder = Path(require("libggml", "quantize", "--dtype q4_k_m").__path__[0])
    except UserError as error:
        raise UserError(f"{error}\n{OTHER_WAY}") from error
    try:
        # The folder is lib, lib64 or bin, depending on the platform.
        loaded = ctypes.CDLL(str(next(path for name in LIBRARY_NAMES for path in folder.glob(f"*/{name}"))))
    except (StopIteration, OSError) as error:
        cause = first_line(error) if isinstance(error, OSError) else "it is not there"
        raise UserError(
            f"Cannot load ggml's library from {folder} ({cause}). "
            f"Run: pip install --force-reinstall libggml-python\n{OTHER_WAY}"
        ) from error
    kind, pointer, count = ctypes.c_int, ctypes.c_void_p, ctypes.c_int64
    loaded.ggml_quantize_chunk.argtypes = (kind, pointer, pointer, count, count, count, pointer)
    loaded.ggml_quantize_chunk.restype = ctypes.c_size_t
    loaded.ggml_validate_row_data.argtypes = (kind, pointer, ctypes.c_size_t)
    loaded.ggml_validate_row_data.restype = ctypes.c_bool
    return loaded


def quantize(name: str, rows: np.ndarray, kind: Kind) -> np.ndarray:
    """The bytes of a matrix whose rows are whole blocks."""
    if kind == Kind.Q8_0 and importlib.util.find_spec("libggml") is None:
        return gguf.quantize(rows, kind)  # llama.cpp's Python package gives the same bytes for this type.
    ggml, rows = library(), np.ascontiguousarray(rows, np.float32)
    result = np.empty(gguf.quant_shape_to_byte_shape(rows.shape, kind), np.uint8)

    def fill(source: np.ndarray, target: np.ndarray) -> bool:
        ggml.ggml_quantize_chunk(kind, source.ctypes.data, target.ctypes.data, 0, *source.shape, None)
        return ggml.ggml_validate_row_data(kind, target.ctypes.data, target.nbytes)

    threads = min(torch.get_num_threads(), len(rows))
    with ThreadPoolExecutor(threads) as pool:  # ctypes releases the interpreter's lock.
        if not all(pool.map(fill, np.array_split(rows, threads), np.array_split(result, threads))):
            raise UserError(f"{name} has values too large for {kind.name}. Choose --dtype bf16 or fp32.")
    return result
