"""metrics.jsonl: one line for each step, exactly once, however often the run was cut off."""

import contextlib
import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import psutil

from snuglm.core.errors import SnugError
from snuglm.core.files import to_plain, written_aside


def _lines(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each sound line with the offset of its end. A kill can leave half a line."""
    if not path.exists():
        return
    end = 0
    with path.open("rb") as file:
        for line in file:
            end += len(line)
            with contextlib.suppress(ValueError):
                row = json.loads(line)
                if line.endswith(b"\n") and isinstance(row, dict) and isinstance(row.get("step"), int):
                    yield end, row


def read_metrics(path: Path) -> list[dict[str, Any]]:
    return [row for _, row in _lines(path)]


class MetricsLog:
    def __init__(self, path: Path, step: int) -> None:
        """Open the log to continue after `step`, dropping the lines of steps that will be taken again."""
        self.path = path
        kept = max((end for end, row in _lines(path) if row["step"] <= step), default=0)
        with self._explained():
            self.file = path.open("a+b", buffering=0)
            self.file.truncate(kept)

    def write(self, row: Mapping[str, Any]) -> None:
        line = json.dumps(to_plain(row)).encode() + b"\n"
        with self._explained():
            while line:
                line = line[self.file.write(line) :]

    def sync(self) -> None:
        """Called before a save, so that no checkpoint is ahead of the log."""
        with self._explained():
            os.fsync(self.file.fileno())

    def whereabouts(self) -> Path | None:
        """Where the open file is now. None if it was deleted, or another has taken its place."""
        status = os.fstat(self.file.fileno())

        def is_it(path: Path | str) -> bool:
            with contextlib.suppress(OSError):
                return os.path.samestat(status, os.stat(path))
            return False

        if is_it(self.path):
            return self.path
        return next((Path(each.path) for each in psutil.Process().open_files() if is_it(each.path)), None)

    def write_again(self) -> None:
        with self._explained(), self.file as old:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            old.seek(0)
            with written_aside(self.path) as partial:
                partial.write_bytes(old.read())
            self.file = self.path.open("a+b", buffering=0)

    def close(self) -> None:
        self.file.close()

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise SnugError(
                f"Could not write {self.path}: {error.strerror}. "
                "Free some space, then run the same command again."
            ) from error
