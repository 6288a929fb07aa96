"""Writing weights some rows at a time, so that exporting needs far less memory than the model takes."""

import contextlib
import hashlib
import json
import math
import os
from collections.abc import Callable, Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import BinaryIO

import torch
from torch import Tensor

from snuglm.config.execution import BYTES, TORCH_NAMES
from snuglm.core.errors import UserError
from snuglm.core.events import Progress, Reporter
from snuglm.core.units import format_count
from snuglm.runtime.device import DTYPES
from snuglm.store.tensors import TYPES, StoredTensor

Shapes = Mapping[str, tuple[int, ...]]
Source = Callable[[str], StoredTensor]
# A generous allowance for a tensor's entry in the file's header.
HEADER_BYTES = 192
# Smaller models are written before anyone could read a progress line.
SLOW_PARAMETERS = 50_000_000
CACHED_BYTES = 2**22


def converted(name: str, tensor: Tensor, dtype: str) -> Tensor:
    result = tensor.to(DTYPES[dtype]).contiguous()
    if not all(math.isfinite(extreme) for extreme in torch.aminmax(result)):
        if tensor.isfinite().all():
            raise UserError(f"{name} has values too large for {dtype}. Choose --dtype bf16 or fp32.")
        raise UserError(
            f"{name} holds values that are not finite, so the model is broken. Use an earlier copy."
        )
    return result


def with_progress(source: Source, shapes: Shapes, report: Reporter) -> Source:
    total, done = sum(map(math.prod, shapes.values())), 0

    def read(name: str) -> StoredTensor:
        nonlocal done
        done += math.prod(shapes[name])
        report(Progress("Writing", done / total, f"{format_count(done)} parameters"))
        return source(name)

    return read if total >= SLOW_PARAMETERS else source


def in_shards(shapes: Shapes, dtype: str, limit: float) -> Iterator[Shapes]:
    """A tensor larger than the limit gets a file to itself."""
    shard: dict[str, tuple[int, ...]] = {}
    size = 0
    for name, shape in shapes.items():
        added = math.prod(shape) * BYTES[dtype] + HEADER_BYTES
        if shard and size + added > limit:
            yield shard
            shard, size = {}, 0
        shard[name], size = shape, size + added
    yield shard


def write_safetensors(
    path: Path, shapes: Shapes, source: Source, dtype: str, exact: Collection[str] = ()
) -> str:
    """Returns the file's SHA-256. Tensors in `exact` keep their type.

    The library's own writer needs every tensor in memory at once.
    """
    codes = {name: code for code, name in TYPES.items()}
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    start = 0
    for name, shape in shapes.items():
        kind = source(name).dtype if name in exact else TORCH_NAMES[dtype]
        end = start + math.prod(shape) * getattr(torch, kind).itemsize
        header[name], start = {"dtype": codes[kind], "shape": shape, "data_offsets": [start, end]}, end
    encoded = json.dumps(header, separators=(",", ":")).encode()
    encoded += b" " * (-len(encoded) % 8)
    digest = hashlib.sha256(opening := len(encoded).to_bytes(8, "little") + encoded)
    # A piece is written while it is hashed and the next is made.
    with path.open("wb") as file, ThreadPoolExecutor(1) as writer:
        writing = writer.submit(_write, file, memoryview(opening))
        for name in shapes:
            for piece in source(name).pieces():
                data = (
                    (piece if name in exact else converted(name, piece, dtype)).view(torch.uint8).numpy().data
                )
                writing.result()
                writing = writer.submit(_write, file, data)
                digest.update(data)
        writing.result()
    return digest.hexdigest()


def _write(file: BinaryIO, data: memoryview) -> None:
    """The system is told to write it out and reuse the pages, which is faster than filling fresh ones."""
    before = file.tell()
    file.write(data)
    if hasattr(os, "posix_fadvise") and file.tell() // CACHED_BYTES > before // CACHED_BYTES:
        with contextlib.suppress(OSError):
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
