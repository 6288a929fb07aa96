"""Finds the files that sources stand for."""

import contextlib
import functools
import glob
import hashlib
import os
import stat
import sys
import sysconfig
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import IO

from snuglm.config.reading import Reading
from snuglm.core.errors import UserError
from snuglm.data.read import hf_datasets
from snuglm.data.read.companions import with_companions
from snuglm.data.read.files import SourceFile, Surroundings, surroundings_of
from snuglm.data.read.filters import OWN_OUTPUT, SECRET, FileFilter, has_secret_name
from snuglm.data.read.folders import Identity, identity, walk
from snuglm.data.read.formats.base import Unreadable
from snuglm.data.read.log import ReadLog

STANDARD_INPUT = "standard input"


def sources_available(sources: Sequence[str]) -> bool:
    return all(source == "-" or source.startswith(hf_datasets.PREFIX) or _paths(source) for source in sources)


def find_files(
    sources: Sequence[str], reading: Reading, log: ReadLog, avoid: Mapping[Path, str] | None = None
) -> list[SourceFile]:
    """Every file of the sources, or with none, of the standard library. `avoid` maps paths to reasons."""
    file_filter = FileFilter.of(reading)
    avoided: dict[Identity, str] = {}
    for path, reason in (avoid or {}).items():
        with contextlib.suppress(OSError, ValueError):
            if (status := path.stat()).st_ino:  # Some network drives number every file 0.
                avoided[identity(status)] = reason
    if not sources:
        return _standard_library(reading, avoided)
    found = []
    for source in map(os.fspath, sources):
        if source == "-":
            found.append(SourceFile(STANDARD_INPUT, 0, _open_standard_input, "named"))
        elif source.startswith(hf_datasets.PREFIX):
            found += hf_datasets.dataset_files(source, file_filter, log)
        elif not (paths := _paths(source)):
            hint = "Download it first." if "://" in source else "Check the name and the current folder."
            raise UserError(f"{source or repr(source)} does not exist. {hint}")
        else:
            found += [file for name in paths for file in _find_local(name, file_filter, avoided, log)]
    return found


def hash_of_listing(sources: Sequence[str], reading: Reading, out: Path) -> str | None:
    """A hash of the files' names, sizes and times. None if a source is a pipe."""
    files = find_files(sources, reading, ReadLog(), {out: OWN_OUTPUT})
    if any(file.version is None for file in files):
        return None
    listing = [(file.name, file.size, file.version) for file in files]
    return hashlib.sha256(ascii(listing).encode()).hexdigest()


def hash_of_content(sources: Sequence[str], reading: Reading, out: Path, most_bytes: int) -> str | None:
    """A hash of the files' bytes, whatever their names. None if a source is a pipe or they are too large."""
    files = find_files(sources, reading, ReadLog(), {out: OWN_OUTPUT})
    if any(file.version is None for file in files) or sum(file.size for file in files) > most_bytes:
        return None
    digests = []
    for file in files:
        digest = hashlib.sha256()
        with contextlib.suppress(Unreadable), file.explain_errors(file.name), file.open() as stream:
            while chunk := stream.read(2**20):
                digest.update(chunk)
        digests.append(digest.digest())
    return hashlib.sha256(b"".join(sorted(digests))).hexdigest()


def _paths(source: str) -> list[str]:
    """A name that exists is itself. Windows and notebooks leave `~` and `*` for the program to expand."""
    if os.path.exists(source):
        return [source]
    if "\0" in source:
        return []
    return sorted(filter(os.path.exists, glob.glob(os.path.expanduser(source), recursive=True)))


def _find_local(
    path: str, file_filter: FileFilter, avoided: Mapping[Identity, str], log: ReadLog
) -> list[SourceFile]:
    if os.path.isdir(path):
        files = list(walk(path, file_filter, avoided, log))
        among = surroundings_of([(name, status.st_size) for name, status in files])
        return with_companions(_source_files(files, among))
    if has_secret_name(os.path.basename(path)):
        log.skip(path, SECRET, warn=True)
        return []
    return _source_files([(path, os.stat(path))], "named")


def _source_files(files: Iterable[tuple[str, os.stat_result]], among: Surroundings) -> list[SourceFile]:
    return [
        SourceFile(path, status.st_size, functools.partial(_open, path), among, _version(status))
        for path, status in files
    ]


def _version(status: os.stat_result) -> int | None:
    return status.st_mtime_ns if stat.S_ISREG(status.st_mode) else None


def _standard_library(reading: Reading, avoided: Mapping[Identity, str]) -> list[SourceFile]:
    file_filter = FileFilter.of(Reading(exclude=(*reading.exclude, "dist-packages/"), gitignore=False))
    files = walk(sysconfig.get_path("stdlib"), file_filter, avoided, ReadLog())
    return _source_files((file for file in files if file[0].endswith(".py")), "code")


def _open(path: str) -> IO[bytes]:
    return open(path, "rb")


def _open_standard_input() -> IO[bytes]:
    if sys.stdin is None or sys.stdin.isatty():
        raise UserError("`-` reads standard input, and nothing is piped in. Try `cat FILE | snug ... -`.")
    return open(os.dup(sys.stdin.fileno()), "rb")
