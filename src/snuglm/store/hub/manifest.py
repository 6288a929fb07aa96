"""The stored description of a snapshot, and the names of a part's files."""

import json
import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Annotated, Any

import msgspec

from snuglm.core.files import Damaged, parse_versioned, sha256_of_json, to_plain

VERSION = 1
MANIFEST_NAME = re.compile(r"snapshot-\d+-\d+\.json")  # The sequence, then the revision.
BLOB_NAME = re.compile(r"[0-9a-f]{64}\.bin")
UNSAFE_CHARACTER = re.compile(r"[\\:\x00-\x1f\ud800-\udfff]")


@dataclass(frozen=True)
class StoredFile:
    size: int
    sha256: Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{64}\Z")]


@dataclass(frozen=True)
class Snapshot:
    """One state of a part. `files` is keyed by relative path, with "/" on every system."""

    sequence: int
    meta: dict[str, Any]
    files: dict[str, StoredFile]


def blob_name(sha256: str) -> str:
    # Hugging Face keeps *.bin outside git, from where it can be purged.
    return f"{sha256}.bin"


def unsafe_path(paths: Collection[str]) -> str | None:
    """The first path that could leave its folder on any system, or that another path uses as a folder."""
    for path in paths:
        # Windows drops trailing dots and spaces, which makes ".. " the parent too.
        leaves = UNSAFE_CHARACTER.search(path) or not all(name.rstrip(". ") for name in path.split("/"))
        if leaves or any(str(parent) in paths for parent in PurePosixPath(path).parents):
            return path
    return None


def encode(snapshot: Snapshot) -> bytes:
    content = to_plain(snapshot)
    heading = {"format": "snuglm-hub-snapshot", "version": VERSION}
    return json.dumps(heading | content | {"sha256": sha256_of_json(content)}, indent=1).encode() + b"\n"


def decode(raw: bytes, place: str) -> Snapshot:
    content = parse_versioned(raw, place, "hub-snapshot", VERSION)
    checksum = content.pop("sha256", None)
    try:
        snapshot = msgspec.convert(content, Snapshot)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise Damaged(f"{place} has missing or malformed fields.") from error
    if (path := unsafe_path(snapshot.files)) is not None:
        raise Damaged(f"{place} names {path!r}, which is outside its run or not a plain relative path.")
    if checksum != sha256_of_json(content):
        raise Damaged(f"{place} does not match its checksum.")
    return snapshot
