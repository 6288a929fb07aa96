"""One file with its compression undone, in whichever form its format's reader needs."""

import contextlib
import io
import itertools
import json
import tempfile
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, AnyStr

from snuglm.config.reading import Reading
from snuglm.core.errors import SnugError
from snuglm.data.read.files import SourceFile, suffix_of
from snuglm.data.read.filters import SECRET, is_binary, is_private_key
from snuglm.data.read.formats.base import (
    CONTAINER_DEPTH,
    RECORD_CHARS,
    Excludable,
    Unwanted,
    blame_file,
    too_large,
)
from snuglm.data.read.formats.compression import compression_of, decompress
from snuglm.data.read.formats.decoding import decode
from snuglm.data.read.formats.json_paths import key_paths, values_at
from snuglm.data.read.formats.streams import CountedFile, Stream, chunks_of


@dataclass(frozen=True)
class TextFile:
    """`chunks` give all of the text, of which `head` is the start, or the `whole`."""

    head: str
    whole: bool
    chunks: Iterator[str]


class OpenFile(contextlib.ExitStack):
    """`raw` is the file `outermost` itself, or a member of it that lies `depth` layers down."""

    def __init__(
        self, source: SourceFile, raw: Any, outermost: CountedFile, depth: int, reading: Reading
    ) -> None:
        super().__init__()
        self.source, self.name, self.suffix = source, source.name, suffix_of(source.name)
        self.outermost, self.log, self.reading = outermost, outermost.log, reading
        self._on_disk = raw is outermost and outermost.seekable()
        self._stream, self.depth = self._decompress(raw, depth)
        self.head = self._stream.head
        self._left_out: set[str] = set()

    @cached_property
    def start(self) -> str:
        """The head as text that is good enough to recognise a format by. It takes nothing from the file."""
        return self.head.decode(json.detect_encoding(self.head), "replace")

    @cached_property
    def json_keys(self) -> frozenset[str]:
        return key_paths(self.start)

    def json_values(self, *paths: str) -> Iterator[tuple[Any, str]]:
        return values_at(self.text().chunks, self.name, paths)

    def leave_out(self, where: str, what: str, warn: bool = False) -> None:
        """Name a part that is not read. Each is counted, and the file's first of a kind is listed."""
        if what in self._left_out:
            self.log.skip_more(what)
        else:
            self._left_out.add(what)
            self.log.skip(f"{self.name} ({where})", what, warn)

    def check_expansion(self, size: int) -> None:
        """Refuse a format's own packing if it gives too much."""
        self.outermost.check_expansion(size, self.outermost.source.size or self.outermost.taken)

    def whole_text(self) -> str:
        return "".join(self._within_limit(self.text().chunks))

    def whole_bytes(self) -> bytes:
        return b"".join(self._within_limit(self._stream.chunks))

    def text(self) -> TextFile:
        chunks = filter(None, decode(self._stream.chunks, self.name, self.reading.encoding, self.log))
        first = list(itertools.islice(chunks, 2))
        head = "".join(first)
        if is_binary(head):
            raise Unwanted("binary")
        if is_private_key(head):
            raise Unwanted(SECRET)
        return TextFile(head, len(first) < 2, itertools.chain(first, chunks))

    def seekable(self) -> Any:
        """A binary file at its start, for formats that cannot be read front to back."""
        file = self.outermost if self._on_disk and self.depth == 0 else self._copy
        file.seek(0)
        return file

    def buffered(self) -> Any:
        """`seekable`, for a library that reads a byte at a time or all that is left."""
        file = self.seekable()
        return self.enter_context(io.BufferedReader(file)) if file is self.outermost else file

    def reopen(self) -> Stream:
        """The bytes from their start again. A compressed file on disk is not copied for that."""
        if not self._on_disk:
            return self._decompress(self.seekable(), 0)[0]
        self.outermost.rewind()
        return self._decompress(self.outermost, 0)[0]

    @cached_property
    def zip(self) -> zipfile.ZipFile | None:
        if not self.head.startswith((b"PK\x03\x04", b"PK\x05\x06")):
            return None
        with blame_file(self.name, "zip"):
            return zipfile.ZipFile(self.seekable())

    @cached_property
    def _copy(self) -> Any:
        try:
            file = self.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
            file.writelines(self._stream.chunks)
            file.flush()
        except OSError as error:
            raise SnugError(
                f"Could not copy {self.name} to {tempfile.gettempdir()}: {error.strerror}. "
                "Free some space, or set TMPDIR to a folder that has it."
            ) from error
        return file

    def _decompress(self, raw: Any, depth: int) -> tuple[Stream, int]:
        """The bytes under every layer of compression, and how many layers deep they lie."""
        chunks = chunks_of(raw, self.name, "archived")
        while depth <= CONTAINER_DEPTH:
            stream = Stream(self._counted(chunks, depth) if depth else chunks)
            if (kind := compression_of(stream.head)) is None:
                return stream, depth
            chunks, depth = decompress(stream, kind, self.name), depth + 1
        raise Excludable(
            f"{self.name} lies under more than {CONTAINER_DEPTH} layers of archives and compression, "
            "which is the limit. Unpack it first."
        )

    def _within_limit(self, chunks: Iterator[AnyStr]) -> Iterator[AnyStr]:
        size = 0
        for chunk in chunks:
            if (size := size + len(chunk)) > RECORD_CHARS:
                raise too_large(self.name)
            yield chunk

    def _counted(self, chunks: Iterator[bytes], depth: int) -> Iterator[bytes]:
        for chunk in chunks:
            self.outermost.count_expanded(depth, len(chunk))
            yield chunk
