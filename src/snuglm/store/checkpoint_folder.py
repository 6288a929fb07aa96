"""A folder of checkpoints: finding the newest sound one, adding one, and removing old ones."""

import re
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from snuglm.core.events import Notice, Reporter, silent
from snuglm.core.files import BRIEF_SECONDS, Damaged, clear_partials, is_held, partial_path, remove, rename
from snuglm.store.checkpoint import Checkpoint, write_checkpoint

if TYPE_CHECKING:
    from torch import Tensor

KEEP = 2
DAMAGED = "damaged-"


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

        Only the folder's writer may ask for the damaged ones to be set aside.
        """
        faults: dict[int, Damaged] = {}
        for step in reversed(self.steps()):
            try:
                checkpoint = Checkpoint.open(self.path(step))
                checkpoint.verify(weights_only)
            except Damaged as fault:
                faults[step] = fault
                continue
            for bad, cause in faults.items():
                where = f" It is set aside as {self.set_aside(bad)}." if set_aside else ""
                self.report(
                    Notice(f"A checkpoint is damaged: {cause}{where} Using step {step}.", warning=True)
                )
            return checkpoint
        if faults or any(self.folder.glob(f"{DAMAGED}*")):
            raise Damaged(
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
    ) -> Checkpoint:
        checkpoint = write_checkpoint(self.path(step), step, tensors, meta)
        self.prune(pinned)
        return checkpoint

    def prune(self, pinned: Collection[int] = (), keep: int = KEEP) -> None:
        for step in self.steps()[:-keep]:
            if step not in pinned:
                # Renamed first, so that a kill leaves a leftover and not half a checkpoint.
                leftover = partial_path(self.path(step))
                try:
                    rename(self.path(step), leftover, BRIEF_SECONDS)
                except OSError as error:
                    if is_held(error):
                        continue  # Somebody is reading it. The next save tries again.
                    raise
                remove(leftover)

    def clear_leftovers(self) -> None:
        clear_partials(self.folder, locked=True)
