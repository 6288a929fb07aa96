"""The background thread that carries pushes to the hub, in order, through outages."""

import contextlib
import math
import threading
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from snuglm.config.errors import SnugError
from snuglm.config.events import Notice, Report
from snuglm.config.files import remove, sha256_of
from snuglm.store.hub.catalog import Catalog
from snuglm.store.hub.manifest import Snapshot, StoredFile
from snuglm.store.hub.retrying import back_off, patience
from snuglm.store.hub.speed import Speed
from snuglm.store.hub.storing import store

# An attempt that neither ends nor fails, as on a hung network drive, counts as an outage once it has
# been slower than this for longer than the patience.
STALLED_BYTES_PER_SECOND = 50e3
STALLED_LATENCIES = 30
# A rate limit that ends this soon is sat out whatever the patience; Hugging Face counts per 5 minutes.
LONGEST_RATE_LIMIT = 330.0


@dataclass(eq=False)
class Job:
    part: str
    sequence: int
    meta: dict[str, Any]
    pinned: Path
    sizes: dict[str, int]
    snapshot: Snapshot | None = None  # Known once the files have been hashed.

    @property
    def nbytes(self) -> int:
        return sum(self.sizes.values())


class Uploader:
    def __init__(self, catalog: Catalog, report: Report) -> None:
        self._catalog, self._backend, self._report = catalog, catalog.backend, report
        self._patience = patience(self._backend)
        self._speed = Speed(self._backend)
        self._swept: set[str] = set()
        self._changed = threading.Condition()  # Guards everything below.
        self._queue: list[Job] = []
        self._active: Job | None = None
        self._lost: set[str] = set()  # Parts whose last push will never arrive.
        self._failures = 0  # In a row.
        self._failed_at = -math.inf
        self._hopeless = False  # The last failure needs the user, not time.
        self._next_try = self._quiet_until = self._stalled_at = 0.0
        self._closed = self._warned_untidy = False
        self._thread: threading.Thread | None = None
        self.last_bytes = 0

    def submit(self, job: Job) -> None:
        with self._changed:
            if self._closed:
                remove(job.pinned)
                raise ValueError("The hub is closed.")
            self._lost.discard(job.part)
            self._queue.append(job)
            self.last_bytes = job.nbytes
            self._drop_superseded()
            if self._thread is None:
                self._thread = threading.Thread(target=self._work, name="snug-hub", daemon=True)
                self._thread.start()
            self._changed.notify_all()

    def lose(self, part: str, cause: str) -> None:
        with self._changed:
            self._lost.add(part)
        self._tell(f"The {part} snapshot was not sent to {self._backend.location}: {cause}.", warning=True)

    def seconds_needed(self, nbytes: int) -> float:
        with self._changed:
            queued = sum(job.nbytes for job in self._queue)
            held_back = max(0.0, self._quiet_until - time.monotonic())
            return held_back + self._speed.seconds(nbytes + queued, len(self._queue) + 1)

    def flush(self, timeout: float | None) -> bool:
        with self._changed:
            started = progressed = time.monotonic()
            deadline = math.inf if timeout is None else started + timeout
            while self._queue and not self._closed:
                now = time.monotonic()
                if not self._failures:
                    progressed = now
                self._hurry(started)
                refused = self._failures and self._hopeless and self._failed_at > started
                if now >= deadline or refused or (timeout is None and now > self._give_up_at(progressed)):
                    break
                self._changed.wait(min(0.1, deadline - now))
            return not self._queue and not self._lost

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        if self._thread is not None:
            self._thread.join(0.5)  # A transfer cannot be interrupted; abandoning it is as safe as a kill.
        with self._changed:
            for job in self._queue:
                remove(job.pinned)

    def _hurry(self, waiting_since: float) -> None:
        """Cut short the long pauses of a long outage, now that someone is waiting."""
        pause = max(back_off(1), min(self._patience / 4, self._failed_at - waiting_since))
        next_try = max(self._failed_at + pause, self._quiet_until)
        if next_try < self._next_try:
            self._next_try = next_try
            self._changed.notify_all()

    def _give_up_at(self, progressed: float) -> float:
        if self._active is not None:
            return self._stalled_at
        if not self._failures:
            return math.inf
        if self._failed_at < self._quiet_until < progressed + LONGEST_RATE_LIMIT:
            return max(progressed + self._patience, self._quiet_until + 1)
        return progressed + self._patience

    def _drop_superseded(self) -> None:
        for job in list(self._queue):
            index = self._queue.index(job)
            parts = [other.part for other in self._queue]
            if job is self._active or job.part not in parts[index + 1 :]:
                continue
            # Another part's push that was asked for in between may rely on this part being there.
            if parts[index + 1] == job.part or job.part in parts[:index]:
                self._queue.remove(job)
                remove(job.pinned)

    def _work(self) -> None:
        while job := self._take():
            try:
                self._upload(job)
            except Exception as error:
                self._fail(error)
            else:
                with self._changed:
                    remove(job.pinned)
                    self._queue.remove(job)
                    self._active, self._failures, self._next_try = None, 0, 0.0
                    self._changed.notify_all()

    def _take(self) -> Job | None:
        with self._changed:
            while not self._closed:
                now = time.monotonic()
                if self._queue and now >= self._next_try:
                    job = self._active = self._queue[0]
                    slowest = (
                        STALLED_LATENCIES * self._backend.latency + job.nbytes / STALLED_BYTES_PER_SECOND
                    )
                    self._stalled_at = now + slowest + self._patience
                    return job
                self._changed.wait(self._next_try - now if self._queue else None)
            return None

    def _upload(self, job: Job) -> None:
        started = time.monotonic()
        if not self._intact(job):
            with self._changed:
                superseded = any(other.part == job.part for other in self._queue[1:])
                if self._closed:
                    raise ConnectionAbortedError("the hub was closed")
            if not superseded:
                self.lose(job.part, "its files were changed or removed while they waited")
            return
        if job.snapshot is None:
            files = {path: StoredFile(size, sha256_of(job.pinned / path)) for path, size in job.sizes.items()}
            job.snapshot = Snapshot(job.sequence, job.meta, files)
        if warning := self._catalog.establish_once():
            self._tell(warning, warning=True)
        if job.part not in self._swept:  # This upload may need the space that a killed process left in use.
            self._swept.add(job.part)
            with contextlib.suppress(Exception):  # Tried again, and reported, below.
                self._backend.tidy(job.part)
        sent = store(self._catalog, job.part, job.pinned, job.snapshot)
        self._tidy(job.part)
        with self._changed:
            self._speed.record(sent, time.monotonic() - started)
        if self._failures:
            self._tell(f"Uploads to {self._backend.location} work again.")

    def _intact(self, job: Job) -> bool:
        try:
            return all((job.pinned / path).stat().st_size == size for path, size in job.sizes.items())
        except OSError:
            return False

    def _tidy(self, part: str) -> None:
        try:
            self._backend.tidy(part)
        except Exception as error:  # The snapshot is safe; the next push tries again.
            if not self._warned_untidy:
                self._warned_untidy = True
                text = f"Could not free the space of old uploads in {self._backend.location}"
                self._tell(f"{text}: {self._backend.describe(error)}. Watch its quota.", warning=True)

    def _fail(self, error: Exception) -> None:
        backend = self._backend
        remedy = backend.remedy(error)
        if not self._failures and not self._closed:
            advice = f"{remedy or ''} Training goes on, and the upload will be tried again.".strip()
            self._tell(f"Could not upload to {backend.location}: {backend.describe(error)}. {advice}", True)
        backend.reset()
        with self._changed:
            self._active, self._failed_at = None, time.monotonic()
            self._failures += 1
            self._hopeless = remedy is not None or isinstance(error, SnugError)
            self._quiet_until = self._failed_at + backend.wait_asked(error)
            self._next_try = max(self._failed_at + back_off(self._failures), self._quiet_until)
            self._drop_superseded()
            self._changed.notify_all()

    def _tell(self, text: str, warning: bool = False) -> None:
        with contextlib.suppress(Exception):  # A closed terminal must not end the uploads.
            self._report(Notice(text, warning))
