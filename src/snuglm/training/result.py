"""What a training run gives back. Imports no torch."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class TrainResult:
    status: str  # "done" or "paused"
    path: Path
    step: int
    parameters: int
    tokens: int
    elapsed_seconds: float
    train_loss: float | None
    val_loss: float | None
    val_bpb: float | None
    tokens_per_second: float
    peak_memory_bytes: int
    predicted_tokens_per_second: float | None
    predicted_memory_bytes: int
    execution: dict[str, Any]
    signal: int | None = None  # The one that paused the run.
    worse: bool = field(default=False, kw_only=True)  # Whether it ended worse than it began.
    summary: dict[str, Any] | None = field(default=None, kw_only=True)  # What became of the data's rows.

    @property
    def exit_code(self) -> int:
        return 128 + self.signal if self.signal else 0
