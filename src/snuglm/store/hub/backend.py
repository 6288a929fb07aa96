"""Files at an fsspec URL. Folders, S3 and Hugging Face each override what differs."""

import contextlib
import errno
import functools
import posixpath
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from snuglm.core.files import PARTIAL
from snuglm.store.hub.redaction import printable, redact

DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
NOT_A_FILE = -1  # The size that a listing gives for a folder or a link.
# These have no real folders, and show an object only once it is whole.
OBJECT_STORES = {"s3", "s3a", "gs", "gcs", "az", "abfs", "abfss", "oss", "oci"}


class Backend:
    """Paths are relative to the location, with "/". Failures surface as the library's own exceptions."""

    patience = 120.0  # Seconds of outage after which a caller that is waiting gives up.
    latency = 3.0  # Assumed seconds for a push of no bytes, and
    bytes_per_second = 5e6  # assumed speed, until pushes have been measured.

    def __init__(self, location: str) -> None:
        self._url, self.location = location, printable(location)
        self._object_store = location.partition("://")[0] in OBJECT_STORES
        self._connection = functools.cache(self._connect)

    def _connect(self) -> tuple[Any, str]:
        from fsspec import url_to_fs  # Slow to import, and most commands use no hub.

        return url_to_fs(self._url, use_listings_cache=False, skip_instance_cache=True)

    def reconnect(self) -> None:
        if not self._object_store:  # FTP and SSH connections do not come back by themselves.
            self._connection.cache_clear()

    def _locate(self, path: str) -> tuple[Any, str]:
        """The file system, and the full path in it."""
        fs, root = self._connection()
        return fs, posixpath.join(root, path).rstrip("/") or "/"

    def prepare(self) -> str | None:
        """Create the location if need be and prove write access. May return a warning."""
        probe = f".probe{PARTIAL}0"
        self.commit({probe: b"snuglm"})
        self.commit(delete=[probe])
        return None

    def sizes(self, folder: str) -> dict[str, int]:
        """The names directly in a folder. Empty only if the service says that there are none."""
        fs, path = self._locate(folder)
        try:
            entries = {entry["name"].rstrip("/"): entry for entry in fs.ls(path, detail=True)}
        except FileNotFoundError:
            return {}
        itself = entries.pop(path, None)
        if itself and itself["type"] == "file" and itself["size"]:  # An empty one only stands for the folder.
            raise NotADirectoryError(f"{path} is a file")
        return {
            posixpath.basename(name): int(entry["size"]) if entry["type"] == "file" else NOT_A_FILE
            for name, entry in entries.items()
        }

    def read(self, path: str) -> bytes:
        fs, source = self._locate(path)
        return fs.cat_file(source)

    def download(self, path: str, target: Path) -> None:
        fs, source = self._locate(path)
        fs.get_file(source, str(target))

    def commit(self, put: Mapping[str, Path | bytes] = {}, delete: Collection[str] = ()) -> None:
        """Delete, then write in the order given. Each file appears whole or not at all."""
        for fs, target in map(self._locate, delete):
            with contextlib.suppress(FileNotFoundError):
                fs.rm_file(target)
        for path, source in put.items():
            self._write(path, source)

    def _write(self, path: str, source: Path | bytes) -> None:
        fs, target = self._locate(path)
        folder, name = posixpath.split(target)
        if self._object_store:
            self._put(source, target)
        else:
            partial = f"{folder}/.{name}{PARTIAL}0"
            fs.makedirs(folder, exist_ok=True)
            self._put(source, partial)
            fs.mv(partial, target)

    def _put(self, source: Path | bytes, target: str, **options: Any) -> None:
        fs, _ = self._connection()
        if isinstance(source, bytes):
            fs.pipe_file(target, source)
        else:
            fs.put_file(str(source), target, **options)

    def free_space(self, folder: str) -> None:
        """Remove what takes up room and belongs to no snapshot, such as interrupted uploads."""
        files = [name for name, size in self.sizes(folder).items() if size != NOT_A_FILE]
        self.commit(delete=[f"{folder}/{name}" for name in files if PARTIAL in name])

    def min_interval(self, snapshot_bytes: int) -> float:
        """Seconds to leave between pushes that each add this many bytes."""
        return 0.0

    def remedy(self, error: BaseException) -> str | None:
        """What the user must do about an error, or None if waiting may cure it."""
        code = getattr(error, "errno", None)
        if code in DISK_FULL:
            return "Free some space."
        if isinstance(error, PermissionError) or code == errno.EROFS:
            return "Fix the permissions or credentials, or choose another location."
        if isinstance(error, NotADirectoryError | FileExistsError) or code == errno.ENAMETOOLONG:
            return "Choose a location that is a folder or can become one."
        if isinstance(error, NotImplementedError):
            return "This kind of location cannot be written to; choose another."
        return None

    def retry_after(self, error: BaseException) -> float:
        """Seconds that the service asked to be left alone."""
        return 0.0

    def describe(self, error: BaseException) -> str:
        """The cause of an error in one line that is safe to print."""
        text = " ".join(redact(str(error), self._url).split())
        return text[:300].rstrip(".") or type(error).__name__
