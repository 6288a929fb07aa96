"""The SHA-256 of a model's file, without reading a very large one at every start."""

import contextlib
import functools
from pathlib import Path

from snuglm.core.cache import cache_folder
from snuglm.core.errors import SnugError
from snuglm.core.files import read_versioned, sha256_of, sha256_of_json, write_versioned

KIND, VERSION = "checksum", 1
ALWAYS_READ_BYTES = 2**30
# A smaller file could be written twice within one tick of its clock.
LEAST_REMEMBERED_BYTES = 2**26


def remembered_sha256(path: Path) -> str:
    """A large file is read again once anything has written to it, or replaced it."""
    status = path.stat()
    stamp = [status.st_size, status.st_ino, status.st_mtime_ns, status.st_ctime_ns]
    if status.st_size <= ALWAYS_READ_BYTES:
        return sha256_of(path) if status.st_size < LEAST_REMEMBERED_BYTES else _once(path.resolve(), *stamp)
    entry = cache_folder("checksums") / f"{sha256_of_json(str(path.resolve()))}.json"
    with contextlib.suppress(SnugError, KeyError):
        if (kept := read_versioned(entry, KIND, VERSION))["stamp"] == stamp:
            return kept["sha256"]
    found = sha256_of(path)
    with contextlib.suppress(SnugError):
        write_versioned(entry, KIND, VERSION, {"stamp": stamp, "sha256": found})
    return found


@functools.cache
def _once(path: Path, *stamp: int) -> str:
    """A command opens its model several times."""
    return sha256_of(path)
