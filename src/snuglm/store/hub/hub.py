"""A hub holds independent parts, each a series of snapshots."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from snuglm.core.events import Notice, Reporter, silent
from snuglm.core.files import PARTIAL, to_plain
from snuglm.store.hub.catalog import Catalog
from snuglm.store.hub.locations import backend_for
from snuglm.store.hub.manifest import Snapshot, unsafe_path
from snuglm.store.hub.pinning import pin
from snuglm.store.hub.restoring import latest, restore
from snuglm.store.hub.retrying import retry
from snuglm.store.hub.uploader import Push, Uploader


class Hub:
    """A folder, `hf://user/repo` or an fsspec URL, with one writer at a time.

    `report` is also called from the uploading thread.
    """

    def __init__(self, location: str, report: Reporter = silent) -> None:
        self._backend = backend_for(location)
        self._catalog = Catalog(self._backend)
        self._uploader = Uploader(self._catalog, report)
        self._report = report
        self.location = self._backend.location

    def check_access(self) -> None:
        """Create the location if need be, and prove that it can be written to."""
        if warning := retry(self._backend, self._report, self._catalog.prepare):
            self._report(Notice(warning, warning=True))

    def latest(self, part: str) -> Snapshot | None:
        """The newest snapshot not known to be damaged, without downloading it. None only if there is none."""
        return latest(self._catalog, _checked(part), self._report)

    def restore(self, part: str, destination: Path, only: tuple[str, ...] = ("",)) -> Snapshot:
        """Put the newest sound snapshot's files under `destination`, or `only` those whose paths begin so.

        Other files there are left alone.
        """
        return restore(self._catalog, _checked(part), destination, self._report, only)

    def is_whole(self, part: str) -> bool:
        """Whether its newest snapshot is there, as far as a listing shows."""
        entries, _ = retry(self._backend, self._report, lambda: self._catalog.listing(_checked(part)))
        return bool(entries) and entries[0].trusted

    def push(
        self,
        part: str,
        root: Path,
        files: Sequence[str],
        meta: dict[str, Any],
        sequence: int,
        expected: Mapping[str, str] | None = None,
    ) -> None:
        """Queue a snapshot of `files`, which are relative to `root` and may be deleted once this returns.

        They are held in a hidden folder inside `root`, which must stay until the upload is over.
        Nothing is sent if a file does not have the SHA-256 that is `expected` of it.
        """
        _checked(part)
        names = dict.fromkeys(Path(name).as_posix() for name in files if PARTIAL not in name)
        if (path := unsafe_path(names)) is not None:
            raise ValueError(f"{path!r} is not a plain relative path.")
        if sequence < 0:
            raise ValueError(f"The sequence {sequence} is negative.")
        meta = json.loads(json.dumps(to_plain(meta)))  # As it will read back, and no longer the caller's.
        try:
            pinned = pin(root, names)
            sizes = {name: (pinned / name).stat().st_size for name in names}
        except OSError as error:
            self._uploader.lose(part, str(error))
        else:
            self._uploader.submit(Push(part, sequence, meta, pinned, sizes, expected or {}))

    @property
    def min_interval(self) -> float:
        """Seconds to leave between periodic pushes. It may grow during a run."""
        return self._backend.min_interval(self._uploader.last_bytes)

    def seconds_needed(self, nbytes: int) -> float:
        """A cautious estimate of the time until a push of this size, made now, is confirmed."""
        return self._uploader.seconds_needed(nbytes)

    def flush(self, timeout: float | None = None) -> bool:
        """Wait for the queue; true if every part's last push is confirmed.

        Without a timeout it waits as long as uploads work, but not through a long outage.
        """
        return self._uploader.flush(timeout)

    def close(self) -> None:
        """Abandon what has not been flushed, and release its files."""
        self._uploader.close()


def _checked(part: str) -> str:
    if not re.fullmatch(r"[a-z][a-z0-9_-]*", part):
        raise ValueError(f"{part!r} is not a valid name for a part.")
    return part
