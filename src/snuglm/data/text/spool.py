"""Holds the text on disk between reading and encoding, so that sources are read once and pipes work.

Documents come back in the order of their hashes. That shuffles them, and makes the result independent of
file names, of the order in an archive and of the file system.
"""

import contextlib
import hashlib
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np

from snuglm.data.read.splitting import Document

# The leading bits of a document's hash choose its file. Reading in hash order then goes through one file at
# a time, which keeps seeks local and lets each file be deleted while the shards grow.
BUCKET_BITS = 6
_SHIFT = 64 - BUCKET_BITS


def hash_of(raw: bytes) -> int:
    return int.from_bytes(hashlib.sha256(raw).digest()[:8])


@dataclass
class Spool:
    """Distinct documents as runs of pieces. Every array has one entry per piece."""

    folder: Path | None
    hashes: np.ndarray
    sizes: np.ndarray
    starts: np.ndarray
    places: np.ndarray  # The offset in a file, then the file's number in the low bits.
    duplicates: int
    digest: str

    @classmethod
    def fill(cls, documents: Iterable[Document], folder: Path | None) -> "Spool":
        """With no folder the text is only hashed and measured."""
        hashes, sizes, starts, places = array("Q"), array("I"), array("B"), array("Q")
        ends = [0] * 2**BUCKET_BITS
        files: dict[int, BinaryIO] = {}
        bucket = 0
        if folder is not None:
            folder.mkdir(parents=True)
        with contextlib.ExitStack() as stack:
            for text, continues in documents:
                raw = text.encode()
                hashes.append(hash_of(raw))
                if not continues:
                    bucket = hashes[-1] >> _SHIFT
                sizes.append(len(raw))
                starts.append(not continues)
                places.append(ends[bucket] << BUCKET_BITS | bucket)
                ends[bucket] += len(raw)
                if folder is not None:
                    if bucket not in files:
                        files[bucket] = stack.enter_context((folder / str(bucket)).open("wb"))
                    files[bucket].write(raw)
        columns = [np.asarray(hashes), np.asarray(sizes), np.asarray(starts).view(bool), np.asarray(places)]
        order, duplicates, digest = _distinct(columns[0], columns[2])
        del hashes, sizes, starts, places
        for at in range(len(columns)):  # One at a time, so that only one column is ever held twice.
            columns[at] = columns[at][order]
        return cls(folder, columns[0], columns[1], columns[2], columns[3], duplicates, digest)

    @property
    def bytes(self) -> int:
        return int(self.sizes.sum(dtype=np.int64))

    @property
    def documents(self) -> int:
        return int(self.starts.sum())

    def read(self, pieces: Iterable[int], *, consume: bool = False) -> Iterator[Document]:
        """Some pieces, in rising order. After a gap a new document begins. `consume` deletes as it goes."""
        assert self.folder is not None
        previous, bucket = -2, -1
        with contextlib.ExitStack() as stack:
            for piece in pieces:
                offset, wanted = divmod(self.places.item(piece), 2**BUCKET_BITS)
                if wanted != bucket:
                    stack.close()
                    bucket, path = wanted, self.folder / str(wanted)
                    if consume:
                        stack.callback(path.unlink, missing_ok=True)
                    file = stack.enter_context(path.open("rb", buffering=0))
                file.seek(offset)
                text = file.read(self.sizes.item(piece)).decode()
                yield Document(text, piece == previous + 1 and not self.starts.item(piece))
                previous = piece


def _distinct(hashes: np.ndarray, starts: np.ndarray) -> tuple[np.ndarray, int, str]:
    """The pieces of each distinct document in hash order, the number of copies left out, and a digest."""
    firsts = np.flatnonzero(starts)
    counts = np.diff(firsts, append=len(starts))
    keys = hashes[firsts]
    for document in np.flatnonzero(counts > 1):
        whole = hash_of(hashes[firsts[document] :][: counts[document]].astype("<u8").tobytes())
        keys[document] = int(keys[document]) >> _SHIFT << _SHIFT | whole >> BUCKET_BITS
    keys, kept = np.unique(keys, return_index=True)
    duplicates = len(firsts) - len(kept)
    firsts, counts = firsts[kept], counts[kept]
    order = np.repeat(firsts - (np.cumsum(counts) - counts), counts)
    order += np.arange(len(order))
    return order, duplicates, hashlib.sha256(keys.astype("<u8").tobytes()).hexdigest()
