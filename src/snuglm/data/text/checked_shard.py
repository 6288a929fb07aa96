"""A shard of tokens whose every read is verified, so that start-up need not read 100 GB.

The manifest has the shard's SHA-256. From a copy that matches it comes a CRC for each block, which is kept.
"""

import contextlib
import hashlib
import zlib
from pathlib import Path

import numpy as np

from snuglm.core.cache import cache_folder
from snuglm.core.errors import SnugError
from snuglm.core.files import DamagedData, remove, written_aside
from snuglm.data.text.manifest import FileEntry

BLOCK = 2**14


class CheckedShard:
    def __init__(self, path: Path, entry: FileEntry) -> None:
        self.path, self.entry = path, entry
        self._sums: np.ndarray | None = None

    def _places(self) -> list[Path]:
        """Beside the shard, or where its folder is read-only, in the cache."""
        name = f"{self.entry.sha256}.crc"
        return [self.path.parent / ".blocks" / name, cache_folder("blocks") / name]

    def load_sums(self) -> bool:
        for place in self._places():
            with contextlib.suppress(OSError):
                if len(raw := place.read_bytes()) == 4 * -(-self.entry.bytes // BLOCK):
                    self._sums = np.frombuffer(raw, "<u4")
                    return True
        return False

    def verify(self, keep: bool) -> None:
        """Read it all. With `keep`, the blocks' sums are saved for the next start."""
        digest, sums = hashlib.sha256(), []
        try:
            with self.path.open("rb", buffering=2**20) as file:
                while block := file.read(BLOCK):
                    digest.update(block)
                    sums.append(zlib.crc32(block))
        except OSError as error:
            raise DamagedData(f"{self.path} cannot be read: {error.strerror}.") from error
        if digest.hexdigest() != self.entry.sha256:
            for place in self._places():  # So that the next start reads it all, and mends it.
                remove(place)
            raise DamagedData(f"{self.path} has been altered.")
        self._sums = np.array(sums, "<u4")
        for place in self._places() if keep else ():
            with contextlib.suppress(SnugError):
                with written_aside(place) as partial:
                    partial.write_bytes(self._sums.tobytes())
                return

    def read(self, start: int, stop: int) -> bytes:
        if self._sums is None and not self.load_sums():
            self.verify(keep=False)
        if (found := self._checked(start, stop)) is None:  # The fault may be in the sums.
            self.verify(keep=self.load_sums())
            found = self._checked(start, stop)
        if found is None:
            raise DamagedData(f"{self.path} gives other bytes each time that it is read.")
        return found

    def _checked(self, start: int, stop: int) -> bytes | None:
        """A plain read, not a memory map, whose pages would count towards the process's resident size."""
        assert self._sums is not None
        first, end = start // BLOCK, -(-stop // BLOCK)
        try:
            with self.path.open("rb", buffering=0) as file:
                file.seek(first * BLOCK)
                raw = file.read((end - first) * BLOCK)
        except OSError:
            return None
        sums = [zlib.crc32(raw[at : at + BLOCK]) for at in range(0, len(raw), BLOCK)]
        return raw[start % BLOCK :][: stop - start] if sums == self._sums[first:end].tolist() else None
