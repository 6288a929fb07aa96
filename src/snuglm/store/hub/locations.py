"""Chooses the backend for a location."""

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
        return FolderBackend(location)
    if scheme == "file":
        return FolderBackend(unquote(rest))
    if scheme == "hf":
        return HuggingFaceBackend(location)
    return S3Backend(location) if scheme in ("s3", "s3a") else FsspecBackend(location)
