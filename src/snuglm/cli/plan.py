"""snug plan"""

from typing import TYPE_CHECKING

from snuglm.cli.console import out, show_table
from snuglm.config.jobs import PlanJob
from snuglm.core.units import format_count, format_duration, format_size

if TYPE_CHECKING:
    from snuglm.plan.workload import PlanResult

Settings = PlanJob


def show(result: "PlanResult") -> None:
    recipe = result.recipe
    source = "an estimate from the maker's figures" if result.estimate else "from a short measurement"
    peak, limit = format_size(result.peak_memory_bytes), format_size(result.memory_limit_bytes)
    batch = f"batch {recipe['batch_size']} x {recipe['context']} tokens"
    total = format_size(result.total_memory_bytes) + (" assumed" if result.estimate else "")
    weights = f"{recipe['weights_dtype']} weights"
    if recipe["lora_rank"]:
        blocks = f" in {recipe['lora_layers']} of the blocks," if recipe.get("lora_layers") else ""
        weights = f"LoRA rank {recipe['lora_rank']}{blocks} on {result.execution['base_dtype']} weights"
    short = result.host_shortfall_bytes
    host = f" on the card, and the host lacks {format_size(short)}" if short else ""
    rows = [
        ("Model", result.model),
        ("Device", result.device + (" (not here: all figures are estimates)" if result.estimate else "")),
        ("Memory", f"{total}, {limit} usable: {result.memory_note}"),
        ("Recipe", f"{recipe['optimizer']}, {weights}, {batch}"),
        ("Execution", result.summary),
        ("Fits", f"{'yes' if result.fits else 'no'}: {peak} of {limit}{host}"),
    ]
    if result.fits:
        rows += [
            ("Speed", f"{format_count(result.tokens_per_second)} tokens/s, {source}"),
            ("Time", f"{format_duration(result.total_seconds)} for {result.steps:,} steps"),
        ]
    rows.append(("Disk", f"{format_size(result.disk_bytes)} at most"))
    if result.download_bytes:
        rows.append(("Download", f"about {format_size(result.download_bytes)}, on disk too"))
    show_table((), rows)
    show_table((), [(part, format_size(size)) for part, size in result.memory.items()], "Memory at the peak")
    show_table((), [(name.replace("_", "-"), why) for name, why in result.reasons.items()], "Choices")
    if result.advice:
        out().print(f"\n{result.advice}", soft_wrap=True)
