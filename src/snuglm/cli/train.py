"""snug train, snug sft, and every other method."""

import signal

from snuglm.cli import preview
from snuglm.cli.console import quoted, show_table
from snuglm.core.units import format_count, format_duration, format_size
from snuglm.data.chat.preview import Preview
from snuglm.training.result import TrainResult


def figures(result: TrainResult, usable: str = "trained") -> list[tuple[str, str]]:
    cause = f" by {signal.Signals(result.signal).name}" if result.signal else ""
    state = "Done" if result.status == "done" else f"Paused{cause}"
    state += ", but worse" if result.worse else ""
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
    if counts := result.summary:
        text = "{read:,} read, {trained:,} {usable}, {cut:,} cut, {dropped:,} dropped"
        rows.append(("Rows", text.format(usable=usable, **counts)))
    return [*rows, ("Speed", speed), ("Peak memory", memory)]


def next_step(result: TrainResult, command: str) -> tuple[str, str]:
    if result.status != "done":
        return "Next", "run the same command again to continue"
    return "Next", f"snug {command} {quoted(result.path)}"


def show(result: TrainResult | Preview, chats: bool) -> None:
    if isinstance(result, Preview):
        preview.show(result)
    else:
        show_table((), [*figures(result), next_step(result, "chat" if chats else "generate")])
