"""Verifying what a run depends on before it goes on, and mending that from any sound copy."""

import contextlib
from dataclasses import replace

from snuglm.core.errors import ELSEWHERE, SnugError
from snuglm.core.events import Notice
from snuglm.core.files import Damaged, set_aside
from snuglm.data.tokenizer.tokenizer import Tokenizer
from snuglm.store.checkpoint import Checkpoint
from snuglm.store.metrics import read_metrics
from snuglm.store.record import Position, RunRecord
from snuglm.store.run import RECORD, RunFolder
from snuglm.store.sealed_files import checksums_of
from snuglm.training.method import Method
from snuglm.training.mirror import Mirror


def sound_record(method: Method, checkpoint: Checkpoint | None, mirror: Mirror | None) -> RunRecord | None:
    """With its tokenizer. None if there is no run, or a damaged one that has nothing to lose."""
    run = method.run
    if not run.exists:
        return None
    try:
        record = run.record()
        if checkpoint and not record.tokenizer_files:  # Nothing is written until `sealed`.
            run.check_describes(record, checkpoint)
            _check_unsealed_tokenizer(method, record, mirror)
            return record
        try:
            run.make_whole(record)
        except Damaged:
            if not (checkpoint and mirror and mirror.mend(record, _tokenizer_paths(record))):
                raise
            run.make_whole(record)
    except Damaged as fault:
        if checkpoint is None:
            return None
        raise fault.advising("start again beside it", out=ELSEWHERE) from None
    if checkpoint and mirror:
        _mend_the_rest(method, record, Position(**checkpoint.meta), mirror)
    return record


def _tokenizer_paths(record: RunRecord) -> list[str]:
    return [f"tokenizer/{name}" for name in record.tokenizer_files]


def _check_unsealed_tokenizer(method: Method, record: RunRecord, mirror: Mirror | None) -> None:
    """snuglm 0.1 kept no checksums, and uploaded whatever was there. So its origin counts before its hub."""
    run, original = method.run, method.original_tokenizer(record)
    with contextlib.suppress(SnugError):
        own = Tokenizer.load(run.tokenizer)
        # A base's tokenizer may have changed since. There the fingerprint of the data shows another one.
        if original is None or record.base or own.definition == original.definition:
            return
    if original is None:
        with contextlib.suppress(SnugError):
            if mirror and mirror.mend(record, ["tokenizer/"]) and Tokenizer.load(run.tokenizer):
                return
        raise Damaged(f"{run.tokenizer} is damaged. Put back a copy, or give the run's --init or --hub.")
    if run.tokenizer.exists():
        set_aside(run.tokenizer)
    original.save(run.tokenizer)
    method.report(Notice(f"{run.tokenizer} was damaged, and is made again.", warning=True))


def sealed(run: RunFolder, record: RunRecord) -> RunRecord:
    """A run of snuglm 0.1 gets its checksums once all that can be checked of it has been."""
    if not record.tokenizer_files:
        record = replace(record, tokenizer_files=checksums_of(run.tokenizer))
        run.make_whole(record)
    return record


def _mend_the_rest(method: Method, record: RunRecord, position: Position, mirror: Mirror) -> None:
    run = method.run
    if position.best_step not in (None, position.step):
        best = run.checkpoints.path(position.best_step or 0)
        try:
            Checkpoint.open(best).verify()
        except Damaged:
            mirror.mend(record, [f"checkpoints/{best.name}/"])
    if not (run.folder / "split.json").exists():
        mirror.mend(record, ["split.json"])
    steps = {row["step"] for row in read_metrics(run.metrics)}
    if mirror.held_step == position.step and not steps.issuperset(range(1, position.step + 1)):
        mirror.mend(record, [run.metrics.name])


def mend_record(method: Method, mirror: Mirror) -> None:
    """A checkpoint of snuglm 0.1 has no copy of its run's record, but its hub has."""
    run, theirs = method.run, mirror.record()
    if theirs is None or not run.checkpoints.steps():
        return
    with contextlib.suppress(Damaged):
        own = run.record()
        if own.id != theirs.id or own.experiment == theirs.experiment:
            return
    if (run.folder / RECORD).exists():
        set_aside(run.folder / RECORD)
    run.write_record(theirs)
    method.report(Notice(f"{run.folder / RECORD} was damaged, and is restored from the hub.", warning=True))
