"""S3 and services like it."""

import functools
from pathlib import Path
from typing import Any

from botocore.exceptions import NoCredentialsError, ParamValidationError, PartialCredentialsError

from snuglm.core.units import MIB
from snuglm.store.hub.backend import Backend
from snuglm.store.hub.manifest import BLOB_NAME


class S3Backend(Backend):
    def _connect(self) -> tuple[Any, str]:
        fs, root = super()._connect()
        # Three nested retry loops would hide an outage for minutes; ours is the one that reports.
        fs.retries = 1
        fs.config_kwargs = {"retries": {"total_max_attempts": 2}, "read_timeout": 60} | fs.config_kwargs
        return fs, root

    def _put(self, source: Path | bytes, target: str, **options: Any) -> None:
        # s3fs would hold ten 50 MiB pieces at once, in memory that training has planned to use.
        super()._put(source, target, chunksize=16 * MIB, max_concurrency=2)

    def free_space(self, folder: str) -> None:
        """Abort the multipart uploads of killed processes, which S3 bills for until then."""
        fs, path = self._locate(folder)
        bucket, _, key = path.partition("/")
        call = functools.partial(fs.call_s3, Bucket=bucket)
        for upload in call("list_multipart_uploads", Prefix=f"{key}/").get("Uploads", []):
            parent, _, name = upload["Key"].rpartition("/")
            if parent == key and BLOB_NAME.fullmatch(name):
                call("abort_multipart_upload", Key=upload["Key"], UploadId=upload["UploadId"])

    def remedy(self, error: BaseException) -> str | None:
        if isinstance(error, PermissionError | NoCredentialsError | PartialCredentialsError):
            return (
                "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY to keys "
                "that may list, read, write and delete there."
            )
        response = getattr(error.__cause__, "response", None) or {}  # s3fs wraps botocore's errors.
        if isinstance(error, ParamValidationError) or response.get("Error", {}).get("Code") == "NoSuchBucket":
            return "Check the bucket's name, or create the bucket."
        return super().remedy(error)
