"""The members of zip and tar files, filtered as a folder's files are, and never written to disk."""

import dataclasses
import functools
import io
import stat
import tarfile
from collections.abc import Iterator
from typing import Any

from snuglm.data.read.companions import with_companions
from snuglm.data.read.files import SourceFile, surroundings_of
from snuglm.data.read.filters import RULE_FILE_BYTES, FileFilter, filter_listing, is_rule_file
from snuglm.data.read.formats.base import Unreadable, blame_file
from snuglm.data.read.open_file import OpenFile

_LINK = "a link within an archive"


def is_tar(head: bytes) -> bool:
    try:
        return b"\0" in head[:512] and bool(tarfile.TarInfo.frombuf(head[:512], "utf-8", "replace"))
    except (tarfile.TarError, ValueError):
        return False


def zip_members(file: OpenFile) -> Iterator[SourceFile]:
    assert file.zip is not None
    entries = {}
    for entry in file.zip.infolist():
        path = _clean(entry.filename)
        if stat.S_ISLNK(entry.external_attr >> 16):
            file.log.skip(f"{file.name}/{path}", _LINK)
        elif path and not entry.filename.endswith(("/", "\\")):
            entries[path] = entry
    if any(entry.flag_bits & 1 for entry in entries.values()):
        raise Unreadable(f"{file.name} needs a password. Unpack it first.", "needs a password")
    with blame_file(file.name, "zip"):
        rules = {
            path: file.zip.open(entries[path]).read(RULE_FILE_BYTES) for path in filter(is_rule_file, entries)
        }
    kept = _choose(file, {path: entry.file_size for path, entry in entries.items()}, rules)
    for path, member in kept.items():
        yield dataclasses.replace(member, open=functools.partial(file.zip.open, entries[path]))


def tar_members(file: OpenFile) -> Iterator[SourceFile]:
    """A tar file has no index, so it is read twice: for the names and ignore rules, then for the text."""
    sizes, rules, latest = {}, {}, {}
    with blame_file(file.name, "tar"):
        stream: Any = file.reopen()
        for entry in (archive := tarfile.open(fileobj=stream, mode="r|", encoding="utf-8")):  # noqa: SIM115
            path = _clean(entry.name)
            if path and entry.isfile():
                sizes[path], latest[path] = entry.size, entry.offset  # `tar -u` appends newer copies.
                if is_rule_file(path):
                    rules[path] = archive.extractfile(entry).read(RULE_FILE_BYTES)  # type: ignore[union-attr]
            elif path and not entry.isdir():
                file.log.skip(f"{file.name}/{path}", _LINK)
        for _ in stream.chunks:  # The compression's checksum comes last.
            pass
        kept = _choose(file, sizes, rules)
        stream = file.reopen()
        for entry in (archive := tarfile.open(fileobj=stream, mode="r|", encoding="utf-8")):  # noqa: SIM115
            if (path := _clean(entry.name)) in kept and latest[path] == entry.offset:
                open_member: Any = functools.partial(archive.extractfile, entry)
                yield dataclasses.replace(kept[path], open=open_member)


def _choose(file: OpenFile, sizes: dict[str, int], rules: dict[str, bytes]) -> dict[str, SourceFile]:
    """The members to read, by path. The caller gives each its way to be opened."""
    paths = filter_listing(sizes, rules, file.name, FileFilter.of(file.reading), file.log)
    kept = {path: sizes[path] for path in paths}
    among = file.source.among
    inherited = among == "code" or (among == "named" and len(kept) == 1)
    among = among if inherited else surroundings_of(kept.items())
    members = [SourceFile(f"{file.name}/{path}", size, io.BytesIO, among) for path, size in kept.items()]
    return dict(zip(kept, with_companions(members, file.source.in_program), strict=True))


def _clean(path: str) -> str:
    return "/".join(part for part in path.replace("\\", "/").split("/") if part not in ("", "."))
