"""Where each step is written: metrics.jsonl, TensorBoard and the progress bar."""

import math
from typing import Any

from snuglm.core.errors import require
from snuglm.core.events import Progress, Reporter
from snuglm.core.units import format_count, format_duration, format_size
from snuglm.store.metrics import MetricsLog
from snuglm.store.run import RunFolder


class StepLog:
    def __init__(self, run: RunFolder, step: int, tensorboard: bool, task: str, report: Reporter) -> None:
        self.task, self.report = task, report
        self.board = None
        if tensorboard:
            writer = require("torch.utils.tensorboard", "tensorboard", "--tensorboard").SummaryWriter
            self.board = writer(str(run.folder / "tensorboard"), purge_step=step + 1)
        self.log = MetricsLog(run.metrics, step)
        self.smoothed = math.nan
        self.validation = ""

    def write(self, row: dict[str, Any], progress: float, speed: float, seconds_left: float) -> None:
        self.log.write(row)
        if self.board:
            for name, value in row.items():
                if name != "step" and isinstance(value, int | float):
                    self.board.add_scalar(name, value, row["step"])
        name = "reward" if "reward" in row else "loss"
        earlier = self.smoothed if math.isfinite(self.smoothed) else row[name]
        self.smoothed = earlier + (row[name] - earlier) * max(0.05, 1 / row["step"] ** 0.5)
        if row.get("val_bpb"):
            self.validation = f"  val {row['val_bpb']:.3f} bpb"
        detail = (
            f"step {row['step']:,}  {name} {self.smoothed:.3f}{self.validation}  "
            f"{format_count(speed)} tok/s  {format_size(row['peak_bytes'])}  "
            f"{format_duration(seconds_left)} left"
        )
        self.report(Progress(self.task, progress, detail))

    def close(self) -> None:
        self.log.close()
        if self.board:
            self.board.close()
