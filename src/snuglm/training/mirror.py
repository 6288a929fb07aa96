"""A run's copy on a hub. Imports no torch."""

import time
from collections.abc import Callable
from pathlib import Path

from snuglm.core.errors import UserError
from snuglm.core.events import Notice, Reporter
from snuglm.core.files import Damaged, to_plain, written_aside
from snuglm.data.text.shards import MANIFEST, Dataset
from snuglm.store.hub import Hub
from snuglm.store.record import Position, RunRecord
from snuglm.store.run import RECORD, RunFolder


def fetch_data(hub: Hub, folder: Path, report: Reporter) -> bool:
    """Restore prepared data, unless there is some here already."""
    if (folder / MANIFEST).exists() or not hub.latest("data"):
        return False
    if folder.exists() and (not folder.is_dir() or any(path.name[0] != "." for path in folder.iterdir())):
        return False  # Somebody's other files; opening it as data says so.
    report(Notice(f"Restoring the prepared data from {hub.location}."))
    hub.restore("data", folder)
    return True


class Mirror:
    def __init__(self, location: str, run: RunFolder, part: str, report: Reporter) -> None:
        if "://" not in location and Path(location).expanduser().resolve().is_relative_to(
            run.folder.resolve()
        ):
            raise UserError(
                f"--hub {location} is inside --out and would be lost with it. Choose a place outside."
            )
        self.hub, self.run, self.part, self.report = Hub(location, report), run, part, report
        self._pushed_at = -float("inf")
        self._held: tuple[int, bool] | None = None  # The step on the hub, and whether it is the last.

    def _refuse(self, differences: list[str]) -> None:
        if differences:
            raise UserError(
                f"The hub {self.hub.location} holds a different run: {'; '.join(differences)}. "
                "Repeat that run's command, or give another --hub location."
            )

    def catch_up(self, step: int | None, differences: Callable[[RunRecord], list[str]]) -> bool:
        """Restore if the hub is ahead of `step`, the newest sound checkpoint here."""
        snapshot = self.hub.latest(self.part)
        if snapshot is None:
            return False
        try:
            theirs = RunRecord.decode(snapshot.meta["record"])
            position = Position(**snapshot.meta["position"])
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise Damaged(f"{self.hub.location} does not describe a run. Give another --hub.") from error
        self._refuse(differences(theirs))
        if step is not None and theirs.experiment != self.run.record().experiment:
            self._refuse([f"its model or recipe is not that of {self.run.folder}"])
        self._held = (position.step, position.done)
        if step is not None and (step, self.run.position().done) >= self._held:
            return False
        self.report(Notice(f"Restoring step {position.step:,} from {self.hub.location}."))
        own_log = self.run.metrics.read_bytes() if step and self.run.metrics.exists() else b""
        restored = self.hub.restore(self.part, self.run.folder)
        if restored.sequence != snapshot.sequence:
            self._held = None
        if restored.sequence < (step or 0):  # The newer snapshot proved damaged.
            with written_aside(self.run.metrics) as partial:
                partial.write_bytes(own_log)
        return True

    def check_data(self, dataset: Dataset) -> bool:
        """Whether the hub has this data already."""
        snapshot = self.hub.latest("data")
        if snapshot and snapshot.meta.get("fingerprint") != dataset.fingerprint:
            self._refuse([f"its data is not the data in {dataset.folder}"])
        return snapshot is not None

    def push_data(self, dataset: Dataset) -> None:
        self.hub.push("data", dataset.folder, dataset.files(), {"fingerprint": dataset.fingerprint}, 0)

    def push(self, record: RunRecord, position: Position, now: bool = False) -> None:
        """Queue the checkpoint of this position, unless the service wants a longer pause."""
        waited = time.monotonic() - self._pushed_at >= self.hub.min_interval
        if self._held == (position.step, position.done) or not (now or waited):
            return
        run = self.run
        folders = [
            run.tokenizer,
            *(run.checkpoints.path(step) for step in {position.step, position.best_step} if step),
        ]
        paths = [run.folder / RECORD, run.metrics, *(path for folder in folders for path in folder.glob("*"))]
        files = [path.relative_to(run.folder).as_posix() for path in paths if path.is_file()]
        meta = to_plain({"record": record.encode(), "position": position})
        self.hub.push(self.part, run.folder, files, meta, position.step)
        self._pushed_at, self._held = time.monotonic(), (position.step, position.done)

    def finish(self, seconds_left: float | None) -> None:
        # Past a deadline the upload still gets a fair try: being cut off in it does no harm.
        timeout = None if seconds_left is None else max(seconds_left, 2 * self.hub.seconds_needed(0), 5.0)
        if not self.hub.flush(timeout):
            text = (
                f"{self.hub.location} is not up to date. The run is safe here; the same command uploads it."
            )
            self.report(Notice(text, warning=True))
