"""What the report needs to know of one run."""

import math
import statistics
from dataclasses import asdict, dataclass, field
from typing import Any

from snuglm.config.adapter import AdapterRecipe
from snuglm.core.events import Notice
from snuglm.core.files import Damaged
from snuglm.core.units import format_count, format_duration, format_size
from snuglm.store.metrics import read_metrics
from snuglm.store.record import Position, RunRecord
from snuglm.store.run import RunFolder

Point = tuple[float, float]
INTERNAL = (
    "cuts_windows",
    "whitened",
    "rates_by_depth",
    "peak_steps",
    "ends_by_heart",
    "pass_steps",
    "known_nats",
    "asks_hardest",
)
ADAPTER_FIELDS = asdict(AdapterRecipe())
SHOWN_ROLLOUTS = 4
FEEDBACK_FLAGS = ("beta", "likelihood_weight", "reward", "reward_weights", "temperature", "mask_truncated")


@dataclass(frozen=True)
class History:
    name: str
    record: RunRecord
    position: Position
    rows: list[dict[str, float]]  # Finite numbers only.
    samples: list[dict[str, str]]
    chats: bool  # Whether a sample is a reply, and not a continuation.
    outcome: dict[str, Any] | None = None  # Of `tune`.
    rollouts: list[dict[str, Any]] = field(default_factory=list)  # A few of the first and of the last.

    def values(self, key: str) -> list[float]:
        return [row[key] for row in self.rows if key in row]

    def points(self, across: str, key: str) -> list[Point]:
        return [(row[across], row[key]) for row in self.rows if key in row and across in row]

    def summary(self) -> dict[str, str]:
        position, step = self.position, self._last("step")
        losses, speeds = self.values("loss"), self.values("tokens_per_second")
        if self.record.recipe.known_nats:  # Those batches may have had no backward.
            taken = [row for row in self.rows if row.get("grad_norm") and "tokens_per_second" in row]
            speeds = [row["tokens_per_second"] for row in taken] or speeds
        # A finished run stands for its best checkpoint; one under way is ahead of its checkpoints.
        val_loss = position.val_loss if position.done else self._last("val_loss")
        val_bpb = position.val_bpb if position.done else self._last("val_bpb")
        train_loss = position.train_loss if position.done else losses and statistics.mean(losses[-10:])
        peak = max([position.peak_memory_bytes, *self.values("peak_bytes")])
        skipped = sum(self.values("skipped"))
        return {
            "Status": "done" if position.done else "unfinished",
            "Parameters": format_count(self.record.spec.parameters),
            "Steps": f"{step or position.step:,.0f}" + (f" ({skipped:,.0f} skipped)" if skipped else ""),
            "Tokens": format_count(self._last("tokens")),
            "Time": format_duration(max(position.elapsed_seconds, self._last("elapsed_seconds"))),
            "Train loss": f"{train_loss:.3f}" if train_loss else "",
            "Val. loss": f"{val_loss:.3f}" if val_loss else "",
            "Bits/byte": f"{val_bpb:.3f}" if val_bpb else "",
            "Tokens/s": format_count(statistics.median(speeds[1:] or speeds)) if speeds else "",
            "Peak memory": format_size(peak) if peak else "",
        }

    def settings(self) -> dict[str, tuple[str, str]]:
        """By flag name, the value and, for an automatic choice, its reason."""
        record = self.record
        values: dict[str, Any] = {
            "stage": record.method,
            "machine": record.machine,
            "init": record.base and record.base.name,
            "size": record.spec.describe(),
            "epochs": record.epochs,
            **{name: record.learning_flags.get(name) for name in FEEDBACK_FLAGS},
            **{
                name: value
                for name, value in asdict(record.recipe).items()
                if record.recipe.adapter or name not in ADAPTER_FIELDS
            },
            **record.execution.by_flag(record.recipe),
        }
        values["memory_limit"] = record.execution.memory_limit and format_size(record.execution.memory_limit)
        if record.recipe.optimizer != "muon":
            values["muon_lr"] = values["muon_precision"] = None
        values |= dict.fromkeys(INTERNAL)
        if record.recipe.rare_turns == 1:
            values["rare_turns"] = None
        values |= {"optimizer": record.recipe.optimizer_name, "polyak_cap": record.recipe.polyak_cap or None}
        if record.execution.nproc == 1:
            values["shard"] = None
        settings = {}
        for name, value in (dict.fromkeys([*values, *record.reasons]) | values).items():
            shown, reason = _shown(value), record.reasons.get(name, "")
            if shown or reason:
                settings[name.replace("_", "-")] = shown, reason.removeprefix(f"{shown}: ")
        return settings

    def _last(self, key: str) -> float:
        return next((row[key] for row in reversed(self.rows) if key in row), 0)


def _shown(value: object) -> str:
    if isinstance(value, list | tuple):
        return " ".join(map(_shown, value))
    if isinstance(value, bool):
        return "on" if value else "off"
    return "" if value is None else f"{value:g}" if isinstance(value, float) else str(value)


def read_history(run: RunFolder, name: str, chats: bool) -> History:
    logged = read_metrics(run.metrics)
    drawn = [row["rollout"] | {"step": row["step"]} for row in logged if isinstance(row.get("rollout"), dict)]
    rollouts = drawn[:SHOWN_ROLLOUTS] + drawn[SHOWN_ROLLOUTS:][-SHOWN_ROLLOUTS:]
    rows = [
        {key: value for key, value in row.items() if isinstance(value, int | float) and math.isfinite(value)}
        for row in logged
    ]
    try:
        samples, outcome = run.samples(), run.outcome()
    except Damaged as fault:
        run.report(Notice(f"{fault} The report has no samples.", warning=True))
        samples, outcome = [], None
    return History(name, run.record(), run.position(), rows, samples, chats, outcome, rollouts)
