"""A run's own copy of the model that it began from, where another of our commands could replace that."""

import contextlib
import os
import shutil
from pathlib import Path

from snuglm.core.errors import SnugError
from snuglm.core.events import Notice, Reporter
from snuglm.core.files import PARTIAL, written_aside
from snuglm.store.record import BaseRecord
from snuglm.store.run import RECORD, RunFolder
from snuglm.weights.locate import open_kept_base
from snuglm.weights.stored import MARKER, StoredModel


def keep_base(run: RunFolder, base: StoredModel, recorded: BaseRecord, report: Reporter) -> None:
    """An unfinished run prunes its checkpoints, and an export is replaced by the next one."""
    if base.folder == run.base.resolve() or not (run.base.exists() or _may_be_replaced(base)):
        return
    with contextlib.suppress(SnugError):
        if run.base.exists() and open_kept_base(run.folder, recorded):
            return
    if run.base.exists() and run.checkpoints.steps():
        report(Notice(f"{run.base} is damaged, so it is copied again from {base.name}.", warning=True))
    with written_aside(run.base, folder=True) as folder:
        for path in _files(base):
            link_or_copy(path, folder / path.relative_to(base.folder))


def _may_be_replaced(base: StoredModel) -> bool:
    if base.run:
        return not RunFolder(base.folder).position().done
    return os.path.isabs(base.name) and (base.folder / MARKER).is_file()


def _files(base: StoredModel) -> list[Path]:
    if base.run is None:
        return [path for path in base.folder.iterdir() if path.is_file() and path.suffix != ".gguf"]
    run, checkpoint = RunFolder(base.folder), base.run.checkpoint
    weights = [path for path in checkpoint.folder.iterdir() if not path.name.startswith("state")]
    return [
        *filter(Path.exists, [run.folder / RECORD]),
        *weights,
        *files_in(run.tokenizer),
        *files_in(run.base),
    ]


def files_in(folder: Path) -> list[Path]:
    return [path for path in sorted(folder.rglob("*")) if path.is_file() and PARTIAL not in str(path)]


def link_or_copy(source: Path, target: Path) -> None:
    """Weights and tokens are never changed in place, so they are linked, which takes no room."""
    target.parent.mkdir(parents=True, exist_ok=True)
    if source.suffix in (".safetensors", ".bin") and source.stat().st_size >= 2**20:
        with contextlib.suppress(OSError):  # Not every file system has links.
            os.link(source.resolve(), target)
    if not target.exists():
        shutil.copyfile(source, target)
