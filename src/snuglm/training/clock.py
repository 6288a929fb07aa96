"""The clocks of a run: how far along it is, and when to validate, save and pause."""

import statistics
import time
from collections import deque

from snuglm.config.jobs import RunFlags
from snuglm.store.record import Position, RunRecord
from snuglm.training.early_end import last_step, wants_validation
from snuglm.training.job import ResolvedJob

VALIDATIONS = 10
# Saving by the clock takes at most this share of the time.
SAVING_SHARE, SHORTEST_SAVE_INTERVAL = 0.015, 30.0
ASSUMED_DISK_RATE = 100e6
EXIT_SECONDS = 1.5


class RunClock:
    def __init__(
        self,
        record: RunRecord,
        position: Position,
        flags: RunFlags,
        resolved: ResolvedJob,
        checkpoint_bytes: int,
        fewest_steps_to_validate: int,
    ) -> None:
        self.record, self.flags, self.resolved = record, flags, resolved
        self.validates = record.planned_steps >= fewest_steps_to_validate
        self.earlier_seconds, self.checkpoint_bytes = position.elapsed_seconds, checkpoint_bytes
        # Monotonic from here on: a laptop's sleep must not use up the budget.
        self._origin = time.monotonic() - (time.time() - resolved.started)
        self.save_seconds = 0.05 + checkpoint_bytes / ASSUMED_DISK_RATE
        self.recent: deque[float] = deque(maxlen=25)
        self._share_left = 1 - position.progress
        self.start()

    def start(self) -> None:
        """The schedule is spread over the time from here on."""
        self.saved_at = self._marked = self._began = self.elapsed

    @property
    def elapsed(self) -> float:
        return self.earlier_seconds + time.monotonic() - self._origin

    @property
    def step_seconds(self) -> float:
        return statistics.median(self.recent) if self.recent else 0.0

    def progress(self, position: Position, validation_steps: float) -> float:
        """The share of the schedule behind us now that a step is taken.

        Under a time budget, each moment uses up its share of the time that is left.
        """
        if steps := last_step(self.record.recipe, position):
            return position.step / steps
        before, since, self._marked = position.progress, self._marked, self.elapsed
        end = self._end(validation_steps)
        if self._marked + self.step_seconds / 2 >= end:
            return 1.0
        return before + (1 - before) * max(0.0, self._marked - since) / (end - since)

    def _end(self, validation_steps: float) -> float:
        budget = 60 * (self.record.recipe.minutes or 0)
        ending = validation_steps * self.step_seconds + self.save_seconds + self.resolved.reserved_seconds
        # If starting up ate the budget, the rate still gets time to decay.
        return max(budget - ending, self._began + 0.2 * budget * self._share_left)

    def seconds_left(self, position: Position) -> float:
        if steps := last_step(self.record.recipe, position):
            return (steps - position.step) * self.step_seconds
        return max(0.0, self._end(0) - self.elapsed)

    def validation_due(self, position: Position, after: float) -> bool:
        if self.flags.eval_every is not None:
            return bool(self.flags.eval_every) and position.step % self.flags.eval_every == 0
        crossed = int(after * VALIDATIONS + 1e-9) > int(position.progress * VALIDATIONS + 1e-9)
        crossed = crossed or (self.record.keep_best and wants_validation(self.record.recipe, position))
        return crossed and self.validates and not position.cooling

    def save_due(self, step: int) -> bool:
        interval = max(SHORTEST_SAVE_INTERVAL, self.save_seconds / SAVING_SHARE)
        by_count = self.flags.save_every is not None and step % self.flags.save_every == 0
        return by_count or self.elapsed - self.saved_at >= interval

    def seconds_to_deadline(self) -> float | None:
        if self.flags.stop_after is None:
            return None
        return self.resolved.started + 60 * self.flags.stop_after - EXIT_SECONDS - time.time()

    def pause_due(self, step: int, other_seconds: float) -> bool:
        """`other_seconds` is what a pause takes besides saving."""
        left = self.seconds_to_deadline()
        needed = 2 * (max(self.recent, default=0) + self.save_seconds) + other_seconds
        return step >= (self.flags.until_step or float("inf")) or (left is not None and left <= needed)
