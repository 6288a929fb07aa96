"""A folder, usually on a mounted drive."""

import os
import shutil
from collections.abc import Collection, Mapping
from pathlib import Path

from snuglm.config.errors import SnugError
from snuglm.config.files import PARTIAL, clear_partials, partial_path, written_aside
from snuglm.store.hub.backend import FOLDER, Backend


class FolderBackend(Backend):
    patience = 20.0
    latency = 0.5
    bytes_per_second = 20e6

    def __init__(self, location: str) -> None:
        super().__init__(location)
        self.root = Path(os.path.abspath(os.path.expanduser(location)))

    def prepare(self) -> str | None:
        had_parent = self.root.parent.exists()
        self.root.mkdir(parents=True, exist_ok=True)
        clear_partials(self.root)
        probe = partial_path(self.root / "probe")
        try:
            probe.write_bytes(b"snuglm")
        finally:
            probe.unlink(missing_ok=True)
        if had_parent:
            return None
        return (
            f"{self.root.parent} did not exist and was created. If it is meant to be on a drive, "
            "that drive is not mounted, and nothing stored there will outlive this machine."
        )

    def sizes(self, folder: str) -> dict[str, int]:
        try:
            entries = list(os.scandir(self.root / folder))
        except FileNotFoundError:
            return {}
        return {
            entry.name: entry.stat().st_size if entry.is_file(follow_symlinks=False) else FOLDER
            for entry in entries
            if PARTIAL not in entry.name
        }

    def read(self, path: str) -> bytes:
        return (self.root / path).read_bytes()

    def download(self, path: str, target: Path) -> None:
        shutil.copyfile(self.root / path, target)

    def change(self, put: Mapping[str, Path | bytes], delete: Collection[str] = ()) -> None:
        for path in delete:
            (self.root / path).unlink(missing_ok=True)
        for path, source in put.items():
            self._write(self.root / path, source)

    def _write(self, target: Path, source: Path | bytes) -> None:
        self.root.stat()  # A drive that has gone must not be recreated on the disk beneath it.
        if target.is_symlink():
            target.unlink()  # Replace the link, never what it points at.
        try:
            with written_aside(target) as partial:
                if isinstance(source, bytes):
                    partial.write_bytes(source)
                else:
                    shutil.copyfile(source, partial)
        except SnugError as error:
            raise (error.__cause__ or error) from None  # The OSError tells whether to retry.

    def tidy(self, folder: str) -> None:
        # The process ids in their names may be another machine's, so they say nothing here.
        clear_partials(self.root / folder, locked=True)
