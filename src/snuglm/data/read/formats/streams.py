"""Bytes in chunks, with a count of what was read and of what it expanded to."""

import io
import itertools
from collections import Counter
from collections.abc import Iterator
from typing import IO, Any

from snuglm.data.read.files import SourceFile
from snuglm.data.read.formats.base import EXPANSION_FLOOR, EXPANSION_RATIO, Excludable, blame_file
from snuglm.data.read.log import ReadLog

CHUNK_BYTES = 2**18


class CountedFile(io.RawIOBase):
    """A file as it is stored. It reports progress, and limits what may come out of it."""

    def __init__(self, source: SourceFile, file: IO[bytes], log: ReadLog) -> None:
        self.source, self.file, self.log = source, file, log
        self.before, self.taken = log.passed_bytes, 0
        self.expanded: Counter[int] = Counter()

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return self.source.version is not None

    def seek(self, offset: int, whence: int = 0) -> int:
        return self.file.seek(offset, whence)

    def read(self, size: int = -1) -> bytes:
        with self.source.explain_errors(self.source.name):
            data = self.file.read(min(size, self.source.size + CHUNK_BYTES))
        self.taken += len(data)
        self.log.passed_bytes = self.before + min(self.taken, self.source.size)
        return data

    def readinto(self, buffer: Any) -> int:
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def rewind(self) -> None:
        self.seek(0)
        self.taken = 0
        self.expanded.clear()

    def count_expanded(self, depth: int, size: int) -> None:
        """Count bytes that came out of a layer of packing."""
        self.expanded[depth] += size
        self.check_expansion(self.expanded[depth], self.taken)

    def check_expansion(self, size: int, packed: int) -> None:
        if size > max(EXPANSION_FLOOR, EXPANSION_RATIO * packed):
            raise Excludable(
                f"{self.source.name} expands to more than {EXPANSION_RATIO} times its size, which is the "
                "decompression limit. If you trust it, unpack it yourself."
            )


class Stream:
    """Chunks whose first can be looked at beforehand. It is also enough of a file to decompress."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self.head = b""
        for chunk in chunks:
            self.head += chunk
            if len(self.head) >= CHUNK_BYTES:
                break
        self.chunks = itertools.chain(filter(None, [self.head]), chunks)
        self._current = io.BytesIO()

    def read(self, size: int) -> bytes:
        data = self._current.read(size)
        while len(data) < size and (chunk := next(self.chunks, b"")):
            self._current = io.BytesIO(chunk)
            data += self._current.read(size - len(data))
        return data


def chunks_of(file: Any, name: str, kind: str) -> Iterator[bytes]:
    with blame_file(name, kind):
        while chunk := file.read(CHUNK_BYTES):
            yield chunk
