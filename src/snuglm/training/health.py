"""Noticing a run that has gone wrong: one that diverges, or one that suddenly crawls."""

import math
import statistics
from collections import deque
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from snuglm.core.errors import ELSEWHERE, SnugError
from snuglm.core.events import Notice, Reporter

# Under fp16, the loss scale may need halving many times before a step goes through.
PATIENCE, PATIENCE_WITH_SCALING = 10, 30
USUAL_RATES = dict.fromkeys(("lr", "muon_lr", "embedding_lr"))
SLOWDOWN, SLOW_STEPS, USUAL_STEPS = 5, 5, 20


class Diverged(SnugError):
    def __init__(self, what: str, saved_step: int) -> None:
        kept = f"The checkpoint of step {saved_step:,} is kept" if saved_step else "No checkpoint was written"
        super().__init__(
            f"Training diverged: {what}. {kept}. Start again in another --out with a lower --lr and "
            "--muon-lr, or more --warmup-steps. In half precision, first try --precision fp32."
        )
        self.advising("start again at the usual rates", out=ELSEWHERE, **USUAL_RATES)


class HealthCheck:
    def __init__(self, scaled: bool, report: Reporter, saved_step: int) -> None:
        self.scaled, self.report, self.saved_step = scaled, report, saved_step
        self.skipped_in_a_row, self.loss_is_finite = 0, True
        self._usual: list[float] = []
        self._recent: deque[float] = deque(maxlen=SLOW_STEPS)
        self._warned = False

    def outcome(self, step: int, loss: float, applied: bool) -> None:
        self.loss_is_finite = math.isfinite(loss)
        self.skipped_in_a_row = 0 if applied else self.skipped_in_a_row + 1
        if self.skipped_in_a_row == 1 and not (self.scaled and self.loss_is_finite):
            self.report(Notice(f"Step {step:,} had a non-finite gradient, which was skipped.", warning=True))
        if self.skipped_in_a_row >= (PATIENCE_WITH_SCALING if self.scaled else PATIENCE):
            what = "gradient" if self.loss_is_finite else "loss"
            raise Diverged(
                f"the {what} was non-finite for {self.skipped_in_a_row} steps in a row", self.saved_step
            )

    def only_finite(self, tensors: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        """Fails the save, so that a ruined model never replaces a good checkpoint."""
        for name, tensor in tensors:
            if tensor.numel() and not torch.stack(torch.aminmax(tensor)).isfinite().all():
                raise Diverged(f"{name} is non-finite", self.saved_step)
            yield name, tensor

    def timing(self, seconds_per_token: float) -> None:
        if len(self._usual) < USUAL_STEPS:
            self._usual.append(seconds_per_token)
        self._recent.append(seconds_per_token)
        if self._warned or len(self._usual) < 2 * SLOW_STEPS:
            return
        slowdown = min(self._recent) / statistics.median(
            self._usual[: max(SLOW_STEPS, len(self._usual) - SLOW_STEPS)]
        )
        if slowdown >= SLOWDOWN:
            self._warned = True
            text = (
                f"Steps have become {slowdown:.0f} times slower. Most likely memory is spilling, from the "
                "GPU to system RAM or from RAM to swap, or another program is using the device. "
                "Stop, and continue with a lower --memory-limit or --micro-batch."
            )
            self.report(Notice(text, warning=True))
