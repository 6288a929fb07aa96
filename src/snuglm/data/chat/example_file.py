"""Examples on disk, read one at a time.

The file holds each example's ids and mask, then the index, a JSON manifest, the manifest's length and the
SHA-256 of all that.
"""

import hashlib
import json
import os
import struct
import threading
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import IO, overload

import numpy as np

from snuglm.core.events import Notice
from snuglm.core.files import Damaged, from_plain, parse_versioned, to_plain
from snuglm.data.batches import Example
from snuglm.data.chat.summary import Refusal, Summary

KIND, VERSION = "examples", 1
# The digest is of the whole conversation, and `part` counts its examples from 0.
INDEX = np.dtype([("length", "<u4"), ("targets", "<u4"), ("part", "<u4"), ("digest", "S32")])
_INDEX_ROW, _LENGTH = struct.Struct("<III32s"), struct.Struct("<Q")
TOKEN_BYTES, HASH_BYTES, CHUNK_BYTES = 5, 32, 2**22


@dataclass(frozen=True)
class Manifest:
    examples: int
    longest_uncut: int
    summary: Summary
    refusal: Refusal | None
    notices: list[Notice]  # From reading the files, to be shown again when they are not read.


class ExampleWriter:
    def __init__(self, file: IO[bytes]) -> None:
        self.file, self.examples = file, 0
        self._index, self._hash = bytearray(), hashlib.sha256()

    def add(self, conversation: Iterable[Example]) -> None:
        pairs = [
            (each.tokens.astype("<i4").tobytes(), np.asarray(each.trained).tobytes()) for each in conversation
        ]
        stored = b"".join(part for pair in pairs for part in pair)
        digest = hashlib.sha256(stored).digest()
        for part, (_, mask) in enumerate(pairs):
            self._index += _INDEX_ROW.pack(len(mask), mask.count(1), part, digest)
        self.examples += len(pairs)
        self._write(stored)

    def finish(self, manifest: Manifest) -> None:
        text = json.dumps({"format": f"snuglm-{KIND}", "version": VERSION} | to_plain(manifest)).encode()
        self._write(self._index)
        self._write(text + _LENGTH.pack(len(text)))
        self.file.write(self._hash.digest())
        self.file.flush()

    def _write(self, data: bytes | bytearray) -> None:
        self._hash.update(data)
        self.file.write(data)


class ExampleFile:
    """Keeps the file open, so that a run does not notice if the cache is emptied. Raises Damaged."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._lock = file, threading.Lock()
        self.close = weakref.finalize(self, file.close)
        try:
            end = self._verify()
            (size,) = _LENGTH.unpack(self._read(end - _LENGTH.size, _LENGTH.size))
            end -= _LENGTH.size + size
            self.manifest = from_plain(
                Manifest, parse_versioned(self._read(end, size), file.name, KIND, VERSION)
            )
        except (OSError, ValueError, struct.error, Damaged) as error:
            self.close()
            raise Damaged(f"{file.name} is damaged.") from error
        size = self.manifest.examples * INDEX.itemsize
        self.index = np.frombuffer(self._read(end - size, size), INDEX)
        self._ends = TOKEN_BYTES * np.cumsum(self.index["length"], dtype=np.int64)

    def example(self, number: int) -> Example:
        length = int(self.index["length"][number])
        stored = bytearray(self._read(int(self._ends[number]) - TOKEN_BYTES * length, TOKEN_BYTES * length))
        return Example(np.frombuffer(stored, "<i4", length), np.frombuffer(stored, bool, length, 4 * length))

    def _verify(self) -> int:
        end, found = self._file.seek(0, os.SEEK_END) - HASH_BYTES, hashlib.sha256()
        for start in range(0, end, CHUNK_BYTES):
            found.update(self._read(start, min(CHUNK_BYTES, end - start)))
        if found.digest() != self._read(end, HASH_BYTES):
            raise ValueError("its hash is not that of its content")
        return end

    def _read(self, start: int, size: int) -> bytes:
        with self._lock:
            self._file.seek(start)
            return self._file.read(size)


class Selection(Sequence[Example]):
    """Some examples of a file, by their numbers."""

    def __init__(self, file: ExampleFile, numbers: np.ndarray) -> None:
        self.file, self.numbers = file, numbers

    def __len__(self) -> int:
        return len(self.numbers)

    @overload
    def __getitem__(self, at: int) -> Example: ...
    @overload
    def __getitem__(self, at: slice) -> "Selection": ...
    def __getitem__(self, at: int | slice) -> "Example | Selection":
        if isinstance(at, slice):
            return Selection(self.file, self.numbers[at])
        return self.file.example(int(self.numbers[at]))

    def column(self, name: str) -> np.ndarray:
        return self.file.index[name][self.numbers]
