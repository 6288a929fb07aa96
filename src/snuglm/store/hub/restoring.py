"""Brings a snapshot back. Nothing in the destination changes until every file has been verified."""

import contextlib
import functools
import os
import shutil
from dataclasses import replace
from pathlib import Path

from snuglm.core.errors import SnugError, UserError
from snuglm.core.events import Notice, Progress, Reporter
from snuglm.core.files import Damaged, clear_partials, partial_path, remove, rename, sha256_of
from snuglm.core.units import format_size
from snuglm.store.hub.catalog import Catalog
from snuglm.store.hub.manifest import Snapshot, StoredFile, blob_name
from snuglm.store.hub.retrying import retry

NONE_SOUND = (
    "No {part} snapshot in {location} is sound. {faults} "
    "Put back a copy of the hub, or give another --hub location to start afresh."
)


def latest(catalog: Catalog, part: str, report: Reporter) -> Snapshot | None:
    entries, _ = retry(catalog.backend, report, lambda: catalog.listing(part))
    trusted = [entry for entry in entries if entry.trusted]
    for entry in trusted or entries:
        if entry.snapshot:
            return entry.snapshot
    if not entries:
        return None
    raise Damaged(NONE_SOUND.format(part=part, location=catalog.backend.location, faults=entries[0].fault))


def restore(
    catalog: Catalog, part: str, destination: Path, report: Reporter, only: tuple[str, ...] = ("",)
) -> Snapshot:
    backend = catalog.backend
    entries, _ = retry(backend, report, lambda: catalog.listing(part))
    if not entries:
        raise UserError(f"{backend.location} holds no {part} snapshot. Check the location given to --hub.")
    faults: list[str] = []
    for entry in entries:
        fault = entry.fault
        if entry.snapshot and not fault:
            files = {path: file for path, file in entry.snapshot.files.items() if path.startswith(only)}
            fault = _fetch(catalog, part, replace(entry.snapshot, files=files), destination, report)
            # The mark tells later pushes not to reuse these files. A read-only hub still restores.
            mark = f"{part}/{entry.name}.damaged"
            with contextlib.suppress(Exception):
                if fault and not entry.marked_damaged:
                    backend.commit({mark: fault.encode("utf-8")})
                elif entry.marked_damaged and not fault and files == entry.snapshot.files:
                    backend.commit(delete=[mark])
            if not fault:
                if faults:
                    damage = f"The newest {part} snapshot in {backend.location} is damaged. {faults[0]}"
                    report(Notice(f"{damage} Using snapshot {entry.sequence} instead.", warning=True))
                return entry.snapshot
        faults.append(f"Snapshot {entry.sequence}: {fault}")
    raise Damaged(NONE_SOUND.format(part=part, location=backend.location, faults=" ".join(faults)))


def _fetch(
    catalog: Catalog, part: str, snapshot: Snapshot, destination: Path, report: Reporter
) -> str | None:
    """Restore one snapshot, or say what is wrong with it."""
    destination = Path(os.path.realpath(destination))
    staging = partial_path(destination / "restore" if destination.is_dir() else destination)
    try:
        _refuse_obstacles(snapshot, destination)
        wanted = {
            path: file for path, file in snapshot.files.items() if not _matches(destination / path, file)
        }
        staging.parent.mkdir(parents=True, exist_ok=True)
        clear_partials(staging.parent)
        remove(staging)
        staging.mkdir()
        total, done = sum(file.size for file in wanted.values()), 0
        if total > (free := shutil.disk_usage(staging).free):
            raise SnugError(
                f"Restoring into {destination} needs {format_size(total)}, and {format_size(free)} is free. "
                "Free some space, then run the same command again."
            )
        for path, file in wanted.items():
            report(Progress(f"Restoring {part}", done / (total + 1), path))
            if not _download(catalog, part, file, staging / path, report):
                return f"The stored copy of {path} does not match its checksum."
            done += file.size
        _move_into(staging, destination)
        if wanted:
            report(Progress(f"Restoring {part}", 1, format_size(total)))
    except OSError as error:
        raise SnugError(
            f"Could not restore into {destination}: {error.strerror or error}. "
            "Free some space or fix the permissions, then run the same command again."
        ) from error
    finally:
        remove(staging)
    return None


def _refuse_obstacles(snapshot: Snapshot, destination: Path) -> None:
    for path in snapshot.files:
        target = destination / path
        if Path(os.path.realpath(target)) != target:
            raise UserError(
                f"Restoring {path} would follow a link out of its place in {destination}. "
                "Remove the link, or choose another output folder."
            )
        if target.is_dir() or any(parent.is_file() for parent in target.parents):
            raise UserError(
                f"Something else is in the way of {target}. Move it, or choose another output folder."
            )


def _matches(path: Path, file: StoredFile) -> bool:
    return path.is_file() and path.stat().st_size == file.size and sha256_of(path) == file.sha256


def _download(catalog: Catalog, part: str, file: StoredFile, target: Path, report: Reporter) -> bool:
    target.parent.mkdir(parents=True, exist_ok=True)
    download = functools.partial(catalog.backend.download, f"{part}/{blob_name(file.sha256)}", target)
    for _ in range(2):  # The first copy may have been spoiled on the way.
        retry(catalog.backend, report, download)
        if _matches(target, file):
            with target.open("rb+") as written:
                os.fsync(written.fileno())
            return True
    return False


def _move_into(source: Path, target: Path) -> None:
    """New folders appear whole, and JSON files, which describe the others, appear last."""
    if source.is_dir() and target.is_dir():
        for child in sorted(source.iterdir(), key=lambda path: (path.suffix == ".json", path.is_dir(), path)):
            _move_into(child, target / child.name)
    else:
        rename(source, target)
