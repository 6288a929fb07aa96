"""Walks a folder in an order that does not depend on the file system."""

import contextlib
import functools
import os
import stat
import unicodedata
from collections.abc import Iterator, Mapping
from pathlib import Path

from snuglm.core.errors import UserError
from snuglm.core.files import PARTIAL
from snuglm.data.read.filters import RULE_FILE_BYTES, FileFilter
from snuglm.data.read.log import ReadLog

Identity = tuple[int, int]


def identity(status: os.stat_result) -> Identity:
    return status.st_dev, status.st_ino


def walk(
    root: str, file_filter: FileFilter, avoid: Mapping[Identity, str], log: ReadLog
) -> Iterator[tuple[str, os.stat_result]]:
    """The files to read. Links are followed, unless they lead back into or above the folder."""
    real_root = Path(root).resolve()
    seen: set[Identity] = set()
    pending = [(root, "", _with_rules_from_above(file_filter, real_root))]
    while pending:
        path, relative, rules = pending.pop()
        try:
            status = os.stat(path)
            is_folder = stat.S_ISDIR(status.st_mode)
            reason = None
            if relative:
                slash = "/" if is_folder else ""
                relative, shown = relative + slash, path.replace(os.sep, "/") + slash
                reason = avoid.get(identity(status)) or rules.skip_reason(relative, shown)
            if reason is None and is_folder:
                if (status.st_ino and identity(status) in seen) or (relative and _loops(path, real_root)):
                    reason = "a link that loops or repeats a folder"
                else:
                    seen.add(identity(status))
                    names = [name for name in os.listdir(path) if PARTIAL not in name]  # Our work in hand.
                    names.sort(key=_sort_key, reverse=True)
                    inner = rules.enter(relative, names, functools.partial(_read_small, path))
                    if isinstance(inner, FileFilter):
                        pending += [(os.path.join(path, name), relative + name, inner) for name in names]
                        continue
                    reason = inner
            elif reason is None and not stat.S_ISREG(status.st_mode):
                reason = "not an ordinary file"
        except OSError as error:
            if path == root:
                raise UserError(f"{root} cannot be read: {error.strerror}. Check its permissions.") from error
            reason = "a broken link" if os.path.islink(path) else f"cannot be read: {error.strerror}"
        if reason is None:
            yield path, status
        else:
            log.skip(path, reason)


def _sort_key(name: str) -> tuple[str, str]:
    return unicodedata.normalize("NFC", name), name  # macOS may store accents decomposed.


def _loops(path: str, root: Path) -> bool:
    if not os.path.islink(path):
        return False
    target = Path(path).resolve()
    return target.is_relative_to(root) or root.is_relative_to(target)


def _read_small(folder: str | Path, name: str) -> bytes:
    path = os.path.join(folder, name)
    with contextlib.suppress(OSError):
        if os.path.isfile(path):  # Opening a named pipe would wait for ever.
            with open(path, "rb") as file:
                return file.read(RULE_FILE_BYTES)
    return b""


def _with_rules_from_above(file_filter: FileFilter, root: Path) -> FileFilter:
    """Within a git checkout the outer .gitignore files apply, unless they ignore the very folder named."""
    ancestors = [root, *root.parents]
    top = next((at for at, folder in enumerate(ancestors) if os.path.exists(folder / ".git")), 0)
    outer = file_filter
    for folder in reversed(ancestors[1 : top + 1]):
        above = root.relative_to(folder).as_posix() + "/"
        outer = outer.with_ignore_file(_read_small(folder, ".gitignore"), "", above)
    return file_filter if outer.ignores_everything() else outer
