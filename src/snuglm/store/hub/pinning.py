"""Holds a push's files as they were at the call, whatever training does to them afterwards."""

import contextlib
import itertools
import os
import shutil
import tempfile
from collections.abc import Iterable
from pathlib import Path

from snuglm.core.files import clear_partials, partial_path, remove
from snuglm.core.units import MIB

APPENDED_TO = (".jsonl", ".log", ".csv", ".txt")
_serial = itertools.count()


def pin(root: Path, files: Iterable[str]) -> Path:
    """A new hidden folder with the files at their relative paths. The caller removes it."""
    parent = root if os.access(root, os.W_OK) else Path(tempfile.gettempdir())
    clear_partials(parent)
    folder = partial_path(parent / "upload", f"-{next(_serial)}")
    remove(folder)  # In a container, a killed process often had our process id.
    folder.mkdir()
    try:
        for name in files:
            source, target = (root / name).resolve(), folder / name
            target.parent.mkdir(parents=True, exist_ok=True)
            # A link shares later writes, so it suits only the large files that are never changed in place.
            if source.stat().st_size >= MIB and not name.endswith(APPENDED_TO):
                with contextlib.suppress(OSError):  # Not every file system has links.
                    os.link(source, target)
            if not target.exists():
                shutil.copyfile(source, target)
    except BaseException:
        remove(folder)
        raise
    return folder
