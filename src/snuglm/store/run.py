"""A run folder: run.json, the tokenizer, metrics.jsonl and the checkpoints."""

import contextlib
import itertools
import json
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from snuglm.core.errors import ELSEWHERE, SnugError, UserError
from snuglm.core.events import Notice, Reporter, silent
from snuglm.core.files import (
    SEAL,
    Damaged,
    clear_partials,
    read_versioned,
    set_aside,
    version_needed,
    write_versioned,
)
from snuglm.core.units import format_size
from snuglm.store.checkpoint import Checkpoint
from snuglm.store.checkpoint_folder import CheckpointFolder
from snuglm.store.record import Position, RunRecord
from snuglm.store.sealed_files import SPARES, SealedFiles

VERSION, SAMPLES_VERSION, OUTCOME_VERSION = 12, 1, 1
RECORD = "run.json"
# What a run cannot do without.
NEEDED = {
    RECORD,
    "data",
    "tokenizer",
    "checkpoints",
    "metrics.jsonl",
    "grown",
    "kept-base",
    "split.json",
    "samples.json",
    SPARES,
}
# What a run folder may hold before run.json is written.
OWN_NAMES = NEEDED | {"chat", "scores", "lost+found"}
# Beside a tokenizer, any of these would change what it does.
TOKENIZER_SETTINGS = {
    "chat_template.jinja",
    "special_tokens_map.json",
    "added_tokens.json",
    "generation_config.json",
}


class RunFolder:
    def __init__(self, folder: Path, report: Reporter = silent) -> None:
        self.report, self._sealed, self._told = report, SealedFiles(), False
        self.move_to(folder)

    def move_to(self, folder: Path) -> None:
        """Follow a folder that was renamed."""
        self.folder, self.checkpoints = folder, CheckpointFolder(folder / "checkpoints", self.report)
        self.tokenizer, self.metrics = folder / "tokenizer", folder / "metrics.jsonl"
        self.scores, self.base = folder / "scores", folder / "kept-base"

    @property
    def exists(self) -> bool:
        return (self.folder / RECORD).is_file() or self._saved_record() is not None

    @property
    def chat(self) -> "RunFolder":
        """The run of the chat stage that `auto --chat` adds."""
        return RunFolder(self.folder / "chat", self.report)

    def record(self) -> RunRecord:
        """That of run.json, unless it is not the run's own: then the copy in the newest checkpoint."""
        path, saved = self.folder / RECORD, self._saved_record()
        try:
            record = self._written_record()
            if saved and (record.id, record.experiment) != (saved.id, saved.experiment):
                raise Damaged(f"{path} is not the record of these checkpoints.")
            if saved and SEAL.encode() not in path.read_bytes():
                raise Damaged(f"{path} has lost its checksum.")
        except Damaged as fault:
            if saved is None:
                raise
            if not self._told:
                self.report(Notice(f"{fault} Using the copy in the newest checkpoint.", warning=True))
            self._told, record = True, saved
        return record

    def _written_record(self) -> RunRecord:
        path = self.folder / RECORD
        try:
            return RunRecord.decode(read_versioned(path, "run", VERSION))
        except ValueError as error:
            raise Damaged(f"{path} is damaged ({error}). Put back a copy of it.") from error

    def _saved_record(self) -> RunRecord | None:
        for step in reversed(self.checkpoints.steps()):
            with contextlib.suppress(Damaged, ValueError):
                stored = Checkpoint.open(self.checkpoints.path(step)).record
                return RunRecord.decode(stored) if stored else None
        return None

    def check_describes(self, record: RunRecord, checkpoint: Checkpoint) -> None:
        """A record of snuglm 0.1 has no checksum to show an edit."""
        saved = {name: tensor.shape for name, tensor in checkpoint.stored_tensors().items()}
        shapes, adapter = record.spec.shapes(), record.recipe.adapter
        if adapter:
            matrices = adapter.adapted(record.spec.matrices())
            shapes = {f"{name}.lora_a": adapter.shapes(*shape)[0] for name, shape in matrices.items()}
            saved = {name: shape for name, shape in saved.items() if name.endswith(".lora_a")}
        if saved != shapes:
            raise Damaged(f"{self.folder / RECORD} does not describe its checkpoint. Put back a copy of it.")

    def check_tokenizer(self, record: RunRecord) -> None:
        """Mend it from its spare copies, or raise Damaged."""
        expected = record.tokenizer_files
        mended, lost = self._sealed.mend(self.tokenizer, expected)
        for name in sorted(TOKENIZER_SETTINGS - expected.keys()) if expected else ():
            if (self.tokenizer / name).exists():
                set_aside(self.tokenizer / name)
                mended.append(name)
        for name in mended:
            text = (
                f"{self.tokenizer / name} was damaged or changed, and is put back as the run began with it."
            )
            self.report(Notice(text, warning=True))
        if lost:
            raise Damaged(f"{self.tokenizer / lost[0]} is missing or damaged. Put back a copy of it.")

    def make_whole(self, record: RunRecord) -> None:
        """For its writer: have a sound record and tokenizer on the disk, with their spares."""
        self.check_tokenizer(record)
        self._sealed.keep_spares(self.tokenizer, record.tokenizer_files.values())
        path = self.folder / RECORD
        with contextlib.suppress(Damaged):
            written = self._written_record()
            if written.experiment == record.experiment and written.id == record.id:
                if written != record or SEAL.encode() not in path.read_bytes():
                    self.write_record(record)
                return
        if path.exists():
            set_aside(path)
        self.write_record(record)

    def write_record(self, record: RunRecord) -> None:
        write_versioned(self.folder / RECORD, "run", version_needed(record), record.encode())

    def position(self) -> Position:
        """Where the newest readable manifest says the run stands. Quick: no tensor is verified."""
        for step in reversed(self.checkpoints.steps()):
            with contextlib.suppress(Damaged):
                return Position(**Checkpoint.open(self.checkpoints.path(step)).meta)
        return Position()

    def model_checkpoint(self) -> Checkpoint:
        """The verified weights that the run stands for: the newest, or once it is done, the best."""
        newest = self.checkpoints.newest(weights_only=True)
        if newest is None:
            raise UserError(f"{self.folder} has no checkpoint yet. Run its training command again.")
        position = Position(**newest.meta)
        if position.done and position.best_step not in (None, newest.step):
            try:
                best = Checkpoint.open(self.checkpoints.path(position.best_step or 0))
                best.verify(weights_only=True)
                return best
            except Damaged as fault:
                self.report(Notice(f"The best checkpoint is damaged: {fault} Using the last.", warning=True))
        return newest

    def samples(self) -> list[dict[str, str]]:
        """Texts generated by the finished model, each with `prompt` and `text`."""
        path = self.folder / "samples.json"
        return read_versioned(path, "samples", SAMPLES_VERSION)["samples"] if path.exists() else []

    def write_samples(self, samples: list[dict[str, str]]) -> None:
        write_versioned(self.folder / "samples.json", "samples", SAMPLES_VERSION, {"samples": samples})

    def outcome(self) -> dict[str, Any] | None:
        """What `tune` found, for the report."""
        path = self.scores / "outcome.json"
        return read_versioned(path, "outcome", OUTCOME_VERSION) if path.exists() else None

    def write_outcome(self, outcome: object) -> None:
        write_versioned(self.scores / "outcome.json", "outcome", OUTCOME_VERSION, outcome)

    def successors(self) -> Iterator[Path]:
        """Names for the runs after this one: for NAME-2, NAME-3 and so on."""
        folder = self.folder.resolve() if self.folder.name in ("", "..") else self.folder
        stem = re.sub(r"-\d{1,2}\Z", "", folder.name)
        first = int(folder.name[len(stem) + 1 :] or 1) + 1
        return (folder.with_name(f"{stem}-{number}") for number in itertools.count(first))

    def unused_sibling(self) -> Path:
        return next(name for name in self.successors() if not name.exists())

    def check_unclaimed(self) -> None:
        """Refuse to start a run among somebody's other files."""
        if self.folder.exists() and not self.folder.is_dir():
            raise UserError(f"--out {self.folder} is a file. Name a folder for the run.").advising(
                "use another", out=ELSEWHERE
            )
        if self.exists or not self.folder.exists():
            return
        if self.checkpoints.steps():
            raise Damaged(
                f"{self.folder} has checkpoints but no {RECORD}. Put it back, or choose another --out."
            ).advising("start again beside it", out=ELSEWHERE)
        other = sorted(p.name for p in self.folder.iterdir() if p.name not in OWN_NAMES and p.name[0] != ".")
        if other:
            raise UserError(
                f"--out {self.folder} is not a run and already holds {json.dumps(other[0])}. "
                "Choose a new or empty folder."
            ).advising("use another", out=ELSEWHERE)

    @contextlib.contextmanager
    def locked(self, name: str = ".lock") -> Iterator[None]:
        """Be the run's only writer. The system holds the lock, so it dies with its process."""
        lock = FileLock(self.folder / name)
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            # A killed process takes a moment to let go.
            lock.acquire(timeout=1.5)
        except Timeout as error:
            raise UserError(
                f"Another process is already running in {self.folder} and holds its lock. "
                "Stop it, or choose another --out."
            ).advising("start a second run", out=ELSEWHERE) from error
        except OSError as error:
            raise UserError(
                f"Cannot write to --out {self.folder}: {error.strerror}. Choose another."
            ) from error
        try:
            clear_partials(self.folder)
            yield
        finally:
            lock.release()

    def check_space(self, checkpoint_bytes: int, copies: int) -> None:
        """`copies` checkpoints must fit at once, counting those already there."""
        self.checkpoints.check_writable()
        needed = checkpoint_bytes * max(1, copies - len(self.checkpoints.steps()))
        free = shutil.disk_usage(self.folder).free
        if free < needed:
            raise SnugError(
                f"Not enough disk space in {self.folder}: {format_size(free)} is free, and checkpoints need "
                f"{format_size(needed)} more ({format_size(checkpoint_bytes)} each). "
                "Free some space, or choose an --out on a larger volume."
            )
