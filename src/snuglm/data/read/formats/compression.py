"""Recognises compression by its first bytes, whatever the file is called, and undoes it."""

import bz2
import gzip
import lzma
import re
from collections.abc import Iterator
from typing import Any

from snuglm.core.errors import require
from snuglm.data.read.formats.base import blame_file
from snuglm.data.read.formats.streams import CHUNK_BYTES, Stream, chunks_of

_SIGNATURES = re.compile(
    rb"(?P<gzip>\x1f\x8b)|(?P<bzip2>BZh[1-9](1AY&SY|\x17rE8P))|(?P<xz>\xfd7zXZ\0)"
    rb"|(?P<zstd>\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18)"
)
_OPENERS: dict[str, Any] = {"gzip": gzip.open, "bzip2": bz2.open, "xz": lzma.open}


def compression_of(head: bytes) -> str | None:
    match = _SIGNATURES.match(head)
    return match and match.lastgroup


def decompress(stream: Stream, kind: str, name: str) -> Iterator[bytes]:
    return _zstd(stream, name) if kind == "zstd" else chunks_of(_OPENERS[kind](stream), name, kind)


def _zstd(stream: Stream, name: str) -> Iterator[bytes]:
    """Frame by frame, because the library's own stream reader takes a file that is cut short for whole."""
    zstandard = require("zstandard", "formats", f"Reading {name}")
    decompressor = zstandard.ZstdDecompressor(max_window_size=2**31)  # As `zstd --long=31` needs.
    frame: Any = None
    with blame_file(name, "zstd"):
        while data := stream.read(1024):  # So little cannot expand beyond 32 MiB.
            while data:
                frame = frame or decompressor.decompressobj()
                out, data = frame.decompress(data), b""
                yield from (out[at : at + CHUNK_BYTES] for at in range(0, len(out), CHUNK_BYTES))
                if frame.eof:
                    frame, data = None, frame.unused_data
        if frame is not None:
            raise EOFError("it ends early")
