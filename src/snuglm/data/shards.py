"""Prepared data on disk: a tokenizer, token ids in flat files, and a manifest."""

import bisect
import hashlib
import itertools
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from snuglm.config.errors import UserError
from snuglm.config.files import Damaged, read_versioned, sha256_of, write_versioned
from snuglm.data.tokenizer import Tokenizer

MANIFEST, KIND, VERSION = "manifest.json", "data", 1
SHARD_TOKENS = 2**27
_REMEDY = "Run the command that prepared it again."


def token_dtype(vocab_size: int) -> np.dtype:
    return np.dtype("<u2" if vocab_size <= 2**16 else "<u4")


class Split:
    """One stream of token ids, in which each document follows the start token."""

    def __init__(
        self, folder: Path, entry: Mapping[str, Any], dtype: np.dtype, sizes: Mapping[str, int]
    ) -> None:
        self.bytes, self.documents = int(entry["bytes"]), int(entry["documents"])
        self._dtype = dtype
        self._paths = [folder / name for name in entry["shards"]]
        self._bounds = [0, *itertools.accumulate(sizes[name] // dtype.itemsize for name in entry["shards"])]
        self.tokens = self._bounds[-1]

    def read(self, start: int, count: int) -> np.ndarray:
        """Plain reads, not a memory map, whose pages would count towards the process's resident size."""
        if start < 0 or count < 0 or start + count > self.tokens:
            raise IndexError(f"Tokens {start} to {start + count} lie outside a stream of {self.tokens}.")
        ids = np.empty(count, self._dtype)
        done = 0
        while done < count:
            shard = bisect.bisect_right(self._bounds, start + done) - 1
            part = ids[done : min(count, self._bounds[shard + 1] - start)]
            try:
                with self._paths[shard].open("rb") as file:
                    file.seek((start + done - self._bounds[shard]) * self._dtype.itemsize)
                    whole = file.readinto(part.data) == part.nbytes
            except OSError as error:
                raise Damaged(f"{self._paths[shard]} cannot be read: {error.strerror}. {_REMEDY}") from error
            if not whole:
                raise Damaged(f"{self._paths[shard]} is cut short. {_REMEDY}")
            done += len(part)
        return ids.astype(np.int64)

    def stretches(self, tokens: int = 2**21, count: int = 16) -> Iterator[np.ndarray]:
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
        manifest = read_versioned(folder / MANIFEST, KIND, VERSION)
        try:
            self.fingerprint: str = manifest["fingerprint"]
            self.vocab_size = int(manifest["vocab_size"])
            self.origin: dict[str, Any] = dict(manifest["origin"])
            self._sizes = {name: int(entry["bytes"]) for name, entry in manifest["files"].items()}
            self._checksums = {name: entry["sha256"] for name, entry in manifest["files"].items()}
            if not all(re.fullmatch(r"\w[\w.-]*", name) for name in self._sizes):
                raise ValueError("a file name that leads out of the folder")
            dtype = token_dtype(self.vocab_size)
            self.train = Split(folder, manifest["train"], dtype, self._sizes)
            self.val = Split(folder, manifest["val"], dtype, self._sizes)
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise Damaged(
                f"{folder / MANIFEST} is damaged ({error}). Delete {folder} and prepare it again."
            ) from error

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
        return [*self._sizes, MANIFEST]

    def verify(self, checksums: bool = True) -> None:
        """Raise `Damaged` unless every file is as written. Checksums take time in proportion to the data."""
        for name, size in self._sizes.items():
            path = self.folder / name
            if not path.is_file():
                raise Damaged(f"{path} is missing. {_REMEDY}")
            if (found := path.stat().st_size) != size:
                raise Damaged(f"{path} has {found:,} bytes and should have {size:,}. {_REMEDY}")
            if checksums and sha256_of(path) != self._checksums[name]:
                raise Damaged(f"{path} has been altered. {_REMEDY}")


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


def write_manifest(
    train: SplitWriter, val: SplitWriter, tokenizer: Tokenizer, origin: Mapping[str, Any]
) -> None:
    """Finish a folder of shards. `origin` is what a later `prepare` needs to recognise its own work."""
    folder = train.folder
    tokenizer.save(folder)
    known = {name: digest.hexdigest() for name, digest in (train.checksums | val.checksums).items()}
    manifest: dict[str, Any] = {
        "fingerprint": hashlib.sha256(train.digest.digest() + val.digest.digest()).hexdigest(),
        "vocab_size": tokenizer.vocab_size,
        "token_bytes": train.dtype.itemsize,
        "files": {
            path.name: {"bytes": path.stat().st_size, "sha256": known.get(path.name) or sha256_of(path)}
            for path in sorted(folder.iterdir())
        },
        "origin": origin,
    }
    for split in (train, val):
        counts = {"tokens": split.tokens, "bytes": split.bytes, "documents": split.documents}
        manifest[split.name] = counts | {"shards": list(split.checksums)}
    write_versioned(folder / MANIFEST, KIND, VERSION, manifest)
