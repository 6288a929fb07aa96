"""Finding out which run a command means: a new one, or one to continue from here or from a hub."""

import secrets
import time
from dataclasses import dataclass, replace

from snuglm.config.errors import UserError
from snuglm.config.events import Notice, Report
from snuglm.config.files import Damaged, remove, to_plain
from snuglm.config.recipe import RecipeFlags
from snuglm.config.settings import given_values, settings_of
from snuglm.config.shape import Shape
from snuglm.config.units import format_duration
from snuglm.plan.fitting import Machine
from snuglm.plan.memory import stored_bytes
from snuglm.plan.planner import Planner
from snuglm.store.checkpoint import Checkpoint
from snuglm.store.record import Origin, Position, RunRecord
from snuglm.store.shelf import KEEP
from snuglm.training.mirror import Mirror, fetch_data
from snuglm.training.result import Conditions
from snuglm.training.stages import Pretraining, Stage, Tuning

LEARNING_FLAGS = {item.name for group in (Shape, RecipeFlags) for item in settings_of(group)}
LEARNING_FLAGS |= {"init", "epochs", "lora_rank"}


@dataclass(frozen=True)
class Opened:
    record: RunRecord
    position: Position
    checkpoint: Checkpoint | None = None
    predicted_tokens_per_second: float | None = None


def open_run(
    stage: Stage, machine: Machine, mirror: Mirror | None, conditions: Conditions, report: Report
) -> Opened:
    """Called by the leader, which holds the run's lock."""
    run, job = stage.run, stage.job
    checkpoint = _newest_checkpoint(stage, mirror, report)
    record = run.record() if run.exists else None
    if record and (differences := stage.differences(record)):
        if checkpoint:
            raise UserError(
                f"{run.folder} holds a different run: {'; '.join(differences)}. Repeat its command to "
                f"continue it, or choose another --out; --init {run.folder} starts from its weights."
            )
        record = None
    if job.run.resume and not checkpoint:
        raise UserError(f"--resume found nothing to continue in {run.folder}. Check --out, or drop --resume.")
    unsent = isinstance(stage, Pretraining) and mirror and not mirror.check_data(stage.dataset)
    if run.exists and not checkpoint:
        report(Notice(f"{run.folder} has no checkpoint yet, so training starts from the first step."))

    position = Position(**checkpoint.meta) if checkpoint else Position()
    if record and position.done:
        opened = Opened(record, position, checkpoint)
    else:
        opened = _planned(stage, machine, conditions, record, position, checkpoint)
        size = sum(stored_bytes(opened.record.spec, opened.record.recipe))
        run.check_space(size, KEEP + 1 + opened.record.keep_best + bool(mirror))
        if opened.record != record:
            run.write_record(opened.record)
        _announce(stage, opened, record, report)
    if unsent and mirror and isinstance(stage, Pretraining):
        mirror.push_data(stage.dataset)
    return opened


def _newest_checkpoint(stage: Stage, mirror: Mirror | None, report: Report) -> Checkpoint | None:
    run = stage.run
    run.shelf.clear_leftovers()
    if mirror is None:
        run.check_unclaimed()
        return run.shelf.newest(set_aside=True)
    mirror.hub.check_access()
    if isinstance(stage, Pretraining):
        fetch_data(mirror.hub, stage.job.data, report)
    try:
        run.check_unclaimed()
        checkpoint = run.shelf.newest(set_aside=True)
    except Damaged:
        if not mirror.catch_up(None, stage.differences):
            raise
        return run.shelf.newest(set_aside=True)
    if mirror.catch_up(checkpoint.step if checkpoint else None, stage.differences):
        return run.shelf.newest(set_aside=True)
    return checkpoint


def _planned(
    stage: Stage,
    machine: Machine,
    conditions: Conditions,
    record: RunRecord | None,
    position: Position,
    checkpoint: Checkpoint | None,
) -> Opened:
    job = stage.job
    flags = replace(job.execution, compile=False) if isinstance(stage, Tuning) else job.execution
    spent = time.time() - conditions.started + conditions.reserved_seconds
    planner = Planner(job.recipe, flags, machine, spent, conditions.supervised)
    signature = f"{machine.hardware.signature}, processes: {machine.nproc}"
    asked = to_plain(given_values(job.execution))
    learning = to_plain({name: value for name, value in given_values(job).items() if name in LEARNING_FLAGS})
    # Until there is a checkpoint, a flag that is left out is meant to be undone.
    stands = record and (checkpoint or record.learning_flags == learning)
    if record and stands and (record.machine, record.execution_flags) == (signature, asked):
        return Opened(record, position, checkpoint)
    if record and checkpoint:
        steps_left = round(record.planned_steps * (1 - position.progress))
        plan = planner.resumed(record.spec, stage.working(record.recipe), steps_left)
        planner.require_fit(plan, begun=True)
        kept = {name: why for name, why in record.reasons.items() if name not in vars(job.execution)}
        record = replace(
            record,
            execution=plan.execution,
            machine=signature,
            execution_flags=asked,
            reasons=kept | plan.reasons,
        )
        return Opened(record, position, checkpoint)

    beginning, base = stage.begin(planner, conditions.most_seconds), stage.base
    plan = beginning.plan
    planner.require_fit(plan)
    remove(stage.run.tokenizer)
    beginning.tokenizer.save(stage.run.tokenizer)
    record = RunRecord(
        id=secrets.token_hex(8),
        stage=stage.name,
        spec=plan.spec,
        recipe=replace(plan.recipe, context=beginning.context),
        data_fingerprint=beginning.data_fingerprint,
        origin=Origin(base.name, base.fingerprint, base.native, base.stop_ids) if base else None,
        planned_steps=plan.steps,
        epochs=beginning.epochs,
        keep_best=beginning.keep_best,
        execution=plan.execution,
        machine=signature,
        execution_flags=asked,
        learning_flags=learning,
        reasons=plan.reasons,
    )
    return Opened(record, position, None, plan.tokens_per_second)


def _announce(stage: Stage, opened: Opened, earlier: RunRecord | None, report: Report) -> None:
    record, recipe, flags = opened.record, opened.record.recipe, stage.job.execution
    if opened.checkpoint:
        report(Notice(f"Continuing {stage.run.folder} from step {opened.position.step:,}."))
    else:
        length = f"{recipe.steps:,} steps" if recipe.steps else format_duration(60 * (recipe.minutes or 0))
        unit = "conversations" if stage.name == "chat" else f"x {recipe.context} tokens"
        rates = f"Muon at {recipe.muon_lr:g}, AdamW" if recipe.optimizer == "muon" else recipe.optimizer
        rates = {"adamw": "AdamW", "lion": "Lion"}.get(rates, rates) + f" at {recipe.lr:g}"
        extras = f", LoRA rank {recipe.lora_rank}" if recipe.lora_rank else ""
        extras += ", bf16 weights" if recipe.weights_dtype == "bf16" else ""
        report(Notice(f"Model: {record.spec.describe()}"))
        report(Notice(f"Recipe: {length}, batch {recipe.batch_size} {unit}, {rates}{extras}"))
    report(Notice(f"Execution: {record.execution.describe(recipe.batch_size)}"))
    for name, why in record.reasons.items():
        if not earlier or earlier.reasons.get(name) != why:
            report(Notice(f"  {name.replace('_', '-'):16}{why}"))
    if flags.shard and record.execution.nproc == 1:
        report(Notice("--shard has no effect with one process. Add --nproc."))
    if flags.compile and stage.name == "chat":
        report(
            Notice("Running uncompiled: conversations differ in length, and each length would compile anew.")
        )
