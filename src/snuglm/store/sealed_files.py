"""Small files that a run must keep as they were, and the spare copies that mend them."""

import contextlib
import hashlib
from collections.abc import Iterable, Mapping
from pathlib import Path

from snuglm.core.files import set_aside, sha256_of, written_aside

SPARES = ".spares"


def checksums_of(folder: Path) -> dict[str, str]:
    paths = sorted(folder.iterdir()) if folder.is_dir() else []
    return {path.name: sha256_of(path) for path in paths if path.is_file() and path.name[0] != "."}


class SealedFiles:
    """Remembers what it has verified, so that a live run can mend its files whatever becomes of the disk."""

    def __init__(self) -> None:
        self._sound: dict[str, bytes] = {}

    def mend(self, folder: Path, expected: Mapping[str, str]) -> tuple[list[str], list[str]]:
        """The names of the files that were mended, and of those that have no sound copy."""
        mended, lost = [], []
        for name, checksum in expected.items():
            if self._holds(folder / name, checksum):
                continue
            if checksum in self._sound or self._holds(folder.with_name(SPARES) / checksum, checksum):
                if (folder / name).exists():
                    set_aside(folder / name)
                self._write(folder / name, checksum)
                mended.append(name)
            else:
                lost.append(name)
        return mended, lost

    def keep_spares(self, folder: Path, checksums: Iterable[str]) -> None:
        for checksum in filter(self._sound.__contains__, checksums):
            if not self._holds(spare := folder.with_name(SPARES) / checksum, checksum):
                self._write(spare, checksum)

    def _holds(self, path: Path, checksum: str) -> bool:
        with contextlib.suppress(OSError):
            content = path.read_bytes()
            if content == self._sound.get(checksum) or hashlib.sha256(content).hexdigest() == checksum:
                self._sound[checksum] = content
                return True
        return False

    def _write(self, path: Path, checksum: str) -> None:
        with written_aside(path) as partial:
            partial.write_bytes(self._sound[checksum])
