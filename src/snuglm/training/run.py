"""One invocation of a method in one process: open the run, build the engine, loop, report."""

import contextlib
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import Tensor

from snuglm.config.adapter import WHITENING_EXAMPLES
from snuglm.config.jobs import TrainingJob
from snuglm.core.errors import OutOfMemory, SnugError, UserError
from snuglm.core.events import Notice, Reporter, silent
from snuglm.core.files import to_plain
from snuglm.engine import whitening
from snuglm.engine.engine import Engine
from snuglm.model.fused import cpu
from snuglm.model.weights import WeightSource
from snuglm.plan.fitting import Machine
from snuglm.plan.memory import stored_bytes
from snuglm.runtime import policy
from snuglm.runtime.detect import detect
from snuglm.runtime.device import activate
from snuglm.runtime.group import Group, joined
from snuglm.runtime.hardware import Hardware
from snuglm.runtime.host import share_one_heap
from snuglm.runtime.oom import is_out_of_memory
from snuglm.store.record import Position, RunRecord
from snuglm.training.clock import RunClock
from snuglm.training.job import ResolvedJob
from snuglm.training.loop import Loop
from snuglm.training.method import Method
from snuglm.training.mirror import Mirror
from snuglm.training.result import TrainResult
from snuglm.training.resume import RunState, start_or_resume
from snuglm.training.step_log import StepLog
from snuglm.training.stopping import deferred_signals
from snuglm.training.validation import Validator
from snuglm.weights.locate import model_config
from snuglm.weights.stored import StoredModel


def run_training(
    kind: Callable[[Any, ResolvedJob, Reporter], Method],
    job: TrainingJob,
    resolved: ResolvedJob,
    report: Reporter,
) -> TrainResult:
    hardware = detect(job.execution.device)
    activate(hardware)
    if policy.most_lanes(hardware) > 1:  # Before the tokenizer starts its threads.
        share_one_heap()
    with joined(hardware) as group, contextlib.ExitStack() as held:
        method = kind(job, resolved, report if group.leads else silent)
        mirror = None
        if job.run.hub and group.leads:
            mirror = Mirror(job.run.hub, method.run, resolved.hub_part, method.report)
            held.callback(mirror.hub.close)
        state = _shared_state(method, Machine(hardware, group.size, group.local_size), group, mirror, held)
        record, position, method.record = state.record, state.position, state.record
        if not position.done:
            ending = group.decide(lambda: method.before_training(record))
            resolved = replace(resolved, reserved_seconds=resolved.reserved_seconds + ending)
        checkpoint_bytes = sum(stored_bytes(record.spec, record.recipe))
        clock = RunClock(
            record, position, job.run, resolved, checkpoint_bytes, method.fewest_steps_to_validate
        )
        if mirror and position.step:
            mirror.push(record, position, now=True)
        if position.done or position.step >= (job.run.until_step or math.inf):
            why = "is already finished" if position.done else "has already reached --until-step"
            method.report(Notice(f"{resolved.out} {why}, at step {position.step:,}: nothing to do."))
            if mirror:
                mirror.finish(clock.seconds_to_deadline())
            if position.done and resolved.asked.name in ("auto", "tune") and resolved.hub_part == "run":
                longer = resolved.extension(resolved.out) | {"out": method.run.unused_sibling()}
                line = resolved.asked.line(dict.fromkeys(("hub", "publish", "resume", "until_step")) | longer)
                method.report(Notice(f"To train its model for longer, run:\n  {line}"))
            return _result(method, state, hardware, None)
        try:
            return _train(method, state, hardware, group, clock, mirror)
        except (RuntimeError, MemoryError, OSError) as error:
            if not is_out_of_memory(error):
                raise
            raise _out_of_memory(record, position, method.can_shard) from error


def _shared_state(
    method: Method, machine: Machine, group: Group, mirror: Mirror | None, held: contextlib.ExitStack
) -> RunState:
    """The leader opens the run. The others get its record and position, but no checkpoint."""
    state = None

    def lead() -> object:
        nonlocal state
        if method.job.execution.nproc not in (None, group.size, group.local_size):
            raise UserError(f"--nproc contradicts the {group.size} processes that torchrun started. Drop it.")
        if mirror is None:
            method.run.check_unclaimed()
            if not method.run.exists:
                with _kernels_meanwhile(method.job, machine.hardware):
                    method.tokenizer()  # A mistyped --data or --init should not leave a folder behind.
        held.enter_context(method.run.locked())
        state = start_or_resume(method, machine, mirror)
        return [state.record.encode(), to_plain(state.position)]

    record, position = group.decide(lead)
    return state or RunState(RunRecord.decode(record), Position(**position))


def _kernels_meanwhile(job: TrainingJob, hardware: Hardware) -> contextlib.AbstractContextManager[None]:
    """A first run compiles a CPU's kernels while it downloads its model and converts the tokenizer."""
    if (name := getattr(job, "init", None)) and hardware.is_cpu and hardware.fused and not cpu.is_compiled():
        with contextlib.suppress(SnugError):  # Opening the model says so.
            if policy.fused(model_config(name)[0], "fp32", hardware):
                return cpu.compiling_meanwhile()
    return contextlib.nullcontext()


def _train(
    method: Method, state: RunState, hardware: Hardware, group: Group, clock: RunClock, mirror: Mirror | None
) -> TrainResult:
    record, position, report = state.record, state.position, method.report
    weights = _stored_weights(method, state) if position.step or record.base else method.first_weights(record)
    if record.execution.compile and hardware.can_compile:
        report(Notice("Compiling, which takes about a minute the first time."))
    recipe = method.step_recipe(record)
    base = _base(method) if recipe.adapter else None
    step = record.spec, recipe, record.execution, hardware
    spare = math.inf
    if hardware.is_cpu and not policy.keeps_freed_memory(*step):
        limit = Machine(hardware, group.size, group.local_size).limit(record.execution)
        spare = limit - method.predicted_peak(record, hardware)
    engine = Engine(*step, group, weights, report, method.objective(), base, spare)
    if record.execution.compile and not engine.execution.compile:
        state = replace(state, record=replace(record, execution=engine.execution))
    source = method.batches(record.recipe, engine)
    engine.expect_lengths(method.usual_share(record.recipe.context, record.spec))
    if position.step:
        engine.load_state(state.checkpoint)
    elif recipe.whitened:
        steps = range(1, 1 + math.ceil(WHITENING_EXAMPLES / recipe.batch_size))
        first = [example for step in steps for example in source.batch(step)]
        whitening.whiten(engine.model, engine.parameters, first, group, engine.execution.shard)
    if source.fingerprint != record.data_fingerprint:
        raise UserError(
            f"Process {group.rank} has other data than process 0. Copy the same data to every machine."
        )
    validator = Validator(engine, source, method.tokenizer(), record, method.fewest_validation_batches, base)
    with deferred_signals() as stop, contextlib.ExitStack() as held:
        log = None
        if group.leads:
            log = StepLog(method.run, position.step, method.job.run.tensorboard, method.activity, report)
            held.callback(log.close)
        clock.start()
        loop = Loop(engine, source, method.run, record, position, clock, validator, stop, log, mirror, report)
        loop.train(compares=not method.judged_apart)
        state = replace(state, record=replace(loop.record, execution=state.record.execution))
        if mirror and loop.saved.step:
            mirror.push(loop.record, loop.saved, now=True)
            mirror.finish(clock.seconds_to_deadline())
        position.elapsed_seconds = clock.elapsed
    if loop.failure:
        raise loop.failure
    return _result(method, state, hardware, stop.signal or None)


def _stored_weights(method: Method, state: RunState) -> WeightSource:
    """The checkpoint's, and for what it lacks, those of the model that the run began from."""
    checkpoint = state.checkpoint
    saved = set(checkpoint.names) if checkpoint else set()

    def weight(name: str) -> Tensor:
        if checkpoint and name in saved:
            return checkpoint.tensor(name)
        return _base(method).weight(name)

    return weight


def _base(method: Method) -> StoredModel:
    if method.base is None:
        raise UserError(f"{method.run.folder} began from another model. Give the same --init again.")
    return method.base


def _out_of_memory(record: RunRecord, position: Position, can_shard: bool) -> OutOfMemory:
    execution, batch_size = record.execution, record.recipe.batch_size
    cause = f"Out of memory in step {position.step + 1:,} ({execution.describe(batch_size)})."
    lighter = execution.lighter(batch_size, record.spec.layers, bool(record.recipe.adapter), can_shard)
    if lighter is None:
        return OutOfMemory(f"{cause} Start a smaller run, or use a device with more memory.")
    flags: dict[str, Any] = {"micro_batch": lighter.micro_batch, "in_backward": lighter.in_backward or None}
    if lighter.recompute_layers == 1 < record.spec.layers:
        flags |= {"grad_checkpoint": None, "recompute_layers": 1}
    elif lighter.recompute_layers:
        flags |= {"grad_checkpoint": True, "recompute_layers": None}
    if lighter.offload != "none":
        flags["offload"] = lighter.offload
    if lighter.shard:
        flags["shard"] = True
    if execution.compile and not lighter.compile:
        flags["compile"] = False
    return OutOfMemory(f"{cause} A --memory-limit may help too.").advising("go on with less", **flags)


def _result(method: Method, state: RunState, hardware: Hardware, signal: int | None) -> TrainResult:
    record, position = state.record, state.position
    if position.done and record.ended_worse:
        text = (
            f"It ended worse than it began: the validation loss went from {record.first_loss:.3f} to "
            f"{record.last_loss:.4g}. The usual cause is too high a rate, or too little data for so "
            "long a run."
        )
        method.report(Notice(text, warning=True))
    return TrainResult(
        status="done" if position.done else "paused",
        path=method.run.folder,
        step=position.step,
        parameters=record.spec.parameters,
        tokens=position.tokens,
        elapsed_seconds=position.elapsed_seconds,
        train_loss=position.train_loss,
        val_loss=position.val_loss,
        val_bpb=position.val_bpb,
        tokens_per_second=position.tokens_per_second,
        peak_memory_bytes=position.peak_memory_bytes,
        predicted_tokens_per_second=state.predicted_tokens_per_second,
        predicted_memory_bytes=max(method.predicted_before, method.predicted_peak(record, hardware)),
        execution=record.execution.by_flag(record.recipe),
        signal=signal,
        worse=position.done and record.ended_worse,
        summary=method.data_summary(record),
    )
