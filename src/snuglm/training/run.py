"""One invocation of `train` or `sft` in one process: open the run, build the engine, loop, report."""

import contextlib
import math
from dataclasses import replace

from torch import Tensor

from snuglm.config.errors import OutOfMemory, UserError
from snuglm.config.events import Notice, Report, silent
from snuglm.config.files import to_plain
from snuglm.config.jobs import SftJob, TrainJob
from snuglm.engine.build import Stored
from snuglm.engine.engine import Engine
from snuglm.model.priors import Priors
from snuglm.model.weights import is_adapter
from snuglm.plan.fitting import Machine
from snuglm.plan.memory import predict, stored_bytes
from snuglm.runtime.detect import detect
from snuglm.runtime.device import activate
from snuglm.runtime.group import Group, joined
from snuglm.runtime.hardware import Hardware
from snuglm.runtime.oom import is_out_of_memory
from snuglm.store.checkpoint import STATE
from snuglm.store.record import Position, RunRecord
from snuglm.store.run import RunFolder
from snuglm.training.journal import Journal
from snuglm.training.loop import Loop
from snuglm.training.mirror import Mirror
from snuglm.training.opening import Opened, open_run
from snuglm.training.pace import Pace
from snuglm.training.result import Conditions, TrainResult
from snuglm.training.stages import Pretraining, Stage, Tuning
from snuglm.training.stopping import deferred_signals
from snuglm.training.validation import Validator


def run_training(job: TrainJob | SftJob, conditions: Conditions, report: Report = silent) -> TrainResult:
    hardware = detect(job.execution.device)
    activate(hardware)
    with joined(hardware) as group, contextlib.ExitStack() as held:
        report = report if group.leads else silent
        assert job.run.out is not None
        run = RunFolder(job.run.out, report)
        stage = Pretraining(job, run, report) if isinstance(job, TrainJob) else Tuning(job, run, report)
        mirror = None
        if job.run.hub and group.leads:
            mirror = Mirror(job.run.hub, run, conditions.hub_part, report)
            held.callback(mirror.hub.close)
        opened = _open_everywhere(
            stage, Machine(hardware, group.size, group.local_size), group, mirror, conditions, held
        )
        record, position = opened.record, opened.position
        pace = Pace(record, position, job.run, conditions, sum(stored_bytes(record.spec, record.recipe)))
        if mirror and position.step:
            mirror.push(record, position, now=True)
        if position.done or position.step >= (job.run.until_step or math.inf):
            state = "is already finished" if position.done else "has already reached --until-step"
            report(Notice(f"{run.folder} {state}, at step {position.step:,}: nothing to do."))
            if mirror:
                mirror.finish(pace.seconds_to_deadline())
            return _result(stage, opened, hardware, None)
        try:
            return _train(stage, opened, hardware, group, pace, mirror)
        except (RuntimeError, MemoryError, OSError) as error:
            if not is_out_of_memory(error):
                raise
            raise OutOfMemory(_out_of_memory_advice(record, position)) from error


def _open_everywhere(
    stage: Stage,
    machine: Machine,
    group: Group,
    mirror: Mirror | None,
    conditions: Conditions,
    held: contextlib.ExitStack,
) -> Opened:
    own: list[Opened] = []

    def lead() -> object:
        if stage.job.execution.nproc not in (None, group.size, group.local_size):
            raise UserError(f"--nproc contradicts the {group.size} processes that torchrun started. Drop it.")
        if mirror is None:
            stage.run.check_unclaimed()
            if not stage.run.exists:
                stage.tokenizer()  # A mistyped --data or --init should not leave a folder behind.
        held.enter_context(stage.run.locked())
        own.append(open_run(stage, machine, mirror, conditions, stage.report))
        return to_plain([own[0].record, own[0].position])

    record, position = group.decide(lead)
    return own[0] if own else Opened(RunRecord.from_plain(record), Position(**position))


def _train(
    stage: Stage, opened: Opened, hardware: Hardware, group: Group, pace: Pace, mirror: Mirror | None
) -> TrainResult:
    record, position, report = opened.record, opened.position, stage.report
    source = stage.batches(record.recipe)
    if source.fingerprint != record.data_fingerprint:
        raise UserError(
            f"Process {group.rank} has other data than process 0. Copy the same data to every machine."
        )
    stored = _stored(stage, opened) if position.step or record.origin else None
    if record.recipe.priors and not stored and isinstance(stage, Pretraining):
        stored = Priors(record.spec, record.recipe.seed, stage.dataset.train.stretches)
    if record.execution.compile and hardware.can_compile:
        report(Notice("Compiling, which takes about a minute the first time."))
    engine = Engine(
        record.spec, stage.working(record.recipe), record.execution, hardware, group, stored, report
    )
    if stored and position.step:
        engine.load_state(stored)
    if record.execution.compile and not engine.execution.compile:
        opened = replace(opened, record=replace(record, execution=engine.execution))
    validator = Validator(engine, source, stage.tokenizer(), record)
    with deferred_signals() as stop, contextlib.ExitStack() as held:
        journal = None
        if group.leads:
            task = "Tuning" if stage.name == "chat" else "Training"
            journal = Journal(stage.run, position.step, stage.job.run.tensorboard, task, report)
            held.callback(journal.close)
        pace.start()
        loop = Loop(
            engine, source, stage.run, record, position, pace, validator, stop, journal, mirror, report
        )
        loop.train()
        if mirror and loop.saved.step:
            mirror.push(record, loop.saved, now=True)
            mirror.finish(pace.seconds_to_deadline())
        position.elapsed_seconds = pace.elapsed
    return _result(stage, opened, hardware, stop.signal or None)


def _stored(stage: Stage, opened: Opened) -> Stored:
    """The checkpoint's tensors, and for what it lacks, those of the model that the run began from."""
    checkpoint = opened.checkpoint
    saved = set(checkpoint.names) if checkpoint else set()

    def stored(name: str) -> Tensor | None:
        if checkpoint and name in saved:
            return checkpoint.tensor(name)
        if name.startswith(STATE) or is_adapter(name):
            return None
        if stage.base is None:
            raise UserError(f"{stage.run.folder} began from another model. Give the same --init again.")
        return stage.base.weight(name)

    return stored


def _out_of_memory_advice(record: RunRecord, position: Position) -> str:
    execution, batch_size = record.execution, record.recipe.batch_size
    lighter = execution.lighter(batch_size, record.spec.layers)
    remedy = "Start a smaller run, or use a device with more memory"
    if lighter:
        flags = f"--micro-batch {lighter.micro_batch}" + " --grad-checkpoint" * (lighter.recompute_layers > 0)
        remedy = f"Run the command again with {flags}{' --shard' * lighter.shard}, or with a --memory-limit"
    return f"Out of memory in step {position.step + 1:,} ({execution.describe(batch_size)}). {remedy}."


def _result(stage: Stage, opened: Opened, hardware: Hardware, signal: int | None) -> TrainResult:
    record, position = opened.record, opened.position
    learned = {name: getattr(record.recipe, name) for name in ("optimizer", "weights_dtype")}
    return TrainResult(
        status="done" if position.done else "paused",
        path=stage.run.folder,
        step=position.step,
        parameters=record.spec.parameters,
        tokens=position.tokens,
        elapsed_seconds=position.elapsed_seconds,
        train_loss=position.train_loss,
        val_loss=position.val_loss,
        val_bpb=position.val_bpb,
        tokens_per_second=position.tokens_per_second,
        peak_memory_bytes=position.peak_memory_bytes,
        predicted_tokens_per_second=opened.predicted_tokens_per_second,
        predicted_memory_bytes=predict(
            record.spec, stage.working(record.recipe), record.execution, hardware
        ).peak,
        execution=record.execution.by_flag(record.recipe.batch_size) | learned,
        signal=signal,
    )
