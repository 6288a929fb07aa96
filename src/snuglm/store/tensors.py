"""A tensor on disk that is read some rows at a time, so that it is never resident whole."""

import functools
import json
import math
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from safetensors import safe_open

from snuglm.core.files import Damaged

if TYPE_CHECKING:
    from torch import Tensor

# safetensors' names for the types, and PyTorch's.
TYPES = {"F32": "float32", "BF16": "bfloat16", "F16": "float16", "F64": "float64", "BOOL": "bool"}
TYPES |= {"U8": "uint8", "I8": "int8", "I16": "int16", "I32": "int32", "I64": "int64"}
PIECE = 2**22


@dataclass(frozen=True, eq=False)
class StoredTensor:
    """Rows are along all dimensions but the last. A vector is one column."""

    shape: tuple[int, ...]
    dtype: str  # PyTorch's name.
    # From the first row up to the second. It may fill the bytes of the third argument, and return a view.
    read: Callable[[int, int, "Tensor | None"], "Tensor"]

    @property
    def columns(self) -> int:
        return self.shape[-1] if len(self.shape) > 1 else 1

    @property
    def rows(self) -> int:
        return math.prod(self.shape) // max(1, self.columns)

    def whole(self) -> "Tensor":
        return self.read(0, self.rows, None).view(self.shape)

    def rows_at(self, places: Iterable[int]) -> "Tensor":
        import torch

        with torch.autocast("cpu", enabled=False):  # Under bf16, it refuses to join fp16.
            return torch.cat([self.read(row, row + 1, None) for row in places])

    def pieces(self, multiple: int = 1) -> Iterator["Tensor"]:
        """All rows in turn, in pieces of a `multiple` of rows."""
        return (self.read(start, stop, None) for start, stop in self._spans(multiple))

    def _spans(self, multiple: int = 1) -> Iterator[tuple[int, int]]:
        step = max(1, PIECE // (self.columns * multiple)) * multiple
        return ((at, min(at + step, self.rows)) for at in range(0, self.rows, step))

    def read_into(self, whole: "Tensor") -> "Tensor":
        """Of its shape or of `rows` by `columns`, in any type and on any device."""
        import torch

        # Read in place, a piece needs no fresh pages of its own.
        in_place = whole.is_cpu and whole.is_contiguous() and whole.dtype == getattr(torch, self.dtype)
        for start, stop in self._spans():
            part = whole.view(self.rows, self.columns)[start:stop]
            piece = self.read(start, stop, part.view(-1).view(torch.uint8) if in_place else None)
            if not in_place or piece.data_ptr() != part.data_ptr():
                part.copy_(piece)
        return whole

    def changed(self, change: Callable[["Tensor", int, int], "Tensor"], dtype: str) -> "StoredTensor":
        """With a function of some rows, their start and their stop applied as they are read."""
        return StoredTensor(self.shape, dtype, lambda a, b, _: change(self.read(a, b, None), a, b))

    @classmethod
    def of(cls, held: "Tensor") -> "StoredTensor":
        """One that is in memory after all."""
        rows = held.view(-1, held.shape[-1] if held.ndim > 1 else 1)
        dtype = str(held.dtype).removeprefix("torch.")
        return cls(tuple(held.shape), dtype, lambda start, stop, _: rows[start:stop])

    @classmethod
    def computed(cls, shape: tuple[int, ...], dtype: str, make: Callable[[], "Tensor"]) -> "StoredTensor":
        """One that can only be made whole. The last one made is kept, for its other pieces."""
        columns = shape[-1] if len(shape) > 1 else 1
        return cls(shape, dtype, lambda start, stop, _: _made(make).view(-1, columns)[start:stop].clone())


@functools.lru_cache(maxsize=1)
def _made(make: Callable[[], "Tensor"]) -> "Tensor":
    return make().contiguous()


def in_file(path: Path, offset: int, shape: tuple[int, ...], dtype: str) -> StoredTensor:
    """Plain reads, since the pages of a mapped file would count as the process's memory."""
    stamp = _stamp(path.stat())

    def read(start: int, stop: int, buffer: "Tensor | None") -> "Tensor":
        import torch

        row = tensor.columns * getattr(torch, dtype).itemsize
        size = (stop - start) * row
        raw = torch.empty(size, dtype=torch.uint8, device="cpu") if buffer is None else buffer[:size]
        try:
            with path.open("rb") as file:
                file.seek(offset + start * row)
                sound = file.readinto(raw.numpy().data) == size and _stamp(os.fstat(file.fileno())) == stamp
        except OSError as error:
            raise Damaged(
                f"{path} can no longer be read: {error.strerror}. Run the command again."
            ) from error
        if not sound:
            raise Damaged(f"{path} changed while it was in use. Run the command again.")
        return raw.view(getattr(torch, dtype)).view(stop - start, tensor.columns)

    tensor = StoredTensor(shape, dtype, read)
    return tensor


def _stamp(status: os.stat_result) -> tuple[int, int]:
    return status.st_size, status.st_mtime_ns


def open_safetensors(path: Path) -> dict[str, StoredTensor]:
    with safe_open(path, "numpy"), path.open("rb") as file:  # The library checks the header.
        size = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(size))
    header.pop("__metadata__", None)
    return {
        name: in_file(
            path,
            8 + size + entry["data_offsets"][0],
            tuple(entry["shape"]),
            TYPES.get(entry["dtype"], entry["dtype"]),
        )
        for name, entry in header.items()
    }
