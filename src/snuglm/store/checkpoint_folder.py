"""A folder of checkpoints: finding the newest sound one, adding one, and removing old ones."""

import contextlib
import os
import re
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from snuglm.core.errors import SnugError
from snuglm.core.events import Notice, Reporter, silent
from snuglm.core.files import BRIEF_SECONDS, Damaged, clear_partials, partial_path, remove, rename
from snuglm.store.checkpoint import MANIFEST, Checkpoint, lock_file, write_checkpoint

if TYPE_CHECKING:
    from torch import Tensor

KEEP = 2
DAMAGED = "damaged-"


class NoneSound(Damaged):
    """There are checkpoints, and all are damaged."""


class CheckpointFolder:
    def __init__(self, folder: Path, report: Reporter = silent) -> None:
        self.folder, self.report = folder, report

    def path(self, step: int) -> Path:
        return self.folder / f"step-{step:08}"

    def steps(self) -> list[int]:
        names = (re.fullmatch(r"step-(\d{8,})", path.name) for path in self.folder.glob("step-*"))
        return sorted(int(match[1]) for match in names if match)

    def newest(self, *, set_aside: bool = False, weights_only: bool = False) -> Checkpoint | None:
        """The newest checkpoint that verifies; None only if there never was one.

        Only the folder's writer may ask for the damaged ones to be set aside. A reader asks for the weights
        only, and holds what it gets.
        """
        faults: dict[int, Damaged] = {}
        while steps := [step for step in self.steps() if step not in faults]:
            step = steps[-1]
            try:
                checkpoint = Checkpoint.open(self.path(step))
                if weights_only:
                    checkpoint.hold()
                checkpoint.verify(weights_only)
            except Damaged as fault:
                if os.path.lexists(self.path(step)):  # Otherwise it was pruned just now, for a newer one.
                    faults[step] = fault
                continue
            for bad, cause in faults.items():
                where = f" It is set aside as {self.set_aside(bad)}." if set_aside else ""
                self.report(
                    Notice(f"A checkpoint is damaged: {cause}{where} Using step {step}.", warning=True)
                )
            return checkpoint
        if faults or any(self.folder.glob(f"{DAMAGED}*")):
            raise NoneSound(
                f"No checkpoint in {self.folder} is sound. {' '.join(map(str, faults.values()))} "
                "Put back a copy, or start again in another folder; nothing was removed."
            )
        return None

    def set_aside(self, step: int) -> Path:
        target = self.folder / f"{DAMAGED}{step:08}"
        while target.exists():
            target = target.with_name(f"{target.name}+")
        rename(self.path(step), target)
        return target

    def add(
        self,
        step: int,
        tensors: Iterable[tuple[str, "Tensor"]],
        meta: Mapping[str, Any],
        pinned: Collection[int] = (),
        record: dict[str, Any] | None = None,
    ) -> Checkpoint:
        checkpoint = write_checkpoint(self.path(step), step, tensors, meta, record)
        self.prune(pinned)
        return checkpoint

    def prune(self, pinned: Collection[int] = (), keep: int = KEEP) -> None:
        for step in self.steps()[:-keep]:
            if step not in pinned:
                # Renamed first, so that a kill leaves a leftover and not half a checkpoint.
                leftover = partial_path(self.path(step))
                try:
                    with self._unless_read(step) as is_free:
                        if not is_free:
                            continue
                        rename(self.path(step), leftover, BRIEF_SECONDS)
                except OSError:  # As when somebody has it open. The next save tries again.
                    continue
                remove(leftover)

    @contextlib.contextmanager
    def _unless_read(self, step: int) -> Iterator[bool]:
        manifest = self.path(step) / MANIFEST
        if sys.platform == "win32" or not manifest.is_file():
            yield True
        else:
            with manifest.open("rb") as file:
                yield lock_file(file, shared=False)

    def check_writable(self) -> None:
        probe = partial_path(self.folder / "probe")
        try:
            self.folder.mkdir(exist_ok=True)
            probe.write_bytes(b"0")
        except OSError as error:
            raise SnugError(
                f"Cannot write checkpoints to {self.folder}: {error.strerror}. "
                "Free some space or fix the permissions, then run the same command again."
            ) from error
        finally:
            remove(probe)

    def clear_leftovers(self) -> None:
        clear_partials(self.folder, locked=True)
