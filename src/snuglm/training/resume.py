"""Finding out which run a command means: a new one, or one to continue from here or from a hub."""

import contextlib
import secrets
import time
from dataclasses import dataclass, replace

from snuglm.config.settings import given_values
from snuglm.core.errors import ELSEWHERE, UserError
from snuglm.core.events import Notice
from snuglm.core.files import Damaged, remove, to_plain
from snuglm.core.units import format_duration
from snuglm.plan.fitting import Machine
from snuglm.plan.memory import stored_bytes
from snuglm.plan.planner import Planner
from snuglm.store.checkpoint import Checkpoint
from snuglm.store.checkpoint_folder import KEEP, NoneSound
from snuglm.store.record import BaseRecord, Position, RunRecord
from snuglm.store.sealed_files import checksums_of
from snuglm.training.integrity import mend_record, sealed, sound_record
from snuglm.training.method import Method
from snuglm.training.mirror import Mirror, fetch_data
from snuglm.weights.kept_base import keep_base
from snuglm.weights.locate import open_kept_base


@dataclass(frozen=True)
class RunState:
    record: RunRecord
    position: Position
    checkpoint: Checkpoint | None = None
    predicted_tokens_per_second: float | None = None


def start_or_resume(method: Method, machine: Machine, mirror: Mirror | None) -> RunState:
    """Called by the leader, which holds the run's lock."""
    run, job = method.run, method.job
    try:
        checkpoint = _newest_checkpoint(method, mirror)
    except NoneSound as fault:
        raise fault.advising("start again beside it", out=ELSEWHERE) from None
    record = sound_record(method, checkpoint, mirror)
    if record and checkpoint:
        method.record = record
        _check_named(method, record, checkpoint)
    if record and (differences := method.differences(record)):
        if checkpoint:
            raise _different(method, record, differences)
        record = None
    if job.run.resume and not checkpoint:
        raise UserError(
            f"--resume found nothing to continue in {run.folder}. Check --out, or drop --resume."
        ).advising("start it", resume=None)
    hub_lacks_data = mirror and method.data_folder and not mirror.check_data(method.dataset)
    if run.exists and not checkpoint:
        method.report(Notice(f"{run.folder} has no checkpoint yet, so training starts from the first step."))

    position = Position(**checkpoint.meta) if checkpoint else Position()
    if record and checkpoint:
        method.record = record = sealed(run, record)
    if record and checkpoint and (amended := method.amended(record, position)) != record:
        run.write_record(record := amended)
    if record and position.done:
        state = RunState(record, position, checkpoint)
    else:
        state = _planned(method, machine, record, position, checkpoint)
        size = sum(stored_bytes(state.record.spec, state.record.recipe))
        copies = KEEP + 1  # One more is being written.
        if state.record.keep_best:
            copies += 1
        if mirror:
            copies += 1
        run.check_space(size, copies)
        if state.record != record:
            run.write_record(state.record)
            run.make_whole(state.record)
        _announce(method, state, record)
    if state.record.base and (base := method.base_if_present):
        keep_base(run, base, state.record.base, method.report)
        if mirror:
            mirror.push_base(state.record.base.fingerprint)
    if mirror and hub_lacks_data:
        mirror.push_data(method.dataset)
    return state


def _check_named(method: Method, record: RunRecord, checkpoint: Checkpoint) -> None:
    """A run with all its weights goes on without the model that it began from, but a slip is named."""
    init, done = method.job.init, Position(**checkpoint.meta).done
    needed = method.judged_apart or (record.recipe.adapter and not done)
    if init and record.base and method.base_if_present is None:
        is_a_slip = done and record.named is not None and init not in (*record.named, record.base.name)
        if needed or is_a_slip:
            method.base  # noqa: B018  Raises the cause.
        method.report(
            Notice(f"--init {init} cannot be opened; the run goes on from its own weights.", warning=True)
        )


def _different(method: Method, record: RunRecord, differences: list[str]) -> UserError:
    run, resolved = method.run, method.resolved
    error = UserError(
        f"{run.folder} holds a different run: {'; '.join(differences)}. Repeat its command to "
        "continue it, or choose another --out."
    )
    flags = [each.split()[0].removeprefix("--").replace("-", "_") for each in differences]
    if resolved.hub_part != "run":
        return error.advising("tune it anew in another folder", **resolved.extension(run.folder.parent))
    if set(flags) <= {"steps", "minutes", "epochs"}:
        error.advising(
            "train its model for that much longer",
            **resolved.extension(run.folder) | {"seed": record.recipe.seed + 1},
        )
    elif set(flags) <= resolved.asked.values.keys() - {"init", "reward"}:
        error.advising("continue it as it is", **dict.fromkeys(flags))
    return error.advising("start a new run", out=ELSEWHERE)


def _newest_checkpoint(method: Method, mirror: Mirror | None) -> Checkpoint | None:
    run = method.run
    run.checkpoints.clear_leftovers()
    if mirror is None:
        run.check_unclaimed()
        return run.checkpoints.newest(set_aside=True)
    if not method.resolved.supervised:
        mirror.hub.check_access()
    mend_record(method, mirror)
    if method.data_folder:
        begun = method.begun()
        fetch_data(mirror.hub, method.data_folder, method.report, begun.data_fingerprint if begun else None)

    def differences(theirs: RunRecord) -> list[str]:
        if theirs.base and not open_kept_base(run.folder, theirs.base):
            mirror.fetch_base()
        with contextlib.suppress(Damaged):  # Before the method reads its rows with a damaged tokenizer.
            sound_record(method, checkpoint, mirror)
        method.record = theirs
        try:
            return method.differences(theirs)
        finally:
            del method.record

    checkpoint = None
    try:
        run.check_unclaimed()
        checkpoint = run.checkpoints.newest(set_aside=True)
    except Damaged:
        if not mirror.catch_up(None, differences):
            raise
        return run.checkpoints.newest(set_aside=True)
    if mirror.catch_up(checkpoint.step if checkpoint else None, differences):
        return run.checkpoints.newest(set_aside=True)
    return checkpoint


def _planned(
    method: Method,
    machine: Machine,
    record: RunRecord | None,
    position: Position,
    checkpoint: Checkpoint | None,
) -> RunState:
    job, resolved = method.job, method.resolved
    flags = replace(job.execution, compile=False) if method.uncompiled_because else job.execution
    if not method.can_shard:
        flags = replace(flags, shard=False)
    spent = time.time() - resolved.started + resolved.reserved_seconds
    planner = Planner(
        job.recipe, flags, machine, spent, resolved.supervised, stored_dtype=method.stored_dtype
    )
    signature = f"{machine.hardware.signature}, processes: {machine.nproc}"
    asked = to_plain(given_values(job.execution))
    others = {*asked, *given_values(job.run), "data", "val"}
    learning = to_plain({name: value for name, value in given_values(job).items() if name not in others})
    learning |= method.recorded_values()
    # Until there is a checkpoint, a flag that is left out is meant to be undone.
    stands = record and (checkpoint or record.learning_flags == learning)
    if record and stands and (record.machine, record.execution_flags) == (signature, asked):
        return RunState(record, position, checkpoint)
    if record and checkpoint:
        steps_left = round(record.planned_steps * (1 - position.progress))
        recipe = replace(method.step_recipe(record), whitened=False)  # That pass is behind it.
        planner = replace(planner, mostly_shared=method.mostly_shared(record.recipe.context))
        planner = replace(planner, usual_share=method.usual_share(record.recipe.context, record.spec))
        plan = planner.resumed(record.spec, recipe, steps_left)
        planner.require_fit(plan, begun=True)
        kept = {name: why for name, why in record.reasons.items() if name not in vars(job.execution)}
        record = replace(record, execution=plan.execution, machine=signature, execution_flags=asked)
        return RunState(replace(record, reasons=kept | plan.reasons), position, checkpoint)

    new, base = method.plan(planner), method.base
    planner.require_fit(new.plan)
    remove(method.run.tokenizer)
    new.tokenizer.save(method.run.tokenizer)
    record = RunRecord(
        id=secrets.token_hex(8),
        method=method.name,
        spec=new.plan.spec,
        recipe=replace(new.plan.recipe, context=new.context),
        data_fingerprint=new.data_fingerprint,
        base=BaseRecord(base.name, base.fingerprint, base.native, base.stop_ids) if base else None,
        planned_steps=new.plan.steps,
        epochs=new.epochs,
        keep_best=new.keep_best,
        execution=new.plan.execution,
        machine=signature,
        execution_flags=asked,
        learning_flags=learning,
        reasons=new.plan.reasons,
        named=resolved.named,
    )
    method.record = record
    method.inherited().save(method.run.tokenizer)
    reasons = record.reasons | method.later_reasons(new.plan, machine.hardware)
    record = replace(record, reasons=reasons, tokenizer_files=checksums_of(method.run.tokenizer))
    remove(method.run.base)
    return RunState(record, position, None, new.plan.tokens_per_second)


def _announce(method: Method, state: RunState, earlier: RunRecord | None) -> None:
    record, recipe, flags, report = state.record, state.record.recipe, method.job.execution, method.report
    if state.checkpoint:
        report(Notice(f"Continuing {method.run.folder} from step {state.position.step:,}."))
    else:
        parts = [
            f"{'at most ' * bool(recipe.ends_early)}{recipe.steps:,} steps"
            if recipe.steps
            else format_duration(60 * (recipe.minutes or 0)),
            f"batch {method.describe_batch(recipe)}",
            recipe.describe_rates(),
            recipe.adapter.describe() if recipe.adapter else None,
            "bf16 weights" if recipe.weights_dtype == "bf16" else None,
            f"frozen weights in {recipe.base_dtype}" if recipe.base_dtype else None,
        ]
        report(Notice(f"Model: {record.spec.describe()}"))
        report(Notice(f"Recipe: {', '.join(filter(None, parts))}"))
    report(Notice(f"Execution: {record.execution.describe(recipe.batch_size)}"))
    for name, why in record.reasons.items():
        if not earlier or earlier.reasons.get(name) != why:
            report(Notice(f"  {name.replace('_', '-'):16}{why}"))
    if flags.shard and record.execution.nproc == 1:
        report(Notice("--shard has no effect with one process. Add --nproc."))
    if flags.compile and method.uncompiled_because:
        report(Notice(f"Running uncompiled: {method.uncompiled_because}."))
