"""Bytes in chunks, with a count of what was read and of what it expanded to."""

import contextlib
import io
import itertools
import tempfile
from collections import Counter
from collections.abc import Iterator
from typing import IO, Any

from snuglm.config.errors import SnugError, UserError
from snuglm.data import remote
from snuglm.data.formats.base import EXPANSION_FLOOR, EXPANSION_RATIO, Unreadable, unpacking
from snuglm.data.tally import Tally
from snuglm.data.trees import Found

CHUNK_BYTES = 2**18


class Stored(io.RawIOBase):
    """A file as it is stored. It reports progress, and limits what may come out of it."""

    def __init__(self, found: Found, tally: Tally) -> None:
        self.found, self.tally = found, tally
        self.before, self.taken = tally.passed_bytes, 0
        self.produced: Counter[int] = Counter()
        self.file: IO[bytes] = io.BytesIO()
        with self._failing():
            self.file = found.open()

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return self.found.version is not None

    def seek(self, offset: int, whence: int = 0) -> int:
        return self.file.seek(offset, whence)

    def read(self, size: int = -1) -> bytes:
        with self._failing():
            data = self.file.read(min(size, self.found.size + CHUNK_BYTES))
        self.taken += len(data)
        self.tally.passed_bytes = self.before + min(self.taken, self.found.size)
        return data

    def readinto(self, buffer: Any) -> int:
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def close(self) -> None:
        self.file.close()
        super().close()

    def rewind(self) -> None:
        self.seek(0)
        self.taken = 0
        self.produced.clear()

    def expanded(self, depth: int, size: int) -> None:
        """Count bytes that came out of a layer of packing."""
        self.produced[depth] += size
        self.allow(self.produced[depth], self.taken)

    def allow(self, size: int, packed: int) -> None:
        if size > max(EXPANSION_FLOOR, EXPANSION_RATIO * packed):
            raise UserError(
                f"{self.found.name} expands to more than {EXPANSION_RATIO} times its size, which is the "
                "decompression limit. If you trust it, unpack it yourself; or leave it out with --exclude."
            )

    @contextlib.contextmanager
    def _failing(self) -> Iterator[None]:
        name = self.found.name
        try:
            with remote.downloading(name) if name.startswith(remote.PREFIX) else contextlib.nullcontext():
                yield
        except OSError as error:
            reason = f"cannot be read: {error.strerror or error}"
            raise Unreadable(f"{name} {reason}. Check the file and its permissions.", reason) from error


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
    with unpacking(name, kind):
        while chunk := file.read(CHUNK_BYTES):
            yield chunk


@contextlib.contextmanager
def temporary_copy(stream: Stream, name: str) -> Iterator[IO[bytes]]:
    """For formats that cannot be read front to back, when they come from a pipe or from within another."""
    with tempfile.TemporaryFile() as file:
        try:
            file.writelines(stream.chunks)
            file.seek(0)
        except OSError as error:
            raise SnugError(
                f"Could not copy {name} to {tempfile.gettempdir()}: {error.strerror}. "
                "Free some space, or set TMPDIR to a folder that has it."
            ) from error
        yield file
