"""Chooses the backend for a location."""

import re
from urllib.parse import unquote

from snuglm.core.errors import UserError, require
from snuglm.store.hub.backend import Backend
from snuglm.store.hub.folder_backend import FolderBackend
from snuglm.store.hub.redaction import printable

CHOICES = "Give a folder, hf://user/repo or a URL such as s3://bucket/path."


def backend_for(location: str) -> Backend:
    scheme, is_url, rest = location.partition("://")
    shown = printable(location)
    if not (rest if is_url else location).strip():
        raise UserError(f"The location is empty. {CHOICES}")
    if not is_url:
        # Taken for a folder, a mistyped URL would keep the run on the very machine that is to vanish.
        if mistyped := re.match(r"([A-Za-z][A-Za-z0-9]+):", location):
            raise UserError(
                f"The location starts with {mistyped[0]} but is not a URL. Put two slashes after the "
                "colon, or ./ at the start if it is a folder."
            )
        return FolderBackend(location)
    if scheme == "file":
        return FolderBackend(unquote(rest))
    if scheme in ("http", "https"):
        raise UserError(f"Files cannot be stored at a web address such as {shown}. {CHOICES}")
    if scheme == "hf":
        from snuglm.store.hub.huggingface_backend import HuggingFaceBackend

        return HuggingFaceBackend(location)
    if scheme in ("s3", "s3a"):
        require("s3fs", "s3", "An s3:// location")
        from snuglm.store.hub.s3_backend import S3Backend

        if shown != location:
            raise UserError(
                f"Write the location as {shown}, and put the credentials in "
                "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
            )
        return S3Backend(location)
    import fsspec

    backend = Backend(location)
    try:
        fsspec.get_filesystem_class(scheme)
    except ImportError as error:
        raise UserError(f"{shown} needs another package: {backend.describe(error)}.") from None
    except ValueError:
        raise UserError(f"{shown} is not a kind of location that fsspec knows. {CHOICES}") from None
    return backend
