"""Reading what a hub holds."""

import json
from dataclasses import dataclass

from snuglm.config.files import Damaged
from snuglm.store.hub.backend import Backend
from snuglm.store.hub.manifest import MANIFEST_NAME, VERSION, Snapshot, blob_name, decode, position

MARKER = "snug-hub.json"


@dataclass(frozen=True)
class Entry:
    """A stored manifest. `snapshot` is None if it cannot be read; `fault` is what a listing shows wrong."""

    name: str
    snapshot: Snapshot | None
    fault: str | None
    marked_damaged: bool

    @property
    def trusted(self) -> bool:
        return self.fault is None and not self.marked_damaged

    @property
    def blobs(self) -> set[str]:
        return {blob_name(file.sha256) for file in self.snapshot.files.values()} if self.snapshot else set()


@dataclass(frozen=True)
class Listing:
    sizes: dict[str, int]
    entries: list[Entry]  # Newest first.


class Catalog:
    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self._was_there = False

    def establish(self) -> str | None:
        """Prove write access, and leave the marker that tells an empty hub from an absent one."""
        warning = self.backend.prepare()
        if MARKER not in self.backend.sizes(""):
            self.backend.change({MARKER: json.dumps({"format": "snuglm-hub", "version": VERSION}).encode()})
        self._was_there = True
        return warning

    def establish_once(self) -> str | None:
        return None if self._was_there else self.establish()

    def listing(self, part: str) -> Listing:
        sizes = self.backend.sizes(part)
        if self._was_there and MARKER not in self.backend.sizes(""):
            raise ConnectionError("its files have disappeared, as when a drive is disconnected")
        names = sorted(filter(MANIFEST_NAME.fullmatch, sizes), key=position, reverse=True)
        entries = [self._entry(part, name, sizes) for name in names]
        if entries and not self._was_there:
            self._was_there = MARKER in self.backend.sizes("")
        return Listing(sizes, entries)

    def _entry(self, part: str, name: str, sizes: dict[str, int]) -> Entry:
        place, marked = f"{self.backend.location}/{part}/{name}", f"{name}.damaged" in sizes
        if sizes[name] <= 0:
            return Entry(name, None, f"{place} is empty or is not a plain file.", marked)
        try:
            snapshot = decode(self.backend.read(f"{part}/{name}"), place)
        except Damaged as error:
            return Entry(name, None, str(error), marked)
        for path, file in snapshot.files.items():
            if sizes.get(blob_name(file.sha256)) != file.size:
                return Entry(name, snapshot, f"The stored copy of {path} is missing or cut short.", marked)
        return Entry(name, snapshot, None, marked)
