"""The one loop, for every method. Every process runs it; only the leader writes."""

import contextlib
import dataclasses
import math
import statistics
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from snuglm.core.errors import SnugError, UserError, described, revived
from snuglm.core.events import Notice, Reporter
from snuglm.core.files import DamagedData, to_plain
from snuglm.data.batches import BatchSource
from snuglm.engine.engine import Batch, Engine
from snuglm.optim.schedule import negatives, pieces_in_step, rate
from snuglm.runtime.meter import StepMeter
from snuglm.store.record import Position, RunRecord
from snuglm.store.run import RunFolder
from snuglm.training import early_end
from snuglm.training.clock import RunClock
from snuglm.training.health import Diverged, HealthCheck
from snuglm.training.mirror import Mirror
from snuglm.training.step_log import StepLog
from snuglm.training.stopping import StopRequest
from snuglm.training.validation import ValidationLoss, Validator


@dataclass
class Loop:
    engine: Engine
    source: BatchSource
    run: RunFolder
    record: RunRecord
    position: Position
    clock: RunClock
    validator: Validator
    stop: StopRequest
    step_log: StepLog | None
    mirror: Mirror | None
    report: Reporter
    speeds: deque[float] = field(default_factory=lambda: deque(maxlen=5000))

    def __post_init__(self) -> None:
        self.meter = StepMeter(self.engine.device)
        self.health = HealthCheck(self.engine.scaler.enabled, self.report, self.position.step)
        self.saved = dataclasses.replace(self.position)
        self.prefetched: Batch | None = None
        self.failure: SnugError | None = None  # Why it must stop, though it can save first.
        self.moved = False
        self.engine.phase = self._sampling

    def train(self, compares: bool = True) -> None:
        """Go on until the run is done or must pause, and leave it saved.

        If it `compares`, the record gets the validation loss of before and after.
        """
        position, pause = self.position, False
        if compares and not position.step and (first := self._score(final=False)):
            self._amend(first_loss=first.loss)
            self.clock.start()
        if position.progress >= 1:  # Stopped during the last validation.
            self._validate(final=True)
        elif position.owes_validation:
            self._validate(final=False)
            pause = self._interrupted()
        while position.progress < 1 and not pause and (row := self._step()):
            validate, save, pause = self._agree()
            if validate and position.progress < 1 and self.clock.flags.eval_every is None:
                validate = not early_end.spares_validation(
                    self.record.recipe, position, self.validator.nats_of_row
                )
            if position.progress >= 1 or (validate and self.health.loss_is_finite):
                row |= self._validate(final=position.progress >= 1)
            elif pause:
                self._validate(final=False, compared=False)
            if self.step_log:
                left = self.clock.seconds_left(position)
                self.step_log.write(row, position.progress, row["tokens_per_second"], left)
            if save or position.best_step == position.step:
                self._save()
            pause = pause or (validate and self._interrupted())
        self._save()
        self._share_failure()

    def _share_failure(self) -> None:
        own = self.failure and to_plain(described(self.failure))
        faults = [fault for fault in self.engine.group.gather(own) if fault]
        self.failure = revived(faults[0]) if faults and (self.moved or not self.position.done) else None
        if self.failure and not self.moved:
            kept = f"Step {self.saved.step:,} is saved, and the" if self.saved.step else "The"
            self.failure.args = (f"{self.failure} {kept} same command goes on from there.",)

    def _amend(self, **changes: Any) -> None:
        self.record = dataclasses.replace(self.record, **changes)
        if self.step_log:
            self._follow_folder()
            self.run.make_whole(self.record)

    def _follow_folder(self) -> None:
        """A run whose folder was renamed saves there and stops. One that was deleted is written again."""
        assert self.step_log is not None
        log, was = self.step_log.log, self.run.folder
        place = log.whereabouts()
        if place and place != log.path and place.name == log.path.name and not log.path.exists():
            log.path, self.moved = place, True
            self.run.move_to(place.parent)
            whole = place.parent.parent if was.name == place.parent.name == "chat" else place.parent
            self.failure = UserError(f"{was} was moved to {place.parent} while it ran, and is saved there.")
            self.failure.advising("go on with it", out=whole)
        elif place != log.path:
            log.write_again()

    def _step(self) -> dict[str, Any] | None:
        """None if there is no batch to take it on."""
        position, recipe = self.position, self.record.recipe
        step = position.step + 1
        planned = position.step / recipe.steps if recipe.steps else position.progress
        share = rate(recipe, step, planned) * early_end.cooled(position, step)
        with self.meter.step() as reading:
            batch = self.prefetched or self._load(step)
            if self.prefetched is None and self.engine.group.largest(batch is None)[0]:
                return None
            assert batch is not None
            figures = self.source.figures()
            outcome = self.engine.step(batch, step, share)
            # Before the wait for the results, so that a GPU is busy meanwhile.
            self.prefetched = self._load(step + 1) if self.source.prefetch else None
            loss, grad_norm, applied, known = torch.stack(
                (outcome.loss, outcome.grad_norm, outcome.applied, outcome.known)
            ).tolist()
        if self.engine.model.kernels.replayed_tokens:  # A graph's activations are no tensors to the counters.
            reading.peak_bytes = max(reading.peak_bytes, reading.reserved_bytes)
        seconds = reading.step_ms / 1000
        self.health.outcome(step, loss, bool(applied))
        if not known:
            self.validator.forget()
            self.health.timing(seconds / batch.tokens)
        # A step without a backward counts only while there is no other to go by.
        if not (known and self.clock.recent):
            self.clock.recent.append(seconds)
        if not (known and (self.speeds or position.tokens_per_second)):
            self.speeds.append(batch.tokens / seconds)
        position.step, position.tokens, position.train_loss = step, position.tokens + batch.tokens, loss
        early_end.after_step(recipe, position, loss * batch.divisor / recipe.batch_size)
        if recipe.ends_by_heart or not self.record.keep_best:
            self._tell_end(early_end.by_heart(recipe, position))
        return {
            "step": step,
            "loss": loss,
            "lr": share * recipe.lr,
            "grad_norm": grad_norm,
            "skipped": not applied,
            "tokens": position.tokens,
            "tokens_per_second": round(batch.tokens / seconds, 2),
            "elapsed_seconds": round(self.clock.elapsed, 3),
            **dataclasses.asdict(reading),
            **figures,
        }

    def _tell_end(self, reason: str | None) -> None:
        if reason:
            last = early_end.last_step(self.record.recipe, self.position)
            self.report(
                Notice(f"{reason}, so it ends at step {last:,}. --epochs or --steps fixes the length.")
            )

    def _load(self, step: int) -> Batch | None:
        recipe = self.record.recipe
        progress = (step - 1) / recipe.steps if recipe.steps else self.position.progress
        try:
            examples = self.source.batch(step, pieces_in_step(recipe, step, progress))
        except (UserError, DamagedData) as error:  # The user's own code failed, or the data.
            self.failure = self.failure or error
            return None
        return self.engine.load(examples, step, negatives(recipe, step, progress))

    def _agree(self) -> tuple[bool, bool, bool]:
        """Whether to validate, save and pause. The leader's clock decides, and a signal to any process."""
        position, clock, wishes = self.position, self.clock, [0.0] * 4
        if self.engine.group.leads:
            self._follow_folder()
            progress = clock.progress(position, self.validator.cost_in_steps(final=True))
            other_seconds = 2 * self.validator.cost_in_steps(final=False) * clock.step_seconds
            if self.mirror and clock.flags.stop_after:
                other_seconds += self.mirror.hub.seconds_needed(clock.checkpoint_bytes)
            validate = clock.validation_due(position, progress)
            wishes = [
                progress,
                validate,
                clock.save_due(position.step),
                clock.pause_due(position.step, other_seconds),
            ]
        stops = self.stop.signal, bool(self.failure)
        position.progress, *agreed, signal, failed = self.engine.group.largest(*wishes, *stops)
        self.stop.signal = self.stop.signal or int(signal)
        return bool(agreed[0]), bool(agreed[1]), bool(agreed[2] or signal or failed)

    def _interrupted(self) -> bool:
        signal, unreadable = self.engine.group.largest(self.stop.signal, self.validator.fault is not None)
        self.stop.signal = self.stop.signal or int(signal)
        return bool(signal or unreadable)

    def _score(self, final: bool) -> ValidationLoss | None:
        score = self.validator.score(final, self._interrupted)
        self.failure = self.failure or self.validator.fault
        return score

    def _validate(self, final: bool, compared: bool = True) -> dict[str, Any]:
        position, score = self.position, self._score(final)
        if final and not (self.health.loss_is_finite and (score is None or math.isfinite(score.loss))):
            raise Diverged("the loss was non-finite at the end", self.health.saved_step)
        if compared and self.record.recipe.ends_early:  # Where it ends must not depend on a signal.
            position.owes_validation = (score is None and not final) or None
        if score is None:
            position.done = final and not self._interrupted()
            return {}
        position.done, position.val_loss, position.val_bpb = final, score.loss, score.bpb
        if final and self.record.first_loss:
            last = score if self.record.keep_best else self._score(final=False)
            position.done = last is not None
            self._amend(last_loss=last and min(last.loss, position.best_loss or math.inf))
        if final and (merged := self.validator.score_on_original(self._interrupted)):
            position.rounded_val_loss, position.merged_val_loss = score.loss, merged.loss
        if compared and self.record.keep_best:
            best = math.inf if position.best_loss is None else position.best_loss
            is_best = score.loss < best or (final and score.loss == best)  # Known batches change nothing.
            if is_best or (
                final and early_end.keeps_last(self.record.recipe, position, score.each, score.loss)
            ):
                position.best_step, position.best_loss = position.step, score.loss
            elif final and position.best_loss is not None:
                self._prefer_best(position.best_loss, score.loss)
            self._tell_end(early_end.after_validation(self.record.recipe, position, score.each, score.loss))
        return {"val_loss": score.loss, "val_bpb": score.bpb}

    def _prefer_best(self, best: float, last: float) -> None:
        position = self.position
        position.val_loss = best
        position.val_bpb = position.val_bpb and position.val_bpb * best / last
        text = (
            f"Validation was best at step {position.best_step:,} (loss {best:.3f}; {last:.3f} at the end), "
            "so that checkpoint is the run's model. "
            "More time will not help with this data; more data will."
        )
        self.report(Notice(text))

    def _save(self) -> None:
        position, group = self.position, self.engine.group
        is_new = (position.step, position.done) != (self.saved.step, self.saved.done)
        if not is_new or not self.health.loss_is_finite:
            return
        started = time.monotonic()
        speeds = list(self.speeds)
        position.tokens_per_second = statistics.median(speeds[1:] or speeds or [position.tokens_per_second])
        self._note_peak()
        if self.step_log:
            position.elapsed_seconds = self.clock.elapsed
            self._follow_folder()
            self.step_log.log.sync()
            self.run.make_whole(self.record)
            tensors = self.health.only_finite(self.engine.state())
            try:
                pinned = [position.best_step or 0]
                self.run.checkpoints.add(
                    position.step, tensors, position.encode(), pinned, self.record.encode()
                )
            except (SnugError, OSError):
                self._follow_folder()
                if self.moved and self.failure:  # While it was saving; the checkpoint before is whole.
                    raise self.failure from None
                raise
        else:
            deque(self.engine.state(), maxlen=0)
        self.saved, self.health.saved_step = dataclasses.replace(position), position.step
        if self.mirror:
            self.mirror.push(self.record, self.saved)
        group.largest(0)
        self._note_peak()
        self.clock.save_seconds, self.clock.saved_at = time.monotonic() - started, self.clock.elapsed

    def _note_peak(self) -> None:
        self.position.peak_memory_bytes = self.engine.peak_memory(self.meter)

    @contextlib.contextmanager
    def _sampling(self, phase: str) -> Iterator[None]:
        yield
        if phase != "optimizer":
            self.meter.sample()
