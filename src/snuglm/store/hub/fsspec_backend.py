"""S3, and whatever else fsspec can write to."""

import contextlib
import functools
import posixpath
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from snuglm.config.errors import UserError, require
from snuglm.config.files import PARTIAL
from snuglm.config.units import MIB
from snuglm.store.hub.backend import FOLDER, Backend
from snuglm.store.hub.manifest import BLOB_NAME

# These have no real folders, and show an object only once it is whole.
OBJECT_STORES = {"s3", "s3a", "gs", "gcs", "az", "abfs", "abfss", "oss", "oci"}


class FsspecBackend(Backend):
    def __init__(self, location: str) -> None:
        import fsspec

        super().__init__(location)
        scheme = location.partition("://")[0]
        self.object_store = scheme in OBJECT_STORES
        self.options: dict[str, Any] = {"use_listings_cache": False, "skip_instance_cache": True}
        self.upload_options: dict[str, Any] = {}
        self._connection: tuple[Any, str] | None = None
        choices = "Give a folder, hf://user/repo or a URL such as s3://bucket/path."
        if scheme in ("http", "https"):
            raise UserError(f"Files cannot be stored at a web address such as {self.location}. {choices}")
        try:
            fsspec.get_filesystem_class(scheme)
        except ImportError as error:
            raise UserError(f"{self.location} needs another package: {self.describe(error)}.") from None
        except ValueError:
            raise UserError(
                f"{self.location} is not a kind of location that fsspec knows. {choices}"
            ) from None

    def _connect(self) -> tuple[Any, str]:
        import fsspec

        if self._connection is None:
            self._connection = fsspec.core.url_to_fs(self._location, **self.options)
        return self._connection

    @property
    def fs(self) -> Any:
        return self._connect()[0]

    def _full(self, path: str) -> str:
        return posixpath.join(self._connect()[1], path).rstrip("/") or "/"

    def reset(self) -> None:
        if not self.object_store:
            self._connection = None  # FTP and SSH connections do not come back by themselves.

    def prepare(self) -> str | None:
        probe = f".probe{PARTIAL}0"
        self.change({probe: b"snuglm"})
        self.change({}, [probe])
        return None

    def _entries(self, folder: str) -> dict[str, int]:
        full = self._full(folder)
        try:
            entries = self.fs.ls(full, detail=True)
        except FileNotFoundError:
            return {}
        sizes = {}
        for entry in entries:
            name = entry["name"].rstrip("/")
            if name != full:
                sizes[posixpath.basename(name)] = int(entry["size"]) if entry["type"] == "file" else FOLDER
            elif entry["type"] == "file" and entry["size"]:  # An empty one only stands for the folder.
                raise NotADirectoryError(f"{full} is a file")
        return sizes

    def sizes(self, folder: str) -> dict[str, int]:
        return {name: size for name, size in self._entries(folder).items() if PARTIAL not in name}

    def read(self, path: str) -> bytes:
        return self.fs.cat_file(self._full(path))

    def download(self, path: str, target: Path) -> None:
        self.fs.get_file(self._full(path), str(target))

    def change(self, put: Mapping[str, Path | bytes], delete: Collection[str] = ()) -> None:
        for path in delete:
            with contextlib.suppress(FileNotFoundError):
                self.fs.rm_file(self._full(path))
        for path, source in put.items():
            target = self._full(path)
            if self.object_store:
                self._write(target, source)
                continue
            folder, name = posixpath.split(target)
            partial = f"{folder}/.{name}{PARTIAL}0"
            self.fs.makedirs(folder, exist_ok=True)
            self._write(partial, source)
            self.fs.mv(partial, target)

    def _write(self, target: str, source: Path | bytes) -> None:
        if isinstance(source, bytes):
            self.fs.pipe_file(target, source)
        else:
            self.fs.put_file(str(source), target, **self.upload_options)

    def tidy(self, folder: str) -> None:
        self.change({}, [posixpath.join(folder, name) for name in self._entries(folder) if PARTIAL in name])

    def remedy(self, error: BaseException) -> str | None:
        if isinstance(error, NotImplementedError):
            return "This kind of location cannot be written to; choose another."
        return super().remedy(error)


class S3Backend(FsspecBackend):
    def __init__(self, location: str) -> None:
        require("s3fs", "s3", "An s3:// location")
        super().__init__(location)
        if self.location != location:
            raise UserError(
                f"Write the location as {self.location}, and put the credentials in "
                "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
            )
        # s3fs would hold ten 50 MiB pieces at once, in memory that training has planned to use.
        self.upload_options = {"chunksize": 16 * MIB, "max_concurrency": 2}

    def _connect(self) -> tuple[Any, str]:
        first = self._connection is None
        fs, root = super()._connect()
        if first:
            # Three nested retry loops would hide an outage for minutes; ours is the one that reports.
            fs.retries = 1
            fs.config_kwargs = {"retries": {"total_max_attempts": 2}, "read_timeout": 60} | fs.config_kwargs
        return fs, root

    def tidy(self, folder: str) -> None:
        """Abort the multipart uploads of killed processes, which S3 bills for until then."""
        bucket, _, key = self._full(folder).partition("/")
        call = functools.partial(self.fs.call_s3, Bucket=bucket)
        prefix = f"{key}/"
        for upload in call("list_multipart_uploads", Prefix=prefix).get("Uploads", []):
            if upload["Key"].startswith(prefix) and BLOB_NAME.fullmatch(upload["Key"].removeprefix(prefix)):
                call("abort_multipart_upload", Key=upload["Key"], UploadId=upload["UploadId"])

    def remedy(self, error: BaseException) -> str | None:
        kind = type(error).__name__
        if isinstance(error, PermissionError) or kind in ("NoCredentialsError", "PartialCredentialsError"):
            return (
                "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY to keys "
                "that may list, read, write and delete there."
            )
        if kind == "ParamValidationError" or "bucket does not exist" in str(error):
            return "Check the bucket's name, or create the bucket."
        return super().remedy(error)
