"""Prepared data on disk: a tokenizer, token ids in flat files, and a manifest."""

import bisect
import hashlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from snuglm.core.errors import UserError
from snuglm.core.events import Progress, Reporter, silent
from snuglm.core.files import Damaged, DamagedData, read_versioned, sha256_of, write_versioned
from snuglm.data.text.checked_shard import CheckedShard
from snuglm.data.text.manifest import FileEntry, Manifest, Provenance, SplitEntry
from snuglm.data.tokenizer.tokenizer import Tokenizer

MANIFEST, KIND, VERSION = "manifest.json", "data", 1
SHARD_TOKENS = 2**27
# Up to this size all the data is read at every start, which takes a fraction of a second.
LARGE_BYTES = 2**27


def token_dtype(vocab_size: int) -> np.dtype:
    return np.dtype("<u2" if vocab_size <= 2**16 else "<u4")


class Split:
    """One stream of token ids, in which each document follows the start token."""

    def __init__(self, folder: Path, manifest: Manifest, entry: SplitEntry) -> None:
        self.bytes, self.documents = entry.bytes, entry.documents
        self._dtype = token_dtype(manifest.vocab_size)
        self.shards = [CheckedShard(folder / name, manifest.files[name]) for name in entry.shards]
        lengths = [manifest.files[name].bytes // self._dtype.itemsize for name in entry.shards]
        self._bounds = [0, *itertools.accumulate(lengths)]
        self.tokens = self._bounds[-1]

    def read(self, start: int, count: int) -> np.ndarray:
        if start < 0 or count < 0 or start + count > self.tokens:
            raise IndexError(f"Tokens {start} to {start + count} lie outside a stream of {self.tokens}.")
        ids = np.empty(count, self._dtype)
        done = 0
        while done < count:
            shard = bisect.bisect_right(self._bounds, start + done) - 1
            part = ids[done : min(count, self._bounds[shard + 1] - start)]
            offset = (start + done - self._bounds[shard]) * self._dtype.itemsize
            part[:] = np.frombuffer(self.shards[shard].read(offset, offset + part.nbytes), self._dtype)
            done += len(part)
        return ids.astype(np.int64)

    def stretches(self, tokens: int = 2**23, count: int = 16) -> Iterator[np.ndarray]:
        """At most so many tokens, taken from evenly spaced places."""
        bounds = [self.tokens * part // count for part in range(count + 1)]
        for start, stop in itertools.pairwise(bounds):
            yield self.read(start, min(stop - start + (stop < self.tokens), tokens // count))


class Dataset:
    def __init__(self, folder: Path) -> None:
        """Reads the manifest alone; `open` also checks that the files are there."""
        if not (folder / MANIFEST).is_file():
            raise UserError(
                f"{folder} is not prepared data. Make some with `snug prepare SOURCE --out DATA`."
            )
        self.folder = folder
        try:
            manifest = msgspec.convert(read_versioned(folder / MANIFEST, KIND, VERSION), Manifest)
        except msgspec.ValidationError as error:
            raise Damaged(f"{folder / MANIFEST} is damaged ({error}).") from error
        self.fingerprint, self.vocab_size = manifest.fingerprint, manifest.vocab_size
        self.origin, self._files = manifest.origin, manifest.files
        self.train, self.val = Split(folder, manifest, manifest.train), Split(folder, manifest, manifest.val)

    @classmethod
    def open(cls, folder: Path | str) -> "Dataset":
        dataset = cls(Path(folder))
        dataset.verify(checksums=False)
        return dataset

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer.load(self.folder)

    def files(self) -> list[str]:
        """Every file, relative to the folder, with the manifest last."""
        return [*self._files, MANIFEST]

    def checksums(self) -> dict[str, str]:
        return {name: entry.sha256 for name, entry in self._files.items()}

    def verify(self, checksums: bool = True, report: Reporter = silent) -> None:
        """Raise `Damaged` if a file is not as written. Large data is checked as it is read, not here."""
        shards = {shard.path: shard for shard in (*self.train.shards, *self.val.shards)}
        for name, entry in self._files.items():
            path = self.folder / name
            if not path.is_file():
                raise DamagedData(f"{path} is missing.")
            if (found := path.stat().st_size) != entry.bytes:
                raise DamagedData(f"{path} has {found:,} bytes and should have {entry.bytes:,}.")
            if path not in shards and sha256_of(path) != entry.sha256:
                raise DamagedData(f"{path} has been altered.")
        unread = [
            shard for shard in shards.values() if checksums and not (self.is_large and shard.load_sums())
        ]
        for done, shard in enumerate(unread, start=1):
            shard.verify(keep=self.is_large)
            if self.is_large:
                report(Progress("Verifying the data", done / len(unread)))

    @property
    def is_large(self) -> bool:
        return sum(entry.bytes for entry in self._files.values()) > LARGE_BYTES


def is_unused(folder: Path) -> bool:
    return folder.is_dir() and all(path.name[0] == "." for path in folder.iterdir())


def damage_in(folder: Path, report: Reporter = silent) -> str | None:
    """What is wrong with prepared data. None if it is sound, and if the folder holds something else."""
    if not any(folder.glob("train-[0-9][0-9][0-9][0-9][0-9].bin")) and not (folder / MANIFEST).is_file():
        return None
    if not (folder / MANIFEST).is_file():
        return f"{folder / MANIFEST} is missing." if (folder / "tokenizer.json").is_file() else None
    try:
        Dataset(folder).verify(report=report)
    except Damaged as fault:
        is_ours = isinstance(fault, DamagedData) or (folder / "train-00000.bin").is_file()
        return str(fault) if is_ours else None
    return None


@dataclass
class SplitWriter:
    folder: Path
    name: str
    dtype: np.dtype
    tokens: int = 0
    bytes: int = 0
    documents: int = 0

    def __post_init__(self) -> None:
        self.checksums: dict[str, Any] = {}
        self.digest = hashlib.sha256()

    def write(self, ids: np.ndarray, text_bytes: int, documents: int) -> None:
        self.bytes += text_bytes
        self.documents += documents
        self.digest.update(ids.astype("<u4", copy=False).data)
        while len(ids):
            shard, used = divmod(self.tokens, SHARD_TOKENS)
            part, ids = ids[: SHARD_TOKENS - used].astype(self.dtype), ids[SHARD_TOKENS - used :]
            name = f"{self.name}-{shard:05}.bin"
            with (self.folder / name).open("ab") as file:
                file.write(part.data)
            self.checksums.setdefault(name, hashlib.sha256()).update(part.data)
            self.tokens += len(part)

    def entry(self) -> SplitEntry:
        return SplitEntry(self.tokens, self.bytes, self.documents, list(self.checksums))


def write_manifest(train: SplitWriter, val: SplitWriter, tokenizer: Tokenizer, origin: Provenance) -> None:
    """Finish a folder of shards."""
    folder = train.folder
    tokenizer.save(folder)
    known = {name: digest.hexdigest() for name, digest in (train.checksums | val.checksums).items()}
    files = {
        path.name: FileEntry(path.stat().st_size, known.get(path.name) or sha256_of(path))
        for path in sorted(folder.iterdir())
    }
    fingerprint = hashlib.sha256(train.digest.digest() + val.digest.digest()).hexdigest()
    manifest = Manifest(
        fingerprint, tokenizer.vocab_size, train.dtype.itemsize, files, origin, train.entry(), val.entry()
    )
    write_versioned(folder / MANIFEST, KIND, VERSION, msgspec.to_builtins(manifest))
