"""A folder, usually on a mounted drive. fsspec neither syncs its writes nor notices that a drive has gone."""

import os
from pathlib import Path
from typing import Any

from snuglm.core.errors import SnugError
from snuglm.core.files import clear_partials, partial_path, written_aside
from snuglm.store.hub.backend import Backend


class FolderBackend(Backend):
    patience = 20.0
    latency = 0.5
    bytes_per_second = 20e6

    def __init__(self, location: str) -> None:
        super().__init__(location)
        self.root = Path(os.path.abspath(os.path.expanduser(location)))

    def _connect(self) -> tuple[Any, str]:
        from fsspec.implementations.local import LocalFileSystem

        return LocalFileSystem(), self.root.as_posix()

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

    def _write(self, path: str, source: Path | bytes) -> None:
        self.root.stat()  # A drive that has gone must not be recreated on the disk beneath it.
        target = self.root / path
        if target.is_symlink():
            target.unlink()  # Replace the link, never what it points at.
        try:
            with written_aside(target) as partial:
                self._put(source, str(partial))
        except SnugError as error:
            raise (error.__cause__ or error) from None  # The OSError tells whether to retry.
