"""Lists and streams files of a Hugging Face dataset, given as hf://datasets/OWNER/NAME/PATH."""

import contextlib
import functools
import glob
import os
from collections.abc import Iterator
from typing import Any

from snuglm.core.errors import SnugError, UserError
from snuglm.data.read.files import SourceFile, Surroundings, surroundings_of
from snuglm.data.read.filters import FileFilter, filter_listing
from snuglm.data.read.log import ReadLog

PREFIX = "hf://"


def dataset_files(source: str, file_filter: FileFilter, log: ReadLog) -> list[SourceFile]:
    """A file, a folder or a pattern such as data/train-*.parquet."""
    path = source.removeprefix(PREFIX).rstrip("/")
    if not path.startswith("datasets/") or path.count("/") < 2:
        raise UserError(f"{source} is not a dataset's address. Write hf://datasets/OWNER/NAME/FILE.")
    from huggingface_hub import HfFileSystem

    hub = HfFileSystem(endpoint=os.environ.get("HF_ENDPOINT"), skip_instance_cache=True)
    with _downloading(source):
        listing: Any = hub.glob(path, detail=True) if glob.has_magic(path) else hub.find(path, detail=True)
        # Older versions of huggingface_hub find a single file without its details.
        listing = {name: info or hub.info(name) for name, info in listing.items()}
        files = {name: info for name, info in sorted(listing.items()) if info["type"] == "file"}
        if not files:
            raise FileNotFoundError(path)
        among: Surroundings = "named"
        if not glob.has_magic(path) and (root := hub.info(path))["type"] == "directory":
            prefix = root["name"].rstrip("/") + "/"
            kept = filter_listing([name.removeprefix(prefix) for name in files], {}, source, file_filter, log)
            files = {prefix + name: files[prefix + name] for name in kept}
            among = surroundings_of([(name, info["size"]) for name, info in files.items()])
    found = []
    for name, info in files.items():
        download = functools.partial(hub.open, name, "rb", block_size=2**24)
        found.append(
            SourceFile(PREFIX + name, info["size"], download, among, info.get("blob_id"), _downloading)
        )
    return found


@contextlib.contextmanager
def _downloading(name: str) -> Iterator[None]:
    """A failed download is never a reason to skip a file: the data would depend on the network's mood."""
    try:
        yield
    except SnugError:
        raise
    except Exception as error:
        status = getattr(getattr(error, "response", None), "status_code", None)
        if isinstance(error, FileNotFoundError) or status in (401, 403, 404):
            raise UserError(
                f"{name} was not found. Check the name; for a private or gated dataset, run `hf auth login`."
            ) from error
        raise SnugError(
            f"Could not download {name} ({status or type(error).__name__}). "
            "Check the connection, then run the same command again."
        ) from error
