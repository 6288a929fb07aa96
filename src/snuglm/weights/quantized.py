"""Quantizing a model once, a piece at a time, into a cache that is checked before each use."""

import hashlib
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock
from torch import Tensor

from snuglm.core.cache import cache_folder
from snuglm.core.errors import SnugError
from snuglm.core.events import Notice, Reporter
from snuglm.core.files import Damaged, clear_partials, written_aside
from snuglm.model import nf4
from snuglm.model.frozen import Dequantize
from snuglm.store.tensors import StoredTensor, in_file

VERSION = 1
CHECKSUM_BYTES, READ_BYTES = 32, 2**22
# So many blocks are quantized at once: their temporary copies are then small, and stay in the cache.
BLOCKS_AT_ONCE = 4096


@dataclass(frozen=True)
class Quantization:
    block: int  # Weights in a block, which is stored as one row of bytes.
    block_bytes: int
    quantize: Callable[[Tensor], Tensor]  # From flat weights, whose last block may be short.
    dequantize: Dequantize
    fused: Dequantize | None = None  # The same, where `Kernels.fused`.


QUANTIZATIONS = {
    "nf4": Quantization(nf4.BLOCK, nf4.BLOCK_BYTES, nf4.quantize, nf4.dequantize, nf4.dequantize_fused),
}


def cached_blocks(
    tensor: StoredTensor, name: str, fingerprint: str, dtype: str, report: Reporter
) -> StoredTensor:
    """A file holds the blocks, and then a checksum of them and of what they were made from."""
    kind = QUANTIZATIONS[dtype]
    shape = (math.ceil(math.prod(tensor.shape) / kind.block), kind.block_bytes)
    folder = cache_folder(dtype) / f"v{VERSION}-{fingerprint[:32]}"
    path, origin = folder / f"{name}.bin", f"{fingerprint} {name} {tensor.shape}".encode()
    if _is_sound(path, origin, math.prod(shape)):
        return in_file(path, 0, shape, "uint8")
    elsewhere = f"To keep the {dtype} weights elsewhere, set SNUG_CACHE."
    try:
        folder.mkdir(parents=True, exist_ok=True)
        # Otherwise one process could replace the file that another has begun to stream.
        with FileLock(folder / ".lock"):
            clear_partials(folder, locked=True)
            if not _is_sound(path, origin, math.prod(shape)):
                if path.exists():
                    report(Notice(f"{path} is damaged, so it is quantized again.", warning=True))
                _write(path, origin, tensor, kind)
    except Damaged:  # The model's own file, for which the cache is not to blame.
        raise
    except SnugError as error:
        raise SnugError(f"{error} {elsewhere}") from error
    except OSError as error:
        raise SnugError(f"Could not write in {folder}: {error.strerror or error}. {elsewhere}") from error
    return in_file(path, 0, shape, "uint8")


def _write(path: Path, origin: bytes, tensor: StoredTensor, kind: Quantization) -> None:
    checksum = hashlib.sha256(origin)
    with written_aside(path) as partial, partial.open("wb") as file:
        for piece in tensor.pieces(multiple=kind.block):
            for weights in piece.reshape(-1).split(BLOCKS_AT_ONCE * kind.block):
                blocks = kind.quantize(weights).numpy().data
                checksum.update(blocks)
                file.write(blocks)
        file.write(checksum.digest())


def _is_sound(path: Path, origin: bytes, size: int) -> bool:
    checksum = hashlib.sha256(origin)
    try:
        with path.open("rb") as file:
            for start in range(0, size, READ_BYTES):
                checksum.update(file.read(min(READ_BYTES, size - start)))
            return file.read(CHECKSUM_BYTES + 1) == checksum.digest()
    except OSError:
        return False
