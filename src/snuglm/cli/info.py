"""snug info"""

from typing import TYPE_CHECKING

from snuglm.cli.console import show_table
from snuglm.config.model_jobs import InfoJob
from snuglm.core.units import format_count, format_duration, format_size
from snuglm.methods import method_named

if TYPE_CHECKING:
    from snuglm.pipeline.info import Info, StageInfo

Settings = InfoJob


def show(info: "Info") -> None:
    spec = info.spec
    layout = info.architecture.capitalize() + (", scaled rotary positions" if spec.rope_scaling else "")
    rows = [
        ("Model", info.name),
        ("Shape", info.shape),
        ("Layout", f"{info.architecture}, run by transformers' modules" if info.wrapped else layout),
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
        show_table((), _stage_rows(stage), method_named(stage.stage).title)


def _stage_rows(stage: "StageInfo") -> list[tuple[str, str]]:
    recipe, position = stage.recipe, stage.position
    status = stage.status if position.done else f"{stage.status}, {position.progress:.0%} of the schedule"
    effort = f"{format_count(position.tokens)} tokens in {format_duration(position.elapsed_seconds)}"
    scores = {
        "training": position.train_loss,
        "validation": position.val_loss,
        "bits per byte": position.val_bpb,
    }
    rows = {
        "Status": f"{status}; step {position.step:,}, {effort}",
        "Started from": stage.init or "scratch",
        "Recipe": f"{recipe.describe_optimizer()}, batches of {recipe.batch_size}, context {recipe.context}",
        "Loss": ", ".join(f"{name} {value:.4f}" for name, value in scores.items() if value is not None),
        "Checkpoints": ", ".join(f"step {step:,}" for step in stage.checkpoints),
    }
    return [(name, value) for name, value in rows.items() if value]
