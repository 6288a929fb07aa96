"""What a training run is told besides its settings, and what it gives back. Imports no torch."""

import time
from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class Conditions:
    started: float = field(default_factory=time.time)  # When the command began: budgets count from here.
    reserved_seconds: float = 0.0  # Of a time budget, for the stages that follow.
    most_seconds: float | None = None  # Shortens a run whose length was left automatic.
    supervised: bool = False  # Whether a parent lowers the execution settings when memory runs out.
    hub_part: str = "run"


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
    execution: dict[str, object]
    signal: int | None = None  # The one that paused the run.

    @property
    def exit_code(self) -> int:
        return 128 + self.signal if self.signal else 0
