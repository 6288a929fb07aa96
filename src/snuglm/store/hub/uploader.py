"""The background thread that carries pushes to the hub, in order, through outages."""

import contextlib
import math
import threading
import time
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tenacity import Retrying

from snuglm.core.errors import SnugError
from snuglm.core.events import Notice, Reporter
from snuglm.core.files import remove, sha256_of
from snuglm.core.units import MIB
from snuglm.store.hub.catalog import Catalog
from snuglm.store.hub.manifest import Snapshot, StoredFile
from snuglm.store.hub.retrying import BACK_OFF, patience

# An attempt that neither ends nor fails, as on a hung network drive, counts as an outage once it has
# been slower than this for longer than the patience.
STALLED_BYTES_PER_SECOND = 50e3
STALLED_LATENCIES = 30
# A rate limit that ends this soon is sat out whatever the patience; Hugging Face counts per 5 minutes.
LONGEST_RATE_LIMIT = 330.0
ESTIMATE_MARGIN = 1.5
SHOWS_THROUGHPUT = 4 * MIB  # The time of a smaller upload is mostly round trips.


@dataclass(eq=False)
class Push:
    part: str
    sequence: int
    meta: dict[str, Any]
    pinned: Path
    sizes: dict[str, int]
    expected: Mapping[str, str]
    snapshot: Snapshot | None = None  # Known once the files have been hashed.

    @property
    def nbytes(self) -> int:
        return sum(self.sizes.values())


@dataclass(frozen=True)
class Outage:
    """Uploads that have failed in a row. Times are on the monotonic clock."""

    began: float
    last_failure: float
    quiet_until: float  # The service asked for no request before this.
    needs_user: bool


class Uploader:
    def __init__(self, catalog: Catalog, report: Reporter) -> None:
        self._catalog, self._backend, self._report = catalog, catalog.backend, report
        self._patience = patience(self._backend)
        self._cleaned_parts: set[str] = set()
        self._changed = threading.Condition()  # Guards the queue and the measurements.
        self._queue: list[Push] = []
        self._active: Push | None = None
        self._lost: set[str] = set()  # Parts whose last push will never arrive.
        self._outage: Outage | None = None
        self._flushing_since: float | None = None
        self._stalled_at = math.inf
        self._rates: deque[float] = deque(maxlen=3)
        self._latencies: deque[float] = deque(maxlen=3)
        self._closed = self._warned_of_quota = False
        self._thread = threading.Thread(target=self._work, name="snug-hub", daemon=True)
        self.last_bytes = 0

    def submit(self, push: Push) -> None:
        with self._changed:
            if self._closed:
                remove(push.pinned)
                raise ValueError("The hub is closed.")
            self._lost.discard(push.part)
            self._queue.append(push)
            self.last_bytes = push.nbytes
            self._drop_superseded()
            if self._thread.ident is None:
                self._thread.start()
            self._changed.notify_all()

    def lose(self, part: str, cause: str) -> None:
        self._lost.add(part)
        self._notify(f"The {part} snapshot was not sent to {self._backend.location}: {cause}.")

    def seconds_needed(self, nbytes: int) -> float:
        """Estimated from the slowest of the last few uploads."""
        with self._changed:
            latency = max([self._backend.latency, *self._latencies])
            rate = min(self._rates, default=self._backend.bytes_per_second)
            sizes = [nbytes, *(push.nbytes for push in self._queue)]
            held_back = max(0.0, self._outage.quiet_until - time.monotonic()) if self._outage else 0.0
        return held_back + ESTIMATE_MARGIN * sum(latency + size / rate for size in sizes)

    def flush(self, timeout: float | None) -> bool:
        with self._changed:
            started = self._flushing_since = time.monotonic()
            self._changed.notify_all()
            while self._queue and not self._closed:
                if (left := self._deadline(started, timeout) - time.monotonic()) <= 0:
                    break
                self._changed.wait(min(left, 0.1))
            self._flushing_since = None
            return not self._queue and not self._lost

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()
            # A transfer cannot be interrupted; abandoning it is as safe as a kill.
            self._changed.wait_for(lambda: self._active is None, 0.5)
            for push in self._queue:
                remove(push.pinned)

    def _deadline(self, started: float, timeout: float | None) -> float:
        """When a flush gives up, as things stand."""
        outage = self._outage
        if outage and outage.needs_user and outage.last_failure > started:
            return started
        if timeout is not None:
            return started + timeout
        if self._active:
            return self._stalled_at
        if not outage:
            return math.inf
        since = max(started, outage.began)
        if outage.last_failure < outage.quiet_until < since + LONGEST_RATE_LIMIT:
            return max(since + self._patience, outage.quiet_until + 1)
        return since + self._patience

    def _drop_superseded(self) -> None:
        for push in list(self._queue):
            index = self._queue.index(push)
            parts = [other.part for other in self._queue]
            if push is self._active or push.part not in parts[index + 1 :]:
                continue
            # Another part's push that was asked for in between may rely on this part being there.
            if parts[index + 1] == push.part or push.part in parts[:index]:
                self._queue.remove(push)
                remove(push.pinned)

    def _work(self) -> None:
        while not self._closed:
            Retrying(wait=BACK_OFF, after=self._record_failure, sleep=self._pause)(self._send_next)

    def _send_next(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._queue or self._closed)
            if self._closed:
                return
            push = self._active = self._queue[0]
            slowest = STALLED_LATENCIES * self._backend.latency + push.nbytes / STALLED_BYTES_PER_SECOND
            self._stalled_at = time.monotonic() + slowest + self._patience
        if _intact(push):
            self._upload(push)
        elif not self._closed and push.part not in [later.part for later in self._queue[1:]]:
            self.lose(push.part, "its files were changed or removed while they waited")
        with self._changed:
            remove(push.pinned)
            self._queue.remove(push)
            self._active = self._outage = None
            self._changed.notify_all()

    def _upload(self, push: Push) -> None:
        started, backend = time.monotonic(), self._backend
        if push.snapshot is None:
            files = {path: StoredFile(n, sha256_of(push.pinned / path)) for path, n in push.sizes.items()}
            for path in (path for path, sha256 in push.expected.items() if files[path].sha256 != sha256):
                self.lose(push.part, f"{path} does not match its checksum")
                return
            push.snapshot = Snapshot(push.sequence, push.meta, files)
        if not self._catalog.marker_seen and (warning := self._catalog.prepare()):
            self._notify(warning)
        if push.part not in self._cleaned_parts:  # It may need the space that a killed process left in use.
            self._cleaned_parts.add(push.part)
            with contextlib.suppress(Exception):  # Tried again, and reported, below.
                backend.free_space(push.part)
        sent = self._catalog.add(push.part, push.pinned, push.snapshot)
        try:
            backend.free_space(push.part)
        except Exception as error:  # The snapshot is safe; the next push tries again.
            if not self._warned_of_quota:
                self._warned_of_quota = True
                cause = f"{backend.location}: {backend.describe(error)}"
                self._notify(f"Could not free the space of old uploads in {cause}. Watch its quota.")
        seconds = max(time.monotonic() - started, 1e-3)
        with self._changed:
            if sent >= SHOWS_THROUGHPUT:
                self._rates.append(sent / seconds)
            else:
                self._latencies.append(seconds)
        if self._outage:
            self._notify(f"Uploads to {backend.location} work again.", warning=False)

    def _record_failure(self, state: Any) -> None:
        backend, error = self._backend, state.outcome.exception()
        remedy = backend.remedy(error)
        if not self._outage and not self._closed:
            advice = f"{remedy or ''} Training goes on, and the upload will be tried again.".strip()
            self._notify(f"Could not upload to {backend.location}: {backend.describe(error)}. {advice}")
        backend.reconnect()
        with self._changed:
            now = time.monotonic()
            began = self._outage.began if self._outage else now
            needs_user = remedy is not None or isinstance(error, SnugError)
            self._outage = Outage(began, now, now + backend.retry_after(error), needs_user)
            self._active = None
            self._drop_superseded()
            self._changed.notify_all()

    def _pause(self, seconds: float) -> None:
        with self._changed:
            while (outage := self._outage) and not self._closed:
                if self._flushing_since is not None:  # Someone is waiting, so the pauses start short again.
                    waited = outage.last_failure - self._flushing_since
                    seconds = min(seconds, max(BACK_OFF.multiplier, min(waited, self._patience / 4)))
                if (left := max(outage.last_failure + seconds, outage.quiet_until) - time.monotonic()) <= 0:
                    return
                self._changed.wait(left)

    def _notify(self, text: str, warning: bool = True) -> None:
        with contextlib.suppress(Exception):  # A closed terminal must not end the uploads.
            self._report(Notice(text, warning))


def _intact(push: Push) -> bool:
    try:
        return all((push.pinned / path).stat().st_size == size for path, size in push.sizes.items())
    except OSError:
        return False
