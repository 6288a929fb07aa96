"""The members of zip and tar files, screened as a folder's files are, and never written to disk."""

import functools
import io
import tarfile
import zipfile
from collections.abc import Callable, Iterator
from typing import Any

from snuglm.data.formats.base import Unreadable, unpacking
from snuglm.data.formats.streams import Stream
from snuglm.data.screen import CONTROL_BYTES, CONTROL_FILES, Screen
from snuglm.data.tally import Tally
from snuglm.data.trees import Among, Found, kind_of_tree, screen_listing

_LINK = "a link within an archive"


def is_tar(head: bytes) -> bool:
    try:
        return b"\0" in head[:512] and bool(tarfile.TarInfo.frombuf(head[:512], "utf-8", "replace"))
    except (tarfile.TarError, ValueError):
        return False


def zip_members(archive: zipfile.ZipFile, outer: Found, screen: Screen, tally: Tally) -> Iterator[Found]:
    entries = {}
    for entry in archive.infolist():
        path = _clean(entry.filename)
        if entry.external_attr >> 28 == 0o12:
            tally.skip(f"{outer.name}/{path}", _LINK)
        elif path and not entry.filename.endswith(("/", "\\")):
            entries[path] = entry
    if any(entry.flag_bits & 1 for entry in entries.values()):
        raise Unreadable(f"{outer.name} needs a password. Unpack it first.", "needs a password")
    with unpacking(outer.name, "zip"):
        control = {
            path: archive.open(entries[path]).read(CONTROL_BYTES) for path in entries if _controls(path)
        }
    kept = screen_listing(entries, control, outer.name, screen, tally)
    among = _among(outer, [(path, entries[path].file_size) for path in kept])
    for path in kept:
        entry = entries[path]
        yield Found(f"{outer.name}/{path}", entry.file_size, functools.partial(archive.open, entry), among)


def tar_members(restart: Callable[[], Stream], outer: Found, screen: Screen, tally: Tally) -> Iterator[Found]:
    """A tar file has no index, so it is read twice: for the names and ignore rules, then for the text."""
    sizes, control, latest = {}, {}, {}
    stream = restart()
    for path, entry, open_member in _tar_entries(stream, outer.name):
        if entry.isfile():
            sizes[path], latest[path] = entry.size, entry.offset  # `tar -u` appends newer copies.
            if _controls(path):
                with unpacking(outer.name, "tar"):
                    control[path] = open_member().read(CONTROL_BYTES)
        elif not entry.isdir():
            tally.skip(f"{outer.name}/{path}", _LINK)
    while stream.read(io.DEFAULT_BUFFER_SIZE):  # The compression's checksum comes last.
        pass
    kept = set(screen_listing(sizes, control, outer.name, screen, tally))
    among = _among(outer, [(path, sizes[path]) for path in kept])
    for path, entry, open_member in _tar_entries(restart(), outer.name):
        if path in kept and latest[path] == entry.offset:
            yield Found(f"{outer.name}/{path}", entry.size, open_member, among)


def _tar_entries(stream: Any, name: str) -> Iterator[tuple[str, tarfile.TarInfo, Callable[[], Any]]]:
    with unpacking(name, "tar"), tarfile.open(fileobj=stream, mode="r|", encoding="utf-8") as archive:
        for entry in archive:
            if path := _clean(entry.name):
                yield path, entry, functools.partial(archive.extractfile, entry)


def _clean(path: str) -> str:
    return "/".join(part for part in path.replace("\\", "/").split("/") if part not in ("", "."))


def _controls(path: str) -> bool:
    return path.rpartition("/")[2] in CONTROL_FILES


def _among(outer: Found, files: list[tuple[str, int]]) -> Among:
    if outer.among == "named" and len(files) == 1:
        return "named"
    return "code" if outer.among == "code" else kind_of_tree(files)
