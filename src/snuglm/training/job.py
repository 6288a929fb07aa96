"""A training job with everything about its start decided. Imports no torch."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from snuglm.config.command_line import Command
from snuglm.core.errors import ELSEWHERE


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
    asked: Command = Command("", [], {})  # The whole command, of which this may be a stage.

    @property
    def extends(self) -> Path | None:
        """The run that this one goes on from."""
        run = self.asked.values.get("extend")
        return Path(run) if run and self.hub_part == "run" else None

    @property
    def named(self) -> list[str]:
        values = (self.asked.values.get(name) or [] for name in ("sources", "val", "chat", "init"))
        return [each for value in values for each in (value if isinstance(value, list) else [value])]

    def extension(self, run: Path) -> dict[str, Any]:
        """The flags that make this command go on from a run's model, in a new folder."""
        if self.asked.name in ("auto", "tune"):
            return {"extend": run, "out": ELSEWHERE}
        return {"init": run, "out": ELSEWHERE}
