"""Quantizing a model once, a piece at a time, into a cache that is checked before each use."""

import hashlib
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from snuglm.core.cache import cache_folder
from snuglm.core.errors import SnugError
from snuglm.core.events import Notice, Reporter
from snuglm.core.files import written_aside
from snuglm.model import nf4
from snuglm.model.frozen import FrozenWeight
from snuglm.store.tensors import StoredTensor, in_file

VERSION = 1
CHECKSUM_BYTES, READ_BYTES = 32, 2**22


@dataclass(frozen=True)
class Quantization:
    block: int  # Weights in a block, which is stored as one row of bytes.
    block_bytes: int
    quantize: Callable[[Tensor], Tensor]
    weight: Callable[[tuple[int, int], FrozenWeight], FrozenWeight]


QUANTIZATIONS = {
    "nf4": Quantization(nf4.BLOCK, nf4.BLOCK_BYTES, nf4.quantize, nf4.Nf4Weight),
}


def cached_blocks(
    tensor: StoredTensor, name: str, fingerprint: str, dtype: str, report: Reporter
) -> StoredTensor:
    """A file holds the blocks, and then the checksum of its name and of them."""
    kind = QUANTIZATIONS[dtype]
    shape = (math.ceil(math.prod(tensor.shape) / kind.block), kind.block_bytes)
    path = cache_folder(dtype) / f"v{VERSION}-{fingerprint[:32]}" / f"{name}.bin"
    if not _is_sound(path, math.prod(shape)):
        if path.exists():
            report(Notice(f"{path} is damaged, so it is quantized again.", warning=True))
        checksum = hashlib.sha256(path.name.encode())
        try:
            with written_aside(path) as partial, partial.open("wb") as file:
                for piece in tensor.pieces(multiple=kind.block):
                    blocks = kind.quantize(piece).numpy().data
                    checksum.update(blocks)
                    file.write(blocks)
                file.write(checksum.digest())
        except SnugError as error:
            if not isinstance(error.__cause__, OSError):
                raise
            raise SnugError(f"{error} To keep the {dtype} weights elsewhere, set SNUG_CACHE.") from error
    return in_file(path, 0, shape, "uint8")


def _is_sound(path: Path, size: int) -> bool:
    checksum = hashlib.sha256(path.name.encode())
    try:
        with path.open("rb") as file:
            for start in range(0, size, READ_BYTES):
                checksum.update(file.read(min(READ_BYTES, size - start)))
            return file.read(CHECKSUM_BYTES + 1) == checksum.digest()
    except OSError:
        return False
