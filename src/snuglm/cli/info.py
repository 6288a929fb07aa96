"""snug info"""

from typing import TYPE_CHECKING

from snuglm.cli.console import show_table
from snuglm.config.events import Report
from snuglm.config.model_jobs import InfoJob
from snuglm.config.units import format_count, format_duration, format_size

if TYPE_CHECKING:
    from snuglm.infer.info import Info, Stage

Settings = InfoJob


def run(job: InfoJob, report: Report) -> "Info":
    from snuglm.infer.info import describe

    return describe(job, report)


def show(info: "Info") -> None:
    spec = info.spec
    rows = [
        ("Model", info.name),
        ("Shape", spec.describe()),
        ("Layout", info.architecture.capitalize() + ", scaled rotary positions" * bool(spec.rope_scaling)),
        ("Weights", f"{info.parameters:,} in {info.dtype}, {format_size(info.weight_bytes)}"),
        ("Chat template", "yes" if info.chat_template else "none"),
        ("Stops at", " ".join(info.stop_tokens)),
    ]
    if spec.short_layers:
        rows.insert(
            3, ("Window", f"{spec.window} tokens in {len(spec.short_layers)} of {spec.layers} layers")
        )
    show_table((), rows)
    for stage in info.stages:
        show_table((), _stage_rows(stage), "Chat tuning" if stage.stage == "chat" else "Pretraining")


def _stage_rows(stage: "Stage") -> list[tuple[str, str]]:
    recipe, position = stage.recipe, stage.position
    status = stage.status if position.done else f"{stage.status}, {position.progress:.0%} of the schedule"
    effort = f"{format_count(position.tokens)} tokens in {format_duration(position.elapsed_seconds)}"
    adapters = f", LoRA rank {recipe.lora_rank}" if recipe.lora_rank else ""
    scores = {
        "training": position.train_loss,
        "validation": position.val_loss,
        "bits per byte": position.val_bpb,
    }
    rows = {
        "Status": f"{status}; step {position.step:,}, {effort}",
        "Started from": stage.init or "scratch",
        "Recipe": f"{recipe.optimizer}{adapters}, batches of {recipe.batch_size}, context {recipe.context}",
        "Loss": ", ".join(f"{name} {value:.4f}" for name, value in scores.items() if value is not None),
        "Checkpoints": ", ".join(f"step {step:,}" for step in stage.checkpoints),
    }
    return [(name, value) for name, value in rows.items() if value]
