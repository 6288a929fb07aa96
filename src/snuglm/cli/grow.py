"""snug grow"""

from typing import TYPE_CHECKING

from snuglm.cli.console import quoted, show_table
from snuglm.config.model_jobs import GrowJob
from snuglm.core.units import format_count

if TYPE_CHECKING:
    from snuglm.pipeline.grow import Grown

Settings = GrowJob


def show(result: "Grown") -> None:
    rows = [
        ("Grown", f"from {format_count(result.parameters_before)} to {result.spec.describe()}"),
        ("Next", f"snug auto SOURCE --init {quoted(result.path)}"),
    ]
    show_table((), rows)
