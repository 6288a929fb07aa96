"""A run's copy on a hub. Imports no torch."""

import contextlib
import os
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from snuglm.core.errors import SnugError, UserError
from snuglm.core.events import Notice, Reporter
from snuglm.core.files import Damaged, refuse_newer, to_plain, version_needed, written_aside
from snuglm.data.text.shards import Dataset, damage_in, is_unused
from snuglm.store.checkpoint import MANIFEST, Checkpoint
from snuglm.store.hub import Hub
from snuglm.store.hub.manifest import Snapshot
from snuglm.store.record import Position, RunRecord
from snuglm.store.run import RECORD, VERSION, RunFolder
from snuglm.weights.kept_base import files_in


def fetch_data(hub: Hub, folder: Path, report: Reporter, fingerprint: str | None = None) -> bool:
    """Mend prepared data, or restore it; true if it was absent. `fingerprint` is that of the run's data."""
    fault = damage_in(folder, report)
    if fault is None and folder.exists() and not is_unused(folder):
        return False  # Sound, or somebody's other files; opening it as data says so.
    if not (snapshot := hub.latest("data")):
        return False
    with contextlib.suppress(SnugError):
        fingerprint = Dataset(folder).fingerprint
    if fault and fingerprint not in (None, snapshot.meta.get("fingerprint")):
        return False
    report(Notice(f"{fault or ''} Restoring the prepared data from {hub.location}.".strip(), bool(fault)))
    hub.restore("data", folder)
    return fault is None


class Mirror:
    def __init__(self, location: str, run: RunFolder, part: str, report: Reporter) -> None:
        if "://" not in location and Path(location).expanduser().resolve().is_relative_to(
            run.folder.resolve()
        ):
            raise UserError(
                f"--hub {location} is inside --out and would be lost with it. Choose a place outside."
            ).advising("train with no hub", hub=None)
        self.hub, self.run, self.part, self.report = Hub(location, report), run, part, report
        self._pushed_at = -float("inf")
        self._held: tuple[int, bool] | None = None  # The step on the hub, and whether it is the last.

    def _refuse(self, differences: list[str]) -> None:
        if differences:
            raise UserError(
                f"The hub {self.hub.location} holds a different run: {'; '.join(differences)}. "
                "Repeat that run's command, or give another --hub location."
            ).advising("train with no hub", hub=None)

    @property
    def held_step(self) -> int | None:
        return self._held[0] if self._held else None

    def _latest(self) -> tuple[Snapshot, RunRecord, Position] | None:
        snapshot = self.hub.latest(self.part)
        if snapshot is None:
            return None
        try:
            refuse_newer(self.hub.location, "run", snapshot.meta.get("record_version", 1), VERSION)
            return snapshot, RunRecord.decode(snapshot.meta["record"]), Position(**snapshot.meta["position"])
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise Damaged(f"{self.hub.location} does not describe a run. Give another --hub.") from error

    def record(self) -> RunRecord | None:
        with contextlib.suppress(Damaged):
            return found[1] if (found := self._latest()) else None
        return None

    def _files_of(self, record: RunRecord) -> dict[str, str]:
        """The checksums in the newest snapshot, if that is of this run."""
        with contextlib.suppress(Damaged):
            if (found := self._latest()) and found[1].experiment == record.experiment:
                return {path: file.sha256 for path, file in found[0].files.items()}
        return {}

    def mend(self, record: RunRecord, paths: Sequence[str]) -> bool:
        """Restore the files whose paths begin so. False if the hub has none."""
        if not any(path.startswith(tuple(paths)) for path in self._files_of(record)):
            return False
        try:
            self.hub.restore(self.part, self.run.folder, tuple(paths))
        except Damaged:
            return False
        what = self.run.folder / os.path.commonpath(paths)
        self.report(Notice(f"{what} was damaged, and is restored from {self.hub.location}.", warning=True))
        return True

    def fetch_base(self) -> None:
        """The run's own copy of the model that it began from, if the hub has one."""
        with contextlib.suppress(Damaged):  # The model itself may still be as it was.
            if self.hub.latest(f"{self.part}-base"):
                self.hub.restore(f"{self.part}-base", self.run.base)

    def push_base(self, fingerprint: str) -> None:
        """It has just been verified."""
        part, folder = f"{self.part}-base", self.run.base
        meta = {"fingerprint": fingerprint}
        if folder.exists() and not (
            self.hub.is_whole(part) and (held := self.hub.latest(part)) and held.meta == meta
        ):
            self.hub.push(
                part, folder, [path.relative_to(folder).as_posix() for path in files_in(folder)], meta, 0
            )

    def catch_up(self, step: int | None, differences: Callable[[RunRecord], list[str]]) -> bool:
        """Restore if the hub is ahead of `step`, the newest sound checkpoint here."""
        if step is not None and not self.hub.is_whole(self.part) and self.record() is None:
            return False  # Nothing there can be read, and the next upload replaces it.
        if not (found := self._latest()):
            return False
        snapshot, theirs, position = found
        self._refuse(differences(theirs))
        if step is not None and theirs.experiment != self.run.record().experiment:
            self._refuse([f"its model or recipe is not that of {self.run.folder}"])
        self._held = (position.step, position.done)
        if step is not None and (step, self.run.position().done) >= self._held:
            self._held = self._held if self.hub.is_whole(self.part) else None
            return False
        self.report(Notice(f"Restoring step {position.step:,} from {self.hub.location}."))
        own_log = self.run.metrics.read_bytes() if step and self.run.metrics.exists() else b""
        try:
            restored = self.hub.restore(self.part, self.run.folder)
        except Damaged as fault:
            if step is None:
                raise
            self.report(
                Notice(f"{str(fault).partition('. ')[0]}. Using step {step:,}, which is here.", warning=True)
            )
            self._held = None
            return False
        if restored.sequence != snapshot.sequence:
            self._held = None
        if restored.sequence < (step or 0):  # The newer snapshot proved damaged.
            with written_aside(self.run.metrics) as partial:
                partial.write_bytes(own_log)
        return True

    def check_data(self, dataset: Dataset) -> bool:
        """Whether the hub has this data already."""
        try:
            snapshot = self.hub.latest("data")
        except Damaged:
            return False
        if snapshot and snapshot.meta.get("fingerprint") != dataset.fingerprint:
            self._refuse([f"its data is not the data in {dataset.folder}"])
        return self.hub.is_whole("data")

    def push_data(self, dataset: Dataset) -> None:
        meta = {"fingerprint": dataset.fingerprint}
        self.hub.push("data", dataset.folder, dataset.files(), meta, 0, dataset.checksums())

    def push(self, record: RunRecord, position: Position, now: bool = False) -> None:
        """Queue the checkpoint of this position, unless the service wants a longer pause."""
        waited = time.monotonic() - self._pushed_at >= self.hub.min_interval
        if self._held == (position.step, position.done) or not (now or waited):
            return
        run, expected = self.run, {f"tokenizer/{name}": each for name, each in record.tokenizer_files.items()}
        files = [
            RECORD,
            *(name for name in (run.metrics.name, "split.json") if (run.folder / name).is_file()),
        ]
        try:
            for step in filter(None, {position.step, position.best_step}):
                folder = f"checkpoints/{run.checkpoints.path(step).name}"
                if step == position.step or (run.folder / folder).exists():
                    entries = Checkpoint.open(run.folder / folder).files.items()
                    expected |= {f"{folder}/{name}": entry["sha256"] for name, entry in entries}
                    files.append(f"{folder}/{MANIFEST}")
        except Damaged as fault:
            self.report(Notice(f"{fault} It is not uploaded.", warning=True))
            return
        meta = to_plain(
            {"record": record.encode(), "position": position, "record_version": version_needed(record)}
        )
        self.hub.push(self.part, run.folder, [*files, *expected], meta, position.step, expected)
        self._pushed_at, self._held = time.monotonic(), (position.step, position.done)

    def finish(self, seconds_left: float | None) -> None:
        # Past a deadline the upload still gets a fair try: being cut off in it does no harm.
        timeout = None if seconds_left is None else max(seconds_left, 2 * self.hub.seconds_needed(0), 5.0)
        if not self.hub.flush(timeout):
            text = (
                f"{self.hub.location} is not up to date. The run is safe here; the same command uploads it."
            )
            self.report(Notice(text, warning=True))
