"""snug train"""

import signal

from snuglm.cli.console import quoted, show_table
from snuglm.config.events import Report
from snuglm.config.jobs import TrainJob
from snuglm.config.units import format_count, format_duration, format_size
from snuglm.training.result import Conditions, TrainResult

Settings = TrainJob


def run(settings: TrainJob, report: Report) -> TrainResult:
    conditions = Conditions()
    from snuglm.pipeline.train import train

    return train(settings, conditions, report)


def figures(result: TrainResult) -> list[tuple[str, str]]:
    cause = f" by {signal.Signals(result.signal).name}" if result.signal else ""
    state = "Done" if result.status == "done" else f"Paused{cause}"
    spent = format_duration(result.elapsed_seconds)
    rows = [(state, f"step {result.step:,}, {format_count(result.tokens)} tokens, {spent}")]
    if result.val_loss is not None:
        bits = f", {result.val_bpb:.3f} bits per byte" if result.val_bpb else ""
        rows.append(("Validation", f"loss {result.val_loss:.3f}{bits}"))
    speed = f"{format_count(result.tokens_per_second)} tokens/s"
    if result.predicted_tokens_per_second:
        speed += f" (predicted {format_count(result.predicted_tokens_per_second)})"
    memory = (
        f"{format_size(result.peak_memory_bytes)} (predicted {format_size(result.predicted_memory_bytes)})"
    )
    return [*rows, ("Speed", speed), ("Peak memory", memory)]


def next_step(result: TrainResult, command: str) -> tuple[str, str]:
    if result.status != "done":
        return "Next", "run the same command again to continue"
    return "Next", f"snug {command} {quoted(result.path)}"


def show(result: TrainResult) -> None:
    show_table((), [*figures(result), next_step(result, "generate")])
