"""Lists a hub's snapshots and adds to them. Every step can be repeated after a failure or a kill."""

import contextlib
import json
import re
from dataclasses import dataclass
from pathlib import Path

from snuglm.core.files import Damaged, parse_versioned
from snuglm.store.hub.backend import NOT_A_FILE, Backend
from snuglm.store.hub.manifest import BLOB_NAME, MANIFEST_NAME, VERSION, Snapshot, blob_name, decode, encode

MARKER = "snug-hub.json"
SNAPSHOTS_KEPT = 2
# Everything that is written in a part's folder. Nothing else there is ever deleted.
OWN_NAME = re.compile(rf"{MANIFEST_NAME.pattern}(\.damaged)?|{BLOB_NAME.pattern}")


@dataclass(order=True)
class Entry:
    """A stored manifest. `snapshot` is None if it cannot be read; `fault` is what a listing shows wrong."""

    sequence: int
    revision: int
    name: str
    marked_damaged: bool
    snapshot: Snapshot | None = None
    fault: str | None = None

    @property
    def trusted(self) -> bool:
        return self.fault is None and not self.marked_damaged


class Catalog:
    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.marker_seen = False

    def prepare(self) -> str | None:
        """Prove write access, and leave the marker that tells an empty hub from an absent one."""
        warning = self.backend.prepare()
        if MARKER in self.backend.sizes(""):
            with contextlib.suppress(Damaged):  # Only a newer version matters here.
                parse_versioned(
                    self.backend.read(MARKER), f"{self.backend.location}/{MARKER}", "hub", VERSION
                )
        else:
            self.backend.commit({MARKER: json.dumps({"format": "snuglm-hub", "version": VERSION}).encode()})
        self.marker_seen = True
        return warning

    def listing(self, part: str) -> tuple[list[Entry], dict[str, int]]:
        """A part's manifests, newest first, and the sizes of all its files."""
        sizes = self.backend.sizes(part)
        if self.marker_seen and MARKER not in self.backend.sizes(""):
            raise ConnectionError("its files have disappeared, as when a drive is disconnected")
        entries = [self._read(part, name, sizes) for name in sizes if MANIFEST_NAME.fullmatch(name)]
        if entries and not self.marker_seen:
            self.marker_seen = MARKER in self.backend.sizes("")
        return sorted(entries, reverse=True), sizes

    def _read(self, part: str, name: str, sizes: dict[str, int]) -> Entry:
        sequence, revision = map(int, re.findall(r"\d+", name))
        entry = Entry(sequence, revision, name, marked_damaged=f"{name}.damaged" in sizes)
        place = f"{self.backend.location}/{part}/{name}"
        try:
            if sizes[name] <= 0:
                raise Damaged(f"{place} is empty or is not a plain file.")
            entry.snapshot = decode(self.backend.read(f"{part}/{name}"), place)
            for path, file in entry.snapshot.files.items():
                if sizes.get(blob_name(file.sha256)) != file.size:
                    raise Damaged(f"The stored copy of {path} is missing or cut short.")
        except Damaged as error:
            entry.fault = str(error)
        return entry

    def add(self, part: str, folder: Path, snapshot: Snapshot) -> int:
        """Upload, confirm, then drop older snapshots. Returns the number of bytes sent."""
        entries, sizes = self.listing(part)
        sent = 0
        # It may be there already: a write that reported failure can still have landed.
        if not _find(entries, snapshot):
            sent = self._upload(part, folder, snapshot, entries, sizes)
            entries, sizes = self.listing(part)
        if not (confirmed := _find(entries, snapshot)):
            raise ConnectionError("the upload ended, but its files are not all there")
        newest_revisions = {entry.sequence: entry for entry in reversed(entries) if entry.trusted}
        kept = [confirmed, *sorted(newest_revisions.values())[-SNAPSHOTS_KEPT:]]
        keep = {entry.name for entry in kept} | _blobs(kept)
        old = [name for name in _files(sizes, OWN_NAME) if name not in keep]
        old.sort(key=lambda name: not name.endswith(".json"))  # No manifest may outlive its files.
        self.backend.commit(delete=[f"{part}/{name}" for name in old])
        return sent

    def _upload(
        self, part: str, folder: Path, snapshot: Snapshot, entries: list[Entry], sizes: dict[str, int]
    ) -> int:
        paths = {blob_name(file.sha256): path for path, file in snapshot.files.items()}
        wanted = {blob_name(file.sha256): file.size for file in snapshot.files.values()}
        # On a drive with room for just this upload, the remains of a cut-off one would block it for good.
        if all(entry.snapshot for entry in entries):  # There is no telling what an unreadable one names.
            orphans = _files(sizes, BLOB_NAME) - _blobs(entries) - wanted.keys()
            self.backend.commit(delete=[f"{part}/{blob}" for blob in orphans])
        # A resumed run writes the very same checkpoint again, which must not be matched with a damaged copy.
        suspect = _blobs([entry for entry in entries if entry.marked_damaged])
        missing = [blob for blob, size in wanted.items() if blob in suspect or sizes.get(blob) != size]
        revision = max((e.revision for e in entries if e.sequence == snapshot.sequence), default=0) + 1
        name = f"snapshot-{snapshot.sequence:08d}-{revision}.json"
        put: dict[str, Path | bytes] = {f"{part}/{blob}": folder / paths[blob] for blob in missing}
        put[f"{part}/{name}"] = encode(snapshot)  # Last: a snapshot exists only once its files do.
        stale_marks = [f"{part}/{name}.damaged"] if f"{name}.damaged" in sizes else []
        self.backend.commit(put, delete=stale_marks)
        return sum(wanted[blob] for blob in missing)


def _find(entries: list[Entry], snapshot: Snapshot) -> Entry | None:
    newest = next((entry for entry in entries if entry.sequence == snapshot.sequence), None)
    return newest if newest and newest.trusted and newest.snapshot == snapshot else None


def _files(sizes: dict[str, int], pattern: re.Pattern[str]) -> set[str]:
    return {name for name, size in sizes.items() if size != NOT_A_FILE and pattern.fullmatch(name)}


def _blobs(entries: list[Entry]) -> set[str]:
    snapshots = [entry.snapshot for entry in entries if entry.snapshot]
    return {blob_name(file.sha256) for snapshot in snapshots for file in snapshot.files.values()}
