"""The stored description of a snapshot, and the names of a part's files."""

import json
import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

from snuglm.config.files import Damaged, parse_versioned, sha256_of_json, to_plain

VERSION = 1
MANIFEST_NAME = re.compile(r"snapshot-(\d+)-(\d+)\.json")
BLOB_NAME = re.compile(r"[0-9a-f]{64}\.bin")
# Everything that is written in a part's folder. Nothing else there is ever deleted.
OWN_NAME = re.compile(rf"{MANIFEST_NAME.pattern}(\.damaged)?|{BLOB_NAME.pattern}")


@dataclass(frozen=True)
class StoredFile:
    size: int
    sha256: str


@dataclass(frozen=True)
class Snapshot:
    """One state of a part. `files` is keyed by relative path."""

    sequence: int
    meta: dict[str, Any]
    files: dict[str, StoredFile]


def blob_name(sha256: str) -> str:
    # Hugging Face keeps *.bin outside git, from where it can be purged.
    return f"{sha256}.bin"


def manifest_name(sequence: int, revision: int) -> str:
    return f"snapshot-{sequence:08d}-{revision}.json"


def position(name: str) -> tuple[int, int]:
    """The sequence and revision in a manifest's name."""
    sequence, revision = re.findall(r"\d+", name)
    return int(sequence), int(revision)


def unsafe_path(paths: Collection[str]) -> str | None:
    """The first path that could leave its folder on any system, or that another path uses as a folder."""
    for path in paths:
        # Windows drops trailing dots and spaces, which makes ".. " the parent too.
        if re.search(r"[\\:\x00-\x1f\ud800-\udfff]", path) or not all(
            p.rstrip(". ") for p in path.split("/")
        ):
            return path
        if any(str(parent) in paths for parent in PurePosixPath(path).parents):
            return path
    return None


def encode(snapshot: Snapshot) -> bytes:
    content = to_plain(snapshot)
    record = {
        "format": "snuglm-hub-snapshot",
        "version": VERSION,
        **content,
        "sha256": sha256_of_json(content),
    }
    return json.dumps(record, indent=1).encode() + b"\n"


def decode(raw: bytes, place: str) -> Snapshot:
    content = parse_versioned(raw, place, "hub-snapshot", VERSION)
    checksum = content.pop("sha256", None)
    try:
        files = {path: StoredFile(file["size"], file["sha256"]) for path, file in content["files"].items()}
        snapshot = Snapshot(content["sequence"], content["meta"], files)
        well_formed = (
            isinstance(snapshot.sequence, int)
            and isinstance(snapshot.meta, dict)
            and all(
                isinstance(f.size, int) and re.fullmatch(r"[0-9a-f]{64}", f.sha256) for f in files.values()
            )
        )
    except (KeyError, TypeError, AttributeError):
        well_formed = False
    if not well_formed:
        raise Damaged(f"{place} has missing or malformed fields.")
    if (path := unsafe_path(files)) is not None:
        raise Damaged(f"{place} names {path!r}, which is outside its run or not a plain relative path.")
    if checksum != sha256_of_json(content):
        raise Damaged(f"{place} does not match its checksum.")
    return snapshot
