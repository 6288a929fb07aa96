"""Holds a push's files as they were at the call, whatever training does to them afterwards."""

import itertools
import os
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

from snuglm.config.files import clear_partials, partial_path, remove
from snuglm.config.units import MIB

COPY_BELOW = 1 * MIB
APPENDED_TO = (".jsonl", ".log", ".csv", ".txt")
_serial = itertools.count()


def pin(root: Path, files: Sequence[str]) -> Path:
    """A new hidden folder with the files at their relative paths. The caller removes it."""
    folder = _new_folder(root)
    try:
        for name in files:
            source, target = (root / name).resolve(), folder / name
            target.parent.mkdir(parents=True, exist_ok=True)
            # A link shares later writes, so it suits only the large files that are never changed in place.
            if source.stat().st_size < COPY_BELOW or name.endswith(APPENDED_TO) or not _link(source, target):
                shutil.copyfile(source, target)
    except BaseException:
        remove(folder)
        raise
    return folder


def _new_folder(root: Path) -> Path:
    parent = root if os.access(root, os.W_OK) else Path(tempfile.gettempdir())
    clear_partials(parent)
    folder = partial_path(parent / "upload", f"-{next(_serial)}")
    remove(folder)  # In a container, a killed process often had our process id.
    folder.mkdir()
    return folder


def _link(source: Path, target: Path) -> bool:
    try:
        os.link(source, target)
    except OSError:
        return False
    return True
