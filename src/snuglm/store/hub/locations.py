"""Chooses the backend for a location."""

import re
from urllib.parse import unquote

from snuglm.config.errors import UserError
from snuglm.store.hub.backend import Backend
from snuglm.store.hub.folder_backend import FolderBackend
from snuglm.store.hub.fsspec_backend import FsspecBackend, S3Backend
from snuglm.store.hub.huggingface_backend import HuggingFaceBackend


def backend_for(location: str) -> Backend:
    scheme, is_url, rest = location.partition("://")
    if not (rest if is_url else location).strip():
        raise UserError(
            "The location is empty. Give a folder, hf://user/repo or a URL such as s3://bucket/path."
        )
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
    if scheme == "hf":
        return HuggingFaceBackend(location)
    return S3Backend(location) if scheme in ("s3", "s3a") else FsspecBackend(location)
