"""Puts one snapshot on a hub. Every step can be repeated after a failure or a kill at any point."""

from pathlib import Path

from snuglm.store.hub.catalog import Catalog, Listing
from snuglm.store.hub.manifest import (
    BLOB_NAME,
    OWN_NAME,
    Snapshot,
    blob_name,
    encode,
    manifest_name,
    position,
)

SNAPSHOTS_KEPT = 2


def store(catalog: Catalog, part: str, folder: Path, snapshot: Snapshot) -> int:
    """Upload, confirm, then drop older snapshots. Returns the number of bytes sent."""
    listing, sent = catalog.listing(part), 0
    # It may be there already: a write that reported failure can still have landed.
    name = _find(listing, snapshot)
    if name is None:
        # On a drive with room for just this upload, the remains of a cut-off one would block it for good.
        catalog.backend.change({}, [f"{part}/{blob}" for blob in _orphans(listing, snapshot)])
        missing = _missing(listing, snapshot)
        revisions = [position(e.name)[1] for e in listing.entries if position(e.name)[0] == snapshot.sequence]
        name = manifest_name(snapshot.sequence, max(revisions, default=0) + 1)
        put: dict[str, Path | bytes] = {f"{part}/{blob}": folder / path for blob, path in missing.items()}
        put[f"{part}/{name}"] = encode(snapshot)
        stale_mark = [f"{part}/{name}.damaged"] if f"{name}.damaged" in listing.sizes else []
        catalog.backend.change(put, stale_mark)
        sent = sum(snapshot.files[path].size for path in missing.values())
        listing = catalog.listing(part)
        if _find(listing, snapshot) != name:
            raise ConnectionError("the upload ended, but its files are not all there")
    catalog.backend.change({}, [f"{part}/{old}" for old in _obsolete(listing, name)])
    return sent


def _find(listing: Listing, snapshot: Snapshot) -> str | None:
    same_sequence = (e for e in listing.entries if position(e.name)[0] == snapshot.sequence)
    newest = next(same_sequence, None)
    return newest.name if newest and newest.trusted and newest.snapshot == snapshot else None


def _orphans(listing: Listing, snapshot: Snapshot) -> list[str]:
    """The blobs that neither a stored manifest nor the coming one names."""
    if any(entry.snapshot is None for entry in listing.entries):
        return []  # There is no telling what that one names.
    named = {blob_name(file.sha256) for file in snapshot.files.values()}
    named.update(*(entry.blobs for entry in listing.entries))
    return [n for n, size in listing.sizes.items() if BLOB_NAME.fullmatch(n) and size >= 0 and n not in named]


def _missing(listing: Listing, snapshot: Snapshot) -> dict[str, str]:
    """The blobs to upload, each with a path that has its content."""
    # A resumed run writes the very same checkpoint again, which must not be matched with a damaged copy.
    suspect = {blob for entry in listing.entries if entry.marked_damaged for blob in entry.blobs}
    return {
        blob: path
        for path, file in snapshot.files.items()
        if (blob := blob_name(file.sha256)) in suspect or listing.sizes.get(blob) != file.size
    }


def _obsolete(listing: Listing, confirmed: str) -> list[str]:
    """What may go, manifests first so that none ever names a deleted file."""
    newest_revision: dict[int, str] = {}
    for entry in listing.entries:
        if entry.trusted:
            newest_revision.setdefault(position(entry.name)[0], entry.name)
    keep = {confirmed, *list(newest_revision.values())[:SNAPSHOTS_KEPT]}
    keep |= {blob for entry in listing.entries if entry.name in keep for blob in entry.blobs}
    names = [n for n, size in listing.sizes.items() if OWN_NAME.fullmatch(n) and size >= 0 and n not in keep]
    return sorted(names, key=lambda name: not name.endswith(".json"))
