"""A training job with everything about its start decided. Imports no torch."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class ResolvedJob:
    """Made by `pipeline.train.resolve`, adjusted for each stage, and passed down with the settings."""

    command: str
    out: Path
    processes: int
    started: float  # When the command began: budgets count from here.
    commands: dict[str, str]  # Every method's, by its name in run.json.
    reserved_seconds: float = 0.0  # Of a time budget, for the stages that follow.
    most_seconds: float | None = None  # Shortens a run whose length was left automatic.
    supervised: bool = False  # Whether a parent has checked the hub, and retries when memory runs out.
    hub_part: str = "run"
